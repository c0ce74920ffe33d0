#!/usr/bin/env bash
# Sets up .venv if need be, and runs the tests. Arguments go to pytest: `-m gpu`, a file, ...
EXTRA=test
source "$(dirname "$0")/env.sh"
cd "$ROOT"
[ $# = 0 ] || exec "$PYTHON" -m pytest "$@"

# Each test uses one thread, so the whole suite runs as two halves side by side.
half=(tests/test_{resume,scripts,distributed,wheel}.py)
log=$(mktemp)
"$PYTHON" -m pytest -p no:cacheprovider "${half[@]}" > "$log" 2>&1 &
other=$!
trap 'kill "$other" 2> /dev/null || true; rm "$log"' EXIT
status=0
"$PYTHON" -m pytest "${half[@]/#/--ignore=}" || status=$?
wait "$other" || status=$?
cat "$log"
exit "$status"
