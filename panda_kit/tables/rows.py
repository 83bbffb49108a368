"""Reading a table's rows by column name, and writing a CSV file that is safe in a spreadsheet."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeVar
from unicodedata import normalize

from panda_kit.errors import KitError
from panda_kit.files import write_atomically
from panda_kit.tables.grids import Grid, read_grids

Column = tuple[str, ...]  # a column's accepted names, in order of preference
T = TypeVar("T")

MAX_HEADER_ROW = 50
MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "unknown"}
# A spreadsheet may also start a cell after a semicolon, a tab or a line break.
_CELL_START = r"(?:^|(?<=[;\t\r\n]))"
_FORMULA_START = r"(?=['\"\s]*[=+\-@])"
_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_EXCEL_TEXT_FORMULA = re.compile(r'^="(.*)"$')  # such as ="007"
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_PADDING_CHARACTERS = " \t\n\xa0\u200b\ufeff"


@dataclass(frozen=True)
class Row:
    """One row of a table.

    Attributes:
        path: The table's file.
        number: The row's number as a spreadsheet shows it, from 1.
        cells: The text in each requested column that the table has.
    """

    path: Path
    number: int
    cells: dict[Column, str]

    def parse_cell(self, column: Column, parse: Callable[[str], T]) -> T | None:
        """Return a cell's value, or None if the cell is empty or the table lacks the column.

        Args:
            column: The column.
            parse: Converts the text. It raises `ValueError` with a predicate, such as "is not a
                number", which becomes a `KitError` that names the row.
        """
        text = self.cells.get(column, "")
        if _UNDECODED_BYTE.search(text):
            raise self.make_error(f"{column[0]} is not UTF-8 text: save the table as CSV UTF-8")
        try:
            return parse(text) if text else None
        except ValueError as error:
            raise self.make_error(f"{column[0]} {text!r} {error}") from None

    def parse_optional(self, column: Column, parse: Callable[[str], T]) -> T | None:
        """Like `parse_cell`, but also return None for `NA` and the other `MISSING_VALUES`."""
        if self.cells.get(column, "").casefold() in MISSING_VALUES:
            return None
        return self.parse_cell(column, parse)

    def parse_id(self, column: Column) -> str:
        """Return a cell's text, which must not be empty. `NA` is a valid id."""
        text = self.parse_cell(column, str)
        if not text:
            raise self.make_error(f"no {column[0]}")
        return text

    def make_error(self, reason: str) -> KitError:
        """Return an error whose message names this row's file and number."""
        return KitError(f"{self.path}, row {self.number}: {reason}")


class _HeaderCandidate(NamedTuple):
    column_count: int
    cell_count: int
    grid: Grid
    row_index: int


def read_rows(
    path: Path,
    required: Sequence[Sequence[Column]],
    optional: Sequence[Column] = (),
    *,
    with_other_columns: bool = False,
) -> list[Row]:
    """Find a table's header, and return the non-empty rows below it.

    Args:
        path: A CSV file or an `.xlsx` workbook.
        required: Groups of columns. The header must have at least one column of each group. With
            a single group, a one-column list without a header is read as its first column.
        optional: Further columns to read if the table has them.
        with_other_columns: Whether to read every other named column too, under the key `(name,)`.

    Raises:
        KitError: If the file is unreadable, has no such header, or has a malformed row.
    """
    columns = [*chain.from_iterable(required), *optional]
    grids = [
        replace(grid, rows=[list(map(_unescape_cell, cells)) for cells in grid.rows])
        for grid in read_grids(path)
    ]
    location = _find_header(path, grids, required, columns)
    if location:
        grid, header_index = location
        return list(_iter_rows(path, grid, header_index, columns, with_other_columns))
    non_empty_grids = [grid for grid in grids if any(map(any, grid.rows))]
    if len(required) == 1 and _is_single_column(non_empty_grids):
        lines = non_empty_grids[0].rows if non_empty_grids else []
        return [
            Row(path, number, {columns[0]: cells[0]})
            for number, cells in enumerate(lines, 1)
            if any(cells)
        ]
    expected = " and ".join(" or ".join(column[0] for column in group) for group in required)
    raise KitError(f"{path}: no header with {expected} in the first {MAX_HEADER_ROW} rows")


def normalise_name(name: str) -> str:
    """Return a key that ignores letter case, Unicode form and a trailing full stop."""
    return normalize("NFKC", name).casefold().rstrip(".")


def normalise_spellings(rows: list[Row], *columns: Column) -> list[Row]:
    """Replace each name in `columns` with the most frequent one of equal `normalise_name`."""
    for column in columns:
        counts = Counter(row.cells[column] for row in rows if column in row.cells)
        spellings_by_key: dict[str, str] = {}
        spellings = {
            name: spellings_by_key.setdefault(normalise_name(name), name)
            for name, _ in counts.most_common()
            if name
        }
        rows = [
            replace(row, cells=row.cells | {column: spellings[row.cells[column]]})
            if row.cells.get(column)
            else row
            for row in rows
        ]
    return rows


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a UTF-8 CSV file atomically. None is an empty cell, and formulas are escaped."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows(map(_escape_cell, row) for row in chain([header], rows))


def _escape_cell(cell: object) -> object:
    """Put an apostrophe before any text that a spreadsheet would evaluate."""
    if cell is None or _NEGATIVE_NUMBER.fullmatch(str(cell)):
        return cell
    return re.sub(_CELL_START + _FORMULA_START, "'", str(cell).replace("\r", "\n"))


def _unescape_cell(cell: str) -> str:
    """Remove padding, Excel's text formula, and the apostrophes that `_escape_cell` adds."""
    cell = _EXCEL_TEXT_FORMULA.sub(r"\1", cell.strip(_PADDING_CHARACTERS))
    if "'" not in cell:
        return cell
    return re.sub(f"{_CELL_START}'{_FORMULA_START}", "", cell)


def _normalise_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _find_column_indices(header: list[str], column: Column) -> list[int]:
    """Return the indices at which the header has the most preferred of a column's names."""
    header_names = [_normalise_column_name(name) for name in header]
    for name in map(_normalise_column_name, column):
        if name in header_names:
            return [index for index, header_name in enumerate(header_names) if header_name == name]
    return []


def _find_header(
    path: Path, grids: list[Grid], required: Sequence[Sequence[Column]], columns: Sequence[Column]
) -> tuple[Grid, int] | None:
    """Return the grid and the row index of the best header, or None if no row qualifies.

    The best has the most known columns, and then the most cells. That prefers the right delimiter,
    and a header to a title.
    """
    candidates = []
    for grid in grids:
        for index, header in enumerate(grid.rows[:MAX_HEADER_ROW]):
            known_columns = {column for column in columns if _find_column_indices(header, column)}
            if all(known_columns.intersection(group) for group in required):
                cell_count = sum(1 for cell in header if cell)
                candidates.append(_HeaderCandidate(len(known_columns), cell_count, grid, index))
    if not candidates:
        return None
    best = max(candidates, key=lambda candidate: (candidate.column_count, candidate.cell_count))
    sheet_names = {
        candidate.grid.sheet_name
        for candidate in candidates
        if candidate.column_count == best.column_count
    }
    if len(sheet_names) > 1:
        listed_names = " and ".join(map(repr, sorted(sheet_names)))
        raise KitError(f"{path}: the sheets {listed_names} each have such a table: keep one")
    return best.grid, best.row_index


def _is_single_column(grids: list[Grid]) -> bool:
    has_second_column = any(any(cells[1:]) for grid in grids for cells in grid.rows)
    return not has_second_column and len({grid.sheet_name for grid in grids}) <= 1


def _iter_rows(
    path: Path, grid: Grid, header_index: int, columns: Sequence[Column], with_other_columns: bool
) -> Iterator[Row]:
    if grid.has_open_quote:
        raise Row(path, len(grid.rows), {}).make_error("a quote is left open")
    header = grid.rows[header_index]
    column_indices = {
        column: indices for column in columns if (indices := _find_column_indices(header, column))
    }
    if with_other_columns:
        known_indices = set(chain.from_iterable(column_indices.values()))
        for index, name in enumerate(header):
            if name and index not in known_indices:
                column_indices.setdefault((name,), []).append(index)
    for number, cells in enumerate(grid.rows[header_index + 1 :], header_index + 2):
        if not any(cells) or cells == header:
            continue
        cells = cells + [""] * (len(header) - len(cells))
        texts = {column: cells[indices[0]] for column, indices in column_indices.items()}
        row = Row(path, number, texts)
        # In a text file, extra cells mean an unquoted delimiter. In a sheet, they are notes.
        if any(cells[len(header) :]) and not grid.sheet_name:
            raise row.make_error(f"more cells than the header's {len(header)}")
        for column, indices in column_indices.items():
            if len({cells[index] for index in indices}) > 1:
                raise row.make_error(f"two columns are named {column[0]}, and they differ")
        yield row
