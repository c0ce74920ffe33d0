import os
import subprocess
import sys

from tests.helpers import ROOT, TINY, read_json


def test_the_wheel_holds_one_package_that_trains_outside_the_checkout(photos, tmp_path):
    site = tmp_path / "site"
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"
    subprocess.run([*pip, "--target", site, ROOT], check=True)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {
        "bin",
        "podium",
    }
    command = [site / "bin/podium", "--data", photos, *map(str, TINY), "--output-dir", "run"]
    env = os.environ | {"PYTHONPATH": str(site)}
    said = subprocess.run(
        command, cwd=tmp_path, env=env, check=True, capture_output=True, text=True
    )
    assert "next: podium predict run" in said.stdout
    assert read_json(tmp_path / "run/summary.json")["val"]["accuracy"] == 1
