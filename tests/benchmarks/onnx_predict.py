"""An exported file on a table's photos, with only ONNX Runtime and Pillow. Prints the accuracy.

python -m tests.benchmarks.onnx_predict MODEL.onnx TABLE.csv
"""

import csv
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

if __name__ == "__main__":
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # A file for each core keeps them all busy.
    session = onnxruntime.InferenceSession(sys.argv[1], options)
    facts = json.loads(session.get_modelmeta().custom_metadata_map["podium.json"])

    def is_right(row):
        image = Image.open(row["image"]).convert("RGB").resize(facts["size"][::-1], Image.BILINEAR)
        pixels = np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255
        return facts["classes"][session.run(None, {"images": pixels})[0].argmax()] == row["label"]

    with Path(sys.argv[2]).open() as file, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        print(f"accuracy {np.mean(list(pool.map(is_right, csv.DictReader(file))))}")
