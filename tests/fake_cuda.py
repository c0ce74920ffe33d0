"""A CUDA device with no card: its tensors have shapes and types, but no values.

Work on the CPU stays real. Mixing the two devices raises, as it does on a card.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
MEMORY = 8 * 2**30


def on_card(value):
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type == "cuda"


def to_host(state):
    return tree_map(lambda value: value.cpu() if isinstance(value, FakeTensor) else value, state)


class FakeCard(FakeTensorMode):
    """Counts the operations that would launch a kernel, and those that would wait for the card."""

    def __init__(self):
        super().__init__(allow_non_fake_inputs=True)
        self.launches, self.waits, self.depth = Counter(), [], 0

    def dispatch(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        if self.depth or function is torch.ops.prim.device.default:
            return super().dispatch(function, types, args, kwargs)
        if not any(isinstance(leaf, FakeTensor) or on_card(leaf) for leaf in leaves):
            return function(*args, **kwargs)
        # What is read back from the card is all ones.
        if function is aten._local_scalar_dense.default:
            self.waits.append("item")
            return (
                True if args[0].dtype == torch.bool else 1.0 if args[0].is_floating_point() else 1
            )
        if function is aten._to_copy.default and not on_card(kwargs.get("device", args[0])):
            self.waits.append("copy to the host")
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if function is aten.copy_.default and not on_card(args[0]):
            self.waits.append("copy to the host")
            return args[0].fill_(1)
        is_upload = function is aten._to_copy.default and not on_card(args[0])
        if is_upload and not kwargs.get("non_blocking"):
            self.waits.append("blocking copy to the card")
        is_view = function.is_view or function is aten._unsafe_view.default
        if not is_view and "empty" not in function.__name__:
            self.launches[function.overloadpacket.__name__] += 1
        if function.overloadpacket is aten._fused_sgd_:  # It has no fake kernel.
            return None
        self.depth += 1
        try:
            return super().dispatch(function, types, args, kwargs)
        finally:
            self.depth -= 1


def empty_gradients(loss):
    """Stands in for `backward`, whose engine needs a driver."""
    if not on_card(loss):
        return torch.autograd.backward(loss)
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                node.variable.grad = torch.empty_like(node.variable)


@contextmanager
def fake_card():
    """Within this, `--device cuda` finds one bf16 card."""
    save, cuda = (
        torch.save,
        {
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "device": lambda _: nullcontext(),
            "set_device": lambda _: None,
            "is_bf16_supported": lambda **_: True,
            "get_device_name": lambda _: "fake card",
            "get_per_process_memory_fraction": lambda _: 1.0,
            "mem_get_info": lambda _: (MEMORY, MEMORY),
            "manual_seed": lambda _: None,
            "get_rng_state": lambda *_: None,
            "set_rng_state": lambda *_: None,
        },
    )
    with (
        patch.multiple(torch.cuda, **cuda),
        patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
        patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        patch.object(torch.Tensor, "backward", empty_gradients),
        patch.object(
            torch.autograd, "grad", lambda _, x: tree_map(torch.empty_like, tuple(tree_leaves(x)))
        ),
        patch.object(torch, "save", lambda state, file: save(to_host(state), file)),
        FakeCard() as card,
    ):
        yield card
