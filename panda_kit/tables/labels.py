"""Reading id tables and label tables."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from panda_kit.errors import KitError
from panda_kit.isup import convert_gleason_to_grade
from panda_kit.tables.columns import (
    CANCER_PROBABILITY_COLUMN,
    CENTRE_COLUMN,
    GLEASON_COLUMN,
    ID_COLUMN,
    ISUP_COLUMN,
    MPP_COLUMN,
    PATIENT_COLUMN,
    PRIMARY_COLUMN,
    SCORE_COLUMN,
    SECONDARY_COLUMN,
    TRAINING_LABEL_COLUMN,
)
from panda_kit.tables.rows import Column, Row, normalise_spellings, read_rows
from panda_kit.tables.values import (
    GRADES_BY_GLEASON_SUM,
    GleasonPatterns,
    parse_gleason_pattern,
    parse_gleason_score,
    parse_grade,
    parse_microns_per_pixel,
)

T = TypeVar("T")

GRADE_COLUMNS = [ISUP_COLUMN, GLEASON_COLUMN, PRIMARY_COLUMN]
LABEL_COLUMNS = [[ID_COLUMN], GRADE_COLUMNS]
# A table with all of these was written by training.
TRAINING_OUTPUT_COLUMNS = [TRAINING_LABEL_COLUMN, SCORE_COLUMN, CANCER_PROBABILITY_COLUMN]


@dataclass(frozen=True)
class IdEntry:
    """The optional columns of one row of an id table."""

    microns_per_pixel: float | None = None
    patient_id: str | None = None


@dataclass(frozen=True)
class Label:
    """The ground truth of one slide.

    Attributes:
        image_id: The slide's id, or the patient's in a table by patient.
        isup_grade: The ISUP grade, from 0 (benign) to 5.
        gleason: The primary and secondary Gleason patterns.
        centre: The centre that provided the slide.
        patient: The patient's id.
        microns_per_pixel: The slide's pixel size in µm.
        row_number: The row's number in the table.
    """

    image_id: str
    isup_grade: int
    gleason: GleasonPatterns | None = None
    centre: str | None = None
    patient: str | None = None
    microns_per_pixel: float | None = None
    row_number: int = field(default=0, compare=False)


@dataclass(frozen=True)
class LabelTable:
    """The contents of a label table.

    Attributes:
        labels: One label for each id, in the table's order.
        contradictions: A message for each row whose Gleason score and ISUP grade disagree.
        repeated_ids: The ids that have several identical rows.
        is_by_patient: Whether each row describes a patient instead of a slide.
    """

    labels: list[Label]
    contradictions: list[str]
    repeated_ids: list[str] = field(default_factory=list)
    is_by_patient: bool = False


def read_id_table(path: Path) -> dict[str, IdEntry]:
    """Read a table of slide ids, in its order, with the optional pixel sizes and patients."""
    rows = read_rows(path, [[ID_COLUMN]], [MPP_COLUMN, PATIENT_COLUMN])
    return parse_rows_by_id(path, normalise_spellings(rows, PATIENT_COLUMN), _parse_id_entry)


def read_labels(path: Path, *, allow_patient_rows: bool = False) -> LabelTable:
    """Read a table that has an id and an ISUP grade or a Gleason score in every row.

    Args:
        path: The table.
        allow_patient_rows: Whether a table with a patient column and no slide id column is
            accepted, as one label for each patient.
    """
    id_columns = [ID_COLUMN, PATIENT_COLUMN] if allow_patient_rows else [ID_COLUMN]
    optional = [SECONDARY_COLUMN, CENTRE_COLUMN, PATIENT_COLUMN, MPP_COLUMN]
    rows = read_rows(path, [id_columns, GRADE_COLUMNS], [*optional, *TRAINING_OUTPUT_COLUMNS])
    rows = normalise_spellings(rows, CENTRE_COLUMN, PATIENT_COLUMN)
    if rows and rows[0].cells.keys() >= set(TRAINING_OUTPUT_COLUMNS):
        rows = [
            replace(row, cells=row.cells | {ISUP_COLUMN: row.cells[TRAINING_LABEL_COLUMN]})
            for row in rows
        ]
    is_by_patient = bool(rows) and ID_COLUMN not in rows[0].cells
    id_column = PATIENT_COLUMN if is_by_patient else ID_COLUMN
    contradictions: list[str] = []
    labels = parse_rows_by_id(
        path, rows, lambda row: _parse_label(row, id_column, contradictions), id_column
    )
    row_counts = Counter(row.cells[id_column] for row in rows)
    repeated_ids = sorted(row_id for row_id, row_count in row_counts.items() if row_count > 1)
    return LabelTable(list(labels.values()), contradictions, repeated_ids, is_by_patient)


def parse_rows_by_id(
    path: Path, rows: list[Row], parse_row: Callable[[Row], T], id_column: Column = ID_COLUMN
) -> dict[str, T]:
    """Parse each row, and return the values by id. Rows that repeat an id must be equal."""
    if not rows:
        raise KitError(f"{path}: the table has no rows")
    values: dict[str, T] = {}
    first_row_numbers: dict[str, int] = {}
    for row in rows:
        row_id = row.parse_id(id_column)
        if "\n" in row_id:
            raise row.make_error(f"{id_column[0]} runs over several lines: is a quote left open?")
        value = parse_row(row)
        first_row_number = first_row_numbers.setdefault(row_id, row.number)
        if values.setdefault(row_id, value) != value:
            raise row.make_error(f"{row_id} is also in row {first_row_number}, with other values")
    return values


def _parse_id_entry(row: Row) -> IdEntry:
    return IdEntry(
        microns_per_pixel=row.parse_optional(MPP_COLUMN, parse_microns_per_pixel),
        patient_id=row.parse_optional(PATIENT_COLUMN, str),
    )


def _parse_label(row: Row, id_column: Column, contradictions: list[str]) -> Label:
    """Parse a row, appending to `contradictions` if its grade and its Gleason score disagree."""
    row_id = row.cells[id_column]
    grade = row.parse_optional(ISUP_COLUMN, parse_grade)
    patterns, implied_grades = _parse_gleason_columns(row)
    if grade is None:
        if not implied_grades:
            raise row.make_error(f"{row_id} has no ISUP grade and no Gleason score")
        if len(implied_grades) > 1:
            raise row.make_error("Gleason 7 is ISUP 2 or 3: write 3+4 or 4+3")
        (grade,) = implied_grades
    elif implied_grades and grade not in implied_grades:
        score = "+".join(map(str, patterns)) if patterns else row.cells[GLEASON_COLUMN]
        reason = f"{row_id} has Gleason {score} but ISUP grade {grade}; the grade is used"
        contradictions.append(str(row.make_error(reason)))
    return Label(
        image_id=row_id,
        isup_grade=grade,
        gleason=patterns,
        centre=row.parse_optional(CENTRE_COLUMN, str),
        patient=row.parse_optional(PATIENT_COLUMN, str),
        microns_per_pixel=row.parse_optional(MPP_COLUMN, parse_microns_per_pixel),
        row_number=row.number,
    )


def _parse_gleason_columns(row: Row) -> tuple[GleasonPatterns | None, set[int]]:
    """Return the row's two patterns, if it has them, and the grades that its score allows."""
    score = row.parse_optional(GLEASON_COLUMN, parse_gleason_score)
    primary = row.parse_optional(PRIMARY_COLUMN, parse_gleason_pattern)
    secondary = row.parse_optional(SECONDARY_COLUMN, parse_gleason_pattern)
    if primary is not None or secondary is not None:
        patterns = (primary or 0, secondary or 0)
        if min(patterns) == 0 < max(patterns):
            raise row.make_error("a Gleason score needs a primary and a secondary pattern")
        if score not in (None, patterns, sum(patterns)):
            raise row.make_error(
                f"the patterns {patterns[0]} and {patterns[1]} do not make Gleason score "
                f"{row.cells[GLEASON_COLUMN]}"
            )
        score = patterns
    if score is None:
        return None, set()
    if isinstance(score, tuple):
        return score, {convert_gleason_to_grade(*score)}
    return None, GRADES_BY_GLEASON_SUM[score]
