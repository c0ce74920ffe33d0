import errno
import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import tifffile
from PIL import Image

from podium.data.cache import NoRoom, cache_folder, cached_array, entry_path
from podium.data.pixels import Decoder, ImageHeaders, load_pixels
from podium.data.readers import Photo


@pytest.fixture(autouse=True)
def small_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PODIUM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PODIUM_CACHE_GB", "0.001")


def store(key, value, size=400_000):
    return cached_array(key, size, lambda notes: [np.full((1, size), value, np.uint8)])[0]


def test_the_oldest_entry_makes_room_and_stays_readable_while_mapped():
    first, second = store("first", 1), store("second", 2)
    for path in (entry_path("second"), *entry_path("second").iterdir()):
        os.utime(path, (0, 0))
    store("third", 3)
    assert sorted(cache_folder().iterdir()) == [entry_path("first"), entry_path("third")]
    assert (second == 2).all() and np.array_equal(store("first", 9), first)
    with pytest.raises(NoRoom, match="PODIUM_CACHE_GB"):
        store("huge", 4, 2_000_000)


def test_two_writers_at_once_both_get_the_array():
    both_writing = Barrier(2, timeout=30)

    def chunks(notes):
        yield np.zeros((1, 9))
        both_writing.wait()
        yield np.ones((1, 9))

    with ThreadPoolExecutor(2) as pool:
        arrays = list(pool.map(lambda _: cached_array("shared", 144, chunks)[0], range(2)))
    assert [array.sum(1).tolist() for array in arrays] == [[0, 9]] * 2
    assert len(list(cache_folder().iterdir())) == 1


def test_an_interrupted_or_damaged_entry_is_made_again():
    def chunks(notes):
        yield np.zeros((1, 9))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_array("entry", 144, chunks)
    assert (store("entry", 1) == 1).all()
    (entry_path("entry") / "array").write_bytes(b"\1")
    assert (store("entry", 2) == 2).all()


@pytest.mark.parametrize("limit", ["1", "0"])
def test_mixed_depths_keep_their_brightness_and_bad_files_get_no_row(
    tmp_path, cpu, monkeypatch, limit
):
    monkeypatch.setenv("PODIUM_CACHE_GB", limit)
    paths = [tmp_path / name for name in ("eight.png", "missing.png", "sixteen.tif")]
    Image.new("RGB", (8, 6), (255, 51, 0)).save(paths[0])
    tifffile.imwrite(paths[2], np.full((6, 8, 3), 1001, np.uint16), photometric="rgb")
    pixels = load_pixels(Decoder(paths, (6, 8), 3, None, ImageHeaders.of(paths).dtype), cpu)
    assert isinstance(pixels.array, Decoder) == (limit == "0")
    assert pixels.files.tolist() == [0, 2] and "missing.png" in pixels.problems[1]
    assert pixels.array[np.array([1, 0])][:, 0, 0].tolist() == [[1001] * 3, [65535, 13107, 0]]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (MemoryError(), "is too large for the free memory"),
        (OSError(errno.EIO, "Input/output error"), "cannot be read: Input/output error"),
        (PermissionError(errno.EACCES, "Permission denied", "b.png"), "cannot be opened"),
        (RuntimeError("allocation failed"), "allocation failed"),
    ],
)
def test_a_passing_failure_is_not_kept_as_the_files(tmp_path, cpu, monkeypatch, error, cause):
    paths = [tmp_path / name for name in ("a.png", "b.png", "broken.png")]
    Image.new("RGB", (4, 4), "red").save(paths[0])
    Image.new("L", (4, 4), 9).save(paths[1])
    paths[2].write_text("no image")
    decoder, decode = Decoder(paths, (4, 4), 3, None, np.dtype("uint8")), Photo.decode

    def fail_on_grey(self, *args):
        if self.stored.grey:
            raise error
        return decode(self, *args)

    with monkeypatch.context() as patch:
        patch.setattr(Photo, "decode", fail_on_grey)
        assert cause in load_pixels(decoder, cpu).problems[1]
    pixels = load_pixels(decoder, cpu)
    assert list(pixels.problems) == [2] and (pixels.array[np.array([1])] == 9).all()
    monkeypatch.delattr(Photo, "decode")  # A file that stays bad does not undo the cache.
    assert load_pixels(decoder, cpu).problems == pixels.problems
