import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podium.data.formats.base import DataOptions, Source
from podium.data.formats.label_tasks import with_targets
from podium.data.formats.names import NameIndex
from podium.data.formats.tables import read_table
from podium.utils.errors import UserError

FILES = ["a.jpg", "b.jpg", "c.jpg", "image.jpg", *(f"{number}.jpg" for number in range(30))]
CLEAN = [("a.jpg", "cat"), ("b.jpg", "dog"), ("c.jpg", "cat")]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path, index = tmp_path_factory.mktemp("tables") / "labels.csv", NameIndex(FILES)

    def read(content, label_column=None, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        table = read_table(path, index.find, **options)
        given = DataOptions(label_column=label_column, task="multiclass")
        labels = with_targets(Source([], []), table, given).labels
        return list(zip(table.cells(table.id_column), labels, strict=True))

    return read


@pytest.mark.parametrize(
    "text",
    [
        "image,label\na.jpg,cat\nb.jpg,dog\nc.jpg,cat",
        "a.jpg cat\nb.jpg dog\nc.jpg  cat\n",
        "cat;a.jpg\rdog;b.jpg\rcat;c.jpg\r",
        "sep=;\nBild;Tier\na.jpg;cat\nb.jpg;dog\nc.jpg;cat\n",
        "Pets, 2024\n\n IMAGE , Label ,,\na.jpg , cat,,\n,,,\nb.jpg,dog\n\nc.jpg,cat,,\n",
        "My images\na.jpg,cat\nb.jpg,dog\nc.jpg,cat\n",
        ",0,1\n0,a.jpg,cat\n1,b.jpg,dog\n2,c.jpg,cat\n",
        "0,a.jpg,cat\n1,b.jpg,dog\n2,c.jpg,cat\n",
        '"file"\t"label"\n"1"\t"a.jpg"\t"cat"\n"2"\t"b.jpg"\t"dog"\n"3"\t"c.jpg"\t"cat"\n',
        "id,file,animal,kg,split\n1,a.jpg,cat,3,x\n2,b.jpg,dog,9,x\n3,c.jpg,cat,4,y\n",
        'image,notes,label\na.jpg,"two\nlines, ""quoted""",cat\nb.jpg,,dog\nc.jpg,,cat\n',
        "image,cat,dog,fox\n,-,-,-\na.jpg,1,0,0\nb.jpg,0.0,1.0,0.0\nc.jpg,1e0,0,\n",
        "image,label_cat,label_dog\na.jpg,True,False\nb.jpg,False,True\nc.jpg,True,False\n",
        "image,label\na.jpg,cat\n\ufeffimage,label\nb.jpg,dog\nc.jpg,cat\n",
        "| image | label |\n|---|---|\n| a.jpg | cat |\n| b.jpg | dog |\n| c.jpg | cat |\n",
    ],
)
def test_other_forms_give_the_clean_result(read, text):
    assert read(text) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "label",
    [
        "Croisière",
        "é",
        "€5",
        "°C",
        "café à l'été",
        "Größe",
        "€€",
        "“maçã”",
        "jäätelö",
        "l\u2019œuf",
    ],
)
def test_short_files_decode_right(read, encoding, label):
    assert read(f"a,{label}".encode(encoding)) == [("a", label)]


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("windows-1251", "кошка собака"),
        ("cp1251", "да ёж"),
        ("shift_jis", "猫 犬"),
        ("shift_jis", "ネコ イヌ"),
        ("shift_jis", "良品 不良品"),
        ("gbk", "猫 狗"),
        ("gbk", "正常 缺陷"),
    ],
)
def test_another_script_needs_its_encoding(read, encoding, labels):
    content = "a,{}\nb,{}\n".format(*labels.split()).encode(encoding)
    with pytest.raises(UserError, match="--encoding"):
        read(content)
    assert read(content, encoding=encoding) == list(zip("ab", labels.split(), strict=True))


def test_numbers_that_name_files_by_chance_are_not_the_ids(read):
    expected = [("3", "1"), ("1", "2"), ("2", "1")]
    assert read(",id,category\n0,3,1\n1,1,2\n2,2,1\n") == expected
    assert read("1,3\n2,1\n1,2\n") == expected
    assert read("id,y\n3,1.0\n1,2.0\n") == [("3", "1.0"), ("1", "2.0")]


@pytest.mark.parametrize("header", ["", "label,path\n"])
def test_class_codes_before_another_machines_paths(read, header):
    rows = [(f"/home/old/{number}.jpg", str(number % 2)) for number in range(10, 20)]
    assert read(header + "".join(f"{label},{path}\n" for path, label in rows)) == rows


def test_lists_of_codes_do_not_hide_the_delimiter_when_images_are_missing(read):
    rows = [(str(number), f"0 {number % 6} {number // 6}") for number in range(36)]
    assert read("id,label\n" + "".join(f"{name},{codes}\n" for name, codes in rows)) == rows


@pytest.mark.parametrize("header", ["", "image,label\n", "Bild,Tier\n", "Pets\n"])
@pytest.mark.parametrize("gone", ["gone.jpg", "gone", "g 1"])
def test_a_first_row_without_its_image_is_still_a_row(read, header, gone):
    assert read(f"{header}{gone},cat\n4,cat\n5,dog\n") == [
        (gone, "cat"),
        ("4", "cat"),
        ("5", "dog"),
    ]


def test_a_header_that_names_a_file_is_still_the_header(read):
    assert read("image,label\na,cat\nb,dog\n") == [("a", "cat"), ("b", "dog")]
    assert read("image,cat\nb,dog\n") == [("image", "cat"), ("b", "dog")]


def test_labels_stay_text(read):
    assert read("a,NA\nb,None\nc,007\n1,=1+1") == [
        ("a", "NA"),
        ("b", "None"),
        ("c", "007"),
        ("1", "=1+1"),
    ]


def test_options_settle_two_readings(read):
    text = "left,right,colour,shape\n4,5,red,round\n5,6,red,flat\n6,4,blue,flat\n"
    with pytest.raises(UserError, match=r"'left', 'right'.*--id-column"):
        read(text)
    with pytest.raises(UserError, match=r"'colour', 'shape'.*--label-column"):
        read(text, id_column="right")
    assert read(text, "4", id_column="RIGHT") == [("5", "round"), ("6", "flat"), ("4", "flat")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("id,label\n", "names no image"),
        (b"PK\3\4\x14\0", "save it as CSV"),
        (b"PAR1\x15\4\xff", "is a Parquet"),
        ("emotion,pixels\nsad," + "200 " * 64, "holds pixel values"),
        ("a,cat".encode("utf-16-le"), "--encoding"),
        ("id,label\na,cat\n\nb,\n", r"empty label in row 4 \(b\)"),
        ("id,label\na,cat\n,dog\n", "row 3 has no image id"),
        ("id,label\na,cat\nb,dog, big\n", "row 3 has more cells"),
        ('id,label\na,"cat\nb,dog\nc,cat\n', "row 2 opens a quote"),
        ("id,label\na,cat\nb,Cat\n", "'cat' in row 2 and 'Cat' in row 3"),
        ("id,cat,dog\na,1,0\nb,1,1\nc,0,1\n", "row 3: exactly one"),
        ("id,cat,dog\na,1,0\nb,?,0\nc,0,1\n", "row 3 has .* should be 0 or 1"),
        ("id\na\nb\n", "no column of labels"),
        (",,a\na,a", "columns 1, 2.* all name images"),
    ],
)
def test_faults_are_named(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


LABELS = ["Croisière", "a, b", 'say "hi"', "x;y", "1", "2", "NA", "big ship", "p|q"]


@settings(derandomize=True, deadline=None, max_examples=250, database=None)
@given(
    records=st.dictionaries(st.integers(0, 29), st.sampled_from(LABELS), min_size=2, max_size=8),
    spelling=st.sampled_from(["{}.jpg", "{}", "{:04}", "old\\{}.jpg"]),
    header=st.sampled_from([("image", "label"), (" File Name ", "CLASS"), ("Id", "Category")]),
    delimiter=st.sampled_from(",;\t|"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    changes=st.sets(st.sampled_from(["swap", "index", "extra", "trailing", "blanks", "title"])),
)
def test_any_resaving_gives_the_same_rows(
    read, records, spelling, header, delimiter, newline, encoding, quoting, changes
):
    expected = [(spelling.format(number), label) for number, label in records.items()]
    rows = [list(row[:: -1 if "swap" in changes else 1]) for row in [header, *expected]]
    for at, row in enumerate(rows):
        row[:0] = [str(at - 1) if at else ""] * ("index" in changes)
        row += [f"{at},5" if at else "weight"] * ("extra" in changes)
        row += ["", ""] * ("trailing" in changes)
    if "blanks" in changes:
        rows = [line for row in rows for line in (row, [], [""] * len(row))]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    writer.writerows([["Images of 2024"]] * ("title" in changes) + rows)
    assert read(text.getvalue().encode(encoding)) == expected


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(st.lists(st.sampled_from([*'ab1,,;\t"\n\n\r -', "image", "label", "x.jpg", "sep="])))
def test_any_text_gives_rows_or_a_message(read, pieces):
    try:
        rows = read("".join(pieces))
    except UserError as error:
        assert "labels.csv" in str(error)
    else:
        assert rows and all(name and label for name, label in rows)
