import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from sklearn.datasets import load_digits

from podium.data import reframed
from podium.data.duplicates import Pair, find_duplicates, link_rows, sibling_pairs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def photo(seed, size=(144, 96)):
    """Colour fields with texture at several scales."""
    rng = np.random.default_rng(seed)

    def field(cells, bands):
        noise = Image.fromarray(rng.integers(0, 256, (cells, cells, bands), np.uint8).squeeze())
        return np.atleast_3d(noise.resize(size, Image.BICUBIC))

    mixed = 0.5 * field(4, 3) + 0.3 * field(12, 1) + 0.2 * field(40, 1)
    return Image.fromarray(mixed.astype(np.uint8))


def copy_of(image, scale=1, quality=None):
    image = image.resize((int(image.width * scale), int(image.height * scale)), Image.BICUBIC)
    if quality is None:
        return image
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def stored(images, size=(96, 64)):
    return np.stack([np.atleast_3d(image.resize(size, Image.BILINEAR)) for image in images])


def noise(count, side=12):
    return np.random.default_rng(0).integers(10, 246, (count, side, side, 1), np.uint8)


def jittered(pixels):
    return pixels + np.random.default_rng(1).integers(0, 3, pixels.shape, np.uint8)


def rows_of(pairs):
    return [(pair.first, pair.second) for pair in pairs]


class CountedReads:
    """The least that a cache offers."""

    def __init__(self, array):
        self._array, self.shape, self.dtype, self.reads = array, array.shape, array.dtype, []

    def __len__(self):
        return len(self._array)

    def __getitem__(self, rows):
        assert rows.ndim == 1 and rows.dtype.kind == "i"
        self.reads.append(len(rows))
        return self._array[rows]


def test_equal_images_form_a_star():
    pixels = noise(5)[[0, 1, 2, 1, 3, 1, 4]]
    assert find_duplicates(pixels) == [Pair(1, 3, True, 0.0), Pair(1, 5, True, 0.0)]


@pytest.mark.parametrize("count", [0, 1, 2])
def test_tiny_sets(count):
    assert find_duplicates(noise(count), turned=True) == []


@pytest.mark.parametrize("size", [(8, 8), (96, 64), (331, 331)])
def test_finds_recompressed_and_resized_copies(size):
    changes = [(1, 90), (1, 40), (0.5, None), (2, None), (0.5, 60), (2, 40)]
    photos = [photo(seed) for seed in range(10)]
    copies = [copy_of(photos[row], *change) for row, change in enumerate(changes)]
    pairs = find_duplicates(stored(photos + copies, size))
    assert rows_of(pairs) == [(row, row + 10) for row in range(len(changes))]
    assert all(not pair.exact and 0 < pair.difference < 0.65 for pair in pairs)


@pytest.mark.parametrize(
    "convert",
    [
        lambda pixels: pixels[..., :1],
        lambda pixels: np.tile(pixels, 5)[..., :13].astype(np.uint16) * 40,
        lambda pixels: pixels * np.float32(1e-9),
        lambda pixels: pixels * np.float32(1e20) - np.float32(1e22),
    ],
    ids=["grey", "13 bands of 16 bits", "tiny floats", "huge floats"],
)
def test_any_bands_and_range(convert):
    pixels = stored([photo(0), photo(1), copy_of(photo(0), 0.7, 70), photo(1), photo(2)])
    pairs = find_duplicates(convert(pixels))
    assert [pair[:3] for pair in pairs] == [(0, 2, False), (1, 3, True)]


@pytest.mark.parametrize("mark", [np.nan, np.inf, np.finfo(np.float32).min])
def test_no_data_marks_hide_nothing(mark):
    pixels = stored([photo(0), photo(1), copy_of(photo(0), 1, 80)]).astype(np.float32)
    pixels[:, :6, :6] = mark
    assert rows_of(find_duplicates(pixels)) == [(0, 2)]


@pytest.mark.parametrize("backdrop", [photo(0), Image.new("RGB", (144, 96), "grey")])
def test_different_objects_on_one_backdrop_are_not_duplicates(backdrop):
    images = []
    for shape in ("ellipse", "rectangle"):
        for colour in ("white", "black", "red", "blue"):
            for left in (20, 60, 100):
                images.append(backdrop.copy())
                getattr(ImageDraw.Draw(images[-1]), shape)((left, 40, left + 14, 54), fill=colour)
    images.append(copy_of(images[4], 1, 75))
    assert rows_of(find_duplicates(stored(images), turned=True)) == [(4, 24)]


def test_a_tint_is_not_a_duplicate():
    pixels = stored([photo(0), photo(0)]).astype(np.float32)
    pixels[1] += (40, -20, 0)  # at the same brightness
    assert find_duplicates(pixels, turned=True) == []


def test_nearly_uniform_patches_are_not_duplicates():
    grain = np.random.default_rng(0).integers(0, 4, (300, 32, 32, 1))
    assert find_duplicates((grain + np.array([38, 62, 75])).astype(np.uint8), turned=True) == []


@pytest.mark.parametrize("bands", [1, 3])
def test_flat_images_match_only_when_equal(bands):
    colours = np.array([[0, 0, 0], [10, 20, 200], [11, 20, 200], [0, 0, 0]], np.uint8)
    pixels = np.tile(colours[:, None, None, :bands], (1, 20, 20, 1))
    assert find_duplicates(pixels, turned=True) == [Pair(0, 3, True, 0.0)]


@pytest.mark.parametrize("side", [8, 32])
def test_handwritten_digits_are_not_duplicates(side):
    digits = [Image.fromarray(digit) for digit in (load_digits().images * 15).astype(np.uint8)]
    assert find_duplicates(stored(digits, (side, side)), turned=True) == []


def test_copies_are_found_across_many_buckets_and_the_same_every_time():
    originals = noise(3000)
    pixels = np.concatenate([originals, jittered(originals[:200])])
    pairs = find_duplicates(pixels)
    assert rows_of(pairs) == [(row, row + 3000) for row in range(200)]
    assert find_duplicates(pixels) == pairs


@pytest.mark.parametrize("change", [np.copy, jittered])
def test_a_thousand_copies_take_linear_work(change):
    pixels = CountedReads(change(noise(2)[np.arange(2000) % 2]))
    pairs = find_duplicates(pixels)
    assert len(pairs) == 1998
    assert link_rows(2000, rows_of(pairs)).tolist() == [0, 1] * 1000
    assert sum(pixels.reads) <= 8 * 2000


def test_distinct_images_are_read_once_and_in_chunks():
    pixels = CountedReads(noise(400, side=128))
    assert find_duplicates(pixels, turned=True) == []
    assert sum(pixels.reads) == 400 and max(pixels.reads) < 200


@pytest.mark.parametrize("size", [(8, 20), (96, 64), (224, 224)])
def test_finds_copies_in_every_orientation(size):
    changes = [(1, None), (1, 90), (1, 40), (0.5, None), (2, None), (0.7, 60), (2, 40)]
    photos = [photo(seed) for seed in range(10)]
    turns = zip(photos, Image.Transpose, changes, strict=False)
    pixels = stored(photos + [copy_of(p.transpose(turn), *how) for p, turn, how in turns], size)
    assert rows_of(find_duplicates(pixels, turned=True)) == [(row, row + 10) for row in range(7)]
    assert find_duplicates(pixels) == []


def test_eight_orientations_of_many_images_each_form_one_family():
    originals = noise(300)
    views = [np.rot90(way, k, (1, 2)) for way in (originals, originals[:, ::-1]) for k in range(4)]
    pairs = find_duplicates(jittered(np.concatenate(views)), turned=True)
    assert len(pairs) == 7 * 300 and link_rows(2400, pairs).tolist() == list(range(300)) * 8


@pytest.mark.parametrize("convert", [np.copy, lambda pixels: pixels * np.float32(1e-9)])
def test_finds_reframed_copies(convert):
    photos = [photo(seed, (240, 200)) for seed in range(8)]
    copies = [
        photos[0].crop((10, 4, 236, 190)),
        ImageOps.expand(photos[1], (30, 10, 50, 20)),
        ImageOps.expand(photos[2], 4, "white"),
        photos[3].point(lambda value: 1.2 * value - 10),
        copy_of(photos[0].crop((0, 8, 228, 200)), 0.8, 90),
    ]
    pixels = convert(stored(photos + copies, (160, 128)))
    families = link_rows(13, find_duplicates(pixels, turned=True))
    assert families.tolist() == [*range(8), 0, 1, 2, 3, 0]
    assert find_duplicates(pixels) == []


@pytest.mark.parametrize("lift, is_copy", [(5, True), (40, False)])
def test_a_lifted_shadow_is_forgiven_and_a_new_object_is_not(lift, is_copy):
    blocks = np.random.default_rng(0).integers(40, 256, (21, 21, 1), np.uint8)
    pair = np.stack([np.kron(blocks, np.ones((8, 8, 3), np.uint8))] * 2)
    pair[:, 40:96, 48:104] = 4
    pair[1, 60:76, 68:84] += lift
    assert (reframed.compare(pair, np.stack([reframed.MIDDLE] * 2)) is not None) == is_copy


def test_parts_of_one_make_that_differ_in_grain_are_not_reframed_copies():
    grid = np.where(np.arange(140) % 45 < 4, 40, 200)[:, None, None]
    parts = [grid + (np.asarray(photo(seed, (140, 140))) - 128.0) / 5 for seed in range(12)]
    pixels = np.stack([part[row : row + 128, :128] for row, part in enumerate(parts)])
    assert find_duplicates(pixels.astype(np.uint8), turned=True) == []


def test_the_siblings_of_an_augmented_export_are_paired():
    names = "a/p1_jpg.rf.0a.jpg a/p10_jpg.rf.0b.jpg b/p1_jpg.rf.0c.jpg a/x.jpg b/x.jpg"
    names += " set.rf.1/y.jpg set.rf.1/z.jpg a/p1_jpg.rf.0d.jpg"
    assert sibling_pairs(list(map(Path, names.split()))) == [(0, 2), (0, 7)]


def test_link_rows_numbers_components_in_order():
    assert link_rows(7, iter([(4, 6), (5, 1), (6, 1), (2, 2)])).tolist() == [0, 1, 2, 3, 1, 1, 1]
    assert link_rows(3, []).tolist() == [0, 1, 2]
    assert link_rows(0, []).tolist() == []
