#!/usr/bin/env bash
# The scenes report's ladder, rung by rung, and then its ensemble and TTA.
# Set DATA, OUT, NPROC, ARCHS, WEIGHTS, LR, EPOCHS or SIZE to change it; arguments are passed on.
# HEAD_EPOCHS is how long the head trains alone before the other layers join it.
source "$(dirname "$0")/env.sh"
DATA=${DATA:-datasets/scenes}
OUT=${OUT:-runs/scenes-report}
# The first climbs three rungs, the second two more, and the others form the ensemble.
# With fewer than two others, the last runs of the first and the second join it.
read -ra archs <<< "${ARCHS:-resnet34 resnet50 resnet152 densenet161 resnext101_64x4d nasnetalarge}"
small=${archs[0]}
medium=${archs[1]:-$small}
epochs=${EPOCHS:-14}  # Restarts after 2 and 6 epochs make 14 the end of a period.
need_data <<'END'
Get "Intel Image Classification" from Kaggle, and lay it out as
  seg_train/<class>/*.jpg   seg_test/<class>/*.jpg   (doubled folders are fine)
END

extra=("$@")
rung() {  # NAME ARCH [OPTION ...]
  launch train "$1" --data "$DATA" --val-share 0.2 --best-by accuracy \
    --arch "$2" --weights "${WEIGHTS:-$(torchvision_weights "$2")}" --head concat \
    --image-size "${SIZE:-224}" --batch-size 32 --augment none \
    --optimizer rmsprop --weight-decay 0 --lr "${LR:-5e-4}" --head-lr 1e-3 \
    --head-epochs "${HEAD_EPOCHS:-3}" --epochs "$epochs" --freeze 0 --layer-rates 0.01,0.1,1 \
    --schedule exponential --period 2 --lr-factor 0.7 "${@:3}" ${extra[@]+"${extra[@]}"}
}
augmentation=(--flip 0.5 --rotate 25 --reflect --distort 0.2 --noise 0.4 --blur 0.3 --tone 0.3 --hsv 0.3)
cutout=("${augmentation[@]}" --augment-head --cutout 0.5 --cutout-holes 20 --cutout-size 16)
restarts=("${cutout[@]}" --schedule restarts --period 2 --period-growth 2 --lr-factor 0.97)

rung head "$small" --head-epochs "$epochs" --epochs 0
rung layers "$small"
rung augmentation "$small" "${augmentation[@]}" --augment-head
rung cutout "$medium" "${cutout[@]}"
rung "restarts-$medium" "$medium" "${restarts[@]}"
members=() blended=${archs[*]:2}
if [ "${#archs[@]}" -lt 4 ]; then
  members=("$OUT/augmentation" "$OUT/restarts-$medium") blended=${archs[*]}
fi
for arch in "${archs[@]:2}"; do
  rung "restarts-$arch" "$arch" "${restarts[@]}"
  members+=("$OUT/restarts-$arch")
done
for split in val test; do
  podium compare "${members[@]}" --split $split --tta 5 --output "$OUT/ensemble-$split.json"
done

scores() { echo "$OUT/$1/summary.json@val/accuracy|$OUT/$1/summary.json@test/accuracy"; }
blends() { echo "$OUT/ensemble-val.json@table/$1/accuracy|$OUT/ensemble-test.json@table/$1/accuracy"; }
table "Rung|Network|Validation|Test|The report" \
  "head only|$small|$(scores head)|90%" \
  "all layers|$small|$(scores layers)|92.6% (validation)" \
  "augmentation|$small|$(scores augmentation)|94%" \
  "cutout|$medium|$(scores cutout)|95.3%" \
  "restarts|$medium|$(scores "restarts-$medium")|95.7% (validation)" \
  ${archs[2]:+"another network|${archs[2]}|$(scores "restarts-${archs[2]}")|96.21%"} \
  "ensemble|$blended|$(blends "mean of logits")|96.71%" \
  "TTA|$blended|$(blends "mean of logits + TTA")|96.84%" | tee "$OUT/table.md"
