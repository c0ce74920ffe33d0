"""NASNet-A-Large (Zoph et al. 2017, arXiv:1707.07012) and PNASNet-5-Large (Liu et al. 2017,
arXiv:1712.00559). They differ only in their cells' tables, widths and depths.
"""

import re
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from .base import Backbone, State, chain, pooled, rename
from .separable import Halve, Pointwise, batch_norm, pool, projection, separable

OLD, NEW = 0, 1  # a cell's two inputs; its blocks' results follow as states 2 to 6
STEM_WIDTH = 96


@dataclass(frozen=True)
class Wiring:
    blocks: list[tuple[str, int, str, int]]  # each adds two operations, each on one state
    outputs: list[int]  # the states that are concatenated


PNASNET = Wiring(
    [
        ("sep5", OLD, "max", OLD),
        ("sep7", NEW, "max", NEW),
        ("sep5", NEW, "sep3", NEW),
        ("sep3", 4, "max", NEW),
        ("sep3", OLD, "same", NEW),
    ],
    outputs=[2, 3, 4, 5, 6],
)
NASNET_NORMAL = Wiring(
    [
        ("sep5", NEW, "sep3", OLD),
        ("sep5", OLD, "sep3", OLD),
        ("avg", NEW, "same", OLD),
        ("avg", OLD, "avg", OLD),
        ("sep3", NEW, "same", NEW),
    ],
    outputs=[OLD, 2, 3, 4, 5, 6],
)
NASNET_REDUCTION = Wiring(
    [
        ("sep5", NEW, "sep7", OLD),
        ("max", NEW, "sep7", OLD),
        ("avg", NEW, "sep5", OLD),
        ("same", 3, "avg", 2),
        ("sep3", 2, "max", NEW),
    ],
    outputs=[3, 4, 5, 6],
)


def opening(kind: str, stride: int) -> str:
    """An operation's first step, which has no weights: relu, max, avg or same."""
    return "relu" if kind.startswith("sep") or (kind == "same" and stride > 1) else kind


def operation(kind: str, inputs: int, width: int, stride: int) -> nn.Module:
    """The layers that follow the operation's `opening`."""
    if kind.startswith("sep"):
        return separable(inputs, width, int(kind[-1]), stride)
    if kind == "same" and stride > 1:
        return chain(conv=Pointwise(inputs, width, stride), bn=batch_norm(width))
    if inputs == width:
        return nn.Identity()
    return chain(conv=Pointwise(inputs, width), bn=batch_norm(width))


class Cell(nn.Module):
    """`old` brings the older input to this cell's width and size; the first cell has none."""

    def __init__(
        self, wiring: Wiring, old: nn.Module | None, inputs: int, width: int, stride: int
    ) -> None:
        super().__init__()
        self.wiring, self.stride = wiring, stride
        self.old = old or nn.Identity()
        self.new = projection(inputs, width)

        def branch(kind: str, state: int) -> nn.Module:
            channels = inputs if state == OLD and old is None else width
            return operation(kind, channels, width, stride if state in (OLD, NEW) else 1)

        self.left = nn.ModuleList(branch(*block[:2]) for block in wiring.blocks)
        self.right = nn.ModuleList(branch(*block[2:]) for block in wiring.blocks)

    def forward(self, old: Tensor, new: Tensor) -> Tensor:
        states = [self.old(old), self.new(new)]
        # Each state's ReLU and pools are computed once, and so saved for backward once.
        opened: dict[tuple[str, int], Tensor] = {}

        def start(kind: str, state: int) -> Tensor:
            stride = self.stride if state in (OLD, NEW) else 1
            step, x = opening(kind, stride), states[state]
            if step == "same":
                return x
            if (step, state) not in opened:
                opened[step, state] = x.relu() if step == "relu" else pool(x, step, stride)
            return opened[step, state]

        for block, left, right in zip(self.wiring.blocks, self.left, self.right, strict=True):
            states.append(left(start(*block[:2])) + right(start(*block[2:])))
        return torch.cat([states[i] for i in self.wiring.outputs], dim=1)


class Cells(nn.ModuleList):
    """Cells in a row. Between groups, the two states travel concatenated on channels."""

    def __init__(self, split: int, last: bool) -> None:
        super().__init__()
        self.split = split  # the older state's channels; 0 in the stem, which has one input
        self.last = last
        self.skip = False  # whether the first cell hands its older input on to the second

    def forward(self, x: Tensor) -> Tensor:
        old, new = (x[:, : self.split], x[:, self.split :]) if self.split else (x, x)
        for i, cell in enumerate(self):
            old, new = old if self.skip and i == 0 else new, cell(old, new)
        return new if self.last else torch.cat([old, new], dim=1)


def network(
    normal: Wiring, reduction: Wiring, width: int, depths: tuple[int, int, int], skip: bool
) -> Backbone:
    """`depths` counts the normal cells at each size; `width` doubles at each reduction."""
    # Each group ends after a normal cell, where both states have one size. (width, stride):
    plan = {
        "stem": [(width // 4, 2), (width // 2, 2), (width, 1)],
        "stage1": [(width, 1)] * (depths[0] - 1),
        "stage2": [(2 * width, 2)] + [(2 * width, 1)] * depths[1],
        "stage3": [(4 * width, 2)] + [(4 * width, 1)] * depths[2],
    }
    rows: dict[str, Cells] = {}
    old, new, reduced = 0, STEM_WIDTH, False
    for name, cells in plan.items():
        row = rows[name] = Cells(split=old, last=name == "stage3")
        row.skip = skip and name in ("stage2", "stage3")
        for channels, stride in cells:
            wiring = normal if stride == 1 else reduction
            adapter = (Halve if reduced else projection)(old, channels) if old else None
            row.append(Cell(wiring, adapter, new, channels, stride))
            old = old if row.skip and stride == 2 else new
            new, reduced = channels * len(wiring.outputs), stride == 2

    groups: dict[str, nn.Module] = {name: chain(cells=row) for name, row in rows.items()}
    conv = nn.Conv2d(3, STEM_WIDTH, 3, stride=2, bias=False)
    groups["stem"] = chain(conv=conv, bn=batch_norm(STEM_WIDTH), cells=rows["stem"])
    groups["stage3"].add_module("relu", nn.ReLU())

    # The published files number the cells in running order. NASNet's count reduction cells apart.
    prefixes = ("cell_stem", "reduction_cell", "cell")
    places: dict[str, list[str]] = {prefix: [] for prefix in prefixes}
    for name, cells in plan.items():
        for i, (_, stride) in enumerate(cells):
            apart = "cell_stem" if name == "stem" else "reduction_cell" if skip else "cell"
            places[apart if stride == 2 else "cell"].append(f"{name}.cells.{i}")
    names = {f"{kind}_{i}": place for kind in places for i, place in enumerate(places[kind])}
    return replace(pooled(groups, nn.Linear(new, 1000)), convert=lambda s: convert(s, names))


def convert(state: State, cell_names: dict[str, str]) -> State:
    def cell(match: re.Match[str]) -> str:
        return cell_names.get(match[0], match[0])

    return rename(
        state,
        {
            r"^\w+": cell,
            r"^conv_?0": "stem",
            r"^last_linear": "top.fc",
            r"comb_iter_(\d)_(left|right)": r"\2.\1",
            r"separable_(\d)\.(\w+)_conv2d": r"\2\1",
            r"bn_sep_": "bn",
            r"conv_1x1": "new",
            r"(conv_prev_1x1\.)?path_1\.conv": "old.even",
            r"(conv_prev_1x1\.)?path_2\.conv": "old.odd",
            r"(conv_prev_1x1\.)?final_path_bn": "old.bn",
            r"conv_prev_1x1": "old",
        },
    )


def pnasnet5large() -> Backbone:
    return network(PNASNET, PNASNET, width=216, depths=(4, 3, 3), skip=False)


def nasnetalarge() -> Backbone:
    return network(NASNET_NORMAL, NASNET_REDUCTION, width=168, depths=(6, 6, 6), skip=True)
