"""Run by the released code of format 1, to make the runs that are too large to keep as files.

python make_runs.py FOLDER NAME=COMMAND ...
Each command gives a finished run, its answers, and a run that was stopped within an epoch.
"""

import multiprocessing
import os
import sys

from utils.optim import Updater

import main
from utils.interrupts import interrupts

STOP_AFTER_STEPS = 3
step = Updater.step


def step_and_stop(updater):
    step(updater)
    interrupts.requested = updater.steps == STOP_AFTER_STEPS


multiprocessing.set_start_method("fork")  # the default of the Python that it was released for
os.chdir(sys.argv[1])
for name, command in (argument.split("=") for argument in sys.argv[2:]):
    words = command.split()
    Updater.step = step_and_stop
    assert main.main([*words, "--output-dir", f"{name}/stopped"]) == 130
    Updater.step = step
    assert main.main([*words, "--output-dir", f"{name}/finished"]) == 0
    if words[0] == "train":
        use = f"predict {name}/finished --data photos --probabilities --output {name}/expected.csv"
    else:
        use = f"detect {name}/finished --data voc/JPEGImages --output-dir {name}/expected"
        use += " --no-pictures" + (" --threshold 0.005" if name == "regions" else "")
    assert main.main([*use.split(), "--device", "cpu"]) == 0
