#!/usr/bin/env bash
# Times Podium beside fastai, Albumentations and plain torchvision loops, on a GPU if there is one.
# DATA holds the data sets. Arguments go to the benchmark: --rows ships, --weights none, --help.
EXTRA=bench
source "$(dirname "$0")/env.sh"
DATA=${DATA:-datasets}
need_data <<'END'
It holds ships/, scenes/, rivers/ and cats/, each laid out as its own script asks.
A GPU's rows need only the ships.
END
PYTHONPATH=$ROOT "$PYTHON" -P -m tests.benchmarks "$DATA" "$@"
