"""A machine's ranks, here three threads, share the decoding, the features and the fingerprints."""

import errno
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from threading import Barrier, current_thread

import numpy as np
import pytest
import torch
from PIL import Image

from podium.data import pixels as module
from podium.data.cache import Chunk, NoRoom, cache_folder, key_of, shared_array
from podium.data.fingerprints import fingerprints, shared_fingerprints
from podium.data.loader import BATCHES_AHEAD, DeviceArray, Loader
from podium.data.pixels import Decoder, load_pixels
from podium.utils.distributed import Runtime
from tests.helpers import assert_same_run, train

RANKS, SIZE = 3, (24, 32)


def on_each_rank(work):
    meeting, values = Barrier(RANKS, timeout=30), [None] * RANKS

    @dataclass(frozen=True)
    class Rank(Runtime):
        place = property(lambda self: (self.local_rank, RANKS))

        def gather_here(self, value):
            values[self.local_rank] = value
            meeting.wait()
            gathered = list(values)
            meeting.wait()
            return gathered

    with ThreadPoolExecutor(RANKS) as pool:
        return list(pool.map(work, [Rank(torch.device("cpu"), local_rank=r) for r in range(RANKS)]))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PODIUM_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def decoder(photos, monkeypatch):
    """Of 48 images and 2 missing files, in chunks of 4."""
    monkeypatch.setattr(module, "THREADS", 4)
    monkeypatch.setattr(module, "CHUNK_BYTES", 1)
    paths = sorted(photos.rglob("*.png"))
    paths[5:5], paths[30:30] = [photos / "missing.png"], [photos / "gone.png"]
    return Decoder(paths, SIZE, 3, None, np.dtype("uint8"))


@pytest.fixture
def decoded(monkeypatch):
    """The rows of each call that decodes."""
    calls, decode = [], Decoder.decode
    monkeypatch.setattr(Decoder, "decode", lambda d, rows: calls.append(rows) or decode(d, rows))
    return calls


@pytest.mark.parametrize("limit", ["1", "0.0001", "0"])
def test_each_file_is_decoded_once_and_the_digest_is_the_whole_arrays(
    decoder, decoded, monkeypatch, limit
):
    expected, _ = decoder.decode(np.arange(50))
    decoded.clear()
    monkeypatch.setenv("PODIUM_CACHE_GB", limit)
    results = on_each_rank(lambda runtime: load_pixels(decoder, runtime))
    assert sorted(np.concatenate(decoded)) == list(range(50))
    if limit != "0":  # The next run tries only the bad files, even if the pixels did not fit.
        decoded.clear()
        results += on_each_rank(lambda runtime: load_pixels(decoder, runtime))
        assert np.concatenate(decoded).tolist() == [5, 30]
    for pixels in results:
        assert isinstance(pixels.array, Decoder) == (limit != "1")
        assert list(pixels.problems) == [5, 30]
        assert np.array_equal(pixels.array[np.arange(48)], expected)
        assert pixels.digest == key_of(zlib.crc32(expected), 48, ((*SIZE, 3), "uint8", False))


def test_features_and_fingerprints_do_not_depend_on_the_ranks(decoder, cpu, monkeypatch):
    monkeypatch.setattr("podium.data.thumbnails.CHUNK_VALUES", 1)
    pixels, rows, workers = load_pixels(decoder, cpu), np.arange(1, 48), []

    def compute(images):
        workers.extend([current_thread()] * (len(images) > 1))
        return images.mean(3)

    def work(runtime):
        loader = Loader(DeviceArray(pixels.array, runtime), pixels.digest, rows, 1, SIZE, 5)
        features = loader.with_features(rows, 1, "", compute).inputs(rows)
        return features, shared_fingerprints(pixels, True, runtime)

    results = on_each_rank(work)
    assert len(workers) == 10 and len(set(workers)) == RANKS
    shutil.rmtree(cache_folder())
    alone, _ = work(cpu)
    for features, prints in results:
        assert torch.equal(features, alone)
        assert prints.tobytes() == fingerprints(pixels.array, np.arange(48), True).tobytes()


def test_new_and_changed_files_cost_only_themselves(photos, tmp_path, cpu, decoded):
    paths, computed = sorted(shutil.copytree(photos, tmp_path / "photos").rglob("*.png")), []

    def load(paths):
        pixels = load_pixels(Decoder(paths, SIZE, 3, None, np.dtype("uint8")), cpu)
        rows, store = np.arange(len(paths)), DeviceArray(pixels.array, cpu)
        loader = Loader(store, pixels.digest, rows, 1, SIZE, 5, keys=pixels.keys)
        loader = loader.with_features(rows, 1, "", lambda x: computed.append(len(x)) or x.mean(3))
        prints = shared_fingerprints(pixels, True, cpu)
        return pixels.digest, *(
            x.tobytes() for x in (pixels.array[rows], loader.inputs(rows).numpy(), prints)
        )

    load(paths[::2])
    load(paths[3:])
    Image.open(paths[9]).rotate(180).save(paths[9])
    decoded.clear(), computed.clear()
    grown = load(paths)
    assert np.concatenate(decoded).tolist() == [1, 9]
    assert computed == [1, 2]  # one row to learn the shape, and the two
    shutil.rmtree(cache_folder())
    assert load(paths) == grown


def test_a_set_that_outgrows_the_limit_is_streamed(decoder, cpu, monkeypatch):
    monkeypatch.setenv("PODIUM_CACHE_GB", "0.0001")
    assert isinstance(
        load_pixels(replace(decoder, paths=decoder.paths[:30]), cpu).array, np.ndarray
    )
    assert isinstance(load_pixels(decoder, cpu).array, Decoder)


def test_a_full_disk_on_one_rank_is_no_room_on_all():
    def work(runtime):
        def chunks():
            if runtime.local_rank == 1:
                raise OSError(errno.ENOSPC, "No space left on device")
            yield Chunk(runtime.local_rank, np.ones((1, 4)))

        with pytest.raises(NoRoom, match="No space left"):
            shared_array("entry", 96, chunks, runtime)

    on_each_rank(work)
    assert not list(cache_folder().iterdir())


def test_a_set_past_the_limit_is_read_ahead_and_trains_the_same(
    photos, trained, tmp_path, monkeypatch
):
    threads, read = [], Decoder.__getitem__
    monkeypatch.setattr(
        Decoder, "__getitem__", lambda *a: threads.append(current_thread()) or read(*a)
    )
    monkeypatch.setenv("PODIUM_CACHE_GB", "0.0001")
    assert_same_run(train(photos, tmp_path / "run", "--val-share", 0.25), trained)
    ahead = [thread for thread in threads if thread is not current_thread()]
    assert len(ahead) == 3 * (5 + 2)  # every training and validation batch of the three epochs


def test_only_a_few_batches_are_read_ahead(decoder, decoded, cpu):
    batches = DeviceArray(decoder, cpu).read_ahead(range(6, 29), lambda row: np.array([row]))
    assert next(batches) == 6
    batches.close()
    assert len(decoded) <= 1 + BATCHES_AHEAD
