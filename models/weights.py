"""Finding, downloading and strictly loading pretrained weights."""

import json
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.request import Request, urlopen

import torch
from safetensors.torch import load_file

from ..utils.errors import UserError, require, some_of
from .backbones.base import Backbone, State
from .backbones.timm_nets import PREFIX, published_config
from .registry import ARCHS

HUB_FILES = ("model.safetensors", "pytorch_model.bin")
TIMEOUT = 10  # seconds for a server to answer at all
Statistics = tuple[list[float], list[float]]


class WeightsUnavailable(UserError):
    """A download failed."""

    def __init__(self, source: str, cause: Exception) -> None:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        reason = f"HTTP {status}" if status else str(cause).partition("\n")[0] or repr(cause)
        super().__init__(
            f"cannot download the weights {source} ({reason}); "
            "pass --weights FILE with a copy, or --weights none for a random start"
        )


@dataclass(frozen=True)
class Weights:
    path: Path
    statistics: Statistics | None = None  # mean and std, where their publisher states them
    is_torchvisions: bool = False  # No other file may be unpickled without limits.


def find_weights(arch: str, choice: str) -> Weights:
    """`choice` is hf:REPO, a file, one of torchvision's tags (upper case) or one of timm's."""
    require(choice, f"no weights are known for {arch}: pass --weights FILE, or --weights none")
    if choice.startswith("hf:"):
        return from_hub(choice.removeprefix("hf:"))
    path = Path(choice).expanduser()
    if path.is_file():
        return Weights(path)
    require(not path.is_dir(), f"--weights {choice} is a folder; name the file in it")
    require(re.fullmatch(r"\w+", choice), f"--weights {choice}: no such file")
    if choice.isupper():
        return from_torchvision(arch, choice)
    return from_hub(f"timm/{arch.removeprefix(PREFIX).partition('.')[0]}.{choice}")


def from_hub(repo: str) -> Weights:
    path = _hub_file(repo)
    config = path.with_name("config.json")
    if repo.startswith("timm/") and not config.exists():
        return Weights(path, _timm_statistics(repo, path))
    return Weights(path, stated_statistics(config))


def _cached(repo: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(repo, name) for name in HUB_FILES)
    return next((Path(path) for path in found if isinstance(path, str)), None)


def _hub_file(repo: str) -> Path:
    try:
        path = _cached(repo)
        if path is None:
            _download(repo, "config.json")  # first, so that these weights never lack theirs
            path = next(filter(None, (_download(repo, name) for name in HUB_FILES)), None)
        if path is None:
            raise FileNotFoundError(f"it has no {' or '.join(HUB_FILES)}")
    except Exception as error:  # the client's errors differ by version and by transport
        raise WeightsUnavailable(f"hf:{repo}", error) from error
    return path


def _download(repo: str, name: str, revision: str | None = None) -> Path | None:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError

    try:
        # Asking first fails at once without a network, where a download would keep retrying.
        hub.get_hf_file_metadata(hub.hf_hub_url(repo, name, revision=revision), timeout=TIMEOUT)
        return Path(hub.hf_hub_download(repo, name, revision=revision))
    except EntryNotFoundError:
        return None


def _timm_statistics(repo: str, weights: Path) -> Statistics | None:
    """timm caches its weights without config.json, since its own code holds the same facts."""
    name = repo.removeprefix("timm/")
    arch, _, tag = name.partition(".")
    if arch in ARCHS and ARCHS[arch].weights == tag:
        return None  # The table of architectures has those of the default weights.
    with suppress(Exception):  # no network, whose errors differ by version and by transport
        if config := _download(repo, "config.json", revision=weights.parent.name):
            return stated_statistics(config)
    with suppress(UserError):  # no timm, or one that does not know the tag
        stated = published_config(name)
        return list(stated.mean), list(stated.std)
    raise UserError(
        f"cannot download config.json of hf:{repo}, which states the mean and deviation of its "
        f"cached weights; go online once, or pass --weights {weights} with --mean and --std"
    )


def stated_statistics(config: Path) -> Statistics | None:
    try:
        stated = json.loads(config.read_bytes())["pretrained_cfg"]
        return stated["mean"], stated["std"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def from_torchvision(arch: str, tag: str) -> Weights:
    from torchvision import models

    require(arch in models.list_models(), f"--weights {tag}: {arch} has no torchvision weights")
    tags = models.get_model_weights(arch).__members__
    require(tag in tags, f"--weights {tag}: torchvision has {', '.join(tags)} for {arch}")
    preset, is_first = tags[tag].transforms(), tags[tag].name == "IMAGENET1K_V1"
    url = tags[tag].url
    path = _torchvision_file(url, f"timm/{arch}.tv_in1k" if is_first else None)
    # These two state ImageNet's statistics, and then rescale to the table's inside the network.
    rescaled = arch in ("googlenet", "inception_v3")
    return Weights(path, None if rescaled else (preset.mean, preset.std), url.endswith(path.name))


def _torchvision_file(url: str, mirror: str | None) -> Path:
    """`mirror` is where the hub may have the same weights."""
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if path.is_file():
        return path
    if mirror and (cached := _cached(mirror)):
        return cached
    digest = torch.hub.HASH_REGEX.search(path.name)
    try:
        urlopen(Request(url, method="HEAD"), timeout=TIMEOUT).close()  # the download has none
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(
            url, str(path), digest[1] if digest else None, progress=sys.stderr.isatty()
        )
    except Exception as error:
        if mirror:
            with suppress(WeightsUnavailable):
                return _hub_file(mirror)
        raise WeightsUnavailable(url, error) from error
    return path


def read_state(path: Path, trusted: bool = False) -> State:
    """The tensors of a safetensors or torch.save file, whatever its name.

    Many of torchvision's files are in the format from before torch 1.6, which the latest torch
    reads only as a plain pickle. That could run code, so the file must be `trusted`.
    """
    try:
        with path.open("rb") as file:
            if (start := file.read(9))[8:] == b"{":  # safetensors: a length of 8 bytes, then JSON
                return load_file(path)
            file.seek(0)
            is_zip = start.startswith(b"PK")
            state = torch.load(file, map_location="cpu", weights_only=is_zip or not trusted)
    except Exception as error:  # a damaged file can raise nearly anything
        cause = getattr(error, "strerror", None) or "it is damaged, or holds more than tensors"
        if "not in the zipfile format" in str(error):
            cause = (
                "it is damaged, or in the format from before torch 1.6, which could run code. If "
                "you trust it, convert it: torch.save(torch.load(OLD, weights_only=False), NEW)"
            )
        raise UserError(f"cannot read the weights {path}: {cause}") from error
    for wrapper in ("state_dict", "model"):
        if isinstance(state, dict) and isinstance(state.get(wrapper), dict):
            state = state[wrapper]
    require(
        isinstance(state, dict)
        and all(isinstance(k, str) and isinstance(v, torch.Tensor) for k, v in state.items()),
        f"the weights {path} are not a state dict of named tensors",
    )
    return {key.removeprefix("module."): tensor for key, tensor in state.items()}


def load_weights(backbone: Backbone, weights: Weights, arch: str) -> None:
    """Fill every tensor of `backbone`, which may be on the meta device, and use all the file's."""
    path, wanted = weights.path, backbone.layers().state_dict(keep_vars=True)
    # Files from before BatchNorm counted its batches lack the counts, which affect nothing.
    counts = {key: torch.tensor(0) for key in wanted if key.endswith("num_batches_tracked")}
    state = counts | backbone.convert(read_state(path, weights.is_torchvisions))
    both = [key for key in wanted if key in state]
    faults = {
        "missing": [key for key in wanted if key not in state],
        "unexpected": [key for key in state if key not in wanted],
        "wrong shape": [
            f"{key} {list(state[key].shape)} for {list(wanted[key].shape)}"
            for key in both
            if state[key].shape != wanted[key].shape
        ],
        "not finite": [key for key in both if not state[key].sum(dtype=torch.float32).isfinite()],
    }
    found = "; ".join(f"{fault}: {some_of(keys, 2)}" for fault, keys in faults.items() if keys)
    require(not found, f"the weights {path} do not fit --arch {arch} ({found})")
    for key, tensor in wanted.items():
        value = state[key].detach().to(tensor.dtype, copy=True)  # the file may be memory-mapped
        if isinstance(tensor, torch.nn.Parameter):
            value = torch.nn.Parameter(value)
        torch.utils.swap_tensors(tensor, value)  # in place, as groups and source hold the same one
