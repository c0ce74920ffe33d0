"""Any of timm's networks, as `--arch timm:NAME`. No other file imports timm."""

import copy
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...utils.errors import UserError, require, some_of
from ...utils.options import Size
from .base import Backbone, Layout, State, chain
from .tracing import Part, closing_chain, trace

Net = Any  # a timm model, whose attributes differ by family
PREFIX = "timm:"
SMALL_SIDES, MULTIPLES = (32, 64, 96, 128), (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Cut:
    """How a network divides into groups. By default it does not: even its pooling stays inside."""

    features: int
    channels: int
    layout: Layout = "NC"
    prefix_tokens: int = 0
    pool: tuple[str, ...] = ()  # the children that `forward_head` calls
    groups: tuple[tuple[str, ...], ...] = ()  # the layers of each group after the stem


@dataclass(frozen=True)
class TimmNet:
    name: str
    config: Any  # timm's PretrainedCfg
    empty: Net  # has its state dict on the meta device
    min_size: int
    multiple: int
    fixed_size: bool
    cut: Cut

    def build(self) -> Backbone:
        # No file holds the buffers that timm computes, such as Swin's masks. So on the meta
        # device we copy `empty`, in which they are real.
        is_meta = torch.empty(0).is_meta
        net = copy.deepcopy(self.empty) if is_meta else create(self.name)
        return assemble(net, self.cut)


def published_config(name: str) -> Any:
    """timm's facts about NAME or NAME.TAG: input size, statistics and where the weights are."""
    try:
        import timm.models as models  # takes seconds, so only when needed
    except ImportError as error:
        raise UserError(f"--arch {PREFIX}{name} needs the timm extra: pip install timm") from error

    base, _, tag = name.partition(".")
    if base not in (known := models.list_models()):
        close = [k for k in known if base and base.lower() in k] or get_close_matches(base, known)
        hint = f"did you mean {some_of(close, 5)}?" if close else "see timm.list_models()"
        raise UserError(f"unknown --arch {PREFIX}{name}; {hint}")
    try:
        return models.get_pretrained_cfg(name) or models.PretrainedCfg()
    except RuntimeError as error:
        tags = [each.partition(".")[2] for each in models.list_pretrained(f"{base}.*")]
        raise UserError(
            f"--arch {PREFIX}{name}: no tag {tag}; {base} has {', '.join(tags) or 'none'}"
        ) from error


def create(name: str) -> Net:
    """With random weights and no classifier."""
    import timm

    family = timm.models.model_entrypoint(name.partition(".")[0]).__module__.rpartition(".")[2]
    # These can resample their position embeddings, and so take any number of patches.
    resamples = family in ("vision_transformer", "vision_transformer_hybrid", "deit", "eva")
    return timm.create_model(name, num_classes=0, dynamic_img_size=resamples or None)


@cache
def examine(name: str) -> TimmNet:
    """Run the network on a few small images, to find the sizes that it takes and where to cut."""
    config = published_config(name)
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),  # The run's own random numbers stay as they were.
    ):
        torch.default_generator.manual_seed(0)
        net = create(name)
        state = net.state_dict(keep_vars=True).values()
        empty = copy.deepcopy(net, {id(tensor): on_meta(tensor) for tensor in state})
        net.eval()
        limits = size_limits(net, config)
        side, multiple = limits or (config.input_size[-1], 0)
        require(
            limits or takes(net, (side, side)),
            f"--arch {PREFIX}{name} does not run on RGB images of {side} x {side}",
        )
        cut = find_cut(net, torch.randn(1, 3, *uneven_size(side, multiple)), side)
    return TimmNet(name, config, empty, side, multiple or 1, not limits, cut)


def on_meta(tensor: Tensor) -> Tensor:
    empty = torch.empty_like(tensor, device="meta")
    return nn.Parameter(empty) if isinstance(tensor, nn.Parameter) else empty


def takes(net: Net, size: Size) -> bool:
    try:
        net(torch.zeros(1, 3, *size))
    except Exception:  # an assertion, or any operation whose shapes do not fit
        return False
    return True


def uneven_size(side: int, multiple: int) -> Size:
    return side + multiple, side + 3 * multiple


def size_limits(net: Net, config: Any) -> tuple[int, int] | None:
    """The smallest side and the step between sides, or None if it takes only its own size."""
    sides, multiples = [*SMALL_SIDES, config.input_size[-1]], list(MULTIPLES)
    if getattr(net, "dynamic_img_size", False):
        sides = multiples = [net.patch_embed.feat_ratio()]
    elif config.fixed_input_size:
        return None
    if side := next((side for side in sides if takes(net, (side, side))), None):
        return next(((side, m) for m in multiples if takes(net, uneven_size(side, m))), None)
    return None


def find_cut(net: Net, images: Tensor, side: int) -> Cut:
    """The finest cut that holds each tensor once and gives timm's own output."""
    expected = net(images)
    whole = Cut(expected.shape[1], expected.shape[1])
    tensors = sorted(map(id, net.state_dict(keep_vars=True).values()))
    for cut in list(possible_cuts(net, images, side, whole)):
        with suppress(Exception):  # A part may need a layer that went to another.
            backbone = assemble(net, cut)
            parts = nn.Sequential(*backbone.groups.values(), backbone.pool).eval()
            held = sorted(map(id, parts.state_dict(keep_vars=True).values()))
            if held == tensors and (parts(images) - expected).norm() <= 1e-4 * expected.norm():
                return cut
    return whole


def possible_cuts(net: Net, images: Tensor, side: int, whole: Cut) -> Iterator[Cut]:
    """Into groups and pooling, and then into one group and pooling."""
    output, channels = net.forward_features(images), net.num_features
    if not isinstance(output, Tensor):  # several branches, as in CrossViT
        return
    cut = replace(whole, channels=channels)
    is_channels_last = getattr(net, "output_fmt", None) == "NHWC"
    if output.ndim == 4 and output.shape[1] == channels and not is_channels_last:
        cut = replace(cut, layout="NCHW")
    elif output.ndim == 4 and output.shape[3] == channels:
        cut = replace(cut, layout="NHWC")
    elif output.ndim == 3 and output.shape[2] == channels:
        if (prefix := getattr(net, "num_prefix_tokens", None)) is None:
            tokens = net.forward_features(torch.zeros(1, 3, side, side)).shape[1]
            prefix = tokens - math.isqrt(tokens) ** 2
        cut = replace(cut, layout="NLC", prefix_tokens=prefix)
    else:
        return
    calls, _ = trace(net, net.forward_head, output)
    cut = replace(cut, pool=tuple({call.path.partition(".")[0]: None for call in calls}))
    yield replace(cut, groups=group_layers(net, closing_chain(net, net.forward_features, images)))
    yield cut


def group_layers(net: Net, paths: list[str]) -> tuple[tuple[str, ...], ...]:
    """Divide a chain of layers as timm does for layer-wise lr decay. The stem's are left out."""
    from timm.models import group_parameters

    try:
        depths = group_parameters(net, net.group_matcher(coarse=True), reverse=True)
    except (AttributeError, AssertionError, NotImplementedError):  # it states no groups
        return ()
    groups: list[list[str]] = [[]]
    reached = 0
    for path in paths:
        own = [depth for key, depth in depths.items() if key.startswith(f"{path}.")]
        if own and min(own) > reached:
            groups.append([])
        groups[-1].append(path)
        reached = max([reached, *own])

    def matrices(group: list[str]) -> int:
        return sum(p.ndim > 1 for path in group for p in net.get_submodule(path).parameters())

    while len(groups) > 1 and matrices(groups[-1]) < 2:  # a closing norm or convolution
        groups[-2:] = [groups[-2] + groups[-1]]
    return tuple(map(tuple, groups[1:]))


def assemble(net: Net, cut: Cut) -> Backbone:
    from timm.models import VisionTransformer

    moved = [path for group in cut.groups for path in group]
    pool: nn.Module
    if cut.layout == "NC":
        first, pool = Part(net, "forward"), nn.Identity()
    else:
        first = Part(net, "forward_features", without=[*moved, *cut.pool])
        own = [*net._modules, *net._parameters, *net._buffers]
        pool = Part(net, "forward_head", without=[name for name in own if name not in cut.pool])
    groups: dict[str, nn.Module] = {"stem": first} if moved else {"backbone": chain(all=first)}
    for number, paths in enumerate(cut.groups, start=1):
        layers = {path.replace(".", "_"): net.get_submodule(path) for path in paths}
        groups[f"{'block' if cut.layout == 'NLC' else 'stage'}{number}"] = chain(**layers)
    return Backbone(
        groups,
        cut.channels,
        pool,
        cut.features,
        source=net,
        convert=partial(convert, net),
        layout=cut.layout,
        prefix_tokens=cut.prefix_tokens,
        # Other transformers place a patch by its index, in windows or relative positions.
        needs_every_patch=not (moved and isinstance(net, VisionTransformer)),
        input_layers=[net.get_submodule(path) for path in named_layers(net, "first_conv")],
    )


def named_layers(net: Net, role: str) -> list[str]:
    """timm's config gives a role to one layer, to several or to none."""
    paths = net.pretrained_cfg.get(role) or []
    return [paths] if isinstance(paths, str) else list(paths)


def convert(net: Net, state: State) -> State:
    """Update old keys as timm does, and drop the classifiers and the buffers that it computes."""
    from timm.models import model_entrypoint

    family = sys.modules[model_entrypoint(net.pretrained_cfg["architecture"]).__module__]
    heads = [path.partition(".")[0] for path in named_layers(net, "classifier")]
    wanted, computed = net.state_dict(), dict(net.named_buffers())

    def used(state: State) -> State:
        def is_spare(key: str) -> bool:
            top = key.partition(".")[0]
            return key in computed or top in heads or top.lower().startswith("aux")

        return {key: tensor for key, tensor in state.items() if key in wanted or not is_spare(key)}

    shapes = {key: tensor.shape for key, tensor in used(state).items()}
    if shapes != {key: tensor.shape for key, tensor in wanted.items()}:
        # Not every family has a filter, and a wrong file can make one raise anything. The loader
        # then names the tensors that do not fit.
        with suppress(Exception):
            state = family.checkpoint_filter_fn(dict(state), net)
    return used(state)
