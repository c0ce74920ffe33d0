import pytest

from podium.data.formats.layouts import Tree
from podium.data.formats.roles import role_in


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("catsTest", "test"),
        ("instances_train2017", "train"),
        ("train_val", "trainval"),
        ("pets_train/val", "val"),
        ("contest/strain", None),
    ],
)
def test_the_last_word_of_a_path_gives_its_split(name, role):
    assert role_in(name) == role


def test_lists_of_splits_are_known_by_their_names(tmp_path):
    for name in ("train_list", "test", "test_results", "cat_train"):
        (tmp_path / f"{name}.txt").touch()
    assert set(Tree(tmp_path).split_lists()) == {"train_list", "test"}
