import pytest

from podium.data.formats.names import NameIndex, natural_key

FILES = ["cats/1.jpg", "dogs/1.jpg", "x/007.png", "x/cafe\u0301.JPG", "two.dots.jpg", "bare"]


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("cats/1.jpg", [0]),
        (".\\dogs\\1.jpg", [1]),
        ("dogs/1", [1]),
        ("1.jpg", [0, 1]),
        ("007", [2]),
        ("7.0", [2]),
        ("caf\u00e9.jpg", [3]),
        ("two.dots", [4]),
        ("C:\\Users\\me\\cats\\1.jpg", [0]),
        ("bare.jpg", [5]),
        ("foxes/1.jpg", []),
        ("cats/1.png", []),
        ("", []),
    ],
)
def test_ids_match_by_path_name_or_stem(name, found):
    assert NameIndex(FILES).find(name) == found


def test_the_closest_spelling_wins():
    index = NameIndex(["a/07.jpg", "a/7.jpg", "a/B.jpg", "a/b.jpg"])
    assert [index.find(name) for name in ("07", "7", "B", "b", "007")] == [
        [0],
        [1],
        [2],
        [3],
        [0, 1],
    ]


def test_natural_order():
    names = ["1", "2", "10", "a2", "A10", "b"]
    assert sorted(set(names), key=natural_key) == names
