#!/usr/bin/env bash
# The ships report: four backbones under an MLP head, each refitted, and their ensemble.
# Set DATA, OUT, NPROC, ARCHS, WEIGHTS, LR, EPOCHS or SIZE to change it; arguments are passed on.
source "$(dirname "$0")/env.sh"
DATA=${DATA:-datasets/ships}
OUT=${OUT:-runs/ships-report}
ARCHS=${ARCHS:-resnet152 pnasnet5large resnext101_32x8d efficientnet_b3}
need_data <<'END'
Get "Game of Deep Learning: Ship datasets" from Analytics Vidhya or Kaggle, and lay it out as
  train/train.csv   train/images/*.jpg   test*.csv   sample_submission*.csv
END
test=("$DATA"/test*.csv)
sample=("$DATA"/sample_submission*.csv)
ls "$DATA/train/train.csv" "${test[0]}" "${sample[0]}" > /dev/null  # Fail now, not after training.

recipe=(
  --data "$DATA/train/train.csv" --val-share 0.12
  --head mlp --freeze 0 --layer-rates 1 --image-size "${SIZE:-331}" --mean 0.5 --std 0.5
  --augment none --flip 0.5 --brightness 0.1 --contrast 0.1 --saturation 0.1 --hue 0.1
  --rotate 15 --shift 0.3 --scale 0.5,1.5
  --optimizer adam --weight-decay 1e-4 --batch-size 32 --sampler curriculum
  --schedule stepped --lr "${LR:-1.2e-4}" --epochs "${EPOCHS:-80}" --patience 10
  --head-epochs 0 --refit-epochs 3
)

runs=()
for arch in $ARCHS; do
  launch train "$arch" --arch "$arch" --weights "${WEIGHTS:-$(torchvision_weights "$arch")}" \
    "${recipe[@]}" "$@"
  runs+=("$OUT/$arch")
done

podium compare "${runs[@]}" --output "$OUT/comparison.json"
podium predict "${runs[@]}" --data "${test[0]}" --like "${sample[0]}" --output "$OUT/submission.csv"
