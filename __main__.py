"""`python -m podium` and `torchrun -m podium`."""

import sys

from .main import main

if __name__ == "__main__":
    sys.exit(main())
