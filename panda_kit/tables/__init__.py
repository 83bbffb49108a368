"""Reading id and label tables, and writing result tables."""

from panda_kit.tables.columns import ID_COLUMN, ISUP_COLUMN
from panda_kit.tables.labels import (
    IdEntry,
    Label,
    LabelTable,
    read_id_table,
    read_labels,
)
from panda_kit.tables.rows import Column, Row, normalise_spellings, read_rows, write_table
from panda_kit.tables.values import parse_grade, parse_number

__all__ = [
    "ID_COLUMN",
    "ISUP_COLUMN",
    "Column",
    "IdEntry",
    "Label",
    "LabelTable",
    "Row",
    "normalise_spellings",
    "parse_grade",
    "parse_number",
    "read_id_table",
    "read_labels",
    "read_rows",
    "write_table",
]
