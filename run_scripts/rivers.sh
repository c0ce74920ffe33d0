#!/usr/bin/env bash
# The rivers report: a small CNN with one logit, once with early stopping and once without.
# Set DATA, OUT, NPROC, ARCHS, WEIGHTS, LR, EPOCHS or SIZE to change it; arguments are passed on.
# BANDS picks from wider files: 3,2,1,7 is R, G, B and infrared in EuroSAT's 13 bands.
# RUNS=early or RUNS=full makes only that run.
source "$(dirname "$0")/env.sh"
DATA=${DATA:-datasets/rivers}
OUT=${OUT:-runs/rivers-report}
need_data <<'END'
Get EuroSAT (github.com/phelber/EuroSAT), as RGB or with all bands, and lay out two classes as
  train/Forest   train/River   val/Forest   val/River   (val/ is the test set: 301 a class)
END

# The report validates on 301 images a class. A smaller set gives up a tenth instead.
recipe=(--data "$DATA" --val-share 0.1)
[ -d "$DATA/val" ] && recipe+=(--test-data "$DATA/val")
if [ "$(find -L "$DATA" -type f | wc -l)" -ge 3000 ]; then
  recipe+=(--val-per-class 301 --top-up 2699)  # with validation, 3000 a class
fi
recipe+=(
  ${BANDS:+--bands "$BANDS"} --image-size "${SIZE:-64}" --mean 0 --std 1 --augment none
  --sampler top-up --loss bce --optimizer adamw --lr "${LR:-0.01}" --batch-size 64
  --schedule plateau --plateau-epochs 7 --lr-factor 0.1 --min-lr 1e-10
  --epochs "${EPOCHS:-200}" --best-by loss --score-train --weights "${WEIGHTS:-default}"
)

rows=("Run|Split|Loss|Accuracy|The report")
add_rows() {  # RUN, then the report's accuracy on train, validation and test
  local run=$1 split
  for split in train val test; do
    shift
    rows+=("$run|$split|$OUT/$run/summary.json@$split/loss|$OUT/$run/summary.json@$split/accuracy|$1")
  done
}
for arch in ${ARCHS:-rivers_cnn}; do
  for run in ${RUNS:-early full}; do
    case $run in
      early) stopping=(--patience 15) reported=(99.59% 99.67% 98.67%) ;;
      full) stopping=() reported=(99.80% 99.67% 99.67%) ;;
      *) echo "RUNS takes early and full, not $run" >&2 && exit 1 ;;
    esac
    launch train "$arch-$run" --arch "$arch" "${recipe[@]}" ${stopping[@]+"${stopping[@]}"} "$@"
    add_rows "$arch-$run" "${reported[@]}"
  done
done
table "${rows[@]}" | tee "$OUT/table.md"
echo "The figures (labels per split, loss and accuracy) are in each run's report.html."
