import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from podium.data.formats.base import DataOptions
from podium.data.formats.label_tables import from_label_table
from podium.data.formats.sources import class_names, find_images, find_splits
from podium.data.formats.targets import given_targets
from podium.utils.errors import UserError
from podium.utils.tags import join_tags, split_tags
from podium.utils.tasks import Regression

PETS = ["cat", "dog", "cat", "dog"]
ROLES = ["train", "train", "val", "test"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def write(text, name="labels.csv", encoding="utf-8"):
    """A table, and an empty file for each .jpg that it names."""
    touch(name, *re.findall(r"[\w/]+\.jpg", text))
    Path(name).write_text(text, encoding)
    return Path(name)


def table(name="labels.csv", first=0, **columns):
    """Each keyword is a column, beside the ids."""
    cells = [
        values.split(",") if isinstance(values, str) else values for values in columns.values()
    ]
    rows = [[f"p{at}.jpg", *row] for at, row in enumerate(zip(*cells, strict=True), first)]
    return write("\n".join(";".join(map(str, row)) for row in [["image", *columns], *rows]), name)


def read(path, **options):
    return from_label_table(path, DataOptions(path, **options))


@pytest.mark.parametrize(
    ("columns", "roles"),
    [
        ({"split": "train,train,dev,test"}, ROLES),
        ({"Usage": "Training,Training,Validation,PrivateTest"}, ROLES),
        ({"whatever": "TRAIN,train,eval,test"}, ROLES),
        ({"fold": "train,train,val,holdout"}, ROLES),
        ({"is_valid": "False,False,True,False"}, ["train", "train", "val", "train"]),
        ({"isTest": ",,,1"}, ["train", "train", "train", "test"]),
        ({"is_training_image": "1,1,0,0"}, ["train", "train", "test", "test"]),
        ({"val": "0,0,1,0", "test": "no,no,no,yes"}, ROLES),
        ({"status": "valid,invalid,valid,valid", "covid_test": "0,1,0,1"}, None),
    ],
)
def test_a_split_is_found_by_its_title_or_its_values(columns, roles):
    source = read(table(label=PETS, **columns))
    assert (source.labels, source.roles) == (PETS, roles)
    assert any("is split by column" in note for note in source.notes) == bool(roles)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"split": "train,,val,test"}, "row 3 has nothing in column 'split'"),
        ({"part": "train,train,val,extra"}, "row 5 has 'extra'"),
        ({"part": ",,test,"}, "row 2 has nothing"),
        ({"partition": "0,0,1,2"}, "row 2 has '0'"),
        ({"is_valid": "0,,1,0"}, "row 3 must have true or false"),
        ({"is_valid": "1,1,1,0"}, "marks most rows"),
        ({"split": "test,test,test,test"}, "no train rows"),
        ({"split1": ROLES, "split2": ROLES[::-1]}, "'split1', 'split2' split the rows differently"),
    ],
)
def test_an_unclear_split_stops_the_run(columns, message):
    path = table(label=PETS, **columns)
    with pytest.raises(UserError, match=f"{message}.*--split-column"):
        read(path)
    assert read(path, split_column="none").roles is None


def test_a_split_column_can_be_named_and_is_never_the_label():
    assert read(table(label=PETS, a=ROLES[::-1], b=ROLES), split_column="b").roles == ROLES
    source = read(write("a.jpg,cat,train\nb.jpg,dog,train\nc.jpg,cat,dev\n"))
    assert (source.labels, source.roles) == (PETS[:3], ROLES[:3])


def test_train_may_be_a_class():
    assert read(table(kind="bus,train,train,car")).roles is None
    source = read(table(bus="1,0,0", car="0,1,0", train="0,0,1"))
    assert (source.labels, source.roles) == (["bus", "car", "train"], None)
    assert read(table(bus="1,0,0", car="0,1,0", train="0,0,1"), label_column="bus").roles is None
    source = read(table(cat="1,0,1", dog="0,1,0", train="1,1,0"))
    assert (source.labels, source.roles) == (PETS[:3], ["train", "train", "test"])


def test_rows_in_split_folders_keep_their_split():
    path = write("d/train/a.jpg,cat\nd/train/b.jpg,dog\nd/val/c.jpg,cat\nd/test/d.jpg,dog\n")
    assert read(path).roles == ROLES
    assert read(path, split_column="none").roles is None
    assert read(write("train/a.jpg,train\nbus/b.jpg,bus\n")).roles is None


def test_an_image_is_in_one_split():
    with pytest.raises(UserError, match="two splits: 'train' in row 1 and 'test' in row 3"):
        read(write("a.jpg,cat,train\nb.jpg,dog,train\na.jpg,cat,test\n"))


def test_a_table_given_as_one_split_gives_only_that_splits_rows():
    data, other = table(label=PETS, split=ROLES), table("more.csv", 4, label=PETS, split=ROLES)
    found = find_splits(DataOptions(data, val_data=other, test_data=data))
    assert {name: source.ids for name, source in found.items()} == {
        "train": ["p0.jpg", "p1.jpg"],
        "val": ["p6.jpg"],
        "test": ["p3.jpg"],
    }
    assert "2 train, 1 val (left out), 1 test" in found["train"].notes[-1]
    assert "2 train (left out), 1 val, 1 test (left out)" in found["val"].notes[-1]


def test_stored_runs_read_their_tables_as_they_did():
    stored = {"split_column": "plain", "group_patients": False}
    assert read(table(label=PETS, split=ROLES), **stored).roles == ROLES
    source = read(table(label=PETS, split="train,train,dev,test", patient_id="1,1,2,2"), **stored)
    assert (source.roles, source.groups) == (None, None)


@pytest.mark.parametrize(
    ("columns", "groups"),
    [
        ({"lesion_id": "a,a,b,c"}, ["a", "a", "b", "c"]),
        ({"lesion_id": "a,b,,NA", "PatientID": "1,1,NA,"}, ["1", "1", "", ""]),
        ({"subject": "p1,p1,p2,p3"}, ["p1", "p1", "p2", "p3"]),
        ({"subject": "sea,sky,sky,hill", "patient_age": "30,30,41,52"}, None),
    ],
)
def test_a_patients_id_groups_the_split(columns, groups):
    path = table(label=PETS, **columns)
    source = read(path)
    assert source.groups == groups
    assert any("--no-group-patients" in note for note in source.notes) == bool(groups)
    assert read(path, group_patients=False).groups is None


def test_a_subjects_id_is_the_label_only_when_alone_or_named():
    assert read(table(subject_id="1,1,2,2", dx=PETS)).labels == PETS
    with pytest.raises(UserError, match="no column of labels"):
        read(table(patient_id="1,1,2,2"))
    for source in (
        read(table(subject_id="1,1,2,2")),
        read(table(subject_id="1,1,2,2", dx=PETS), label_column="subject_id"),
    ):
        assert (source.labels, source.groups) == (list("1122"), None)


@pytest.mark.parametrize(
    "text",
    [
        "filename,class,xmin,ymin,xmax,ymax\na.jpg,cat,1,2,9,9\nb.jpg,dog,1,2,9,9\n",
        "image,x,y,w,h,label\na.jpg,1,2,9,9,cat\na.jpg,3,4,9,9,cat\nb.jpg,1,2,9,9,dog\n",
        'image,bbox,source\na.jpg,"[1, 2, 9, 9]",x\nb.jpg,"[1, 2, 9, 9]",y\n',
        "a.jpg,1,2,9,9,cat\nb.jpg,3,4,8,8,dog\n",
        '{"file_name": "a.jpg", "objects": {"bbox": [[1, 2, 9, 9]], "category": [0]}}\n',
    ],
)
def test_boxes_are_for_the_detector(text):
    with pytest.raises(UserError, match=r"holds boxes.*train-detector"):
        read(write(text))


def test_a_region_of_interest_is_no_box():
    text = "Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,ClassId,Path\n"
    text += "".join(f"32,32,5,5,26,26,{at % 2},p{at}.jpg\n" for at in range(4))
    assert read(write(text)).labels == list("0101")


def test_json_lines():
    records = [{"file_name": f"p{at}.jpg", "label": at % 2} for at in range(3)]
    records[1] = {"caption": "a, b", **records[1]}
    text = "\r\n".join(map(json.dumps, records))
    source = read(write(text + "\r\n\r\n", "metadata.jsonl", "utf-8-sig"))
    assert (source.ids, source.labels) == (["p0.jpg", "p1.jpg", "p2.jpg"], list("010"))
    assert read(write(json.dumps(records, indent=1), "export.json")) == source
    with pytest.raises(UserError, match="row 3 is not one whole JSON object"):
        read(write(text[:-3], "metadata.jsonl"))


def test_ids_never_name_masks():
    photo = np.random.default_rng(0).integers(0, 255, (8, 8, 3), np.uint8)
    for name in ("a", "b"):
        touch(f"images/{name}.jpg", f"annotations/trimaps/{name}.png")
        Image.fromarray(photo).save(f"images/{name}.jpg")
        Image.fromarray(photo[..., 0] % 3).save(f"annotations/trimaps/{name}.png")
    path = write("a cat\nb dog\n", "annotations/list.txt")
    with pytest.raises(UserError, match=r"row 1: a names .*a\.png, which is a mask.*--image-dir"):
        read(path)
    assert [path.name for path in read(path, image_dir=Path("images")).paths] == ["a.jpg", "b.jpg"]
    both = write("mask_path,image_path,label\nannotations/trimaps/a.png,images/a.jpg,cat\n")
    assert read(both).ids == ["images/a.jpg"]


@pytest.mark.parametrize("cell", ["/upload/ab{0}-{0}.jpg", "upload_{0}"])
def test_row_numbers_that_name_files_by_chance_are_not_the_ids(cell):
    touch(*(f"{number}.jpg" for number in range(5)))
    rows = [f"{at + 1},{cell.format(3 - at)},{label}\n" for at, label in enumerate(PETS)]
    Path("export.csv").write_text("id,image,choice\n" + "".join(rows))
    with pytest.raises(UserError, match="--id-column"):
        read(Path("export.csv"))
    assert read(Path("export.csv"), id_column="id").ids == list("1234")


TAGS = [("sea",), ("sky",), ("sea", "sky"), (), ("tree", "sky"), ("tree",), ("sea", "tree")]


@pytest.mark.parametrize("separator", [" ", ",", ", ", "|", ";", "python"])
def test_lists_are_tags_and_are_written_back_alike(separator):
    cells = [join_tags(tags, separator) for tags in TAGS]
    source = read(table(things=[f'"{cell}"' for cell in cells]))
    assert (source.task, source.labels, source.titles) == ("multilabel", TAGS, ())
    assert source.separator == separator
    assert "--task multilabel" in source.notes[0]
    # --resume names the task that was found, and must get the same labels.
    path = table(things=[f'"{cell}"' for cell in cells * 2], checked=[1] * 2 * len(cells))
    assert read(path, task="multilabel").labels == read(path).labels == TAGS * 2


@pytest.mark.parametrize(
    ("cell", "tags"),
    [
        ("""["sea lion", "men's", 'a, b']""", ("sea lion", "men's", "a, b")),
        ("['sea' 'sky']", ("sea", "sky")),
        ("[3, 12]", ("3", "12")),
        ("[]", ()),
    ],
)
def test_python_lists(cell, tags):
    assert split_tags(cell, "python") == split_tags(join_tags(tags, "python"), "python") == tags


def test_a_stray_sign_does_not_turn_lists_into_classes():
    with pytest.raises(UserError, match="--task multilabel"):
        read(table(things=["sea", "sky", "sea sky", "sky tree", "tree", "sea tree", "R&D|"]))


def test_a_column_a_tag():
    columns = {tag: [int(tag in tags) for tags in TAGS] for tag in ("tree", "sky", "sea")}
    splits = find_splits(DataOptions(table(**columns)))
    assert splits["train"].task == "multilabel"
    assert list(map(set, splits["train"].labels)) == list(map(set, TAGS))
    assert class_names(splits) == ("tree", "sky", "sea")
    chosen = read(table(**columns), label_column="sea, sky", task="multilabel")
    assert (chosen.titles, chosen.labels[4]) == (("sea", "sky"), ("sky",))


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("a.jpg 0 3\nb.jpg 1\nc.jpg 0\n", [("0", "3"), ("1",), ("0",)]),
        ("image,labels\na.jpg,sea,sky\nb.jpg,sky\n", [("sea", "sky"), ("sky",)]),
        ("image,label,label2\na.jpg,sea,sky\nb.jpg,sky,\n", [("sea", "sky"), ("sky",)]),
        ("a.jpg,sea lion\nb.jpg,sky\na.jpg,sky\n", [("sea lion", "sky"), ("sky",)]),
        ("image,label\na.jpg,sea\nb.jpg,\n", [("sea",), ()]),
        ("image,sea,sky\na.jpg,1,0\nb.jpg,0,0\nc.jpg,0,1\n", [("sea",), (), ("sky",)]),
        ("a.jpg;1,2\nb.jpg;2\nc.jpg;1\n", [("1", "2"), ("2",), ("1",)]),
    ],
)
def test_what_may_be_tags_needs_the_task(text, labels):
    with pytest.raises(UserError, match="--task multilabel"):
        read(write(text))
    assert read(write(text), task="multilabel").labels == labels


@pytest.mark.parametrize(
    ("title", "names"),
    [
        ("labels", "golden retriever/labrador retriever/bull terrier/terrier/poodle"),
        ("label", "hot dog/not hot dog"),
        ("label", "ripe apple/ripe pear/rotten apple/rotten pear"),
        ("label", "tench, Tinca tinca/goldfish, Carassius auratus/hen"),
        ("label", "class 1/class 2/class 3"),
        ("grade", "0/1/2/3/4"),
        ("rating", "1.0/2.0/3.0"),
        ("target", "/".join(map(str, range(1, 82)))),
        ("species_id", "/".join(map(str, range(1000, 2000, 37)))),
    ],
)
def test_names_codes_and_few_grades_stay_classes(title, names):
    source = read(table(**{title: names.split("/") * 3}))
    assert (source.task, source.labels) == ("multiclass", names.split("/") * 3)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        ("-0.25 1e3 .5", [-0.25, 1000, 0.5]),
        ("0,25 17,5 30", [0.25, 17.5, 30]),
        ("$1,200.50 $99 $1,000,000", [1200.5, 99, 1e6]),
        ("1.200,50€ 99€ 2.000€", [1200.5, 99, 2000]),
    ],
)
def test_continuous_numbers_are_regression(cells, numbers):
    source = read(table(id="7,8,9", angle=cells.split()), label_column="angle")
    assert (source.task, source.titles) == ("regression", ("angle",))
    assert source.labels == [(number,) for number in numbers]
    assert "--task regression" in source.notes[0]


def test_whole_numbers_are_amounts_only_by_their_title():
    prices = list(range(100, 4000, 130))
    assert read(table(price=prices)).labels == [(price,) for price in prices]
    with pytest.raises(UserError, match="--task regression or --task multiclass"):
        read(table(cuteness=prices))
    with pytest.raises(UserError, match=r"'colour', 'price'.*--label-column"):
        read(table(price=prices, colour=["red", "blue"] * 15))
    both = table(id=range(30), price=prices, colour=["red", "blue"] * 15)
    assert read(both, task="regression").titles == ("price",)


def test_fractional_grades_have_two_readings():
    grades = ["0.0", "0.3333", "0.6667", "1.0"] * 3
    path = write("".join(f"p{at}.jpg  {g}   {'ab'[at % 2]}\n" for at, g in enumerate(grades)))
    with pytest.raises(UserError, match="--task regression or --task multiclass"):
        read(path, label_column="2")
    assert read(path, label_column="2", task="multiclass").labels == grades
    source = read(path, task="regression")
    assert (source.titles, source.labels) == (("target",), [(float(g),) for g in grades])


def test_several_columns_of_numbers_are_named():
    path = table(x="0.1,0.2,0.3", y="1.5,2.5,3.5")
    with pytest.raises(UserError, match=r"--label-column.*'x', 'y'"):
        read(path)
    source = read(path, label_column="y,x")
    assert (source.task, source.titles, source.labels[0]) == ("regression", ("y", "x"), (1.5, 0.1))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("0.5 1.5 2.5 NaN", "row 5 has 'NaN'"),
        ("0.5 1.5 2.5 3,5", "row 5 has '3,5'"),
        ("1.250 12.500 7.000 3.125", r"row 2: 1\.250 .* decimals or thousands"),
    ],
)
def test_a_doubtful_number_is_named(cells, message):
    with pytest.raises(UserError, match=message):
        read(table(price=cells.split()), task="regression")


def test_other_tables_are_read_with_the_task_and_the_separator_of_training():
    data = table(tags=["sea lion|sky", "sky", "sea lion"])
    other = table("more.csv", 3, tags=["sea lion", "sky"])
    splits = find_splits(DataOptions(data, val_data=other))
    assert splits["val"].labels == [("sea lion",), ("sky",)]
    assert class_names(splits) == ("sea lion", "sky")
    with pytest.raises(UserError, match=r"val split of more\.csv has no image with a tag"):
        find_splits(DataOptions(data, val_data=table("more.csv", 3, tags=["", ""])))


def test_only_the_runs_own_columns_are_scored_as_labels():
    source = find_images(table(y="1,2", weight="7,8", x="3,4"), DataOptions(task="regression"))
    assert given_targets(source, Regression(("x", "y"))).tolist() == [[3, 1], [4, 2]]
    assert given_targets(source, Regression(("price",))) is None


def test_folders_named_by_numbers_can_be_amounts():
    touch("d/12/a.jpg", "d/30.5/b.jpg")
    splits = find_splits(DataOptions(Path("d"), task="regression"))
    assert (splits["train"].labels, class_names(splits)) == ([(12,), (30.5,)], ("target",))


def test_a_tables_own_folds():
    path = table(kind=PETS, kfold="0e0,1.0,1,", split="train,train,train,test")
    assert read(path).folds == ["0", "1", "1", ""]
    assert read(path, fold_column="none").folds is None
    assert read(table(kind=PETS, part="a,a,b,b"), fold_column="part").folds == list("aabb")
    with pytest.raises(UserError, match=r"row 3 has no fold.*--fold-column none"):
        read(table(kind=PETS, fold="0,NaN,1,1"))


@pytest.mark.parametrize("marks", ["N,N,N,Y", "f,f,f,t", ",,,x"])
def test_a_split_flag_may_be_a_letter(marks):
    assert read(table(label=PETS, test_flag=marks)).roles == ["train"] * 3 + ["test"]


@pytest.mark.parametrize(
    ("title", "cells"),
    [
        ("mode", "train,train,train,query"),
        ("usage", "UNASSIGNED,UNASSIGNED,UNASSIGNED,TEST"),
        ("train_or_test", "1,1,1,0"),
        ("split_v2", "0,0,1,2"),
    ],
)
def test_a_split_in_unknown_words_stops(title, cells):
    path = table(label=PETS, **{title: cells})
    with pytest.raises(UserError, match="--split-column none"):
        read(path)
    assert read(path, split_column="none").labels == PETS


def test_a_train_among_other_things_is_no_split():
    assert read(table(label=PETS, beside="train,bus,car,bus")).roles is None
    assert read(table(note="a,b,c,d", vehicle="train,train,train,bus")).roles is None
    assert read(table(label=PETS, part="train_a,train_a,train_b,train_b")).roles is None


def test_images_outside_the_split_folders_of_a_table_stop():
    rows = "path,label\ntrain_dir/1.jpg,a\ntrain_dir/2.jpg,b\ntest_dir/3.jpg,a\n"
    assert read(write(rows)).roles == ["train", "train", "test"]
    path = write(rows + "extra/4.jpg,b")
    with pytest.raises(UserError, match="row 5 is in none"):
        read(path)
    assert read(path, split_column="none").roles is None


@pytest.mark.parametrize("title", ["ID_patient", "PatientName", "subj_id"])
def test_other_titles_of_a_patient_group_the_split(title):
    assert read(table(label=PETS, **{title: "p1,p1,p2,p3"})).groups == ["p1", "p1", "p2", "p3"]


def test_rows_with_no_patient_stay_with_their_lesion():
    found = read(table(label=PETS * 2, patient_id="p1,p1,,,,,,p2", lesion_id="a,b,b,c,c,,,d"))
    assert found.groups == ["p1", "p1", "p1", "lesion_id c", "lesion_id c", "", "", "p2"]


@pytest.mark.parametrize(
    "labels",
    [
        [f"caption{n}" for n in range(30)],
        [*PETS, "unlabeled"],
        [*PETS, '{"choices":["cat"]}'],
        ['[{"x": 1, "rectanglelabels": ["cat"]}]'] * 2,
    ],
)
def test_captions_nested_answers_and_unlabelled_rows_are_no_classes(labels):
    path = table(label=labels)
    with pytest.raises(UserError, match="pass --task"):
        read(path)
    assert read(path, task="multiclass").labels == labels


def test_the_words_after_an_id_are_one_class_if_the_task_says_so():
    names = ["Boeing 707", "Boeing 727", "Cessna", "Airbus A300 B4"]
    path = write("\n".join(f"p{at}.jpg {name}" for at, name in enumerate(names)))
    with pytest.raises(UserError, match="--task multiclass"):
        read(path)
    assert read(path, task="multiclass").labels == names
