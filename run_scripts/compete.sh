#!/usr/bin/env bash
# From a labelled set to a checked submission:
#   DATA=train.csv TEST=test.csv SAMPLE=sample_submission.csv bash run_scripts/compete.sh
# Set OUT, NPROC, ARCHS, WEIGHTS, LR, EPOCHS, SIZE, FOLDS or TTA to change it; arguments are
# passed on to training. IMAGES names the images' folder, if they are not under the tables'.
source "$(dirname "$0")/env.sh"
DATA=${DATA:-datasets/train.csv}
OUT=${OUT:-runs/compete}
need_data <<'END'
DATA is a label table or a folder of classes. TEST is the table of ids, or the folder, to label.
SAMPLE is the contest's sample submission, if it has one.
END
for file in "${TEST:?set TEST to the table of ids, or the folder, to label}" "${SAMPLE:-$TEST}"; do
  [ -e "$file" ] || { echo "$file does not exist" >&2; exit 1; }
done

[ -e "$OUT/inspect/report.html" ] ||
  podium inspect --data "$DATA" ${IMAGES:+--image-dir "$IMAGES"} --output-dir "$OUT/inspect" --no-probe

runs=()
for arch in ${ARCHS:-dinov2_small dinov2_base}; do
  launch train "$arch" --data "$DATA" ${IMAGES:+--image-dir "$IMAGES"} --arch "$arch" \
    --weights "${WEIGHTS:-default}" --folds "${FOLDS:-0}" \
    ${LR:+--lr "$LR"} ${EPOCHS:+--epochs "$EPOCHS"} ${SIZE:+--image-size "$SIZE"} "$@"
  runs+=("$OUT/$arch")
done

podium compare "${runs[@]}" --tta "${TTA:-2}" --output "$OUT/blend.json"
podium predict "${runs[@]}" --blend "$OUT/blend.json" --data "$TEST" ${IMAGES:+--image-dir "$IMAGES"} \
  ${SAMPLE:+--like "$SAMPLE"} --output "$OUT/submission.csv"
