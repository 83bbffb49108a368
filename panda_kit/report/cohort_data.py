"""The cohort's data file, which the pages' scripts and later runs into the report both read."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from panda_kit.errors import FailureKind
from panda_kit.grading.results import SlideResult
from panda_kit.measurements import PatientMeasurements, SlideMeasurements

# A page that is opened from file:// cannot fetch JSON, but it can load a script.
SCRIPT_PREFIX = "const COHORT = "
PENDING_STATUS = "pending"


class CohortEntry(BaseModel):
    """One slide in the cohort's table. The field names are stored, and the scripts read them."""

    model_config = ConfigDict(frozen=True)

    image_id: str
    status: str  # the details table's status, or PENDING_STATUS
    bundle: str  # the label of the bundle that graded the slide
    page: str | None = None  # a file name in the `pages` directory
    patient_id: str | None = None
    note: str | None = None
    is_from_earlier_run: bool | None = None
    isup_grade: int | None = None
    score: float | None = None
    margin: float | None = None
    cancer_probability: float | None = None
    tissue_mm2: float | None = None
    pass_count: int | None = None
    usable_tissue_fraction: float | None = None
    quality_flags: tuple[str, ...] | None = None
    measurements: SlideMeasurements | None = None

    @field_validator("image_id", "patient_id", "note", mode="before")
    @classmethod
    def _escape_surrogates(cls, text: str | None) -> str | None:
        """Escape the bytes of a file name that is not valid UTF-8."""
        return text and text.encode("utf-8", "backslashreplace").decode()


class CohortData(BaseModel):
    """The contents of the data file."""

    slides: list[CohortEntry]
    patients: list[PatientMeasurements]
    status_labels: dict[str, str]

    def to_script(self) -> str:
        """Return the data file's text."""
        return SCRIPT_PREFIX + self.model_dump_json(exclude_none=True)


def create_entry(result: SlideResult, bundle_label: str) -> CohortEntry:
    """Return the fields that a slide's page shows too: no `page`, `patient_id` or `note`."""
    prediction = result.prediction
    is_pending = result.failure_kind is FailureKind.NOT_REACHED
    return CohortEntry(
        image_id=result.image_id,
        status=PENDING_STATUS if is_pending else result.status,
        bundle=bundle_label,
        isup_grade=prediction.isup_grade if prediction else None,
        score=prediction.score if prediction else None,
        margin=prediction.margin if prediction else None,
        cancer_probability=prediction.cancer_probability if prediction else None,
        tissue_mm2=result.tissue_mm2,
        pass_count=result.pass_count if prediction else None,
        usable_tissue_fraction=result.usable_tissue_fraction,
        quality_flags=tuple(result.quality_flags) or None,
        measurements=result.measurements if prediction else None,
    )


def read_entries(path: Path) -> list[CohortEntry]:
    """Return a data file's entries, or none if `--overwrite` is replacing another kind of file."""
    try:
        text = path.read_text("utf-8", "replace").removeprefix(SCRIPT_PREFIX)
        return CohortData.model_validate_json(text).slides
    except ValidationError:
        return []
