"""Recognising the unchanged tables of release 0.1.0, which recorded no checksums.

Its submission, details table and journal repeat each other, so an edit shows as a disagreement.
"""

import csv
from collections import defaultdict
from pathlib import Path

from panda_kit.grading.journal_format import ResultRecord, iter_entries
from panda_kit.grading.result_tables import DETAILS_COLUMNS, SUBMISSION_COLUMNS
from panda_kit.grading.results import get_sidecar_path
from panda_kit.outputs import LegacyCheck

LEGACY_DETAILS_COLUMNS = DETAILS_COLUMNS[: DETAILS_COLUMNS.index("bundle") + 1]
# The reasons that release 0.1.0 wrote to the table without journalling them.
NOT_REACHED_PREFIX = "not graded: "
INCOMPLETE_PREFIX = "not all passes ran: "

Row = dict[str, str]


def make_legacy_check(submission_path: Path) -> LegacyCheck:
    """Return the `is_legacy_output` function for a submission and its details table."""
    details_path = get_sidecar_path(submission_path, "details.csv")
    journal_path = get_sidecar_path(submission_path, "journal.jsonl")

    def is_legacy_output(path: Path) -> bool:
        details = _read_rows(details_path, LEGACY_DETAILS_COLUMNS)
        if not details:
            return False
        if path == submission_path:
            expected = [{name: row[name] for name in SUBMISSION_COLUMNS} for row in details]
            return _read_rows(path, SUBMISSION_COLUMNS) == expected
        return path == details_path and _is_confirmed_by_journal(details, journal_path)

    return is_legacy_output


def _read_rows(path: Path, columns: tuple[str, ...]) -> list[Row]:
    """Return the rows of a table with exactly these columns and line endings, or else none."""
    try:
        with path.open(newline="", encoding="utf-8") as file:
            header = ",".join(columns) + "\n"
            if file.readline(len(header)) != header:
                return []
            return [dict(zip(columns, cells, strict=True)) for cells in csv.reader(file)]
    except (OSError, ValueError, csv.Error):
        return []


def _is_confirmed_by_journal(details: list[Row], journal_path: Path) -> bool:
    # Users delete the journal to grade afresh, and this run may have created an empty one.
    if not journal_path.is_file() or not journal_path.stat().st_size:
        return True
    records = defaultdict(list)
    for entry in iter_entries(journal_path):
        records[_strip_formula_guards(entry.result.image_id)].append(entry.result)
    for row in details:
        if row["reason"].startswith(NOT_REACHED_PREFIX) and not row["isup_grade"]:
            continue
        candidates = records[_strip_formula_guards(row["image_id"])]
        if not any(_is_confirmed_by_record(row, record) for record in candidates):
            return False
    return True


def _is_confirmed_by_record(row: Row, record: ResultRecord) -> bool:
    prediction = record.prediction
    expected = {
        "status": record.status,
        "isup_grade": str(prediction.isup_grade) if prediction else "",
        "score": str(round(prediction.score, 6)) if prediction else "",
        "passes": str(record.pass_count),
    }
    is_same_reason = _strip_formula_guards(row["reason"]) == _strip_formula_guards(record.reason)
    is_incomplete = row["reason"].startswith(INCOMPLETE_PREFIX)
    return expected.items() <= row.items() and (is_same_reason or is_incomplete)


def _strip_formula_guards(text: str) -> str:
    """Tables put an apostrophe before text that a spreadsheet would compute; journals do not."""
    return text.replace("'", "").encode(errors="backslashreplace").decode()
