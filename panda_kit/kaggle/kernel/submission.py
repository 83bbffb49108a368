"""The submission that a kernel writes, in which every row has a grade."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from panda_kit.grading.legacy_outputs import make_legacy_check
from panda_kit.grading.result_tables import SUBMISSION_COLUMNS
from panda_kit.grading.results import get_sidecar_path
from panda_kit.kaggle.kernel.competition import PLACEHOLDER_GRADE
from panda_kit.outputs import check_output, write_output
from panda_kit.tables import write_table


def get_details_path(submission_path: Path) -> Path:
    """Return the path of the details table beside a submission."""
    return get_sidecar_path(submission_path, "details.csv")


def check_table_path(
    path: Path, submission_path: Path, image_ids: Sequence[str], overwrite: bool
) -> None:
    """Apply the rule for outputs to `path`, which is `submission_path` or its details table.

    A submission of placeholders alone may be replaced, since `kernel.py` writes one without a
    record when it cannot load the kit.
    """

    def is_legacy_output(path: Path) -> bool:
        return _has_only_placeholders(path, image_ids) or make_legacy_check(submission_path)(path)

    check_output(path, overwrite, is_legacy_output)


def write_submission(path: Path, image_ids: Sequence[str], grades: Mapping[str, int]) -> None:
    """Write a row for each id, with the placeholder where there is no grade.

    It replaces any file, so call `check_table_path` first.
    """
    rows = [(image_id, grades.get(image_id, PLACEHOLDER_GRADE)) for image_id in image_ids]
    with write_output(path, overwrite=True) as temporary_path:
        write_table(temporary_path, SUBMISSION_COLUMNS, rows)


def _has_only_placeholders(path: Path, image_ids: Sequence[str]) -> bool:
    rows = [f"{image_id},{PLACEHOLDER_GRADE}" for image_id in image_ids]
    lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
    return lines == [",".join(SUBMISSION_COLUMNS), *rows]
