"""A panel of readers: their consensus, their agreement, and submissions' ranks among them."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median, median_high

from panda_kit.errors import KitError
from panda_kit.evaluation.agreement import compute_quadratic_kappa
from panda_kit.evaluation.bootstrap import Bootstrap
from panda_kit.evaluation.evaluator import Evaluation, Evaluator
from panda_kit.evaluation.submission import Submission, match_image_ids
from panda_kit.outputs import write_output
from panda_kit.tables import (
    Column,
    Label,
    Row,
    normalise_spellings,
    parse_grade,
    parse_number,
    read_rows,
    write_table,
)
from panda_kit.tables.columns import (
    CENTRE_COLUMN,
    GLEASON_COLUMN,
    ID_COLUMN,
    ISUP_COLUMN,
    MPP_COLUMN,
    PATIENT_COLUMN,
)
from panda_kit.tables.labels import parse_rows_by_id

MIN_READER_COUNT = 2
MAX_READER_COUNT = 100
# One table can then serve as both --truth and --panel.
NON_READER_COLUMNS = [ISUP_COLUMN, GLEASON_COLUMN, CENTRE_COLUMN, PATIENT_COLUMN, MPP_COLUMN]
CONSENSUS_HEADER = (
    "image_id",
    "isup_grade",
    "consensus",
    "reader_count",
    "needs_review",
    "data_provider",
    "patient_id",
)
MAX_ACCEPTED_DEVIATION = 1  # grades between a reader and the consensus


@dataclass(frozen=True)
class PanelSlide:
    """One row of a panel table.

    Attributes:
        grades: The grade of each reader who graded the slide.
        centre: The centre that provided the slide.
        patient: The patient's id.
    """

    grades: dict[str, int]
    centre: str | None
    patient: str | None


@dataclass(frozen=True)
class ReaderPanel:
    """Several readers' grades.

    Attributes:
        readers: The readers' names, in the table's order.
        slides: The slides that at least one reader graded, by id.
    """

    readers: list[str]
    slides: dict[str, PanelSlide]

    def get_submission(self, reader: str) -> Submission:
        """Return one reader's grades as a submission."""
        grades = {
            image_id: slide.grades[reader]
            for image_id, slide in self.slides.items()
            if reader in slide.grades
        }
        return Submission(reader, grades)

    def filter_submission(self, submission: Submission) -> Submission:
        """Return a submission's predictions for the panel's slides only."""
        grades = {name: grade for name, grade in submission.grades.items() if name in self.slides}
        if not grades:
            raise KitError(f"{submission.name}: grades none of the slides in --panel")
        return replace(submission, grades=grades)

    def compute_consensus(self, excluded_reader: str | None = None) -> list[Label]:
        """Return each slide's majority grade, or else its median; the higher of two medians.

        A grade that more than half of the readers give is also the median, so one call covers both.

        Args:
            excluded_reader: A reader whose grades are ignored.
        """
        labels = []
        for image_id, slide in self.slides.items():
            grades = [grade for reader, grade in slide.grades.items() if reader != excluded_reader]
            if grades:
                label = Label(
                    image_id, median_high(grades), centre=slide.centre, patient=slide.patient
                )
                labels.append(label)
        return labels


def read_panel(path: Path, known_ids: Collection[str] = ()) -> ReaderPanel:
    """Read a table with a slide id and one column of ISUP grades for each reader.

    Args:
        path: The table. An empty cell means that the reader did not grade the slide.
        known_ids: The ground truth's ids. An id that matches one takes its spelling.
    """
    rows = read_rows(path, [[ID_COLUMN]], NON_READER_COLUMNS, with_other_columns=True)
    rows = normalise_spellings(rows, CENTRE_COLUMN, PATIENT_COLUMN)
    reader_columns = _find_reader_columns(rows)
    slides = parse_rows_by_id(path, rows, lambda row: _parse_slide(row, reader_columns))
    readers = [name for (name,) in reader_columns]
    if not MIN_READER_COUNT <= len(readers) <= MAX_READER_COUNT:
        raise KitError(
            f"{path}: --panel must have {MIN_READER_COUNT} to {MAX_READER_COUNT} columns of "
            f"readers' grades, got {len(readers)}"
        )
    new_ids = match_image_ids(slides, known_ids)
    return ReaderPanel(
        readers, {new_ids[image_id]: slide for image_id, slide in slides.items() if slide.grades}
    )


def write_consensus(path: Path, panel: ReaderPanel, overwrite: bool = False) -> None:
    """Write the panel's consensus as a label table, flagging the slides that need a second read."""
    rows = []
    for label in panel.compute_consensus():
        grades = list(panel.slides[label.image_id].grades.values())
        method = _classify_consensus(grades, label.isup_grade)
        needs_review = (
            method == "median"
            or min(grades) == 0 < max(grades)
            or any(abs(grade - label.isup_grade) > MAX_ACCEPTED_DEVIATION for grade in grades)
        )
        rows.append(
            [
                label.image_id,
                label.isup_grade,
                method,
                len(grades),
                int(needs_review),
                label.centre,
                label.patient,
            ]
        )
    with write_output(path, overwrite) as temporary_path:
        write_table(temporary_path, CONSENSUS_HEADER, rows)


def compare_with_panel(
    panel: ReaderPanel,
    submissions: Sequence[Submission],
    labels: Sequence[Label] | None,
    bootstrap: Bootstrap,
) -> Evaluation:
    """Evaluate each reader and each submission on the panel's slides, and rank the submissions.

    Args:
        panel: The readers' grades.
        submissions: The predictions to rank; possibly none.
        labels: The reference standard. If None, it is the panel's consensus, from which each
            reader is excluded for their own evaluation.
        bootstrap: The number of resamples and their seed.
    """
    readers = [panel.get_submission(reader) for reader in panel.readers]
    submissions = [panel.filter_submission(submission) for submission in submissions]
    evaluator = Evaluator(labels or panel.compute_consensus(), bootstrap)
    reader_evaluators = [
        evaluator if labels else Evaluator(panel.compute_consensus(reader.name), bootstrap)
        for reader in readers
    ]
    reader_results = [
        {"reader": reader.name, **_evaluate_rater(reader, reader_evaluator, readers)}
        for reader, reader_evaluator in zip(readers, reader_evaluators, strict=True)
    ]
    submission_results = []
    for submission in submissions:
        differences = [
            reader_evaluator.compute_difference(submission, reader)
            for reader, reader_evaluator in zip(readers, reader_evaluators, strict=True)
        ]
        submission_results.append(
            {
                "submission": submission.name,
                **_evaluate_rater(submission, evaluator, readers),
                **_rank_among_readers(differences),
                "differences": differences,
            }
        )
    raters = [*readers, *submissions]
    reader_kappas = [result["qwk"] for result in reader_results if result["qwk"] is not None]
    return {
        "reference": "truth" if labels else "consensus",
        "readers": reader_results,
        "median_reader_qwk": median(reader_kappas) if reader_kappas else None,
        "submissions": submission_results,
        "pairwise": {
            "names": [rater.name for rater in raters],
            "qwk": [[_compute_pair_kappa(row, column) for column in raters] for row in raters],
        },
        "unknown": sorted(panel.slides.keys() - evaluator.labels.keys()),
    }


def _find_reader_columns(rows: list[Row]) -> list[Column]:
    """Return the unknown columns, except those without any grade or number, such as remarks."""
    columns = rows[0].cells if rows else {}
    return [
        column
        for column in columns
        if column not in (ID_COLUMN, *NON_READER_COLUMNS)
        and any(_is_grade_or_number(row.cells[column]) for row in rows)
    ]


def _is_grade_or_number(text: str) -> bool:
    for parse in (parse_grade, parse_number):
        with suppress(ValueError):
            parse(text)
            return True
    return False


def _parse_slide(row: Row, reader_columns: Sequence[Column]) -> PanelSlide:
    grades = {}
    for column in reader_columns:
        grade = row.parse_optional(column, parse_grade)
        if grade is not None:
            grades[column[0]] = grade
    centre = row.parse_optional(CENTRE_COLUMN, str)
    patient = row.parse_optional(PATIENT_COLUMN, str)
    return PanelSlide(grades, centre, patient)


def _classify_consensus(grades: list[int], consensus_grade: int) -> str:
    agreeing_count = grades.count(consensus_grade)
    if agreeing_count == len(grades):
        return "unanimous" if len(grades) > 1 else "single"
    return "majority" if agreeing_count > len(grades) / 2 else "median"


def _evaluate_rater(
    rater: Submission, evaluator: Evaluator, readers: Sequence[Submission]
) -> Evaluation:
    """Return a reader's or a submission's metrics, and its mean QWK with the other readers."""
    kappas = [_compute_pair_kappa(rater, reader) for reader in readers if reader is not rater]
    defined_kappas = [kappa for kappa in kappas if kappa is not None]
    return {
        **evaluator.compute_metrics(rater, evaluator.find_shared_ids([rater])),
        "mean_pairwise_qwk": fmean(defined_kappas) if defined_kappas else None,
    }


def _compute_pair_kappa(first: Submission, second: Submission) -> float | None:
    """Return the QWK on the slides that both graded, or None if it is undefined."""
    ids = list(first.grades.keys() & second.grades.keys())
    kappa = compute_quadratic_kappa(
        [first.grades[image_id] for image_id in ids], [second.grades[image_id] for image_id in ids]
    )
    return None if math.isnan(kappa) else kappa


def _rank_among_readers(differences: Sequence[Evaluation]) -> Evaluation:
    """Rank a submission by its paired QWK differences, each on one reader's slides."""
    defined = [difference for difference in differences if difference["qwk"] is not None]
    intervals = [difference["intervals"]["qwk"] for difference in defined]
    intervals = [interval for interval in intervals if interval]
    return {
        "rank": 1 + sum(difference["qwk"] < 0 for difference in defined),
        "compared_reader_count": len(defined),
        "significantly_higher_count": sum(lower > 0 for lower, _ in intervals),
        "significantly_lower_count": sum(upper < 0 for _, upper in intervals),
    }
