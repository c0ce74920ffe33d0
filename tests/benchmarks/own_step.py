"""Our training step on one ready-made batch: the rate that `train` would have with no data path.

python -m tests.benchmarks.own_step ARCH SIZE BATCH_SIZE DEVICE
"""

import sys
import time

import torch
import torch.nn.functional as F

from models.build import ModelOptions, build_model
from utils.distributed import DeviceOptions, open_runtime
from utils.optim import OptimOptions, Updater

STEPS = {"cpu": 10, "cuda": 100}


def step_rate(arch, size, batch_size, runtime):
    model = build_model(ModelOptions(arch, "none"), 5).place(runtime.device)
    updater = Updater(model, dict.fromkeys(model.groups, 1e-4), OptimOptions(), runtime)
    images = torch.rand(batch_size, 3, size, size, device=runtime.device)
    targets = torch.randint(5, (batch_size,), device=runtime.device)
    for steps in (3, STEPS[runtime.device.type]):  # The first few warm up.
        started = time.perf_counter()
        for _ in range(steps):
            updater.begin(1, 0)
            with runtime.autocast():
                outputs = model(images)
            updater.backward(loss := F.cross_entropy(outputs.float(), targets))
            updater.step()
        loss.item()  # waits for a GPU
    return steps * batch_size / (time.perf_counter() - started)


if __name__ == "__main__":
    arch, size, batch_size, device = sys.argv[1:]
    with open_runtime(DeviceOptions(device)) as runtime:
        print(f"rate {step_rate(arch, int(size), int(batch_size), runtime)}")
