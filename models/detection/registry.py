"""Which detector a set of options asks for."""

from ...utils.distributed import Runtime
from ...utils.options import Typed
from ..build import ModelOptions
from .base import Detector, DetectorConfig
from .catnet import CatNet
from .regions import RegionDetector


def resolve_detector(typed: Typed, runtime: Runtime) -> Detector:
    """The detector, with its own defaults under what was typed."""
    kind = CatNet if ModelOptions.of(typed).arch == "catnet" else RegionDetector
    return kind(DetectorConfig.of(kind.defaults | dict(typed)), runtime)


def describe_defaults() -> dict[str, str]:
    """For --help."""
    usual = DetectorConfig.of({}).values()
    return {
        name: f"{usual[name]}; for CatNet, {round(value, 4) if isinstance(value, float) else value}"
        for name, value in CatNet.defaults.items()
        if usual[name]
    }
