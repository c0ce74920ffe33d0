"""Which detector a set of options asks for."""

from ...data.detection.proposals import SearchOptions
from ...data.formats.annotations import Annotations
from ...utils.distributed import Runtime
from ...utils.options import Typed, field_types
from ..build import ModelOptions
from .base import Detector, DetectorConfig, DetectorOptions
from .catnet.detector import CatNet, ReportCatNet
from .dense.detector import DenseDetector
from .regions import RegionDetector

DETECTORS: dict[str, type[Detector]] = {"dense": DenseDetector, "regions": RegionDetector}
CATNETS: dict[str, type[Detector]] = {"revised": CatNet, "report": ReportCatNet}


def resolve_detector(
    typed: Typed, runtime: Runtime, annotations: Annotations | None = None
) -> Detector:
    """The detector, with its defaults, and those that suit the data, under what was typed."""
    is_catnet = ModelOptions.of(typed).arch == "catnet"
    if is_catnet or typed.keys() & field_types(SearchOptions):
        typed = {"detector": "regions", **typed}
    options = DetectorOptions.of(typed)
    kind = CATNETS[options.catnet_recipe] if is_catnet else DETECTORS[options.detector]
    detector = kind(DetectorConfig.of(kind.defaults_under(typed) | dict(typed)), runtime)
    if annotations is None:
        return detector
    return resolve_detector(detector.defaults_for(annotations) | dict(typed), runtime)


def describe_defaults() -> dict[str, str]:
    """For --help."""
    usual = DetectorConfig.of({}).values()
    dense = DenseDetector.defaults | dict.fromkeys(("epochs", "batch_size"), "by the data")
    dense["views"] = "by --effort"
    described = {name: f"{value}; for regions, {usual[name]}" for name, value in dense.items()}
    for name, value in CatNet.defaults.items():
        if usual[name]:
            shown = round(value, 4) if isinstance(value, float) else value
            described[name] = f"{described.get(name, usual[name])}; for CatNet, {shown}"
    return described | {"max_detections": "300, or more for crowded images"}
