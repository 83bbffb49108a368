"""The journal's stored records. An alias is the stored key, so attributes may be renamed freely.

Format 1 listed a slide's partial logits in the order of that release's pass plan, and format 2
names each pass. Fields that are added later must have defaults.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from panda_kit.bundle import Manifest
from panda_kit.errors import FailureKind
from panda_kit.grading.results import SlideResult, Status
from panda_kit.inference.aggregation import SlidePrediction
from panda_kit.inference.pass_plan import Pass
from panda_kit.measurements import SlideMeasurements

LINE_PREFIX = b'{"format": '
Text = SkipValidation[str]  # pydantic would reject the surrogates of a non-UTF-8 file name


class _Record(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True, defer_build=True)


class PredictionRecord(_Record):
    """The stored form of `SlidePrediction`."""

    isup_grade: int
    score: float
    cancer_probability: float | None
    margin: float
    standard_error: float = Field(alias="doubt")


class ResultRecord(_Record):
    """The stored form of `SlideResult`."""

    image_id: Text
    status: Status
    reason: Text
    prediction: PredictionRecord | None = Field(alias="verdict")
    pass_count: int = Field(alias="passes")
    seconds: float
    tissue_mm2: float | None
    partial_logits: list[list[float]] = Field(alias="pending")
    partial_passes: list[tuple[str, int, str]] = []  # step, grid and view of each of those
    failure_kind: FailureKind | None = None
    usable_tissue_fraction: float | None = None
    quality_flags: tuple[str, ...] = ()
    grade_probabilities: tuple[float, ...] | None = None
    measurements: SlideMeasurements | None = None
    slide_signature: Text = ""

    @classmethod
    def from_result(cls, result: SlideResult) -> Self:
        """Create the record of `result`."""
        values = {name: getattr(result, name) for name in cls.model_fields.keys() - _PASS_FIELDS}
        values["partial_logits"] = list(result.partial_logits.values())
        values["partial_passes"] = list(result.partial_logits)
        return cls.model_validate(values, from_attributes=True)

    def to_result(self, manifest: Manifest) -> SlideResult:
        """Create the result that was stored. `manifest` names the passes of format 1."""
        values = {name: value for name, value in self if name not in _PASS_FIELDS}
        if self.prediction:
            values["prediction"] = SlidePrediction(**dict(self.prediction))
        passes = list(map(Pass._make, self.partial_passes))
        if self.partial_logits and not passes:
            passes = _list_format_1_passes(manifest)
        partial_logits: dict[Pass, Sequence[float]] = dict(
            zip(passes, self.partial_logits, strict=False)
        )
        return SlideResult(**values, partial_logits=partial_logits, is_resumed=True)


_PASS_FIELDS = {"partial_logits", "partial_passes"}


class JournalEntry(_Record):
    """One line. `key` identifies the slide's files, the bundle and the options."""

    format: Literal[1, 2] = 2
    key: str
    result: ResultRecord

    def encode_line(self) -> bytes:
        """Return the entry as a line of ASCII JSON."""
        return json.dumps(self.model_dump()).encode() + b"\n"


def iter_entries(path: Path) -> Iterator[JournalEntry]:
    """Yield a journal's entries, and skip any line that a crash truncated."""
    with path.open("rb") as lines:
        for line in lines:
            try:
                yield JournalEntry.model_validate(json.loads(line))
            except ValueError:
                continue


def _list_format_1_passes(manifest: Manifest) -> list[Pass]:
    """Return the passes in the order in which release 0.1.0 ran them."""
    ranked_passes = []
    for step in manifest.members:
        views = sorted(step.views, key=step.views.__getitem__, reverse=True)
        grid_count = manifest.get_grid_count(step)
        for index in range(len(views) * grid_count):
            view_offset, grid = divmod(index, grid_count)
            view = views[(view_offset + grid) % len(views)]
            ranked_passes.append((index / step.weight, -step.weight, Pass(step.name, grid, view)))
    return [pass_key for _, _, pass_key in sorted(ranked_passes)]
