"""The Python API, as docs/api.md describes it."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import podium
from podium.utils.training.optim import Optimizer
from tests.helpers import ROOT, assert_same_run, cli, held_out, read_csv, read_json

TINY = {"arch": "tiny_cnn", "batch_size": 8, "device": "cpu", "epochs": 3, "val_share": 0.25}
TINY["amp"] = False


@pytest.fixture(scope="module")
def model(trained):
    return podium.load(trained, device="cpu")


def test_keywords_give_the_commands_run_and_leave_the_generator_alone(
    photos, trained, tmp_path, capsys
):
    before = torch.get_rng_state()
    model = podium.train(data=str(photos), output_dir=tmp_path, verbose=False, **TINY)
    assert_same_run(tmp_path, trained)
    assert model.summary == read_json(trained / "summary.json")
    assert model.classes == ["blue", "green", "red"]
    model.predict(photos, tta=4)
    assert torch.equal(before, torch.get_rng_state()) and capsys.readouterr().out == ""


def test_files_pictures_and_arrays_get_the_same_answer(model, photos):
    path = photos / "red/red0_1.png"
    result = model.predict([path, str(path), Image.open(path), np.asarray(Image.open(path))])
    assert result.labels == ["red"] * 4 and result.probabilities.shape == (4, 3)
    for one in (path, Image.open(path), np.asarray(Image.open(path))):
        alone = model.predict(one).probabilities
        np.testing.assert_allclose(result.probabilities, alone.repeat(4, 0), atol=1e-6)


def test_a_folder_gives_validations_logits(model, photos, trained):
    result, stored = model.predict(photos), held_out(trained)
    rows = [result.ids.index(name) for name in stored.ids]
    np.testing.assert_allclose(result.logits[rows], stored.logits, atol=1e-4)


@torch.no_grad()
def test_the_module_and_the_embedding_lead_to_predicts_logits(model, photos):
    array = np.array(Image.open(photos / "blue/blue0_0.png"))
    logits = model.predict(array).logits
    images = torch.from_numpy(array).permute(2, 0, 1)[None] / 255
    np.testing.assert_allclose(model.module(images), logits, atol=1e-5)
    features = model.embed([array, array])
    assert features.shape == (2, 64)
    head = model.networks[0].groups["head"]
    np.testing.assert_allclose(head(torch.from_numpy(features[:1])), logits, atol=1e-5)


def test_a_loaded_model_needs_no_files_and_writes_none(photos, trained, tmp_path, monkeypatch):
    model = podium.load(shutil.copytree(trained, tmp_path / "run"), device="cpu")
    shutil.rmtree(tmp_path / "run")
    monkeypatch.setenv("PODIUM_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    files = sorted(photos.rglob("*.png"))
    with ThreadPoolExecutor(4) as pool:
        labels = list(pool.map(lambda file: model.predict(file).labels[0], files))
    assert labels == [file.parent.name for file in files] and not list(tmp_path.iterdir())


def test_errors_are_exceptions(model, photos, tmp_path):
    (tmp_path / "broken.png").write_text("no image")
    with pytest.raises(podium.UserError, match=r"broken\.png is not an image"):
        model.predict([photos / "red/red0_0.png", tmp_path / "broken.png"])
    with pytest.raises(podium.UserError, match="is not a run"):
        podium.load(tmp_path)
    with pytest.raises(TypeError, match="did you mean epochs"):
        podium.train(data=photos, epoch=3)
    with pytest.raises(podium.UserError, match="--schedule must be one of one-cycle"):
        podium.train(data=photos, schedule="cosin", output_dir=tmp_path / "run")


def test_ctrl_c_within_a_step_saves_no_half_step(photos, trained, tmp_path, monkeypatch):
    step = Optimizer.step

    def interrupted(optimizer):
        step(optimizer)
        if optimizer.steps == 8:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Optimizer, "step", interrupted)
        podium.train(data=photos, output_dir=tmp_path, **TINY)
    with pytest.warns(UserWarning, match="has not finished training"):
        podium.load(tmp_path)
    podium.train(output_dir=tmp_path, resume=True, device="cpu")  # The options are the stored ones.
    assert_same_run(tmp_path, trained)


def test_predict_prints_the_answer_for_one_image(photos, trained, tmp_path, capsys):
    flags = "--data", photos / "red/red0_1.png", "--probabilities", "--output", tmp_path / "p.csv"
    assert cli("predict", trained, *flags) == 0
    probability = float(read_csv(tmp_path / "p.csv")[0]["red"])
    assert f"red0_1.png: red ({probability:.1%})" in capsys.readouterr().out


def test_importing_changes_nothing_in_the_process(tmp_path):
    (tmp_path / "podium").symlink_to(ROOT)
    script = """
import json, logging, os, signal, sys, warnings
import numpy, torch, tqdm, torch.distributed.nn
from PIL import Image

def state():
    return repr([
        Image.MAX_IMAGE_PIXELS, warnings.filters, sys.path, dict(os.environ), sys.stdout.errors,
        signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), torch.get_num_threads(),
        logging.getLogger("tifffile").level, logging.root.handlers, torch.get_rng_state().sum(),
    ])

before = state()
import podium
print(json.dumps([before, state(), sorted({"data", "models", "utils"} & set(sys.modules))]))
"""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env)
    before, after, claimed = json.loads(said)
    assert before == after and not claimed
