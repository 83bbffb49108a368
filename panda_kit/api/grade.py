"""The result of `Grader.grade`."""

from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from panda_kit.bundle import Bundle
from panda_kit.grading.prediction_tables import build_prediction_rows, list_prediction_columns
from panda_kit.inference.attribution import RegionLogits, SlideAttribution
from panda_kit.inference.member_predictions import PassLogits
from panda_kit.measurements import SlideMeasurements
from panda_kit.tiling import TiledSlide, Tiles

if TYPE_CHECKING:
    import pandas as pd


class GradeSource(NamedTuple):
    """What a `Grade` needs for its tables and heatmap. It reads pixels again, to stay small."""

    bundle: Bundle
    logits: PassLogits
    regions: list[RegionLogits]
    read_slide: Callable[[], TiledSlide]


@dataclass(frozen=True)
class Grade:
    """One slide's grade. A notebook displays it with its heatmap.

    Attributes:
        isup_grade: From 0 (benign) to 5.
        score: The continuous grade, from 0 to 5.
        cancer_probability: `None` if no head predicts one.
        passes: The number of backbone passes that ran.
        seconds: The time taken, including reading.
        probabilities: The probabilities of grades 0 to 5, or `None` if no head predicts them.
        member_scores: Each ensemble member's score, by name.
        usable_tissue_fraction: The fraction of the tissue that passed quality control.
        quality_flags: The defects that quality control found.
        measurements: The Gleason score, tumour extent and cores.
    """

    isup_grade: int
    score: float
    cancer_probability: float | None
    passes: int
    seconds: float
    probabilities: tuple[float, ...] | None
    member_scores: dict[str, float] = field(hash=False)
    usable_tissue_fraction: float | None
    quality_flags: tuple[str, ...]
    measurements: SlideMeasurements | None = field(repr=False)
    source: InitVar[GradeSource | None] = None

    def __post_init__(self, source: GradeSource | None) -> None:
        # Not a field, so that `dataclasses.asdict` and comparisons see plain values only.
        object.__setattr__(self, "_source", source)

    @property
    def tiles(self) -> "pd.DataFrame":
        """Each tile's box in level-0 pixels, score and logits, as in `NAME.tiles.csv`."""
        return self._build_table("tiles")

    @property
    def pass_logits(self) -> "pd.DataFrame":
        """Each pass's score and logits, as in `NAME.passes.csv`."""
        return self._build_table("passes")

    def read_tiles(self) -> dict[str, list[Tiles]]:
        """Read the slide again, and return the pixels and boxes of each tiling's grids."""
        return self._get_source().read_slide().tiles

    def render_heatmap(self) -> bytes:
        """Read the slide again, and return a PNG of its tissue under the heatmap."""
        from panda_kit.report.figure import render_heatmap_png

        source = self._get_source()
        attribution = SlideAttribution(source.read_slide(), source.logits, source.regions)
        return render_heatmap_png(source.bundle.manifest, attribution)

    def _repr_png_(self) -> bytes:
        return self.render_heatmap()

    def _get_source(self) -> GradeSource:
        return vars(self)["_source"]

    def _build_table(self, table: str) -> "pd.DataFrame":
        import pandas as pd

        source = self._get_source()
        rows = build_prediction_rows(source.bundle, source.logits, source.regions)[table]
        _, *columns = list_prediction_columns(source.bundle, table)
        return pd.DataFrame([dict(zip(columns, row, strict=False)) for row in rows])
