"""The measurements of a core, a slide and a patient. Field names are the tables' column names."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TumourMeasurements:
    """What a pattern model measures. Every field is None if the bundle has no pattern model.

    Attributes:
        gleason_score: Such as "3+4". None for benign tissue.
        pattern4_percent: Percentage of the tumour's area. None for benign tissue.
        pattern5_percent: Percentage of the tumour's area. None for benign tissue.
        tumour_length_mm: Length along the centre line. 0 for benign tissue.
        tumour_percent: `tumour_length_mm` as a percentage of the core length.
    """

    gleason_score: str | None = None
    pattern4_percent: int | None = None
    pattern5_percent: int | None = None
    tumour_length_mm: float | None = None
    tumour_percent: float | None = None


@dataclass(frozen=True, kw_only=True)
class CoreMeasurements(TumourMeasurements):
    """One section of one core.

    Attributes:
        core_index: Position among the slide's cores, from 0.
        x: Left edge of the bounding box, in level-0 pixels.
        y: Top edge of the bounding box, in level-0 pixels.
        width: Width of the bounding box, in level-0 pixels.
        height: Height of the bounding box, in level-0 pixels.
        core_length_mm: Length along the centre line.
        isup_grade: The core's own grade, or None if it was not graded separately.
        score: The core's own continuous score, or None likewise.
        serial_section_of: `core_index` of an earlier section of the same core, or None.
    """

    core_index: int
    x: int
    y: int
    width: int
    height: int
    core_length_mm: float
    isup_grade: int | None = None
    score: float | None = None
    serial_section_of: int | None = None


@dataclass(frozen=True, kw_only=True)
class SlideMeasurements(TumourMeasurements):
    """A graded slide. The serial sections of a core count once.

    Attributes:
        core_count: Number of distinct cores.
        positive_core_count: Number of those with cancer, or None if that is unknown.
        highest_core_isup_grade: None if the cores were not graded separately.
        cores: Every section on the slide.
    """

    core_count: int
    positive_core_count: int | None = None
    highest_core_isup_grade: int | None = None
    cores: tuple[CoreMeasurements, ...] = ()


@dataclass(frozen=True, kw_only=True)
class PatientMeasurements:
    """A patient's graded slides together, and the number of slides without a grade.

    The grades, `positive_core_count` and `tumour_length_mm` are None if no cancer was found and a
    slide is ungraded, because that patient is not known to be benign.
    """

    patient_id: str
    highest_isup_grade: int | None = None
    global_isup_grade: int | None = None
    core_count: int | None = None
    positive_core_count: int | None = None
    tumour_length_mm: float | None = None
    ungraded_slide_count: int = 0
