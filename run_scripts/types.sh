#!/usr/bin/env bash
# Checks the source's types. mypy takes a package's name from its folder, so it gets a link.
EXTRA=test
source "$(dirname "$0")/env.sh"
links=$(mktemp -d)
trap 'rm -r "$links"' EXIT
ln -s "$ROOT" "$links/podium"
cd "$links"
"$PYTHON" -m mypy --config-file "$ROOT/pyproject.toml" --cache-dir "$ROOT/.mypy_cache" "$@"
