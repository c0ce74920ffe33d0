import os

import pytest
import torch
from safetensors.torch import save_file

import main  # noqa: F401 (loads the checkout as the package `podium`)
from podium.models.weights import WeightsUnavailable, find_weights
from podium.utils.distributed import Runtime
from tests.helpers import cli, make_classes, make_voc, train, weights


def pytest_configure():
    """One thread, here and in the commands that tests start: draws depend on their number."""
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests and the commands that they start never touch the user's cache."""
    os.environ["PODIUM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("PODIUM_CACHE_GB", None)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three classes of 16 images. Tests must not change it."""
    return make_classes(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def trained(photos, tmp_path_factory, private_cache):
    return train(photos, tmp_path_factory.mktemp("trained"), "--val-share", 0.25)


@pytest.fixture(scope="session")
def pretrained(trained, tmp_path_factory):
    """Flags that start `tiny_cnn` from a weight file, so that layers may be frozen."""
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    body = {k.removeprefix("groups."): v for k, v in weights(trained).items() if ".st" in k}
    save_file(body, path)
    return "--weights", path


@pytest.fixture(scope="session")
def dinov2():
    """The default network's published weights, which are downloaded once."""
    try:
        return find_weights("dinov2_small", "hf:facebook/dinov2-small")
    except WeightsUnavailable as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def voc(tmp_path_factory):
    return make_voc(tmp_path_factory.mktemp("voc"))


@pytest.fixture
def cpu():
    return Runtime(torch.device("cpu"))


@pytest.fixture
def fails(capsys):
    """Run a command that must fail, and give its message."""

    def run(*arguments):
        capsys.readouterr()
        assert cli(*arguments) == 1
        message = capsys.readouterr().err
        assert "Traceback" not in message
        return message

    return run
