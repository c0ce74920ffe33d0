from pathlib import Path

import pytest

from podium.data.formats.sources import (
    MAX_CLASSES,
    DataOptions,
    Source,
    class_names,
    find_images,
    find_splits,
)
from podium.utils.errors import UserError


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Make empty files under a fresh working directory."""
    monkeypatch.chdir(tmp_path)

    def make(names, table=None):
        for name in names.split():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).touch()
        if table:
            Path("labels.csv").write_text(table, encoding="utf-8")

    return make


def splits(data=".", **options):
    options = {k: Path(v) if k.endswith(("data", "dir")) else v for k, v in options.items()}
    return find_splits(DataOptions(data=Path(data), **options))


def ids(data=".", **options):
    return {name: " ".join(source.ids) for name, source in splits(data, **options).items()}


def images(path):
    return find_images(Path(path), DataOptions())


def test_class_folders_in_natural_order_without_clutter(make, tmp_path):
    make("10/a.JPG 2/b10.png 2/b9.png 2/deep/c.heic 1/bare 1/odd.dat 1/notes.txt 1/a.xml 1/README")
    make("1/._a.jpg 1/Thumbs.db .ipynb_checkpoints/a.jpg __MACOSX/1/a.jpg README.md empty/x.json")
    Path("1/odd.dat").write_bytes(b"\xff\xd8\xff\xe0")
    found = splits()
    assert ids() == {"train": "1/bare 1/odd.dat 2/b9.png 2/b10.png 2/deep/c.heic 10/a.JPG"}
    assert found["train"].labels == ["1", "1", "2", "2", "2", "10"]
    assert found["train"].paths[0] == tmp_path / "1/bare"
    assert class_names(found) == ("1", "2", "10")


def test_split_folders_are_found_through_wrappers(make):
    make("x/seg_train/seg_train/a/1.jpg x/seg_train/seg_train/b/2.jpg x/Valid/b/3.jpg")
    make("x/seg_test/seg_test/a/4.jpg x/seg_pred/seg_pred/5.jpg")
    labels = {name: source.labels for name, source in splits().items()}
    assert labels == {"train": ["a", "b"], "val": ["b"], "test": ["a"]}
    assert ids()["test"] == "x/seg_test/seg_test/a/4.jpg"


@pytest.mark.parametrize("test", ["test/3.jpg", "test/unknown/3.jpg", "test/test/3.jpg"])
def test_an_unlabelled_test_folder_is_left_out(make, test):
    make(f"train/a/1.jpg train/b/2.jpg {test}")
    assert ids() == {"train": "train/a/1.jpg train/b/2.jpg"}


@pytest.mark.parametrize("classes", [("bus", "train"), ("invalid", "valid")])
def test_classes_may_be_named_like_splits(make, classes):
    make(" ".join(f"{name}/1.jpg" for name in classes))
    assert class_names(splits()) == classes


def test_options_win_over_found_folders(make):
    make("d/train/a/1.jpg d/train/b/2.jpg d/val/a/3.jpg other/b/4.jpg")
    train = "train/a/1.jpg train/b/2.jpg"
    assert ids("d", test_data="d/val") == {"train": train, "test": "a/3.jpg"}
    assert ids("d", val_data="other") == {"train": train, "val": "b/4.jpg"}
    with pytest.raises(UserError, match="train and val splits share 2 images"):
        splits("d", val_data="d/train")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("notes.txt", "holds no images"),
        ("1.jpg", "no class folders"),
        ("a/1.jpg", "at least 2 classes"),
        ("a/1.jpg b/2.jpg loose.jpg", r"no label: loose\.jpg"),
        ("train/a/1.jpg train/b/2.jpg val/c/3.jpg", "val split has classes .* lacks: c"),
        ("train/a/1.jpg train/b/2.jpg val/a/3.jpg valid/a/4.jpg", "several val folders"),
        ("a/1.jpg b/2.jpg val/a/3.jpg", "looks like a split"),
        ("train/x/1.jpg train/y/2.jpg bus/x/3.jpg", "could be the training split, or a class"),
        ("train/1.jpg test/2.jpg train.csv test.csv", r"pass that: \S*train\.csv$"),
        ("images/1.jpg masks/1.png labels.csv", r"pass that: \S*labels\.csv$"),
    ],
)
def test_unclear_folders_are_refused(make, files, message):
    make(files)
    with pytest.raises(UserError, match=message):
        class_names(splits())


def test_too_many_classes_are_refused():
    source = Source([], [], [str(number) for number in range(MAX_CLASSES + 1)])
    with pytest.raises(UserError, match="over the limit"):
        class_names({"train": source})


def test_links_are_followed_without_looping(make, tmp_path):
    make("d/a/1.jpg elsewhere/2.jpg")
    Path("d/b").symlink_to(tmp_path / "elsewhere")
    Path("d/a/up").symlink_to(tmp_path)
    Path("d/a/dangling.jpg").symlink_to("nowhere")
    assert ids("d") == {"train": "a/1.jpg a/dangling.jpg b/2.jpg"}


def test_a_table_keeps_its_spelling_and_counts_a_repeat_once(make, tmp_path):
    make("x/007.jpg x/y/b.png", "id,patient,kind\n007,p,cat\ny\\b.png,q,dog\n007,p,cat\n")
    paths = [tmp_path / "x/007.jpg", tmp_path / "x/y/b.png"]
    expected = Source(["007", "y\\b.png"], paths, ["cat", "dog"], ["p", "q"])
    assert splits("labels.csv", group_column="Patient") == {"train": expected}


def test_a_table_may_point_outside_its_folder(make, tmp_path):
    make("x/a.jpg x/b.jpg lists/keep")
    Path("lists/l.csv").write_text(f"../x/a.jpg,cat\n{tmp_path}/x/b.jpg,dog\n")
    paths = splits("lists/l.csv")["train"].paths
    assert [path.resolve() for path in paths] == [tmp_path / "x/a.jpg", tmp_path / "x/b.jpg"]


def test_two_matches_are_settled_by_image_dir(make, tmp_path):
    make("train/a.jpg test/a.jpg", "image,label\na.jpg,cat\n")
    with pytest.raises(UserError, match=r"row 2: a\.jpg could be any of .*--image-dir"):
        splits("labels.csv")
    assert splits("labels.csv", image_dir="train")["train"].paths == [tmp_path / "train/a.jpg"]


def test_one_image_with_two_labels_names_both_rows(make):
    make("a.jpg", "image,label\na.jpg,cat\na,dog\n")
    with pytest.raises(UserError, match="'cat' in row 2 and 'dog' in row 3"):
        splits("labels.csv")


def test_a_missing_image_is_named_or_left_for_the_reader_to_skip(make, tmp_path):
    make("a.jpg", "image,label\ngone.jpg,dog\na.jpg,cat\n")
    with pytest.raises(UserError, match=r"row 2 \(gone\.jpg\)"):
        splits("labels.csv")
    assert splits("labels.csv", skip_bad=True)["train"].paths[0] == tmp_path / "gone.jpg"


def test_find_images_in_folders_and_alone(make, tmp_path):
    make("d/a/1.jpg d/b/2.jpg e/10.jpg e/9.jpg e/sub/1.jpg")
    assert images("d").labels == ["a", "b"]
    assert (images("e").ids, images("e").labels) == (["9.jpg", "10.jpg", "sub/1.jpg"], None)
    assert images("e/9.jpg") == Source(["9.jpg"], [tmp_path / "e/9.jpg"])
    with pytest.raises(UserError, match="does not exist"):
        images("nowhere")


@pytest.mark.parametrize(
    ("table", "labels"),
    [
        ("b\na\nb\n", None),
        ("image\nb\na\nb\n", None),
        ("image,label\nb,1\na,1\nb,1\n", None),
        ("image,label\nb,dog\na,\nb,dog\n", None),
        ("image,label\nb,dog\na,cat\nb,dog\n", ["dog", "cat", "dog"]),
    ],
)
def test_find_images_keeps_every_row_of_a_table(make, table, labels):
    make("a.jpg b.jpg", table)
    assert (images("labels.csv").ids, images("labels.csv").labels) == (["b", "a", "b"], labels)
