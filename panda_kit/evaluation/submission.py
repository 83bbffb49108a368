"""Reading a submission: a table of predicted grades or scores, by slide or by patient."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from panda_kit.errors import KitError
from panda_kit.grading.results import get_sidecar_path
from panda_kit.isup import ROUNDING_THRESHOLDS, threshold_score
from panda_kit.slides.discovery import normalise_image_id
from panda_kit.tables import Column, Row, normalise_spellings, parse_grade, parse_number, read_rows
from panda_kit.tables.columns import (
    CANCER_PROBABILITY_COLUMN,
    ID_COLUMN,
    ISUP_COLUMN,
    PATIENT_COLUMN,
    SCORE_COLUMN,
)
from panda_kit.tables.labels import TRAINING_OUTPUT_COLUMNS
from panda_kit.tables.rows import normalise_name

# In a table that has both a prediction and `isup_grade`, the latter is the ground truth.
EXPLICIT_PREDICTION_COLUMN = ("predicted_grade", "prediction", "predicted", "preds", "pred")
PREDICTION_COLUMN = (*EXPLICIT_PREDICTION_COLUMN, *ISUP_COLUMN)
PATIENT_PREDICTION_COLUMN = ("highest_isup_grade", *PREDICTION_COLUMN)
CANCER_SCORE_COLUMNS = [CANCER_PROBABILITY_COLUMN, SCORE_COLUMN]
CORE_GRADE_COLUMN = ("highest_core_isup_grade",)
UNGRADED_COUNT_COLUMN = ("ungraded_slide_count",)
# An unclipped regression can overshoot 0 to 5. Values beyond these limits are
# sentinels or Gleason sums.
MIN_SCORE = -1
MAX_SCORE = 6


@dataclass(frozen=True, eq=False)
class Submission:
    """One set of predictions.

    Attributes:
        name: Its name in the results.
        grades: The predicted grade of each id.
        scores: Each id's cancer score, which is higher where cancer is more likely.
        score_name: The column that `scores` came from.
        thresholds: The thresholds that were applied, if the predictions were continuous.
        ungraded: The ids without a prediction.
        repeated: The ids with several rows of equal grade, which count once.
        conflicting: The ids with several rows of different grades, which are excluded.
    """

    name: str
    grades: dict[str, int]
    scores: dict[str, float] = field(default_factory=dict)
    score_name: str | None = None
    thresholds: Sequence[float] | None = None
    ungraded: list[str] = field(default_factory=list)
    repeated: list[str] = field(default_factory=list)
    conflicting: list[str] = field(default_factory=list)

    @property
    def ids(self) -> set[str]:
        """Every id in the table, graded or not."""
        return {*self.grades, *self.ungraded, *self.conflicting}


def read_submission(
    path: Path,
    column_name: str | None = None,
    known_ids: Collection[str] = (),
    thresholds: Sequence[float] = ROUNDING_THRESHOLDS,
) -> Submission:
    """Read predictions by slide.

    Args:
        path: The table. If it has no cancer scores, those of its details table are used.
        column_name: The column of predictions. None tries the usual names.
        known_ids: The ground truth's ids. An id that matches one takes its spelling.
        thresholds: The scores at which grades 1 to 5 begin, for continuous predictions.
    """
    columns = [(column_name,)] if column_name else [PREDICTION_COLUMN, SCORE_COLUMN]
    rows = read_rows(path, [[ID_COLUMN], columns], CANCER_SCORE_COLUMNS)
    submission = _parse_predictions(path, rows, ID_COLUMN, columns, thresholds)
    if not submission.scores:
        submission = _add_detail_scores(submission, get_sidecar_path(path, "details.csv"))
    return _rename_ids(submission, match_image_ids(submission.ids, known_ids))


def read_patient_submission(
    path: Path,
    column_name: str | None = None,
    known_ids: Collection[str] = (),
    thresholds: Sequence[float] = ROUNDING_THRESHOLDS,
) -> Submission:
    """Read predictions by patient. The arguments are those of `read_submission`.

    A table without a patient column is replaced by its patients table. In a table by slide, a
    patient gets the highest grade of their slides and cores, and the highest score.
    """
    optional = [] if column_name else [CORE_GRADE_COLUMN]
    rows = read_rows(path, [[ID_COLUMN, PATIENT_COLUMN]], optional)
    if not any(row.cells.get(PATIENT_COLUMN) for row in rows):
        submission = _read_patients_table(_find_patients_table(path), column_name, thresholds)
    elif ID_COLUMN in rows[0].cells:
        by_slide = read_submission(path, column_name, thresholds=thresholds)
        submission = _aggregate_by_patient(by_slide, normalise_spellings(rows, PATIENT_COLUMN))
    else:
        submission = _read_patients_table(path, column_name, thresholds)
    spellings = {normalise_name(patient_id): patient_id for patient_id in known_ids}
    return _rename_ids(
        submission, {name: spellings.get(normalise_name(name), name) for name in submission.ids}
    )


def check_truth_independent(
    truth_path: Path, submission_path: Path, column_name: str | None
) -> None:
    """Raise `KitError` if a table of model outputs would serve as its own ground truth."""
    if not submission_path.exists() or not submission_path.samefile(truth_path):
        return
    optional = [*TRAINING_OUTPUT_COLUMNS, EXPLICIT_PREDICTION_COLUMN]
    columns = read_rows(truth_path, [[ID_COLUMN, PATIENT_COLUMN]], optional)[0].cells.keys()
    has_model_outputs = not columns.isdisjoint(CANCER_SCORE_COLUMNS)
    has_separate_truth = EXPLICIT_PREDICTION_COLUMN in columns or columns >= {
        *TRAINING_OUTPUT_COLUMNS
    }
    if has_model_outputs and not has_separate_truth and not column_name:
        raise KitError(
            f"{truth_path}: its isup_grade would be both the prediction and the ground truth; "
            "pass another table as --truth, or name the predictions with --column"
        )


def match_image_ids(image_ids: Collection[str], known_ids: Collection[str]) -> dict[str, str]:
    """Map each id to the known id of the same slide, or to itself.

    `a.svs` matches `a` and the reverse, unless a third id has the same stem.
    """
    stem_counts = Counter(map(normalise_image_id, [*set(image_ids), *set(known_ids)]))
    unmatched_ids = {normalise_image_id(name): name for name in set(known_ids) - set(image_ids)}
    matches = {}
    for image_id in image_ids:
        stem = normalise_image_id(image_id)
        is_unambiguous = stem_counts[stem] == 2
        matches[image_id] = unmatched_ids.get(stem, image_id) if is_unambiguous else image_id
    return matches


def _parse_predictions(
    path: Path,
    rows: list[Row],
    id_column: Column,
    columns: Sequence[Column],
    thresholds: Sequence[float],
) -> Submission:
    """Parse the first of `columns` that the table has."""
    if not rows:
        raise KitError(f"{path}: the table has no rows")
    column = next(column for column in columns if column in rows[0].cells)
    row_ids = [row.parse_id(id_column) for row in rows]
    values = [row.parse_optional(column, _parse_grade_or_score) for row in rows]
    is_continuous = column == SCORE_COLUMN or any(isinstance(value, float) for value in values)

    grades_by_id: dict[str, list[int | None]] = defaultdict(list)
    for row_id, value in zip(row_ids, values, strict=True):
        if is_continuous and value is not None:
            value = threshold_score(value, thresholds).item()
        grades_by_id[row_id].append(None if value is None else int(value))
    grades = {}
    ungraded = []
    repeated = []
    conflicting = []
    for row_id, row_grades in sorted(grades_by_id.items()):
        if len(set(row_grades)) > 1:
            conflicting.append(row_id)
            continue
        if len(row_grades) > 1:
            repeated.append(row_id)
        if row_grades[0] is None:
            ungraded.append(row_id)
        else:
            grades[row_id] = row_grades[0]

    score_name, scores = _parse_cancer_scores(rows, id_column)
    if is_continuous and not scores:
        score_name = "prediction"
        scores = {
            row_id: float(value)
            for row_id, value in zip(row_ids, values, strict=True)
            if value is not None
        }
    return Submission(
        name=str(path),
        grades=grades,
        scores=scores,
        score_name=score_name,
        thresholds=thresholds if is_continuous else None,
        ungraded=ungraded,
        repeated=repeated,
        conflicting=conflicting,
    )


def _parse_grade_or_score(text: str) -> int | float:
    with suppress(ValueError):
        return parse_grade(text)
    with suppress(ValueError):
        score = parse_number(text)
        if MIN_SCORE < score < MAX_SCORE:
            return score
    raise ValueError(
        f"is not an ISUP grade (0 to 5) or a score (above {MIN_SCORE} and below {MAX_SCORE})"
    )


def _parse_cancer_scores(rows: list[Row], id_column: Column) -> tuple[str | None, dict[str, float]]:
    """Return the name and the values of the score column with the most values."""
    best_name = None
    best_scores: dict[str, float] = {}
    for column in CANCER_SCORE_COLUMNS:
        values = {row.parse_id(id_column): row.parse_optional(column, parse_number) for row in rows}
        scores = {row_id: score for row_id, score in values.items() if score is not None}
        if len(scores) > len(best_scores):
            best_name = column[0]
            best_scores = scores
    return best_name, best_scores


def _add_detail_scores(submission: Submission, details_path: Path) -> Submission:
    """Use the details table's scores where its grade agrees, since it may be from another run."""
    if not details_path.is_file():
        return submission
    rows = [
        row
        for row in read_rows(details_path, [[ID_COLUMN], [ISUP_COLUMN]], CANCER_SCORE_COLUMNS)
        if submission.grades.get(row.parse_id(ID_COLUMN))
        == row.parse_cell(ISUP_COLUMN, parse_grade)
    ]
    score_name, scores = _parse_cancer_scores(rows, ID_COLUMN)
    return replace(submission, scores=scores, score_name=score_name)


def _find_patients_table(submission_path: Path) -> Path:
    patients_path = get_sidecar_path(submission_path, "patients.csv")
    if not patients_path.is_file():
        raise KitError(
            f"{submission_path}: --truth is by patient, but this table has no patient_id values "
            f"and there is no {patients_path.name}; grade with a patient_id column in --ids"
        )
    return patients_path


def _read_patients_table(
    path: Path, column_name: str | None, thresholds: Sequence[float]
) -> Submission:
    columns = [(column_name,)] if column_name else [PATIENT_PREDICTION_COLUMN, SCORE_COLUMN]
    optional = [*CANCER_SCORE_COLUMNS, UNGRADED_COUNT_COLUMN]
    rows = normalise_spellings(
        read_rows(path, [[PATIENT_COLUMN], columns], optional), PATIENT_COLUMN
    )
    incomplete_ids = {
        row.parse_id(PATIENT_COLUMN)
        for row in rows
        if row.parse_optional(UNGRADED_COUNT_COLUMN, parse_number)
    }
    submission = _parse_predictions(path, rows, PATIENT_COLUMN, columns, thresholds)
    return _exclude_incomplete_benign(submission, incomplete_ids)


def _aggregate_by_patient(by_slide: Submission, rows: list[Row]) -> Submission:
    """Take each patient's highest grade and score. A slide without a patient keeps its id."""
    grades: dict[str, int] = {}
    scores: dict[str, float] = {}
    incomplete_ids = set()
    for row in rows:
        image_id = row.parse_id(ID_COLUMN)
        key = row.parse_optional(PATIENT_COLUMN, str) or image_id
        if image_id not in by_slide.grades:
            incomplete_ids.add(key)
            continue
        core_grade = row.parse_optional(CORE_GRADE_COLUMN, parse_grade) or 0
        grades[key] = max(by_slide.grades[image_id], core_grade, grades.get(key, 0))
        if image_id in by_slide.scores:
            score = by_slide.scores[image_id]
            scores[key] = max(score, scores.get(key, score))
    by_patient = replace(by_slide, grades=grades, scores=scores, ungraded=[], conflicting=[])
    return _exclude_incomplete_benign(by_patient, incomplete_ids)


def _exclude_incomplete_benign(submission: Submission, incomplete_ids: set[str]) -> Submission:
    """Treat a patient with an ungraded slide as ungraded, unless another slide shows cancer."""
    excluded_ids = {name for name in incomplete_ids if not submission.grades.get(name)}
    excluded_ids -= set(submission.conflicting)
    return replace(
        submission,
        grades={
            name: grade for name, grade in submission.grades.items() if name not in excluded_ids
        },
        ungraded=sorted({*submission.ungraded, *excluded_ids}),
    )


def _rename_ids(submission: Submission, new_ids: Mapping[str, str]) -> Submission:
    return replace(
        submission,
        grades={new_ids[name]: grade for name, grade in submission.grades.items()},
        scores={
            new_ids[name]: score for name, score in submission.scores.items() if name in new_ids
        },
        ungraded=sorted(new_ids[name] for name in submission.ungraded),
        repeated=sorted(new_ids.get(name, name) for name in submission.repeated),
        conflicting=sorted(new_ids[name] for name in submission.conflicting),
    )
