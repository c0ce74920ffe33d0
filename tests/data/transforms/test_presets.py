import pytest

from podium.data.transforms.presets import PRESETS, Augmentation
from podium.utils.errors import UserError


def test_describe_lists_what_is_on():
    assert PRESETS["none"].describe() == "none"
    assert PRESETS["aerial"].describe() == "flip 0.5, vflip 0.5, quarter turns"
    assert Augmentation(scale=(0.5, 1.5)).describe() == "scale 0.5-1.5"


def test_describe_shows_a_strength_only_with_its_probability():
    assert Augmentation(cutout_holes=3).describe() == "none"
    assert Augmentation(cutout=1, cutout_holes=3).describe() == "cutout 1, cutout holes 3"


@pytest.mark.parametrize(
    "options", [{"flip": 2}, {"scale": (1.5, 0.5)}, {"scale": (0, 1)}, {"zoom": 0.5}]
)
def test_a_bad_value_names_its_flag(options):
    with pytest.raises(UserError, match=f"--{next(iter(options))}"):
        Augmentation(**options)
