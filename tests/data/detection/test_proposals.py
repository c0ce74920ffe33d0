import numpy as np
import tifffile

from podium.data.detection.proposals import Proposals, SearchOptions
from podium.data.pixels import Decoder, load_pixels


def test_proposals_see_no_data_as_the_run_does(tmp_path, cpu):
    values = np.random.default_rng(0).integers(100, 200, (64, 64), np.uint8)
    values[10:40, 10:40] = 0
    marked, plain = tmp_path / "marked.tif", tmp_path / "plain.tif"
    tifffile.imwrite(marked, values, extratags=[(42113, "s", 0, "0")])
    tifffile.imwrite(plain, values)

    def boxes(path, nodata):
        pixels = load_pixels(Decoder([path], (64, 64), 3, None, values.dtype, nodata=nodata), cpu)
        return Proposals.search(pixels, [path], SearchOptions(), cpu).boxes

    assert not np.array_equal(boxes(marked, True), boxes(plain, True))
    assert np.array_equal(boxes(marked, False), boxes(plain, False))
