import csv
import io

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opticdisc.shared.csv_input import read_table
from opticdisc.shared.errors import OpticDiscError


@pytest.fixture(scope="module")
def read_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "labels.csv"

    def read_text(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return read_table(
            path, required=("image",), optional=("disc_x",), aliases={"file": "image"}
        )

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        "image,disc_x\na.jpg,1.5\nb.jpg,\n",
        "\ufeffimage,disc_x\r\na.jpg,1.5\r\nb.jpg",
        "sep=;\nImage;Disc X\na.jpg;1,5\nb.jpg;\n",
        "Clinic list, March\n\n DISC-X \tnote\tFile\n1.5\tx\t a.jpg \n\t\t\n\t\tb.jpg\n",
        'image, disc_x,,\r"a.jpg", "1,5",,\rimage, disc_x,,\r"b.jpg",,,\r',
        'image,note,disc_x\na.jpg,"two\nlines, and more",1.5\nb.jpg,,\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read_text, text):
    rows = read_text(text)

    assert [(row["image"], row.parse_number("disc_x")) for row in rows] == [
        ("a.jpg", 1.5),
        ("b.jpg", None),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row that names image"),
        ("picture,disc_x\na.jpg,1\n", "no header row that names image"),
        ("image,file\na,b\n", "line 1: the columns 'image' and 'file'"),
        ("title\n\nimage,disc_x\na.jpg,1,5\n", "line 4: it has more cells"),
        ('image,disc_x\na.jpg,1\n"b.jpg,2\nc.jpg,3\n', "line 3: a quotation mark"),
        ('image,disc_x\n"b.jpg,2\nc.jpg,3', "line 2: a quotation mark"),
        ('image,disc_x\n"b.jpg,2\nc.jpg",3', "line 2: a quotation mark"),
        ("image;disc_x\na.jpg;1,234\n", "line 2: .* decimals or thousands"),
        ("image,disc_x\n\na.jpg,inf\n", "line 3: disc_x is 'inf'"),
    ],
)
def test_an_error_names_its_line_number(read_text, text, message):
    with pytest.raises(OpticDiscError, match=message):
        [row.parse_number("disc_x") for row in read_text(text)]


def test_a_line_break_in_a_quoted_cell_is_a_space(read_text):
    rows = read_text('image,disc_x\n"a\r\nb.jpg",1\nc.jpg,2\n')

    assert [(row.line_number, row["image"]) for row in rows] == [(2, "a b.jpg"), (4, "c.jpg")]


def test_another_encoding_is_rejected_with_advice(read_text):
    with pytest.raises(OpticDiscError, match="CSV UTF-8"):
        read_text("image\nMüller.jpg\n", "cp1252")


@given(
    names=st.lists(st.text('ab ,;|"é=', min_size=1).filter(lambda name: name == name.strip())),
    delimiter=st.sampled_from(",;\t|"),
)
def test_any_cell_survives_a_round_trip(read_text, names, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("image", "disc_x"), *((n, 1) for n in names)])

    assert [row["image"] for row in read_text(file.getvalue())] == names


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


TABLE = [["Clinic list"], [], [None, "Image", "Disc X"], [None, 12, 1.5, "a note"], [None, "b.jpg"]]


@pytest.mark.parametrize("name", ["labels.xlsx", "labels.csv"])
def test_a_workbook_reads_as_its_csv_would(tmp_path, name):
    path = write_workbook(tmp_path / name, notes=[["image"]], hidden=TABLE, data=TABLE)

    rows = read_table(path, required=("image",), optional=("disc_x",))

    assert [(row.line_number, row["image"], row.parse_number("disc_x")) for row in rows] == [
        (4, "12", 1.5),
        (5, "b.jpg", None),
    ]


def test_two_matching_sheets_are_rejected_by_name(tmp_path):
    with pytest.raises(OpticDiscError, match="'March' and 'April'"):
        read_table(
            write_workbook(tmp_path / "a.xlsx", March=TABLE, April=TABLE), required=("image",)
        )


def test_a_truncated_or_xls_workbook_is_rejected_with_advice(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", data=TABLE)

    for content in (path.read_bytes()[:2000], b"\xd0\xcf\x11\xe0" + bytes(512)):
        path.write_bytes(content)
        with pytest.raises(OpticDiscError, match="save it as 'Excel Workbook'"):
            read_table(path, required=("image",))
