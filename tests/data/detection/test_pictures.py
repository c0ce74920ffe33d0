import numpy as np
from PIL import Image

from podium.data.detection.pictures import draw


def test_a_caption_is_drawn_on_one_line_at_its_boxs_corner(tmp_path):
    Image.new("RGB", (200, 100)).save(path := tmp_path / "black.png")
    box = np.array([0.25, 0.5, 1, 1])
    bare, plain, broken = (
        np.asarray(draw(path, [(box, caption, "red")], 200))
        for caption in ("", "sea lion", "sea\nlion")
    )
    assert np.array_equal(plain, broken)
    rows, columns = np.nonzero((plain != bare).any(2))
    assert 50 <= rows.min() < rows.max() < 70 and 50 <= columns.min() < columns.max() < 130
    assert plain[..., 1].max() > 200  # white letters on the red plate
