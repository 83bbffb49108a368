"""Reading a CSV file or a workbook as grids of the text that its cells display."""

import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from panda_kit.errors import KitError

MAX_BYTES = 64 << 20
DELIMITERS = ",;\t|"
ZIP_SIGNATURE = b"PK\x03\x04"


@dataclass(frozen=True)
class Grid:
    """One interpretation of a table file.

    Attributes:
        rows: The text of each cell, row by row. Rows may differ in length.
        sheet_name: The sheet's name in a workbook; empty for a text file.
        has_open_quote: Whether an unclosed quote made the last row extend to the end of the file.
    """

    rows: list[list[str]]
    sheet_name: str = ""
    has_open_quote: bool = False


def read_grids(path: Path) -> list[Grid]:
    """Return a grid for each visible sheet of a workbook, or for each delimiter in a text file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise KitError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise KitError(f"{path}: a table may have at most {MAX_BYTES >> 20} MB")
    if content.startswith(ZIP_SIGNATURE):
        return _parse_workbook(path, content)
    return list(_parse_text(path, content))


def _parse_text(path: Path, content: bytes) -> Iterator[Grid]:
    if b"\0" in content:
        raise KitError(f"{path}: not UTF-8 text: save the table as CSV UTF-8 or as .xlsx")
    # With two line breaks appended, the last row is empty unless a quote is left open.
    text = content.decode("utf-8-sig", "surrogateescape") + "\n\n"
    delimiters = [delimiter for delimiter in DELIMITERS if delimiter in text]
    for delimiter in delimiters or [","]:
        lines = io.StringIO(text, newline=None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            rows = list(reader)
        except csv.Error as error:
            raise KitError(f"{path}, line {reader.line_num}: {error}") from None
        yield Grid(rows, has_open_quote=bool(rows[-1]))


def _parse_workbook(path: Path, content: bytes) -> list[Grid]:
    try:
        import openpyxl
    except ImportError:
        raise KitError(f"{path}: reading .xlsx needs: pip install openpyxl") from None
    try:
        workbook = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
    except Exception as error:  # openpyxl propagates whatever its zip and XML readers raise
        raise KitError(f"{path}: not a readable .xlsx workbook ({error})") from None
    return [
        Grid(_read_sheet(sheet), sheet.title)
        for sheet in workbook.worksheets
        if sheet.sheet_state == "visible"
    ]


def _read_sheet(sheet: Any) -> list[list[str]]:
    # `iter_rows` would create every cell up to the last formatted one, which may be a billion.
    texts = {
        coordinates: text
        for coordinates, cell in sheet._cells.items()
        if (text := _format_cell(cell))
    }
    row_count = max((row_number for row_number, _ in texts), default=0)
    for merged in sheet.merged_cells.ranges:  # such as one patient beside several slides
        merged_text = texts.get((merged.min_row, merged.min_col), "")
        for row_number in range(merged.min_row, min(merged.max_row, row_count) + 1):
            texts[row_number, merged.min_col] = merged_text
    rows: list[list[str]] = [[] for _ in range(row_count)]
    for (row_number, column_number), text in sorted(texts.items()):
        cells = rows[row_number - 1]
        cells.extend([""] * (column_number - 1 - len(cells)))
        cells.append(text)
    return rows


def _format_cell(cell: Any) -> str:
    """Return a cell's text as the sheet displays it: 7 in the format `000` is `007`."""
    if isinstance(cell.value, int) and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else str(cell.value)
