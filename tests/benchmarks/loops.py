"""`train`, `predict` and the 8-bit export beside a plain loop over the same layers and weights."""

import json
from statistics import median

import torch
from torch import nn

from podium.models.backbones.linear import TokenLinear
from podium.models.build import ModelOptions, build_model
from tests.benchmarks.harness import module, report
from tests.helpers import read_csv, read_json, weights

SHIPS_AUGMENTATION = (
    "--augment none --flip 0.5 --brightness 0.1 --contrast 0.1 --saturation 0.1 --hue 0.1 "
    "--rotate 15 --shift 0.3 --scale 0.5,1.5"
)
BATCH_SIZE, PREDICTED, SCORED = 32, 1500, 200
# The rate is the last epoch's: the first pays for fresh memory, and on a GPU for cuDNN's search.
PLANS = {
    "cpu": {
        "archs": "resnet50 efficientnet_b3",
        "size": 160,
        "images": 640,
        "epochs": 2,
        "tta": 1,
    },
    "cuda": {
        "archs": "resnet50 efficientnet_b3 pnasnet5large",
        "size": 331,
        "images": 4000,
        "epochs": 3,
        "tta": 5,
    },
}
QUICK = {"size": 331, "images": 1280, "epochs": 3, "tta": 5}


def plain_loop(bench, run, trained, **job):
    """The run's network as plain layers, with its first or its trained weights."""
    config = read_json(run / "config.json")
    arch, head = config["options"]["arch"], config["options"]["head"]
    options = ModelOptions(arch, "none" if trained else bench.weights, head)
    network = build_model(options, config["outputs"])
    if trained:
        network.load_state_dict(weights(run))
    for name, layer in list(network.named_modules()):
        if isinstance(layer, TokenLinear):
            layer.__class__ = nn.Linear
            network.set_submodule(name, nn.Sequential(layer, *[nn.GELU()] * layer.gelu))
    job = {"views": 1} | job
    job |= {name: config["options"][name] for name in ("lr", "epochs", "batch_size")}
    job |= {"size": config["size"], "classes": config["classes"], "device": bench.device}
    job["amp"] = config["amp"]  # The peer gets the precision that Podium ran in.
    job["statistics"] = network.mean.flatten().tolist(), network.std.flatten().tolist()
    torch.save(job | {"model": nn.Sequential(*network.groups.values())}, bench.scratch / "job.pt")
    return module("peers.plain_loop", bench.scratch / "job.pt")


def report_memory(measure, ours, peer):
    sizes = f"{ours.megabytes:.0f} MB", f"{peer.megabytes:.0f} MB"
    if ours.megabytes:  # Some sandboxes' kernels do not tell.
        report(f"{measure}, peak host memory", *sizes, peer.megabytes / ours.megabytes)


def epoch_rates(run):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["images_per_second"] for line in lines]


def compare_own_step(bench, arch, plan, *flags):
    name = " ".join([arch, *flags])
    run = bench.scratch / f"{name} own step"
    module(
        "own_step",
        *("--data", bench.ships("train", plan["images"] // 5), "--val-share", 0, "--arch", arch),
        *("--image-size", plan["size"], "--epochs", 9, "--batch-size", BATCH_SIZE),
        *("--weights", bench.weights, "--device", bench.device, "--output-dir", run),
        *SHIPS_AUGMENTATION.split(),
        *flags,
    )
    files, ready = (median(epoch_rates(run)[first::2]) for first in (1, 2))
    report(
        f"train {name}, own step", f"{files:.1f} images/s", f"{ready:.1f} images/s", files / ready
    )


def compare_training(bench, arch, plan):
    train, held = bench.ships("train", plan["images"]), bench.ships("held", SCORED)
    run, ours = bench.train(
        arch,
        *("--data", train, "--val-data", held, "--arch", arch, "--best-by", "last"),
        *("--image-size", plan["size"], "--epochs", plan["epochs"], "--batch-size", BATCH_SIZE),
        *SHIPS_AUGMENTATION.split(),
    )
    rate = epoch_rates(run)[-1]
    peer = plain_loop(bench, run, False, train=str(train), held=str(held))

    def cell(rate, side):
        return f"{rate:.1f} images/s, accuracy {side.said('accuracy'):.3f}, {side.seconds:.0f} s"

    theirs = peer.said("rate")
    report(f"train {arch}", cell(rate, ours), cell(theirs, peer), rate / theirs)
    report_memory(f"train {arch}", ours, peer)
    return run


def compare_prediction(bench, run, table, views=1):
    output = bench.scratch / "predictions.csv"
    peer = plain_loop(bench, run, True, held=str(table), views=views)
    sides = {
        "predict": bench.podium("predict", run, "--data", table, "--output", output, "--tta", views)
    }
    if bench.device == "cpu":
        try:
            bench.podium("export", run, "--int8")
            sides["int8"] = module("onnx_predict", run / "model-int8.onnx", table)
        except RuntimeError as error:
            report(f"int8 {run.name}", str(error).splitlines()[-1], "")

    def cell(side):
        return f"{side.seconds:.1f} s, accuracy {side.said('accuracy'):.4f}"

    for name, ours in sides.items():
        measure = f"{name} {run.name}, {len(read_csv(table))} files"
        report(measure, cell(ours), cell(peer), peer.seconds / ours.seconds)
    report_memory(f"predict {run.name}", sides["predict"], peer)


def loops(bench):
    plan = PLANS[bench.device]
    for arch in plan["archs"].split():
        run = compare_training(bench, arch, plan)
        compare_own_step(bench, arch, plan)
        compare_prediction(bench, run, bench.ships("held", PREDICTED, plan["images"]), plan["tta"])
    for name in ("resnet18", "defaults"):  # well-trained runs, if the `ships` rows left them
        if (run := bench.scratch / name).exists():
            compare_prediction(bench, run, bench.ships("held"))


def quick(bench):
    """The GPU's targets in few processes. A plain loop cannot fit PNASNet on most cards."""
    run = compare_training(bench, "resnet50", QUICK)
    compare_prediction(bench, run, bench.ships("held", PREDICTED, QUICK["images"]), QUICK["tta"])
    for arch in ("resnet50", "pnasnet5large"):
        compare_own_step(bench, arch, QUICK)
    compare_own_step(bench, "resnet50", QUICK, "--cuda-graphs")
