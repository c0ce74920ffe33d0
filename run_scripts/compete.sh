#!/usr/bin/env bash
# From a labelled set to a checked submission:
#   DATA=train.csv TEST=test.csv SAMPLE=sample_submission.csv bash run_scripts/compete.sh
# Set OUT, NPROC, EFFORT, ARCHS, WEIGHTS, LR, EPOCHS, SIZE, FOLDS or TTA to change it; arguments are
# passed on to training. IMAGES is the images' folder, if they are not under the tables' own.
# METRIC is the contest's score, and TASK says what the labels are if the table does not show it.
# LABEL and GROUP name columns of DATA, and ID and ENCODING hold for every table.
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
tables=(${IMAGES:+--image-dir "$IMAGES"} ${ID:+--id-column "$ID"} ${ENCODING:+--encoding "$ENCODING"})
labelled=(--data "$DATA" ${LABEL:+--label-column "$LABEL"} ${GROUP:+--group-column "$GROUP"})
labelled+=(${TASK:+--task "$TASK"} ${METRIC:+--metric "$METRIC"} ${tables[@]+"${tables[@]}"})

[ -e "$OUT/inspect/report.html" ] ||
  podium inspect "${labelled[@]}" --output-dir "$OUT/inspect" --no-probe

runs=()
for arch in ${ARCHS:-dinov2_base}; do
  launch train "$arch" "${labelled[@]}" --arch "$arch" --effort "${EFFORT:-best}" \
    --weights "${WEIGHTS:-default}" ${FOLDS:+--folds "$FOLDS"} \
    ${EPOCHS:+--epochs "$EPOCHS"} ${LR:+--lr "$LR"} ${SIZE:+--image-size "$SIZE"} "$@"
  runs+=("$OUT/$arch")
done

podium compare "${runs[@]}" --tta "${TTA:-2}" --output "$OUT/blend.json"
podium predict "${runs[@]}" --blend "$OUT/blend.json" --data "$TEST" ${tables[@]+"${tables[@]}"} \
  ${SAMPLE:+--like "$SAMPLE"} --output "$OUT/submission.csv"
