"""fastai's best three-epoch run that we know on the ships. Prints the final weighted F1.

python -m tests.benchmarks.peers.fastai_ships TRAIN.csv HELD_OUT.csv DEVICE
"""

import os
import sys

import pandas as pd
from fastai.vision import all as fastai

if __name__ == "__main__":
    fastai.set_seed(0)
    table = pd.concat(pd.read_csv(sys.argv[1 + held]).assign(held=held) for held in (False, True))
    loaders = fastai.ImageDataLoaders.from_df(
        table.reset_index(drop=True),
        path="/",
        valid_col="held",
        item_tfms=fastai.Resize((128, 192), method="squish"),
        batch_tfms=fastai.aug_transforms(),
        bs=64,
        device=fastai.torch.device(sys.argv[3]),
        num_workers=len(os.sched_getaffinity(0)),
    )
    learner = fastai.vision_learner(
        loaders, "resnet18.a1_in1k", metrics=fastai.F1Score(average="weighted")
    )
    learner.unfreeze()
    with learner.no_bar():
        learner.fit_one_cycle(3, 3e-3)
    print(f"score {learner.recorder.values[-1][-1]}")
