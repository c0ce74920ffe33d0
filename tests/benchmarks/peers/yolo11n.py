"""Ultralytics' YOLO11n from random weights, offline. Writes its boxes for a list of images.

python -m tests.benchmarks.peers.yolo11n FOLDER MINUTES SIDE
FOLDER holds data.yaml and test.txt, and gets boxes.json: the seconds, epochs and boxes of its best
weights after a quarter, a half and all of the time.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import matplotlib
import torch

if __name__ == "__main__":
    started, threads = time.perf_counter(), torch.get_num_threads()
    folder, minutes, side = Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(folder))
    from ultralytics import YOLO, settings, utils

    settings.update(sync=False, tensorboard=False)
    font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    shutil.copy(font, utils.USER_CONFIG_DIR / "Arial.ttf")  # which it would try to download
    model = YOLO("yolo11n.yaml")
    # It would leave a core idle.
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(threads))
    kept = []

    def keep(trainer):
        weights = shutil.copy(trainer.best, folder / f"{len(kept)}.pt")
        kept.append((time.perf_counter() - started, trainer.epoch + 1, weights))

    def keep_if_due(trainer):
        if len(kept) < 2 and time.perf_counter() - started > (len(kept) + 1) * minutes * 15:
            keep(trainer)

    model.add_callback("on_model_save", keep_if_due)
    model.add_callback("on_train_end", keep)
    # Its defaults are for hundreds of epochs. These take a step every 8 images, and not every 64.
    model.train(
        data=folder / "data.yaml",
        time=minutes / 60,
        imgsz=side,
        batch=8,
        nbs=8,
        optimizer="AdamW",
        lr0=2e-3,
        warmup_bias_lr=0,
        flipud=0.5,
        close_mosaic=3,
        amp=False,  # It refuses bf16 on a CPU.
        cache="ram",
        pretrained=False,
        plots=False,
        device="cpu",
        project=folder / "runs",
    )
    paths, results = (folder / "test.txt").read_text().splitlines(), []
    for seconds, epochs, weights in kept:
        model = YOLO(weights)
        found = (model.predict(path, conf=0.001, imgsz=side, verbose=False)[0] for path in paths)
        results.append((seconds, epochs, [each.boxes.data.tolist() for each in found]))
    (folder / "boxes.json").write_text(json.dumps(results))
