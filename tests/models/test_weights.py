import json
import pickle
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import save_file
from torchvision.models import SqueezeNet1_1_Weights, squeezenet1_1

from podium.models import weights
from podium.models.build import ModelOptions, build_model
from podium.models.weights import WeightsUnavailable
from podium.utils.errors import UserError

FIRST = "features.0.weight"


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """Empty caches, and no network."""

    def refuse(*args, **kwargs):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", refuse)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    monkeypatch.setattr(weights, "urlopen", refuse)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


@pytest.fixture
def state():
    return squeezenet1_1().state_dict()


def build(choice):
    return build_model(ModelOptions("squeezenet1_1", str(choice)), 2)


def first_layer(model):
    return model.groups["stem"][0].weight


@pytest.mark.parametrize(
    "save",
    [
        save_file,
        torch.save,
        lambda state, path: torch.save({"model": state, "epoch": 3}, path),
        lambda state, path: torch.save({f"module.{k}": v.double() for k, v in state.items()}, path),
    ],
)
def test_usual_files_load_whatever_their_name(save, state, tmp_path):
    save(state, tmp_path / "weights.bin")
    loaded = first_layer(build(tmp_path / "weights.bin"))
    assert loaded.dtype == torch.float32 and torch.equal(loaded, state[FIRST])


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda state: state.pop(FIRST), f"missing: {FIRST}"),
        (lambda state: state.update(extra=torch.ones(1)), "unexpected: extra"),
        (lambda state: state.update({FIRST: torch.ones(2)}), f"wrong shape: {FIRST}"),
        (lambda state: state[FIRST][0].fill_(torch.nan), f"not finite: {FIRST}"),
        (lambda state: state.update(epoch=3), "not a state dict"),
    ],
)
def test_a_file_that_does_not_fit_is_named(edit, fault, state, tmp_path):
    edit(state)
    torch.save(state, tmp_path / "other.pth")
    with pytest.raises(UserError, match=f"other.pth .*{fault}"):
        build(tmp_path / "other.pth")


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("length", [0, 5, 100_000])
def test_a_truncated_file_is_named(save, length, state, tmp_path):
    path = tmp_path / "cut.bin"
    save(state, path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match=r"cannot read the weights .*cut\.bin"):
        build(path)


@pytest.mark.parametrize(
    ("is_zip", "cause"), [(True, "more than tensors"), (False, "more than tensors|could run code")]
)
def test_a_pickled_module_is_refused(tmp_path, is_zip, cause):
    torch.save(squeezenet1_1(), tmp_path / "whole.pth", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(UserError, match=cause):
        build(tmp_path / "whole.pth")


def test_the_old_format_loads_only_if_torch_can_read_it_safely(state, tmp_path):
    torch.save(state, old := tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    try:
        torch.load(old, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(UserError, match=r"old\.pth.*before torch 1\.6.*convert"):
            build(old)
    else:
        assert torch.equal(first_layer(build(old)), state[FIRST])


@pytest.mark.parametrize(
    ("choice", "message"),
    [("gone.pth", "no such file"), (".", "is a folder"), ("IMAGENET1K_V9", "has IMAGENET1K_V1")],
)
def test_a_wrong_choice_is_explained(choice, message):
    with pytest.raises(UserError, match=message):
        build(choice)


@pytest.mark.parametrize("choice", ["default", "IMAGENET1K_V1", "some_tag", "hf:owner/model"])
def test_a_failed_download_names_the_option(choice):
    with pytest.raises(WeightsUnavailable, match=r"no network.*--weights"):
        build(choice)


def cache_as_timm_does(tmp_path, name, state):
    repo, commit = tmp_path / "hub" / f"models--timm--{name}", "a" * 40
    files = repo / "snapshots" / commit
    files.mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    save_file(state, files / "model.safetensors")
    return files


def test_weights_that_timm_cached_fetch_their_statistics(state, tmp_path, monkeypatch):
    files = cache_as_timm_does(tmp_path, "squeezenet1_1.some_tag", state)
    with pytest.raises(UserError, match=r"config\.json.*model\.safetensors with --mean and --std"):
        build("some_tag")

    def download(repo, name, revision):
        assert (name, revision) == ("config.json", files.name)
        stated = {"pretrained_cfg": {"mean": [0.25] * 3, "std": [0.5] * 3}}
        (files / name).write_text(json.dumps(stated))
        return files / name

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *args, **kwargs: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    model = build("some_tag")
    assert (model.mean == 0.25).all() and (model.std == 0.5).all()


def test_offline_timm_knows_a_tags_statistics_and_the_table_the_defaults(tmp_path, monkeypatch):
    for name in ("resnet50.a1_in1k", "tf_efficientnet_b0.ap_in1k"):
        cache_as_timm_does(tmp_path, name, {})
    found = weights.find_weights("tf_efficientnet_b0", "ap_in1k")
    assert found.statistics == ([0.5] * 3, [0.5] * 3)
    monkeypatch.setitem(sys.modules, "timm.models", None)
    assert weights.find_weights("resnet50", "a1_in1k").statistics is None


def test_a_warm_hub_cache_needs_no_network_and_brings_its_statistics(state, tmp_path):
    files = cache_as_timm_does(tmp_path, "squeezenet1_1.some_tag", state)
    stated = {"pretrained_cfg": {"mean": [0.25] * 3, "std": [0.5] * 3}}
    (files / "config.json").write_text(json.dumps(stated))
    for choice in ("some_tag", "hf:timm/squeezenet1_1.some_tag"):
        model = build(choice)
        assert torch.equal(first_layer(model), state[FIRST])
        assert model.mean.flatten().tolist() == [0.25] * 3


@pytest.mark.parametrize("is_zip", [True, False])
def test_torchvisions_own_cache_is_used(state, is_zip):
    name = SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]
    path = Path(torch.hub.get_dir(), "checkpoints", name)
    path.parent.mkdir(parents=True)
    torch.save(state, path, _use_new_zipfile_serialization=is_zip)
    assert torch.equal(first_layer(build("default")), state[FIRST])


def test_torchvisions_first_release_comes_from_the_hub_if_its_host_is_out_of_reach(
    state, tmp_path, monkeypatch
):
    def download(repo, name, revision):
        assert repo == "timm/squeezenet1_1.tv_in1k"
        is_weights = name == "model.safetensors"
        return cache_as_timm_does(tmp_path, repo[5:], state) / name if is_weights else name

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *args, **kwargs: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert torch.equal(first_layer(build("IMAGENET1K_V1")), state[FIRST])
    with pytest.raises(WeightsUnavailable, match=r"download\.pytorch\.org"):
        weights.find_weights("resnet50", "IMAGENET1K_V2")  # The hub's copy is another release.
    monkeypatch.setattr(weights, "urlopen", lambda *_, **__: pytest.fail("it is cached now"))
    assert torch.equal(first_layer(build("default")), state[FIRST])
