from dataclasses import replace

import numpy as np
import pytest

from podium.data.formats.base import DataOptions
from podium.data.formats.extra_rows import from_extra_table
from podium.data.formats.label_tables import from_id_table
from podium.data.formats.submission import read_sample, write_predictions
from podium.utils.errors import UserError
from podium.utils.evaluation.predictions import Predictions
from podium.utils.tasks import Multiclass, Multilabel, Regression

IDS = ["test/a.jpg", "test/b.jpg"]
PETS = ("cat", "dog")
CHANCES = np.array([[0.75, 0.25], [0.125, 0.875]], np.float32)


def predicted(task, values, ids=IDS):
    """Predictions with these probabilities or, in regression, these numbers."""
    task, values = (
        Multiclass(tuple(task)) if isinstance(task, tuple | list) else task,
        np.array(values, float),
    )
    if task.name != "regression":
        values = values.clip(1e-30)
        values = np.log(values / (1 - values) if task.name == "multilabel" else values)
    return Predictions(ids, task, values)


@pytest.fixture
def submit(tmp_path):
    def submit(sample, classes=PETS, ids=IDS, chances=CHANCES):
        (tmp_path / "sample.csv").write_text(sample, encoding="utf-8")
        predictions = predicted(classes, chances, ids)
        read_sample(tmp_path / "sample.csv", ids, predictions.task).write(
            tmp_path / "out", predictions
        )
        return (tmp_path / "out").read_text(encoding="utf-8")

    return submit


def test_predictions_keep_ids_and_labels_as_text(tmp_path):
    path, ids, classes = tmp_path / "out.csv", ["007", "a,é"], ("=1+1", "02")
    chances = np.array([[0.75, 0.25], [np.nan, np.nan]])
    write_predictions(path, predicted(classes, chances, ids), False)
    assert path.read_bytes().decode() == "image,label\n007,'=1+1\n" + '"a,é",\n'
    write_predictions(path, predicted(classes, chances, ids), True)
    assert (
        path.read_bytes().decode() == "image,label,'=1+1,02\n007,'=1+1,0.75,0.25\n" + '"a,é",,,\n'
    )


def test_predictions_with_formulas_read_back(tmp_path):
    ids = ["=1+1.jpg", "-a.jpg"]
    for name in ids:
        (tmp_path / name).touch()
    write_predictions(tmp_path / "out.csv", predicted(("@cat", "-1"), CHANCES, ids), False)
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
    assert "probability of 'dog'" in read_sample(tmp_path / "s.csv", IDS, Multiclass(PETS)).meaning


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
    submit, classes, title, cell, expected
):
    written = submit(f"id,{title}\na.jpg,{cell}\n", classes, ["a.jpg"], [[0.9, 0.1]])
    assert written.splitlines()[1] == f"a.jpg,{expected}"


TAGS = Multilabel(("sea", "sky"), separator="|")
TAG_CHANCES = [[0.75, 0.875], [0.25, 0.125]]
PRICE, PLACE = Regression(("price",)), Regression(("x", "y"))


@pytest.mark.parametrize(
    ("task", "values", "sample", "expected"),
    [
        (Multiclass(("0", "1"), "auc"), CHANCES, "id,y a,0 b,0", "id,y a,0.25 b,0.875"),
        (Multiclass(PETS, "log_loss"), CHANCES, "id,y a,cat b,cat", "id,y a,cat b,dog"),
        (
            Multiclass(PETS, "balanced_accuracy", prior=(0.9, 0.1)),
            CHANCES,
            "a,0 b,0",
            "a,dog b,dog",
        ),
        (TAGS, TAG_CHANCES, "id,tags b,sea a,sea", "id,tags b, a,sea|sky"),
        (TAGS, TAG_CHANCES, "id,tags a,sky;sea b,", "id,tags a,sea;sky b,"),
        (TAGS, TAG_CHANCES, "id,sky,sea a,0,0 b,0,0", "id,sky,sea a,1,1 b,0,0"),
        (TAGS, TAG_CHANCES, "id,sky a,0.5 b,0.5", "id,sky a,0.875 b,0.125"),
        (replace(TAGS, metric="map"), TAG_CHANCES, "id,sea a,0 b,0", "id,sea a,0.75 b,0.25"),
        (PRICE, [[1234567.891], [-2]], "Id,Y a,0 b,0", "Id,Y a,1234567.891 b,-2"),
        (PRICE, [[1.25], [np.nan]], "Id;Y a;0,5 b;0,5", "Id;Y a;1,25 b;"),
        (PLACE, [[1.5, 2], [3, 4]], "id,Y,X a,0,0 b,0,0", "id,Y,X a,2,1.5 b,4,3"),
        (replace(PRICE, metric="kappa", grades=(0, 1, 2)), [[1.7], [0.2]], "a,0 b,0", "a,2 b,0"),
    ],
)
def test_the_task_and_its_metric_shape_the_submission(submit, task, values, sample, expected):
    assert submit(sample.replace(" ", "\n"), task, chances=values).split() == expected.split()


@pytest.mark.parametrize(
    ("task", "sample", "message"),
    [
        (TAGS, "id,sea,sky,fog\na,0,0,0\nb,0,0,0\n", "'fog', which are not among"),
        (TAGS, "id,tags\na,1 2\nb,1 2\n", "labels 1, 2, which are not among"),
        (PLACE, "id,u,v\na,0,0\nb,0,0\n", "none of the run's columns: x, y"),
        (PLACE, "id,x,z\na,0,0\nb,0,0\n", "'z', which are not among"),
    ],
)
def test_a_sample_for_other_tags_or_numbers_is_refused(submit, task, sample, message):
    with pytest.raises(UserError, match=message):
        submit(sample, task)


@pytest.mark.parametrize(
    ("task", "values", "text", "labels", "sure"),
    [
        (PETS, CHANCES, "label,cat,dog a,cat,0.75,0.25", ["cat", "dog"], ["b"]),
        (
            TAGS,
            [[0.75, 0.875], [0.125, 0.125]],
            "label,sea,sky a,sea|sky,0.75,0.875",
            [("sea", "sky"), ()],
            ["b"],
        ),
        (PLACE, [[0.1, 2], [3, 4]], "x,y a,0.1,2", [(0.1, 2), (3, 4)], None),
    ],
)
def test_predictions_come_back_as_extra_rows(tmp_path, task, values, text, labels, sure):
    for name in "abc":
        (tmp_path / f"{name}.jpg").touch()
    path, options = tmp_path / "out.csv", DataOptions(id_column="Id", label_column="kind")
    predictions = predicted(task, [*values, [np.nan] * 2], list("abc"))
    write_predictions(path, predictions, True)
    assert path.read_text().split()[:2] == f"image,{text}".split()
    source = from_extra_table(path, options, predictions.task, 0)
    assert (source.ids, source.labels) == (["a", "b"], labels)
    if sure:
        assert from_extra_table(path, options, predictions.task, 0.8).ids == sure
    write_predictions(path, predictions, False)
    with pytest.raises(UserError, match="no confidence"):
        from_extra_table(path, options, predictions.task, 0.8)


def test_an_ordinary_table_gives_extra_rows_with_their_groups(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jpg").touch()
    path = tmp_path / "more.csv"
    path.write_text("file,patient_id,kind,split,fold\na,1,dog,train,0\nb,2,cat,val,1\n")
    source = from_extra_table(path, DataOptions(), Multiclass(PETS), 0)
    assert (source.labels, source.groups) == (["dog", "cat"], ["1", "2"])
    assert source.roles is source.folds is None
    with pytest.raises(UserError, match="label 'dog', which --data lacks"):
        from_extra_table(path, DataOptions(), Multiclass(("cat", "fox")), 0)
