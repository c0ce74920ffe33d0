"""The time to a good model: on ships beside fastai, and on rivers."""

from tests.benchmarks.harness import module, report
from tests.helpers import read_json

SAME_BACKBONE = (
    "--arch resnet18 --image-size 128x192 --resize-from 0.6 --freeze 2 --epochs 2 --lr 3e-3"
)
RIVERS = "--arch resnet18 --image-size 64 --freeze 3 --augment none --epochs 1 --batch-size 64"


def ships(bench):
    """Every side keeps its last epoch, so the held-out images choose nothing."""
    assert bench.weights == "default", "these rows are for pretrained weights"
    train, held = bench.ships("train"), bench.ships("held")
    peer = module("peers.fastai_ships", train, held, bench.device)
    theirs = f"fastai: F1 {peer.said('score'):.3f}, {peer.seconds:.0f} s"
    for name, flags in (("resnet18", SAME_BACKBONE), ("defaults", "")):
        data = "--data", train, "--val-data", held, "--best-by", "last"
        run, ours = bench.train(name, *data, *flags.split())
        score = read_json(run / "summary.json")["val"]["f1"]
        row = f"F1 {score:.3f}, {ours.seconds:.0f} s"
        report(f"ships, {name}", row, theirs, peer.seconds / ours.seconds)


def rivers(bench):
    data = "--data", bench.datasets / "rivers/train", "--test-data", bench.datasets / "rivers/val"
    run, ours = bench.train("rivers", *data, *RIVERS.split())
    score = read_json(run / "summary.json")["test"]["accuracy"]
    report("rivers", f"{score:.2%} on test, {ours.seconds:.0f} s", "")
