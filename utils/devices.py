"""Finds the device to work on, and stops at a card that torch cannot use."""

from typing import Literal

import torch

from .errors import UserError, require

DeviceName = Literal["cpu", "cuda", "mps"]


def find_device(name: DeviceName | None, local_rank: int = 0, ranks: int = 1) -> torch.device:
    """For one of a machine's `ranks`. With no name, a CUDA card if there is one, or the CPU."""
    if name == "mps":
        require(torch.backends.mps.is_available(), "--device mps needs a Mac with a Metal GPU")
        require(ranks == 1, "--device mps takes one process: start it without torchrun")
        return torch.device("mps")
    # This asks the driver, so it also counts the cards that `is_available` is silent about.
    cards = 0 if name == "cpu" else torch.cuda.device_count()
    if name != "cuda" and not cards:
        return torch.device("cpu")
    require(
        torch.backends.cuda.is_built(),
        f"torch {torch.__version__} has no CUDA: install a build that has, from pytorch.org",
    )
    require(
        ranks <= cards,
        f"{ranks} GPU(s) needed and {cards} found: lower --nproc_per_node, or pass --device cpu",
    )
    _require_usable(device := torch.device("cuda", local_rank))
    return device


def half_precision(device: torch.device) -> tuple[torch.dtype, bool]:
    """The type that AMP computes in, and whether that is faster than float32 on this device."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float16, True
    # oneDNN also takes bf16 on older AVX-512 chips, where it is emulated and slower.
    is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16, is_native and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _require_usable(device: torch.device) -> None:
    try:
        torch.ones(1, device=device).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0]
        if "kernel image" in cause:
            major, minor = torch.cuda.get_device_capability(device)
            remedy = f"Install a torch that is built for sm_{major}{minor}, from pytorch.org"
        elif "driver" in cause.lower():
            remedy = (
                f"Install an NVIDIA driver for CUDA {torch.version.cuda}, or from pytorch.org a "
                "torch for the CUDA version that nvidia-smi shows"
            )
        else:
            remedy = "See with nvidia-smi whether the card is free and working"
        raise UserError(
            f"torch {torch.__version__} cannot use GPU {device.index}: {cause}\n"
            f"{remedy}. To do without the GPU, pass --device cpu"
        ) from error
