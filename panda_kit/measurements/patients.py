"""Aggregation of slides by patient."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from panda_kit.measurements.gleason import convert_patterns_to_grade
from panda_kit.measurements.records import (
    PatientMeasurements,
    SlideMeasurements,
    TumourMeasurements,
)

# Fractions of patterns 3, 4 and 5 that stand for each grade when no pattern model measured them.
NOMINAL_PATTERN_FRACTIONS = {
    1: (1.0, 0.0, 0.0),
    2: (0.75, 0.25, 0.0),
    3: (0.25, 0.75, 0.0),
    4: (0.0, 1.0, 0.0),
    5: (0.0, 0.5, 0.5),
}


class PatientSlide(NamedTuple):
    """One slide of a patient. An ungraded slide has neither `isup_grade` nor `measurements`."""

    patient_id: str
    isup_grade: int | None
    measurements: SlideMeasurements | None


class _Tumour(NamedTuple):
    isup_grade: int
    measurements: TumourMeasurements


def summarise_patients(slides: Iterable[PatientSlide]) -> list[PatientMeasurements]:
    """Return one record for each patient, in the order of their first slides."""
    slides_by_patient = defaultdict(list)
    for slide in slides:
        slides_by_patient[slide.patient_id].append(slide)
    return [_summarise_patient(*item) for item in slides_by_patient.items()]


def _summarise_patient(patient_id: str, slides: Sequence[PatientSlide]) -> PatientMeasurements:
    measurements = [slide.measurements for slide in slides if slide.isup_grade is not None]
    tumours = [tumour for slide in slides for tumour in _list_tumours(slide)]
    patient = PatientMeasurements(
        patient_id=patient_id,
        core_count=_sum_field(measurements, "core_count"),
        ungraded_slide_count=len(slides) - len(measurements),
    )
    if patient.ungraded_slide_count and not tumours:
        return patient

    grades = [tumour.isup_grade for tumour in tumours] + [slide.isup_grade or 0 for slide in slides]
    tumour_length_mm = _sum_field(measurements, "tumour_length_mm")
    return replace(
        patient,
        highest_isup_grade=max(grades),
        global_isup_grade=_compute_global_grade(tumours) if tumours else 0,
        positive_core_count=_sum_field(measurements, "positive_core_count"),
        tumour_length_mm=None if tumour_length_mm is None else round(tumour_length_mm, 2),
    )


def _list_tumours(slide: PatientSlide) -> list[_Tumour]:
    """Return the slide's cores that were graded as cancer, or else the slide if it was."""
    cores = slide.measurements.cores if slide.measurements else ()
    tumours = [_Tumour(core.isup_grade, core) for core in cores if core.isup_grade]
    if slide.isup_grade and not tumours:
        return [_Tumour(slide.isup_grade, slide.measurements or TumourMeasurements())]
    return tumours


def _compute_global_grade(tumours: Sequence[_Tumour]) -> int:
    """Grade the pooled patterns of all tumours, within the range of their own grades."""
    pattern_amounts = np.sum([_compute_pattern_amounts(tumour) for tumour in tumours], axis=0)
    grades = [tumour.isup_grade for tumour in tumours]
    return min(max(convert_patterns_to_grade(pattern_amounts), min(grades)), max(grades))


def _compute_pattern_amounts(tumour: _Tumour) -> np.ndarray:
    """Return the millimetres of each pattern, or nominal fractions if they were not measured."""
    pattern4_percent = tumour.measurements.pattern4_percent
    pattern5_percent = tumour.measurements.pattern5_percent
    length_mm = tumour.measurements.tumour_length_mm
    if pattern4_percent is None or pattern5_percent is None or not length_mm:
        return np.array(NOMINAL_PATTERN_FRACTIONS[tumour.isup_grade])
    percents = [100 - pattern4_percent - pattern5_percent, pattern4_percent, pattern5_percent]
    return length_mm * np.array(percents) / 100


def _sum_field(measurements: Sequence[SlideMeasurements | None], field_name: str) -> Any:
    """Return the sum over the slides, or None if there are none or one lacks the field."""
    values = [getattr(slide, field_name, None) for slide in measurements]
    known_values = [value for value in values if value is not None]
    return sum(known_values) if values and known_values == values else None
