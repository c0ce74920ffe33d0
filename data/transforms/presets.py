"""Which augmentations are on, and how strong.

To add one, give it a field here, and apply it in pipeline.py.
"""

from dataclasses import dataclass, fields

from ...utils.errors import require
from ...utils.options import Options, flag, option


@dataclass(frozen=True)
class Augmentation(Options):
    """The defaults do nothing: a strength such as `noise_sigma` waits for its probability."""

    flip: float = option(0.0, "probability of a left-right flip", 0, 1)
    vflip: float = option(0.0, "probability of a top-bottom flip", 0, 1)
    quarter_turns: bool = option(False, "turn by 0, 90, 180 or 270 degrees")
    zoom: float = option(1.0, "zoom in by up to this factor, on a window inside the image", 1, 10)
    rotate: float = option(0.0, "rotate by up to this many degrees either way", 0, 180)
    shift: float = option(0.0, "shift by up to this fraction of each side", 0, 1)
    scale: tuple[float, float] = option((1.0, 1.0), "range of sizes about the centre", 0.1, 10)
    distort: float = option(0.0, "probability of optical, grid or piecewise distortion", 0, 1)
    distort_strength: float = option(1.0, "multiplies the size of each distortion", 0, 3)
    reflect: bool = option(False, "fill beyond the image's edge with its mirror image, not black")

    brightness: float = option(0.0, "jitter brightness by a factor of 1 +- this", 0, 1)
    contrast: float = option(0.0, "jitter contrast by a factor of 1 +- this", 0, 1)
    saturation: float = option(0.0, "jitter saturation by a factor of 1 +- this", 0, 1)
    hue: float = option(0.0, "jitter hue by up to this fraction of a turn", 0, 0.5)
    grey: float = option(0.0, "probability of losing all colour", 0, 1)
    tone: float = option(0.0, "probability of CLAHE, a brightness or a contrast change", 0, 1)
    tone_clip: tuple[float, float] = option((1.0, 2.0), "range of CLAHE's clip limit", 1, 256)
    tone_change: float = option(0.2, "largest change of brightness or contrast by --tone", 0, 1)
    hsv: float = option(0.0, "probability of shifting hue, saturation and value", 0, 1)
    hsv_hue: float = option(0.111, "largest shift of hue, as a fraction of a turn", 0, 0.5)
    hsv_saturation: float = option(0.118, "largest shift of saturation", 0, 1)
    hsv_value: float = option(0.078, "largest shift of value", 0, 1)

    noise: float = option(0.0, "probability of Gaussian noise", 0, 1)
    noise_sigma: tuple[float, float] = option((0.01, 0.05), "range of the noise's deviation", 0, 1)
    blur: float = option(0.0, "probability of a motion, median or box blur", 0, 1)
    blur_length: int = option(7, "longest motion blur, in stored pixels", 3, 31)

    cutout: float = option(0.0, "probability of black square holes", 0, 1)
    cutout_holes: int = option(20, "holes in an image", 1)
    cutout_size: int = option(16, "side of a hole, in pixels of the model's input", 1)
    mixup: float = option(0.0, "MixUp's alpha; 0 is off", 0)
    cutmix: float = option(0.0, "CutMix's alpha; 0 is off", 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in vars(self).items():
            if isinstance(value, tuple):
                require(value[0] <= value[1], f"{flag(name)} takes its lower end first")

    def in_effect(self) -> "Augmentation":
        """With the defaults for settings that do nothing, such as a hole's size with no cutout."""
        can_leave_image = self.rotate or self.shift or self.distort or self.scale != (1, 1)
        return Augmentation.of(
            {
                name: value
                for name, value in vars(self).items()
                # `noise` switches `noise_sigma` on, and so on.
                if getattr(self, name.split("_")[0], True)
                and (name != "reflect" or can_leave_image)
            }
        )

    def describe(self) -> str:
        """What is on, such as "flip 0.5, scale 0.5-1.5"."""
        parts = []
        for spec in fields(self):
            value, name = getattr(self.in_effect(), spec.name), spec.name.replace("_", " ")
            if value != spec.default:
                numbers = value if isinstance(value, tuple) else (value,)
                shown = "-".join(f"{number:g}" for number in numbers)
                parts.append(name if value is True else f"{name} {shown}")
        return ", ".join(parts) or "none"


PRESETS = {
    "none": Augmentation(),
    "light": Augmentation(flip=0.5, zoom=1.25),
    "aerial": Augmentation(flip=0.5, vflip=0.5, quarter_turns=True),
    "strong": Augmentation(
        flip=0.5,
        zoom=1.6,
        rotate=15,
        reflect=True,
        brightness=0.3,
        contrast=0.3,
        saturation=0.3,
        hue=0.03,
        grey=0.1,
        noise=0.2,
        blur=0.2,
        mixup=0.2,
        cutmix=1.0,
    ),
}
