"""The submission, and the details, cores and patients tables beside it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from panda_kit.grading.results import SlideResult, get_sidecar_path
from panda_kit.isup import GRADES
from panda_kit.measurements import (
    PatientMeasurements,
    PatientSlide,
    TumourMeasurements,
    summarise_patients,
)
from panda_kit.outputs import LegacyCheck, check_output, remove_output, write_output
from panda_kit.slides import SlideRef
from panda_kit.tables import write_table

Row = Mapping[str, object]

DECIMAL_DIGITS = 6
SUBMISSION_COLUMNS = ("image_id", "isup_grade")
PROBABILITY_COLUMNS = tuple(f"isup{grade}_probability" for grade in GRADES)
TUMOUR_COLUMNS = tuple(field.name for field in fields(TumourMeasurements))
PATIENT_COLUMNS = tuple(field.name for field in fields(PatientMeasurements))
MEASUREMENT_COLUMNS = (*TUMOUR_COLUMNS, "core_count", "highest_core_isup_grade")
DETAILS_COLUMNS = (
    *SUBMISSION_COLUMNS,
    "score",
    "cancer_probability",
    "status",
    "reason",
    "passes",
    "seconds",
    "margin",
    "tissue_mm2",
    "bundle",
    "failure_kind",
    "usable_tissue_fraction",
    "quality_flags",
    *PROBABILITY_COLUMNS,
    *MEASUREMENT_COLUMNS,
    "patient_id",
)
CORE_COLUMNS = (
    "image_id",
    "core_index",
    "x",
    "y",
    "width",
    "height",
    "core_length_mm",
    "isup_grade",
    "score",
    *TUMOUR_COLUMNS,
    "serial_section_of",
)


@dataclass(frozen=True)
class ResultTables:
    """Writes a run's tables. A slide without a grade gets a row with empty cells.

    Attributes:
        submission_path: `NAME.csv`, which also names the other tables.
        slides: The run's slides, in the order of the rows.
        bundle_name: The value of the `bundle` column.
        overwrite: Replace files that are not the kit's own unchanged outputs.
        is_legacy_output: Recognises the tables of release 0.1.0.
    """

    submission_path: Path
    slides: Sequence[SlideRef]
    bundle_name: str
    overwrite: bool = False
    is_legacy_output: LegacyCheck | None = None

    def check_writable(self) -> None:
        """Raise `KitError` if a table would replace a file that it must not."""
        for path, _, _ in self._iter_tables([]):
            check_output(path, self.overwrite, self.is_legacy_output)

    def write(self, results: Sequence[SlideResult]) -> None:
        """Replace each table atomically. `results` has one entry for each of `slides`."""
        for path, columns, rows in self._iter_tables(results):
            with write_output(path, self.overwrite, self.is_legacy_output) as temporary_path:
                write_table(temporary_path, columns, (list(map(row.get, columns)) for row in rows))
        if not self._has_patients:  # an earlier run's table would contradict the new grades
            remove_output(get_sidecar_path(self.submission_path, "patients.csv"))

    @property
    def _has_patients(self) -> bool:
        return any(slide.patient_id for slide in self.slides)

    def _iter_tables(
        self, results: Sequence[SlideResult]
    ) -> Iterator[tuple[Path, Sequence[str], Iterable[Row]]]:
        path = self.submission_path
        pairs = list(zip(self.slides, results, strict=False))
        yield path, SUBMISSION_COLUMNS, map(_build_submission_row, results)
        details = (build_details_row(*pair, self.bundle_name) for pair in pairs)
        yield get_sidecar_path(path, "details.csv"), DETAILS_COLUMNS, details
        yield get_sidecar_path(path, "cores.csv"), CORE_COLUMNS, _iter_core_rows(results)
        if self._has_patients:
            yield get_sidecar_path(path, "patients.csv"), PATIENT_COLUMNS, _iter_patient_rows(pairs)


def build_details_row(slide: SlideRef, result: SlideResult, bundle_name: str) -> Row:
    """Return a slide's cells by column name. A column that does not apply is left out."""
    row = {
        "image_id": result.image_id,
        "status": result.status,
        "reason": result.reason,
        "passes": result.pass_count,
        "seconds": _round_value(result.seconds, 3),
        "tissue_mm2": _round_value(result.tissue_mm2, 3),
        "bundle": bundle_name,
        "failure_kind": result.failure_kind and result.failure_kind.value,
        "usable_tissue_fraction": _round_value(result.usable_tissue_fraction, 4),
        "quality_flags": " ".join(result.quality_flags),
        "patient_id": slide.patient_id,
    }
    if prediction := result.prediction:
        row["isup_grade"] = prediction.isup_grade
        row["score"] = _round_value(prediction.score)
        row["cancer_probability"] = _round_value(prediction.cancer_probability)
        row["margin"] = _round_value(prediction.margin)
    if result.grade_probabilities:
        row.update(
            zip(PROBABILITY_COLUMNS, map(_round_value, result.grade_probabilities), strict=True)
        )
    if result.measurements:
        row.update({name: getattr(result.measurements, name) for name in MEASUREMENT_COLUMNS})
    return row


def _get_grade(result: SlideResult) -> int | None:
    return result.prediction.isup_grade if result.prediction else None


def _build_submission_row(result: SlideResult) -> Row:
    return {"image_id": result.image_id, "isup_grade": _get_grade(result)}


def _iter_core_rows(results: Iterable[SlideResult]) -> Iterator[Row]:
    for result in results:
        for core in result.measurements.cores if result.measurements else ():
            yield {"image_id": result.image_id, **vars(core), "score": _round_value(core.score)}


def _iter_patient_rows(pairs: Iterable[tuple[SlideRef, SlideResult]]) -> Iterator[Row]:
    patient_slides = [
        PatientSlide(slide.patient_id, _get_grade(result), result.measurements)
        for slide, result in pairs
        if slide.patient_id
    ]
    yield from map(asdict, summarise_patients(patient_slides))


def _round_value(value: float | None, decimal_digits: int = DECIMAL_DIGITS) -> float | None:
    # Adding 0.0 turns -0.0 into 0.0.
    return None if value is None else round(value, decimal_digits) + 0.0
