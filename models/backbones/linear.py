"""A transformer's linear layer. Most CPUs run it in oneDNN, which uses AVX-512 on AMD chips too."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.utils.weak import WeakIdKeyDictionary

from ...utils.devices import half_precision

# With AVX2 alone, oneDNN is a sixth slower than torch's own product.
USES_ONEDNN = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability() != "AVX2"
)
HALF, HAS_HALF = half_precision(torch.device("cpu"))
MOST_UNCONVOLVED = 20480  # values. torch does not give oneDNN a convolution of so few.
USUAL_TOKENS = 1024  # in a batch. It only guides the packing.
# Layer -> its packed weights. They are opaque, so a layer that held them could not be copied.
_packed = WeakIdKeyDictionary()


def _onednn_type(x: Tensor) -> torch.dtype | None:
    """The type that oneDNN would multiply `x` in, or None if it is not used."""
    if not (x.is_cpu and USES_ONEDNN) or torch.compiler.is_exporting() or torch.jit.is_tracing():
        return None
    if torch.is_autocast_enabled("cpu"):
        return HALF if HAS_HALF and torch.get_autocast_dtype("cpu") == HALF else None
    return x.dtype if x.dtype == torch.float32 else None


class TokenLinear(nn.Linear):
    """Tokens [B, N, C], through GELU if asked. In eval mode, weights are packed once."""

    def __init__(self, inputs: int, outputs: int, gelu: bool = False) -> None:
        super().__init__(inputs, outputs)
        self.gelu = gelu

    def train(self, mode: bool = True) -> Self:
        _packed.pop(self, None)
        return super().train(mode)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        _packed.pop(self, None)
        super()._load_from_state_dict(*args, **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        dtype = _onednn_type(x)
        if dtype and not torch.compiler.is_compiling() and self._may_pack(x):
            activation: tuple[str, list[float], str]
            activation = ("gelu", [], "none") if self.gelu else ("none", [], "")
            return torch.ops.mkldnn._linear_pointwise(x.to(dtype), *self._pack(dtype), *activation)
        is_convolved = dtype == torch.float32 and x.numel() > MOST_UNCONVOLVED
        outputs = self._as_convolution(x) if is_convolved else super().forward(x)
        return F.gelu(outputs) if self.gelu else outputs

    def _may_pack(self, x: Tensor) -> bool:
        """The packed product has no derivative, and does not see a fused optimiser's step."""
        needs_grad = torch.is_grad_enabled() and any(
            tensor.requires_grad for tensor in (x, *self.parameters())
        )
        if self.training or needs_grad or unpack_dual(x).tangent is not None:
            _packed.pop(self, None)
            return False
        return True

    def _as_convolution(self, x: Tensor) -> Tensor:
        """torch sends a float32 product to MKL, but a 1x1 convolution to oneDNN."""
        as_image = x.unsqueeze(0).permute(0, 3, 1, 2)  # channels-last, so nothing is copied
        # The dilation changes no value. Without it, torch passes oneDNN over on a single thread.
        outputs = F.conv2d(as_image, self.weight[..., None, None], self.bias, dilation=2)
        return outputs.permute(0, 2, 3, 1).squeeze(0)

    @torch.no_grad()
    def _pack(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        # Moving or editing weights changes their stamp.
        stamp = dtype, *((p.data_ptr(), p.is_inference() or p._version) for p in self.parameters())
        entry = _packed.get(self)
        if entry is None or entry[0] != stamp:
            weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.to(dtype), USUAL_TOKENS)
            entry = _packed[self] = stamp, (weight, self.bias.to(dtype))
        return entry[1]
