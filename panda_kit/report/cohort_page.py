"""The cohort page: its summary in HTML, and the data from which a script draws its table."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from panda_kit.bundle import Bundle
from panda_kit.isup import GRADES
from panda_kit.measurements import PatientSlide, summarise_patients
from panda_kit.report.cohort_data import PENDING_STATUS, CohortData, CohortEntry
from panda_kit.report.rendering import render_template


class StatusText(NamedTuple):
    """How the cohort page names and explains a status."""

    label: str
    explanation: str


UNGRADED_STATUSES = {
    "low_quality": StatusText(
        "Low quality",
        "Quality control found too much of the tissue unusable. The slide's page shows where.",
    ),
    "no_tissue": StatusText(
        "No tissue", "The file was read, but it shows no H&E-stained tissue, or too little."
    ),
    "failed": StatusText("Failed", "The slide could not be read or graded. Its note says why."),
    PENDING_STATUS: StatusText("Pending", "The run has not reached the slide."),
}


def build_cohort_data(entries: Sequence[CohortEntry]) -> CohortData:
    """Return the entries with their patients' summaries."""
    patients = summarise_patients(
        PatientSlide(entry.patient_id, entry.isup_grade, entry.measurements)
        for entry in entries
        if entry.patient_id
    )
    labels = {status: text.label for status, text in UNGRADED_STATUSES.items()}
    return CohortData(slides=list(entries), patients=patients, status_labels=labels)


def render_cohort_page(bundle: Bundle, entries: Sequence[CohortEntry]) -> str:
    """Return the HTML of the cohort page."""
    grade_counts = Counter(entry.isup_grade for entry in entries)
    status_counts = Counter(entry.status for entry in entries)
    return render_template(
        "cohort.html",
        bundle,
        slide_count=len(entries),
        grade_counts=[grade_counts[grade] for grade in GRADES],
        ungraded_counts={
            status: status_counts[status] for status in UNGRADED_STATUSES if status_counts[status]
        },
        statuses=UNGRADED_STATUSES,
        pending_count=status_counts[PENDING_STATUS],
        earlier_count=sum(bool(entry.is_from_earlier_run) for entry in entries),
        flags=sorted({flag for entry in entries for flag in entry.quality_flags or ()}),
        has_patients=any(entry.patient_id for entry in entries),
    )
