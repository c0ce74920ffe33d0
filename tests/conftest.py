import os

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests and the commands that they start never touch the user's cache."""
    os.environ["PODIUM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("PODIUM_CACHE_GB", None)
