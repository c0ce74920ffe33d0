import shutil

from podium.data.audit.boxes import has_boxes
from podium.data.formats.base import DataOptions
from tests.helpers import cli, read_csv


def test_inspect_knows_detection_data_and_reports_on_its_boxes(voc, tmp_path, capsys):
    data = shutil.copytree(voc, tmp_path / "voc")
    shutil.copy(data / "JPEGImages/001.jpg", data / "JPEGImages/022.jpg")
    box = "<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>6</xmax><ymax>{}</ymax></bndbox>"
    objects = [f"<object><name>&lt;b&gt;</name>{box.format(y)}</object>" for y in (30, 30, 1)]
    (data / "Annotations/022.xml").write_text(f"<annotation>{''.join(objects)}</annotation>")
    (data / "Annotations/003.xml").write_text("<annotation/>")
    (data / "JPEGImages/002.jpg").write_text("")
    assert cli("inspect", "--data", data, "--output-dir", tmp_path / "out") == 0
    printed, page = capsys.readouterr().out, (tmp_path / "out/report.html").read_text()
    for finding in (
        "1 file(s) cannot be read",
        "1 box(es) are bad",
        "1 with conflicting labels, 1 across splits",
        "1 image(s) have no objects",
        "2 box(es) are under 4 pixels across: 022",
        "1 box(es) lie exactly on another: 022",
    ):
        assert finding in printed and finding in page
    assert "25 images (train 19, test 6)" in page and "<h3>&lt;b&gt;</h3>" in page
    (pair,) = read_csv(tmp_path / "out/duplicates.csv")
    assert list(pair.values())[:4] == ["001", "022", "1 box, 1 disc", "2 <b>"]


def test_an_option_about_labels_asks_for_the_classes(voc, photos):
    assert has_boxes(DataOptions(voc))
    assert not has_boxes(DataOptions(voc, class_level=1)) and not has_boxes(DataOptions(photos))
