import pytest
import torch

from podium.models.build import ModelOptions, build_model
from podium.models.efforts import BUDGETS
from podium.models.recipes import Amount, default_recipe, with_network
from podium.models.sizes import choose_size
from podium.utils.errors import UserError


def recipe(counts=(50, 50), size=(224, 224), task="multiclass", **typed):
    return default_recipe(typed, Amount(counts, sum(counts), size, task=task)) | typed


@pytest.mark.parametrize(
    ("own", "counts", "size", "epochs", "probe", "merges"),
    [
        ((3000, 3000), [500] * 2, (224, 224), 5, "train", False),
        ((3000, 3000), [25_000] * 2, (168, 168), 2, None, True),
        ((140, 210), [1100] * 5, (140, 210), 2, None, True),
        ((140, 210), [50] * 1000, (182, 280), 2, "train", False),
        ((64, 64), [3] * 100, (224, 224), 10, "all", False),
        ((64, 64), [2500] * 2, (112, 112), 4, "train", False),
    ],
)
def test_quick_fits_the_amount_of_data(own, counts, size, epochs, probe, merges):
    assert choose_size(ModelOptions(), None, own, sum(counts), len(counts)) == size
    found = recipe(counts, size)
    assert (found["epochs"], found.get("probe"), "token_merge" in found) == (epochs, probe, merges)


def test_more_effort_is_more_of_everything(cpu):
    sizes = [choose_size(ModelOptions(), None, (900, 900), 3000, 5, effort) for effort in BUDGETS]
    found = [recipe([600] * 5, size, effort=e) for e, size in zip(BUDGETS, sizes, strict=True)]
    assert sizes[0] < sizes[1] < sizes[2]
    assert found[0]["epochs"] < found[1]["epochs"] and found[0]["freeze"] > found[1]["freeze"]
    assert [each["augment"] for each in found] == ["none", "light", "light"]
    assert with_network({"effort": "best"}, cpu)["arch"] == "dinov2_base"
    assert with_network({"effort": "best", "arch": "resnet18"}, cpu)["arch"] == "resnet18"
    assert "arch" not in with_network({"effort": "best", "weights": "small.pth"}, cpu)
    assert recipe(arch="resnet18", effort="standard").keys() == {
        "arch",
        "effort",
        "lr",
        "head_boost",
    }


@pytest.mark.parametrize("typed", [{"freeze": 0}, {"augment": "light"}, {"flip": 0.5}])
def test_a_more_thorough_command_keeps_no_shortcut(typed):
    ships = [1100] * 5, (140, 210)
    assert recipe(*ships)["patch_drop"] and recipe(*ships)["token_merge"]
    assert not recipe(*ships, **typed)["patch_drop"] and "token_merge" not in recipe(
        *ships, **typed
    )


def test_the_recipe_makes_way_for_typed_options():
    assert recipe()["best_by"] == "last" and recipe(patience=3)["best_by"] == "loss"
    assert recipe(epochs=0)["probe"] and recipe(epochs=0, head="mlp")["head_epochs"]
    assert not {"probe"} & {*recipe(head="mlp"), *recipe(settle_epochs=2)}
    assert recipe([5000] * 2)["sampler"] == "hard" and "sampler" not in recipe([5000] * 2, epochs=9)
    assert recipe(effort="standard")["flip"] == 0
    assert "flip" not in recipe(effort="standard", augment="aerial")


def test_validation_takes_nothing_from_a_few_images_unless_it_is_asked_for():
    assert recipe([1] * 9)["val_share"] == 0 and recipe([3] * 9)["probe"] == "all"
    assert recipe([29] * 4)["probe"] == "all" and recipe([30] * 4)["probe"] == "train"
    assert recipe([3] * 9, folds=3)["probe"] == recipe([3] * 9, val_share=0.3)["probe"] == "train"


def test_less_than_a_batch_is_only_probed_unless_tuning_is_asked_for():
    assert recipe([3] * 5)["epochs"] == recipe([3] * 5, metric="f1")["epochs"] == 0
    for found in (recipe([4] * 4), recipe([3] * 5, lr=1e-5), recipe([3] * 5, flip=0.5)):
        assert found["epochs"] == 10


def test_tags_numbers_and_rare_classes_keep_a_trained_head():
    rare = recipe([500, 12], metric="balanced-accuracy")
    for found in (recipe(task="multilabel"), recipe(task="regression"), rare):
        assert found["settle_epochs"] and "probe" not in found
    assert recipe(task="regression", effort="best")["augment"] == "none"


@torch.no_grad()
def test_the_token_head_sees_the_class_token_of_the_whole_block():
    whole, token = (
        build_model(ModelOptions(weights="none", head=head), 3).eval()
        for head in ("linear", "token")
    )
    token.load_state_dict({k: v for k, v in whole.state_dict().items() if "head" not in k}, False)
    images = torch.rand(2, 3, 28, 42)
    expected = whole(images, stop=-1)[:, :384]
    torch.testing.assert_close(token(images, stop=-1), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="--head token is for DINOv2"):
        build_model(ModelOptions("tiny_cnn", head="token"), 3)
