import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

from podium.utils.report import html


def test_text_is_escaped_once_wherever_it_goes():
    inner = html.tag("b", "<script>&", title='"><x')
    assert html.tag("p", inner) == '<p><b title="&quot;&gt;&lt;x">&lt;script&gt;&amp;</b></p>'
    page = html.page("<i>", "猫 \udcff", html.table(["<u>"], [["<s>"]]))
    assert not re.search("<[ius]>", page)
    assert "猫 ?".encode() in page.encode()


def test_table_formats_numbers_and_folds_the_rest():
    rows = [("0012", np.int64(1234), np.float32(0.5)), ("b", 1, ""), ("c", 2, 1.0)]
    shown, rest = html.table(["name", "count", "share"], rows, most=1).split("<details>")
    assert '<td>0012</td><td class="number">1,234</td><td class="number">0.5000</td>' in shown
    assert "2 more" in rest and "<td>c</td>" in rest


@pytest.mark.parametrize("bands", [1, 2, 3, 13])
@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(300, 2000, "u2"), (0.004, 0.03, "f4"), (-40, 9000, "f4")]
)
def test_narrow_and_wild_ranges_are_stretched(bands, low, high, dtype):
    ramp = np.linspace(low, high, 101).astype(dtype)
    rgb = html.to_rgb(np.tile(ramp[None, :, None], (2, 1, bands)))
    assert rgb.shape == (2, 101, 3) and rgb.dtype == np.uint8
    np.testing.assert_allclose(rgb[0, [0, 50, 100], 2], [0, 128, 255], atol=2)


def test_photos_and_flat_images_keep_their_values():
    photo = np.random.default_rng(0).integers(40, 200, (8, 8, 3), np.uint8)
    for form in (photo, photo / 255, photo.astype(np.uint16) * 257):
        np.testing.assert_array_equal(html.to_rgb(form), photo)
    assert (html.to_rgb(np.full((4, 4, 3), 0.2)) == 51).all()


def test_picture_is_embedded_and_shrunk():
    markup = html.picture(np.full((300, 600, 3), (200, 30, 30), np.uint8), "red", longest=100)
    image = Image.open(io.BytesIO(base64.b64decode(re.search('base64,([^"]+)', markup)[1])))
    assert image.size == (100, 50)
    np.testing.assert_allclose(image.getpixel((5, 5)), (200, 30, 30), atol=3)
