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


def images(path, **options):
    return find_images(Path(path), DataOptions(**options))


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


def labels(data=".", **options):
    return {name: " ".join(source.labels) for name, source in splits(data, **options).items()}


def notes(data=".", **options):
    return "\n".join(note for source in splits(data, **options).values() for note in source.notes)


@pytest.mark.parametrize(
    ("files", "first", "second"),
    [
        ("color/rot/1.jpg color/ok/1.jpg grey/rot/1.jpg grey/ok/1.jpg", "color, grey", "ok, rot"),
        ("a/alley/1.jpg a/attic/1.jpg b/barn/1.jpg", "a, b", "alley, attic, barn"),
        ("ill/p1/1.png ill/p2/1.png well/p3/1.png", "ill, well", "p1, p2, p3"),
        ("a/1.jpg b/1.jpg copy/a/1.jpg copy/b/1.jpg", "a, b, copy", "a, b"),
        ("train/f/fig/1.jpg train/v/leek/1.jpg test/f/fig/2.jpg", "f, v", "fig, leek"),
        ("x/train/a/1.jpg x/test/a/2.jpg y/train/b/1.jpg y/test/b/2.jpg", "x, y", "a, b"),
    ],
)
def test_two_levels_stop_and_show_what_each_gives(make, files, first, second):
    make(files)
    shown = rf"level 1 gives \d classes: {first}\n.*--class-level 2 gives \d classes: {second}\n"
    with pytest.raises(UserError, match=shown):
        splits()
    for level, classes in enumerate((first, second), 1):
        assert ", ".join(class_names(splits(class_level=level))) == classes
    with pytest.raises(UserError, match="--class-level 3 is too deep"):
        splits(class_level=3)


@pytest.mark.parametrize("files", ["a/images/1.jpg b/images/1.jpg", "a/a/1.jpg b/b/1.jpg"])
def test_a_level_that_adds_nothing_is_no_second_reading(make, files):
    make(files)
    assert labels() == {"train": "a b"}


def test_the_level_holds_for_every_split_and_for_predict(make):
    make("d/a/alley/1.jpg d/b/barn/2.jpg v/b/barn/3.jpg t/alley/4.jpg")
    found = labels("d", class_level=2, val_data="v", test_data="t")
    assert found == {"train": "alley barn", "val": "barn", "test": "alley"}
    assert images("d", class_level=2).labels == ["alley", "barn"]
    assert images("v", class_level=2).labels == ["barn"]
    make("d/a/stray.jpg")
    with pytest.raises(UserError, match=r"no label: a/stray\.jpg"):
        splits("d", class_level=2)


def test_splits_inside_classes_are_never_trained_on(make):
    make("a/train/1.jpg a/test/2.jpg a/val/3.jpg b/train/4.jpg b/test/5.jpg")
    with pytest.raises(UserError, match="--class-level 1 gives 2 classes: a, b"):
        splits()
    assert ids(class_level=1) == {
        "train": "a/train/1.jpg b/train/4.jpg",
        "val": "a/val/3.jpg",
        "test": "a/test/2.jpg b/test/5.jpg",
    }


def test_a_level_of_patients_groups_the_split(make):
    make("p1/0/1.png p1/1/2.png p2/0/3.png")
    train = splits(class_level=2, group_column="1")["train"]
    assert (train.labels, train.groups) == (["0", "1", "0"], ["p1", "p1", "p2"])
    with pytest.raises(UserError, match=r"needs a label table.*level: 1, 2"):
        splits(class_level=2, group_column="patient")


@pytest.mark.parametrize(
    ("folders", "roles"),
    [
        ("validation evaluation", {"val": "validation", "test": "evaluation"}),
        ("dev holdout", {"val": "dev", "test": "holdout"}),
        ("eval test", {"val": "eval", "test": "test"}),
        ("held_out", {"test": "held_out"}),
    ],
)
def test_other_usual_names_of_splits(make, folders, roles):
    make("train/a/1.jpg train/b/1.jpg " + " ".join(f"{name}/a/1.jpg" for name in folders.split()))
    assert ids() == {"train": "train/a/1.jpg train/b/1.jpg"} | {
        role: f"{name}/a/1.jpg" for role, name in roles.items()
    }


def test_every_folder_that_is_left_out_is_named(make):
    make("d/train/a/1.jpg d/train/b/2.jpg d/val/a/3.jpg other/b/4.jpg")
    assert notes("d") == notes("d", test_data="d/val") == ""
    assert notes("d", val_data="other").endswith("left out: val/ (1)")
    make("d/test/5.jpg d/test/6.jpg d/extra/a/7.jpg d/cover.png")
    assert notes("d").endswith("left out: extra/ (1), test/ (2), cover.png")


def test_only_our_own_pictures_are_hidden(make):
    make("a/1.jpg b/2.jpg b/detections.csv b/find-lr.json")
    make("out/detections.csv out/pictures/1.detected.jpg lr/find-lr.png")
    assert ids() == {"train": "a/1.jpg b/2.jpg"}


@pytest.mark.parametrize(
    ("photos", "rest", "said"),
    [
        ("a/1.png b/2.png", "a/1_mask.png b/2_segmentation.png", "2 mask(s)"),
        ("a/images/1.png b/images/1.png", "a/masks/1.png b/masks/1.png", "2 mask(s)"),
        ("images/a/1.jpg images/b/1.jpg", "masks/a/1.png", "masks/a/1.png"),
        ("a/1.jpg b/2.jpg", "Unlabeled/3.jpg", "Unlabeled/ (1)"),
        ("train/a/1.jpg train/b/2.jpg", "unlabelled_images/3.jpg", "unlabelled_images/ (1)"),
    ],
)
def test_masks_and_unlabelled_images_are_left_out_aloud(make, photos, rest, said):
    make(f"{photos} {rest}")
    for level in (None, 1):
        assert ids(class_level=level) == {"train": photos}
        assert labels(class_level=level) == {"train": "a b"}
        assert said in notes(class_level=level)


@pytest.mark.parametrize("name", ["unknown", "batch_1"])
def test_a_doubtful_class_stops_until_the_level_is_given(make, name):
    make(f"a/1.jpg {name}/2.jpg")
    with pytest.raises(UserError, match=f"{name}.*pass --class-level 1"):
        splits()
    assert labels(class_level=1) == {"train": f"a {name}"}


@pytest.mark.parametrize(
    ("files", "annotation", "kind"),
    [
        ("train/images/1.jpg valid/images/2.jpg", "train/labels/1.txt", "YOLO"),
        ("images/train/1.jpg images/val/2.jpg", "labels/train/1.txt", "YOLO"),
        ("day/images/1.jpg night/images/2.jpg", "day/labels/1.txt", "YOLO"),
        ("1.jpg 2.jpg", "1.xml", "VOC"),
        ("VOC/JPEGImages/1.jpg VOC/SegmentationClass/1.png", "VOC/Annotations/1.xml", "VOC"),
        ("train2017/1.jpg val2017/2.jpg", "annotations/instances.json", "COCO"),
    ],
)
def test_boxes_are_sent_to_train_detector(make, files, annotation, kind):
    make(f"{files} {annotation}")
    text = {"YOLO": "0 0.5 0.5 0.2 1", "VOC": "<bndbox>", "COCO": '[{"bbox": [1, 2, 3, 4]}]'}
    Path(annotation).write_text(text[kind])
    with pytest.raises(UserError, match=f"{kind} boxes.*train-detector"):
        splits()
    assert len(images(".").ids) == 2


def test_captions_are_not_boxes(make):
    make("a/1.jpg b/2.jpg")
    Path("a/1.txt").write_text("2 cats on a mat")
    assert labels() == {"train": "a b"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("data/train-0.parquet", "Parquet"),
        ("a/1.jpg b/2.jpg holdout/3.jpg", "looks like a split"),
        ("unlabeled/1.jpg", "named as unlabelled"),
        (
            "train/1.jpg train/metadata.jsonl test/2.jpg test/metadata.jsonl",
            r"--data \S*train/metadata\.jsonl --test-data \S*test/metadata\.jsonl",
        ),
        ("train/x/1.jpg train/y/2.jpg train/metadata.csv", r"--data \S*train/metadata\.csv"),
        ("train/1.jpg train/_classes.csv valid/2.jpg", r"--data \S*train/_classes\.csv"),
        ("train/a/1.jpg train/b/2.jpg val/images/3.jpg val/val_labels.txt", r"val_labels\.txt"),
        ("cat.1.jpg cat.2.jpg dog.1.jpg dog.2.jpg", "--label-pattern '.*', which gives cat, dog"),
    ],
)
def test_a_refusal_says_what_the_folder_holds(make, files, message):
    make(files)
    with pytest.raises(UserError, match=message):
        splits()


def test_labels_in_file_names(make):
    make("d/train/cat.1.jpg d/train/cat.2.jpg d/train/dog.1.jpg d/val/dog.2.jpg d/test1/1.jpg")
    make("t/cat.3.jpg")
    pattern = r"^(\w+)\."
    assert labels("d", label_pattern=pattern) == {"train": "cat cat dog", "val": "dog"}
    assert "test1/ (1)" in notes("d", label_pattern=pattern)
    assert labels("d", label_pattern=pattern, test_data="t")["test"] == "cat"
    assert images("d/train", label_pattern=pattern).labels == ["cat", "cat", "dog"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_pattern": "(cat"}, "no regular expression"),
        ({"label_pattern": "cat"}, "has no group"),
        ({"label_pattern": "(cat)"}, r"no label in 1 of the 3 .*: dog\.1\.jpg"),
        ({"label_pattern": "(.*)"}, "a class of its own"),
        ({"label_pattern": "(...)", "class_level": 2}, "not both"),
        ({"label_pattern": "(...)", "data": "labels.csv"}, "is a file"),
    ],
)
def test_a_bad_pattern_is_explained(make, options, message):
    make("cat.1.jpg cat.2.jpg dog.1.jpg labels.csv")
    with pytest.raises(UserError, match=message):
        splits(**options)


@pytest.mark.parametrize(
    "files",
    [
        "a/1.jpg b/2.jpg unlabeled/3.jpg",
        "unlabeled/1.jpg",
        "train/a/1.jpg test/2.jpg",
        "a/train/1.jpg a/test/2.jpg b/train/3.jpg",
        "1.png 1_mask.png",
    ],
)
def test_predict_takes_every_image_of_a_folder_without_plain_labels(make, files):
    make(files)
    assert (sorted(images(".").ids), images(".").labels) == (sorted(files.split()), None)


def test_level_0_reads_what_older_runs_were_trained_on(make):
    trained = "train/a/1.png train/a/1_mask.png train/a/test/2.png train/unlabeled/3.png"
    make(f"{trained} test/a/4.png dev/a/5.png train/b/6.png train/b/detections.csv")
    assert ids(class_level=0) == {"train": trained, "test": "test/a/4.png"}


@pytest.mark.parametrize(
    ("train", "test"),
    [("train_dir", "test_dir"), ("PetsTrain", "PetsTest"), ("trainval", "test")],
)
def test_folders_that_differ_only_by_a_splits_word_are_splits(make, train, test):
    make(f"{train}/a/1.jpg {train}/b/2.jpg {test}/a/3.jpg")
    assert ids() == {"train": f"{train}/a/1.jpg {train}/b/2.jpg", "test": f"{test}/a/3.jpg"}
    assert set(splits(class_level=0)) == {"train"}


def test_a_class_in_the_name_of_a_split_folder_stops(make):
    make("train_cat/1.jpg train_dog/2.jpg test_cat/3.jpg test_dog/4.jpg")
    with pytest.raises(UserError, match="move them into one folder named train"):
        splits()


def test_variants_of_plain_split_folders_are_left_out(make):
    make("train/a/1.jpg train/b/2.jpg test/a/3.jpg train_aug/a/4.jpg test_aug/a/5.jpg")
    assert ids() == {"train": "train/a/1.jpg train/b/2.jpg", "test": "test/a/3.jpg"}


def test_the_same_extra_folder_in_each_class_stops_and_offers_only_levels_that_work(make):
    make("cat/1.jpg cat/thumbnails/1.jpg dog/2.jpg dog/thumbnails/2.jpg")
    with pytest.raises(UserError, match="--class-level 1 gives") as error:
        splits()
    assert "--class-level 2" not in str(error.value)
    assert len(splits(class_level=1)["train"].ids) == 4


def test_a_list_of_test_images_beside_class_folders_is_mentioned(make):
    make("images/a/1.jpg images/a/2.jpg images/b/3.jpg")
    Path("test_notes.txt").write_text("1 2 and/or 3")
    assert not splits()["train"].notes
    Path("TestImages.txt").write_text("a/2\n")
    assert "TestImages.txt" in splits()["train"].notes[0]


def test_images_that_a_table_does_not_list_are_counted(make):
    make("x/1.jpg x/2.jpg x/3.jpg x/notes.txt other/4.jpg", "id,label\n1.jpg,a\n2.jpg,b")
    (note,) = splits("labels.csv")["train"].notes
    assert note.startswith("1 image(s)")
    assert note.endswith("3.jpg")
