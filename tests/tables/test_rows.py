import csv
import sys

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.styles import Font

from panda_kit.errors import KitError
from panda_kit.tables import ID_COLUMN, ISUP_COLUMN, grids, read_rows, write_table

CLEAN_TEXT = "image_id,isup_grade\n007,3\n1e5,0\nNA,5\nbiopsie é 1.2,1\n"
CELLS = [line.split(",") for line in CLEAN_TEXT.splitlines()]
VARIANTS = {
    "clean": CLEAN_TEXT,
    "semicolons": CLEAN_TEXT.replace(",", ";"),
    "tabs": CLEAN_TEXT.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN_TEXT,
    "Windows lines": CLEAN_TEXT.replace("\n", "\r\n"),
    "old Mac lines": CLEAN_TEXT.replace("\n", "\r"),
    "no last line break": CLEAN_TEXT.strip(),
    "other case": CLEAN_TEXT.replace("image_id,isup_grade", "Image ID,ISUP-Grade"),
    "spaces": CLEAN_TEXT.replace(",", " , ").replace("\n", "\xa0\n "),
    "empty rows": "\n" + CLEAN_TEXT.replace("\n", "\n,\n\n"),
    "title": "Biopsies, 2024; by image_id\n\n" + CLEAN_TEXT,
    "Excel's hint": "sep=;\n" + CLEAN_TEXT.replace(",", ";"),
    "quotes": "".join(f'"{image_id}";"{grade}"\n' for image_id, grade in CELLS),
    "Excel's text formula": CLEAN_TEXT.replace("007", '="007"'),
    "other columns": "".join(
        f'{index},{grade},"a; b,\nc;",{image_id},\n'
        for index, (image_id, grade) in enumerate(CELLS)
    ),
    "repeated header": CLEAN_TEXT.replace("NA", "image_id,isup_grade\nNA"),
}


def read_cells(path):
    return [
        [row.cells[ID_COLUMN], row.cells[ISUP_COLUMN]]
        for row in read_rows(path, [[ID_COLUMN], [ISUP_COLUMN]])
    ]


def make_workbook(*sheets):
    workbook = openpyxl.Workbook()
    for index, rows in enumerate(sheets):
        sheet = workbook.create_sheet() if index else workbook.active
        for row in rows:
            sheet.append(row)
    return workbook


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.csv"


@pytest.mark.parametrize("variant", VARIANTS)
def test_read_rows_accepts_text_variants(path, variant):
    path.write_bytes(VARIANTS[variant].encode())
    assert read_cells(path) == CELLS[1:]


def test_read_rows_reads_workbook_cells_as_displayed(path):
    workbook = make_workbook([["Read me"]], [["Biopsies"], [], *CELLS], CELLS[:2])
    workbook.worksheets[2].sheet_state = "hidden"
    sheet = workbook.worksheets[1]
    sheet["A4"] = 7
    sheet["B4"] = 3.0
    sheet["E5"] = "a note beside the table"
    sheet["A4"].number_format = "000"
    sheet["XFD1048576"].font = Font(bold=True)
    workbook.save(path)
    assert read_cells(path) == CELLS[1:]


def test_read_rows_repeats_merged_cell_in_each_row(path):
    workbook = make_workbook([CELLS[0], ["a", 2], ["b"], ["c", 1]])
    workbook.active.merge_cells("B2:B3")
    workbook.save(path)
    assert read_cells(path) == [["a", "2"], ["b", "2"], ["c", "1"]]


def test_read_rows_rejects_table_on_several_sheets(path):
    make_workbook(CELLS[:3], [CELLS[0], *CELLS[3:]]).save(path)
    with pytest.raises(KitError, match="'Sheet' and 'Sheet1' each have such a table"):
        read_cells(path)


def test_read_rows_gives_install_command_without_openpyxl(path, monkeypatch):
    make_workbook(CELLS).save(path)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(KitError, match="pip install openpyxl"):
        read_cells(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header with image_id and isup_grade"),
        (b"image_id,score\na,1\n", "no header with image_id and isup_grade"),
        (b"image_id,isup_grade\n\na,1,5\n", "row 3: more cells than the header's 2"),
        (b'image_id,isup_grade,note\na,1,"open\nb,2,\n', "row 2: a quote is left open"),
        (b"image_id,isup_grade,ISUP grade\na,1,2\n", "row 2: two columns are named isup_grade"),
        (CLEAN_TEXT.encode("utf-16"), "save the table as CSV UTF-8"),
        (b"PK\x03\x04 truncated", "not a readable .xlsx"),
    ],
)
def test_read_rows_rejects_malformed_table(path, content, message):
    path.write_bytes(content)
    with pytest.raises(KitError, match=f"table.csv.*{message}"):
        read_cells(path)


def test_read_rows_rejects_missing_or_oversized_file(path, monkeypatch):
    with pytest.raises(KitError, match="No such file"):
        read_cells(path)
    path.write_text(CLEAN_TEXT, "utf-8")
    monkeypatch.setattr(grids, "MAX_BYTES", 10)
    with pytest.raises(KitError, match="at most"):
        read_cells(path)


@given(text=st.text("=+-@'\" \t\r\n;,a1", min_size=1, max_size=8))
def test_write_table_escapes_formulas(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    write_table(path, ["image_id", "reason"], [["x", text + "(A1)"]])
    for delimiter in ",;\t":
        with path.open(newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


def test_write_table_round_trips_through_read_rows(path):
    ids = ["=1+1", "@a", "-b", "+c", "'=d", "a;=b", "007", "NA", 'a "b", c']
    write_table(path, CELLS[0], [*([name, -1.5] for name in ids), ["empty", None]])
    assert read_cells(path) == [*([name, "-1.5"] for name in ids), ["empty", ""]]
    assert "'=1+1,-1.5\n" in path.read_text()
