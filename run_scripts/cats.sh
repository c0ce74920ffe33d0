#!/usr/bin/env bash
# The CatNet report: a balanced period, two on hard negatives, and then the box regressor.
# Set DATA, OUT, NPROC, ARCHS, WEIGHTS, LR, EPOCHS or SIZE to change it; arguments are passed on.
# --catnet-recipe report undoes our changes to mining and regression; --augment-crops augments.
source "$(dirname "$0")/env.sh"
DATA=${DATA:-datasets/VOCdevkit}
OUT=${OUT:-runs/cats-report}
need_data <<'END'
Get PASCAL VOC 2012's training and validation data (VOCtrainval_11-May-2012.tar), and unpack it as
  VOC2012/JPEGImages   VOC2012/Annotations   VOC2012/ImageSets/Main/{train,val}.txt
END

catnet=(
  --image-size "${SIZE:-128}" --search thorough --proposals 2000 --batch-size 128
  --lr "${LR:-1e-4}" --epochs "${EPOCHS:-15}" --mining-rounds 2 --box-epochs 60
  --scored-images 100
)
# Any other name, such as dinov2_small, is a trunk for the report's future work.
shared_trunk=(${SIZE:+--image-size "$SIZE"} ${LR:+--lr "$LR"} ${EPOCHS:+--epochs "$EPOCHS"})

for arch in ${ARCHS:-catnet}; do
  common=(--data "$DATA" --classes cat --arch "$arch")
  summary=$OUT/$arch/summary.json
  rows=("$arch|Value" "AP50 on test|$summary@test/ap50" "AP50, 11-point|$summary@test/ap50_11_point")
  if [ "$arch" = catnet ]; then
    launch train-detector "$arch" "${common[@]}" "${catnet[@]}" "$@"
    for stage in balanced "mining 1" "mining 2"; do
      rows+=("false positive crops after $stage|$summary@stages/$stage/val_false_positives")
      rows+=("missed cat crops after $stage|$summary@stages/$stage/val_misses")
      rate=$summary@stages/$stage/val_fpr_at_80_recall
      rows+=("false positive rate at 80% recall after $stage|$rate")
    done
    rows+=("IoU before regression|$summary@stages/boxes/val_iou_before")
    rows+=("IoU after regression|$summary@stages/boxes/val_iou_after")
  else
    launch train-detector "$arch" "${common[@]}" --weights "${WEIGHTS:-default}" \
      ${shared_trunk[@]+"${shared_trunk[@]}"} "$@"
  fi
  table "${rows[@]}" | tee "$OUT/$arch.md"
done
