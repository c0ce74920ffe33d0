"""Finding where another library's network can be cut, by watching one forward pass."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn


@dataclass
class Call:
    path: str  # of the layer in its network
    has_one_input: bool
    follows: bool  # That input was the unchanged output of the call before it.


def layer_paths(net: nn.Module) -> list[str]:
    """The network's children, with each container replaced by what it holds."""
    paths = []
    for name, child in net.named_children():
        if isinstance(child, nn.Sequential | nn.ModuleList):
            paths += [f"{name}.{inner}" for inner, _ in child.named_children()]
        else:
            paths.append(name)
    return paths


def trace(net: nn.Module, forward: Callable[[Tensor], Any], x: Tensor) -> tuple[list[Call], bool]:
    """The layers that `forward` calls, and whether it returns the last one's output unchanged.

    Tensors are compared by identity, so the result does not depend on the weights' values.
    """
    calls: list[Call] = []
    latest, version = x, x._version

    def is_latest(value: Any) -> bool:
        return value is latest and isinstance(value, Tensor) and value._version == version

    def before(path: str, _: nn.Module, args: tuple, kwargs: dict) -> None:
        is_alone = bool(args) and all(value is None for value in (*args[1:], *kwargs.values()))
        calls.append(Call(path, is_alone, is_alone and is_latest(args[0])))

    def after(_: nn.Module, args: tuple, output: Any) -> None:
        nonlocal latest, version
        latest, version = output, getattr(output, "_version", 0)

    hooks = []
    for path in layer_paths(net):
        layer = net.get_submodule(path)
        hooks.append(layer.register_forward_pre_hook(partial(before, path), with_kwargs=True))
        hooks.append(layer.register_forward_hook(after))
    try:
        return calls, is_latest(forward(x))
    finally:
        for hook in hooks:
            hook.remove()


def closing_chain(net: nn.Module, forward: Callable[[Tensor], Any], x: Tensor) -> list[str]:
    """The last layers of `forward`, as far back as each one only feeds the next."""
    calls, is_chained = trace(net, forward, x)
    counts = Counter(call.path for call in calls)
    paths: list[str] = []
    for call in reversed(calls):
        if not is_chained or not call.has_one_input or counts[call.path] > 1:
            break
        paths.insert(0, call.path)
        is_chained = call.follows
    return paths


class Skipped(nn.Module):
    """Stands in for a layer that has moved to another group."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x


class Part(nn.Module):
    """One method of a network, run on a copy that holds only the layers which it needs."""

    def __init__(self, net: nn.Module, method: str, without: Iterable[str] = ()) -> None:
        super().__init__()
        self.net, self.method = _without(net, list(without)), method

    def forward(self, x: Tensor) -> Tensor:
        return getattr(self.net, self.method)(x)


def _without(module: nn.Module, paths: Collection[str]) -> nn.Module:
    """A shallow copy that lacks the tensors at `paths`, and skips the layers there."""
    module = copy.copy(module)
    module._parameters = {k: v for k, v in module._parameters.items() if k not in paths}
    module._buffers = {k: v for k, v in module._buffers.items() if k not in paths}
    module._modules = dict(module._modules)
    for name, child in module._modules.items():
        inner = [path.partition(".")[2] for path in paths if path.startswith(f"{name}.")]
        if name in paths:
            module._modules[name] = Skipped()
        elif inner and child is not None:
            module._modules[name] = _without(child, inner)
    return module
