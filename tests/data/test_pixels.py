import numpy as np
import pytest
import tifffile
from PIL import Image

from podium.data.pixels import Decoder, ImageHeaders, load_pixels
from podium.utils import threads

SIZE = 8, 8
PICTURE = np.linspace(0.1, 0.9, 192).reshape(*SIZE, 3)


@pytest.fixture
def files(tmp_path_factory):
    """One picture at each depth: 8 is an 8-bit file, and the others are 16-bit ones."""

    def write(*depths):
        folder = tmp_path_factory.mktemp("depths")
        paths = [folder / f"{row}_{bits}.tif" for row, bits in enumerate(depths)]
        for path, bits in zip(paths, depths, strict=True):
            values = (PICTURE * (2**bits - 1)).astype("u1" if bits == 8 else "u2")
            tifffile.imwrite(path, values, photometric="rgb")
        return paths

    return write


def load_set(paths, cpu, **options):
    return load_pixels(Decoder.for_set(paths, ImageHeaders.of(paths), SIZE, None, **options), cpu)


def config_of(pixels):
    facts = {"stored_size": list(SIZE), "channels": 3, "any_range": False}
    return facts | {"dtype": pixels.array.dtype.name, "peaks": pixels.peaks}


def refused(pixels, paths):
    assert all(str(paths[row]) in problem for row, problem in pixels.problems.items())
    return list(pixels.problems)


@pytest.mark.parametrize(
    ("depths", "rows"),
    [
        ((8, 8, 12), [2]),
        ((8, 8, 14), [2]),
        ((12, 12, 8), [2]),
        ((8, 16, 16, 12), [3]),
        ((8, 16, 16), []),
        ((12, 10, 16), []),  # Files of one type may be dark or bright.
    ],
)
def test_the_files_that_do_not_fit_their_set_are_named(files, cpu, depths, rows):
    paths = files(*depths)
    assert refused(load_set(paths, cpu), paths) == rows
    assert not load_set(paths, cpu, check_depth=False).problems


@pytest.mark.parametrize(
    ("trained", "given", "rows"),
    [
        ((8,), (8, 16, 16, 12), [3]),
        ((8,), (14,), [0]),
        ((12,), (8, 12, 10, 13, 16), [0, 4]),
        ((16,), (8, 16, 12), [2]),
        ((16, 16, 12), (8, 12), []),  # It was trained on a file as dark.
    ],
)
def test_the_files_that_do_not_fit_a_model_are_named(files, cpu, trained, given, rows):
    config, paths = config_of(load_set(files(*trained), cpu)), files(*given)
    assert refused(load_pixels(Decoder.for_run(config, paths, None), cpu), paths) == rows


@pytest.mark.parametrize(("mean", "rows"), [([0.03] * 3, [0]), ([0.4] * 3, []), ((), [0])])
def test_a_run_without_peaks_is_judged_by_its_mean(files, cpu, mean, rows):
    config = {"stored_size": SIZE, "channels": 3, "any_range": False, "dtype": "uint16"}
    paths = files(8, 12, 16)
    assert refused(load_pixels(Decoder.for_run(config, paths, None, mean=mean), cpu), paths) == rows


def test_images_in_memory_decode_as_their_files_do(files, cpu, monkeypatch):
    paths = files(8)
    stored, array = load_set(paths, cpu), tifffile.imread(paths[0])
    mixed = Decoder.for_run(config_of(stored), [array, Image.fromarray(array), *paths], None)
    assert (load_pixels(mixed, cpu).array == stored.array).all()
    monkeypatch.setattr(threads, "ThreadPoolExecutor", None)  # One image needs none.
    alone = load_pixels(Decoder.for_run(config_of(stored), [array], None), cpu)
    assert alone.digest == stored.digest


def test_an_arrays_fourth_band_is_data_if_the_model_takes_four():
    array, row = np.tile(np.uint8([1, 2, 3, 0]), (*SIZE, 1)), np.array([0])
    assert (Decoder([array], SIZE, 4, None, array.dtype)[row] == array).all()
    assert (Decoder([array], SIZE, 3, None, array.dtype)[row] == 255).all()
