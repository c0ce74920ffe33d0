import numpy as np
import pytest

from podium.data.formats.base import DataOptions
from podium.data.formats.label_tables import from_id_table
from podium.data.formats.submission import read_sample, write_predictions
from podium.utils.errors import UserError

IDS = ["test/a.jpg", "test/b.jpg"]
PETS = ("cat", "dog")
CHANCES = np.array([[0.75, 0.25], [0.125, 0.875]], np.float32)


@pytest.fixture
def submit(tmp_path):
    def submit(sample, classes=PETS, ids=IDS, chances=CHANCES):
        (tmp_path / "sample.csv").write_text(sample, encoding="utf-8")
        read_sample(tmp_path / "sample.csv", ids, classes, None).write(tmp_path / "out", chances)
        return (tmp_path / "out").read_text(encoding="utf-8")

    return submit


def test_predictions_keep_ids_and_labels_as_text(tmp_path):
    path, ids, classes = tmp_path / "out.csv", ["007", "a,é"], ("=1+1", "02")
    chances = np.array([[0.75, 0.25], [np.nan, np.nan]])
    write_predictions(path, ids, classes, chances, False)
    assert path.read_bytes().decode() == "image,label\n007,'=1+1\n" + '"a,é",\n'
    write_predictions(path, ids, classes, chances, True)
    assert (
        path.read_bytes().decode() == "image,label,'=1+1,02\n007,'=1+1,0.75,0.25\n" + '"a,é",,,\n'
    )


def test_predictions_with_formulas_read_back(tmp_path):
    ids = ["=1+1.jpg", "-a.jpg"]
    for name in ids:
        (tmp_path / name).touch()
    write_predictions(tmp_path / "out.csv", ids, ("@cat", "-1"), CHANCES, False)
    assert (tmp_path / "out.csv").read_text() == "image,label\n'=1+1.jpg,'@cat\n'-a.jpg,-1\n"
    source = from_id_table(tmp_path / "out.csv", DataOptions())
    assert ([path.name for path in source.paths], source.labels) == (ids, ["@cat", "-1"])


def test_a_submission_keeps_formulas_exact(submit):
    written = submit("id,y\n=1+1,0\n-a,0\n", ("@cat", "dog"), ["=1+1.jpg", "-a.jpg"])
    assert written == "id,y\n=1+1,@cat\n-a,dog\n"


@pytest.mark.parametrize(
    ("sample", "classes", "expected"),
    [
        ("Id,Kind\nb,0\na,0\n", PETS, "Id,Kind\nb,dog\na,cat\n"),
        ("y;file\n;b.jpg\n;a.jpg\n", PETS, "y;file\ndog;b.jpg\ncat;a.jpg\n"),
        ("b,1\na,1\n", ("1", "2"), "b,2\na,1\n"),
        ("id,y\nb,Cat\na,Dog\n", PETS, "id,y\nb,Dog\na,Cat\n"),
        (
            "id,label,Usage\na,x,Public\nb,x,Private\n",
            PETS,
            "id,label,Usage\na,cat,Public\nb,dog,Private\n",
        ),
        ("id,dog,cat\nb,0,0\na,0,0\n", PETS, "id,dog,cat\nb,0.875,0.125\na,0.25,0.75\n"),
        (
            "id,Class_2,Class_1\na,0,1\nb,0,1\n",
            ("1", "2"),
            "id,Class_2,Class_1\na,0.25,0.75\nb,0.875,0.125\n",
        ),
        ("id,target\na,0.5\nb,0.5\n", ("0", "1"), "id,target\na,0.25\nb,0.875\n"),
        ("id,is_cat\na,0\nb,0\n", PETS, "id,is_cat\na,0.75\nb,0.125\n"),
    ],
)
def test_the_sample_gives_columns_ids_order_and_codes(submit, sample, classes, expected):
    assert submit(sample, classes) == expected


def test_repeats_and_unreadable_images(submit):
    chances = np.array([[0, 1], [0, 1], [np.nan, np.nan]])
    written = submit("id,y\nb.jpg,0\na.jpg,0\n", ids=["a", "a", "b"], chances=chances)
    assert written == "id,y\nb.jpg,\na.jpg,dog\n"


def test_the_meaning_of_one_probability_column_is_stated(tmp_path):
    (tmp_path / "s.csv").write_text("id,label\na,0.5\nb,0.5\n")
    assert "probability of 'dog'" in read_sample(tmp_path / "s.csv", IDS, PETS, None).meaning


@pytest.mark.parametrize(
    ("sample", "classes", "message"),
    [
        ("id,y\na,0\nb,0\nc,0\n", PETS, r"--data lacks: c \(row 4\)"),
        ("id,y\na,0\n", PETS, r"lacks: test/b\.jpg"),
        ("id,y\nx,0\n", PETS, "names none of the images"),
        ("id\na\nb\n", PETS, "no column for the predictions"),
        ("id,y\na,1\nb,2\n", PETS, "labels 1, 2, which are not among the run's classes"),
        ("id,y\na,0.5\nb,0.5\n", (*PETS, "fox"), "the run has 3 classes"),
        ("id,cat,dog\na,0,0\nb,0,0\n", (*PETS, "fox"), "no column for the run's classes fox"),
        ("id,cat,dog,fox\na,0,0,0\nb,0,0,0\n", PETS, "'fox', which are not among"),
        ("id,c0,c1\na,0.5,0.5\nb,0.5,0.5\n", PETS, "one for each of the run's classes"),
    ],
)
def test_a_sample_that_does_not_fit_is_refused(submit, sample, classes, message):
    with pytest.raises(UserError, match=message):
        submit(sample, classes)


@pytest.mark.parametrize(
    "classes, title, cell, expected",
    [
        (["cancer", "normal"], "cancer_probability", "0.5", "0.9"),
        (["cancer", "not cancer"], "P(not cancer)", "0.5", "0.1"),
        (["clutter", "target"], "target", "target", "clutter"),
        (["1", "2"], "category", "1.0", "1"),
    ],
)
def test_a_lone_column_gets_what_its_title_and_cells_ask_for(
    tmp_path, classes, title, cell, expected
):
    (tmp_path / "sample.csv").write_text(f"id,{title}\na.jpg,{cell}\n")
    read_sample(tmp_path / "sample.csv", ["a.jpg"], classes).write(
        tmp_path / "out.csv", np.array([[0.9, 0.1]])
    )
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == f"a.jpg,{expected}"
