"""The `podium` command and `torchrun -m podium`."""

import sys
from pathlib import Path


def run() -> None:
    # The imports are plain (`from engine import fit`), so this folder goes first.
    sys.path.insert(0, str(Path(__file__).parent))
    from main import main

    sys.exit(main(sys.argv[1:]))


if __name__ == "__main__":
    run()
