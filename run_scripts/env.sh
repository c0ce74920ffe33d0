# Sourced by every script: finds or makes the Python environment, and defines `podium`.
#   PYTHON  an interpreter that has the dependencies (default: .venv, made when needed)
#   NPROC   processes to train on, one for each GPU (default: 1)
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if [ -z "${PYTHON:-}" ]; then
  PYTHON=$ROOT/.venv/bin/python
  installed=$ROOT/.venv/installed-${EXTRA:-base}
  if ! cmp -s "$ROOT/pyproject.toml" "$installed"; then
    echo "installing the dependencies into $ROOT/.venv"
    # pyenv finds this version only from inside the checkout.
    [ -x "$ROOT/.venv/bin/pip" ] || (cd "$ROOT" && "python$(< .python-version)" -m venv .venv)
    "$PYTHON" -m pip install --quiet "$ROOT${EXTRA:+[$EXTRA]}"
    "$PYTHON" -m pip uninstall --quiet --yes podium-vision  # The scripts run the checkout.
    cp "$ROOT/pyproject.toml" "$installed"
  fi
fi

podium() { "$PYTHON" "$ROOT/main.py" "$@"; }

# launch COMMAND RUN [OPTION ...]: train into $OUT/RUN, or go on from where that run stopped.
launch() {
  local start=("$PYTHON")
  [ "${NPROC:-1}" = 1 ] || start+=(-m torch.distributed.run --standalone "--nproc_per_node=$NPROC")
  local command=$1 run=$2 options=()
  shift 2
  while [ $# -gt 0 ]; do  # Podium refuses data that is named twice, so only the last is passed on.
    if [[ $1 =~ ^--(data|val-data|test-data|extra-data|label-column)$ && " ${*:2}" == *" $1"[\ =]* ]]; then
      shift
    else
      options+=("$1")
    fi
    shift
  done
  echo "== $run"
  "${start[@]}" "$ROOT/main.py" "$command" --output-dir "$OUT/$run" --resume "${options[@]}"
}

# need_data <<< ADVICE: stop with the advice unless $DATA exists.
need_data() {
  [ -e "$DATA" ] && return
  { echo "There is no data at $DATA. Put it there, or set DATA."; cat; } >&2
  exit 1
}

# torchvision_weights ARCH: the reports used torchvision's first release, where it has the network.
torchvision_weights() {
  case $1 in
    pnasnet* | nasnet* | inception_resnet* | efficientnet_b3 | dinov2* | *_cnn) echo default ;;
    *) echo IMAGENET1K_V1 ;;
  esac
}

# table ROW ...: print scores from JSON files as a Markdown table. See run_scripts/score_table.py.
table() { "$PYTHON" "$ROOT/run_scripts/score_table.py" "$@"; }
