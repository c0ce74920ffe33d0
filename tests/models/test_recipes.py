import pytest
import torch

from podium.models.build import ModelOptions, build_model
from podium.models.recipes import choose_size, default_recipe
from podium.utils.errors import UserError


@pytest.mark.parametrize(
    ("own", "images", "size", "epochs", "settles"),
    [
        ((3000, 3000), 1000, (224, 224), 5, True),
        ((3000, 3000), 50_000, (168, 168), 2, False),
        ((140, 210), 5500, (140, 210), 2, False),
        ((64, 64), 200, (168, 168), 10, True),
        ((64, 64), 5000, (112, 112), 4, True),
    ],
)
def test_small_sets_get_more_pixels_and_epochs(own, images, size, epochs, settles):
    assert choose_size(ModelOptions(), None, own, images) == size
    recipe = default_recipe({}, size, images, 3)
    assert (recipe["epochs"], bool(recipe["settle_epochs"])) == (epochs, settles)


def test_the_recipe_makes_way_for_typed_options():
    def recipe(**typed):
        return default_recipe(typed, (224, 224), 100, 3)

    assert recipe()["best_by"] == "last" and recipe(patience=3)["best_by"] == "loss"
    assert recipe(epochs=0)["head_epochs"] and not recipe()["head_epochs"]
    assert not recipe(head="mlp")["settle_epochs"]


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
