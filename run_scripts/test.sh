#!/usr/bin/env bash
# Sets up .venv if need be, and runs the tests. Arguments go to pytest: `-m gpu`, a file, ...
EXTRA=test
source "$(dirname "$0")/env.sh"
cd "$ROOT"
"$PYTHON" -m pytest "$@"
