"""Installed, Podium is one package that works beside a user's own modules."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, TINY, read_json

SOURCE = "data", "models", "utils"
SNIPPET = """
import site, sys
site.addsitedir(sys.argv[1])
import podium, utils

assert utils.MINE
model = podium.load("run")
print(model.predict(sys.argv[2]).labels, model.embed(sys.argv[2]).shape)
"""


@pytest.fixture
def install(tmp_path):
    """From a copy, since building leaves files in the tree."""
    tree, site = tmp_path / "tree", tmp_path / "site"
    shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "runs", "datasets", "build"))
    (tmp_path / "utils.py").write_text("MINE = True")

    def run(*how):
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"
        subprocess.run([*pip, "--target", site, *how, tree], check=True)
        return site

    return run


def use(site, image):
    command = [sys.executable, "-c", SNIPPET, site, image]
    return subprocess.check_output(command, cwd=site.parent, text=True).strip()


def test_the_wheel_holds_one_package_that_trains_outside_the_checkout(photos, install, tmp_path):
    site = install()
    assert {p.name for p in site.iterdir() if "dist-info" not in p.name} == {"bin", "podium"}
    files = [path.relative_to(ROOT) for name in SOURCE for path in (ROOT / name).rglob("*.py")]
    assert all((site / "podium" / file).is_file() for file in [*files, "py.typed"])
    command = [site / "bin/podium", "--data", photos, *map(str, TINY), "--output-dir", "run"]
    env = os.environ | {"PYTHONPATH": str(site)}
    said = subprocess.check_output(
        command, cwd=tmp_path, env=env, text=True, stderr=subprocess.STDOUT
    )
    assert said.splitlines()[-1].startswith("next: podium predict run")
    assert read_json(tmp_path / "run/summary.json")["val"]["accuracy"] == 1
    assert use(site, photos / "red/red0_0.png") == "['red'] (1, 64)"


def test_an_editable_install_works_too(photos, trained, install, tmp_path):
    shutil.copytree(trained, tmp_path / "run")
    assert use(install("--editable"), photos / "red/red0_0.png") == "['red'] (1, 64)"
