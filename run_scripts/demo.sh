#!/usr/bin/env bash
# Sets up .venv if need be, and fine-tunes the default model on the embedded digits.
source "$(dirname "$0")/env.sh"
podium train "$@"
