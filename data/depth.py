"""Whether a file's bit depth fits a set or a model.

Integers are scaled by their type's maximum. Cameras and satellites often put 10 to 14 bits into
16-bit files, which then look nearly black beside 8-bit ones. No header says so, and one such file
cannot be told from a dark picture, so these rules go by peaks: each image's highest value, in 0-1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from .readers import white_of

TOP_OF_12_BITS, TOP_OF_14_BITS = 1 / 16, 1 / 4
Peaks = tuple[float, float, float]  # the lowest, the median and the highest of a set's peaks


def peak_of(image: np.ndarray) -> float:
    return float(image.max()) / white_of(image.dtype)


def summarise(peaks: Sequence[float]) -> Peaks:
    """Black images say nothing about depth."""
    low, median, high = np.quantile([peak for peak in peaks if peak] or [0], [0, 0.5, 1]).tolist()
    return low, median, high


def is_narrow(peaks: Peaks) -> bool:
    """Whether most of a set of 16-bit files leaves the top two bits unused."""
    return peaks[1] < TOP_OF_14_BITS


@dataclass(frozen=True)
class Depth:
    """What files must keep to. By default, nothing."""

    others: str = ""  # what they must fit, for messages
    only_16_bits: bool = False
    lowest_peak: float = 0.0  # of a 16-bit file
    highest_mean: float = 1.0  # of a 16-bit file

    @classmethod
    def full_range(cls, others: str, given: Peaks) -> Self:
        """Beside images that use their whole range. `given` is of the 16-bit files to be judged."""
        return cls(others, lowest_peak=TOP_OF_14_BITS if is_narrow(given) else TOP_OF_12_BITS)

    @classmethod
    def like_16_bit(cls, others: str, peaks: Peaks) -> Self:
        """Beside 16-bit files with these peaks. A file as dark or as bright as they are passes."""
        if is_narrow(peaks):
            return cls(others, True, highest_mean=2 * max(peaks[2], TOP_OF_12_BITS))
        return cls(others, lowest_peak=min(peaks[0] / 2, TOP_OF_12_BITS))

    def misfit(self, image: np.ndarray) -> str | None:
        """Why the image does not fit, if it does not."""
        narrow = f"{self.others} are 16-bit files that use only a small part of their range"
        if image.dtype != np.uint16:
            cause = f"has {image.dtype} pixels, but {narrow}: save it as 16 bits on their scale"
            return cause if self.only_16_bits else None
        if self.lowest_peak and 0 < peak_of(image) < self.lowest_peak:
            return (
                f"is a 16-bit file whose values reach only {image.max()} of 65535, as with 12-bit "
                f"data, but {self.others} use their whole range: scale it to 0-65535, or to 8 bits"
            )
        if self.highest_mean < 1 and image.mean() > self.highest_mean * 65535:
            return f"has 16-bit values up to {image.max()}, but {narrow}: scale it as they are"
        return None
