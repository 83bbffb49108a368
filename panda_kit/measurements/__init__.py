"""Heatmaps, and the measurements of a pathology report. Nothing here imports torch."""

from panda_kit.measurements.patients import PatientSlide, summarise_patients
from panda_kit.measurements.records import (
    CoreMeasurements,
    PatientMeasurements,
    SlideMeasurements,
    TumourMeasurements,
)
from panda_kit.measurements.slides import measure_slide

__all__ = [
    "CoreMeasurements",
    "PatientMeasurements",
    "PatientSlide",
    "SlideMeasurements",
    "TumourMeasurements",
    "measure_slide",
    "summarise_patients",
]
