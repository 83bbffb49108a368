"""The result of grading one slide, and the names of the files that hold results."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from panda_kit.errors import FailureKind
from panda_kit.inference.aggregation import SlidePrediction
from panda_kit.inference.member_predictions import PassLogits
from panda_kit.measurements import SlideMeasurements

Status = Literal["ok", "no_tissue", "low_quality", "failed"]
_FAILURE_STATUSES: dict[FailureKind, Status] = {
    FailureKind.NO_TISSUE: "no_tissue",
    FailureKind.LOW_QUALITY: "low_quality",
}


@dataclass(frozen=True, slots=True)
class SlideResult:
    """One slide's grade, or the reason why it has none.

    Attributes:
        image_id: The slide's id.
        status: "ok" if and only if the slide has a `prediction`.
        reason: Why the slide has no grade, or what its grade lacks, for the user.
        prediction: The grade and score.
        pass_count: The number of backbone passes behind the prediction.
        seconds: The time spent reading and in the networks.
        tissue_mm2: The area of tissue.
        partial_logits: The passes that have run. Empty unless more passes are pending.
        failure_kind: The category of `reason`, for the code.
        usable_tissue_fraction: The fraction of the tissue that passed quality control.
        quality_flags: The defects that quality control found.
        grade_probabilities: The probability of each ISUP grade, if a head gives them.
        measurements: The Gleason score, tumour extent and cores.
        slide_signature: Identifies the files' content at the time when they were read.
        is_resumed: The prediction comes from the journal, and no network ran.
    """

    image_id: str
    status: Status
    reason: str = ""
    prediction: SlidePrediction | None = None
    pass_count: int = 0
    seconds: float = 0.0
    tissue_mm2: float | None = None
    partial_logits: PassLogits = field(default_factory=dict)
    failure_kind: FailureKind | None = None
    usable_tissue_fraction: float | None = None
    quality_flags: tuple[str, ...] = ()
    grade_probabilities: tuple[float, ...] | None = None
    measurements: SlideMeasurements | None = None
    slide_signature: str = ""
    is_resumed: bool = False

    @classmethod
    def from_failure(cls, image_id: str, kind: FailureKind, reason: str) -> Self:
        """Create the result of a slide that has no grade."""
        return cls(image_id, _FAILURE_STATUSES.get(kind, "failed"), reason, failure_kind=kind)


def get_sidecar_path(submission_path: Path, suffix: str) -> Path:
    """Return `NAME.suffix` for the submission `NAME.csv`."""
    return submission_path.with_name(f"{submission_path.name.removesuffix('.csv')}.{suffix}")
