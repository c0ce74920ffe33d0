#!/usr/bin/env bash
# Checks a machine's GPUs: the tests that need one, then a short benchmark. It draws its own data
# and starts from random weights, so it downloads nothing but the dependencies.
EXTRA=test
source "$(dirname "$0")/env.sh"
cd "$ROOT"
# The tests would all be skipped without a usable card, so stop here and say why.
"$PYTHON" -c 'import sys, main, podium.utils.devices as devices
sys.tracebacklimit = 0
devices.find_device("cuda")'
status=0
"$PYTHON" -m pytest -m gpu --continue-on-collection-errors --durations 5 "$@" || status=$?
"$PYTHON" -m tests.benchmarks --rows quick --device cuda --weights none
echo "took $SECONDS s"
exit $status
