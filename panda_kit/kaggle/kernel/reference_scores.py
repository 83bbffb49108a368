"""Checking the `pnd` bundle against the scores that team PND published for 17 training slides.

The scores are the saved outputs of `submitted_notebook.ipynb` in
github.com/kentaroy47/Kaggle-PANDA-1st-place-solution (CC BY-NC 4.0).
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from panda_kit.bundle import Bundle
from panda_kit.errors import KitError
from panda_kit.inference.aggregation import aggregate_logits
from panda_kit.inference.options import GradingOptions
from panda_kit.kaggle.kernel.competition import MICRONS_PER_PIXEL
from panda_kit.slides import SlideRef, find_slides_by_id
from panda_kit.tiling import tile_slide

SCORE_TOLERANCE = 0.05  # fp16 moves a score by up to 0.03, and JPEG decoders differ slightly
# For each slide: the five B0s on the identity view, and the three B1s on all views.
PUBLISHED_SCORES = {
    "0005f7aaab2800f6170c399693a96917": (0.0320, 0.0105),
    "000920ad0b612851f8e01bcc880d9b3d": (0.0185, 0.0120),
    "0018ae58b01bdadc8e347995b69f99aa": (4.0250, 4.8701),
    "001c62abd11fa4b57bf7a6c603a11bb9": (4.1389, 4.4810),
    "001d865e65ef5d2579c190a0e0350d8f": (0.0390, 0.0053),
    "002a4db09dad406c85505a00fb6f6144": (0.1622, 0.4986),
    "003046e27c8ead3e3db155780dc5498e": (1.0240, 1.0932),
    "0032bfa835ce0f43a92ae0bbab6871cb": (1.3420, 1.3959),
    "003a91841da04a5a31f808fb5c21538a": (1.0132, 1.0722),
    "003d4dd6bd61221ebc0bfb9350db333f": (1.0155, 1.0307),
    "00412139e6b04d1e1cee8421f38f6e90": (0.0880, 0.0108),
    "004391d48d58b18156f811087cd38abf": (1.0126, 1.0239),
    "004dd32d9cd167d9cc31c13b704498af": (1.1380, 1.1152),
    "004f6b3a66189b4e88b6a01ba19d7d31": (1.7252, 2.1760),
    "005e66f06bce9c2e49142536caf2f6ee": (1.3904, 1.4727),
    "0068d4c7529e34fd4c9da863ce01a161": (2.7602, 0.1400),
    "006f4d8d3556dd21f6424202c2d294a9": (0.1129, 0.0526),
}


class ScoreComparison(NamedTuple):
    """The published and the computed score of one model family (`b0` or `b1`) on one slide."""

    image_id: str
    family: str
    published_score: float
    computed_score: float

    @property
    def absolute_error(self) -> float:
        """The distance between the two scores."""
        return abs(self.computed_score - self.published_score)


def find_reference_slides(directory: Path) -> list[SlideRef]:
    """Return the slides with a published score in a directory or in its `train_images`."""
    if (directory / "train_images").is_dir():
        directory = directory / "train_images"
    return [
        slide for slide in find_slides_by_id(directory, list(PUBLISHED_SCORES)) if not slide.failure
    ]


def compare_scores(
    bundle: Bundle, slides: Sequence[SlideRef], options: GradingOptions
) -> list[ScoreComparison]:
    """Score reference slides as team PND's notebook did, with the device and precision given."""
    from panda_kit.inference.predictor import Predictor

    comparisons = []
    for family_index, family in enumerate(["b0", "b1"]):
        predictor = Predictor(_select_family(bundle, family), replace(options, fast=False))
        manifest = predictor.bundle.manifest
        for slide in slides:
            tiled_slide = tile_slide(
                slide.path,
                manifest.tilings,
                MICRONS_PER_PIXEL,
                mpp_policy="fallback",
                quality_control=False,
                with_cores=False,
            )
            logits = predictor.predict(slide.path, tiled_slide).logits
            score = aggregate_logits(manifest, logits).score
            published_score = PUBLISHED_SCORES[slide.image_id][family_index]
            comparisons.append(ScoreComparison(slide.image_id, family, published_score, score))
    return sorted(comparisons)


def format_comparisons(comparisons: Iterable[ScoreComparison]) -> str:
    """Return a text table with a row for each comparison."""
    lines = [f"{'image_id':<32}  models  published  computed  error"]
    lines += [
        f"{row.image_id:<32}  {row.family:<6}  {row.published_score:>9.3f}  "
        f"{row.computed_score:>8.3f}  {row.absolute_error:.3f}"
        for row in comparisons
    ]
    return "\n".join(lines)


def find_mismatch(comparisons: Sequence[ScoreComparison]) -> str | None:
    """Describe the largest error if it exceeds the tolerance, or return None."""
    worst = max(comparisons, key=lambda comparison: comparison.absolute_error)
    if worst.absolute_error <= SCORE_TOLERANCE:
        return None
    return (
        f"the {worst.family} score of {worst.image_id} is {worst.computed_score:.3f}, and must be "
        f"within {SCORE_TOLERANCE} of the published {worst.published_score:.3f}; "
        "try --precision fp32, or fetch the weights again"
    )


def _select_family(bundle: Bundle, family: str) -> Bundle:
    """Return the members of one family, with the views behind their published scores."""
    steps = [step for step in bundle.manifest.steps if step.name.startswith(f"{family}-")]
    if not steps:
        raise KitError(
            f"{bundle.directory}: not team PND's ensemble: it has no step named {family}-foldN"
        )
    if family == "b0":
        steps = [step.model_copy(update={"views": {"identity": 1.0}}) for step in steps]
    tilings = {step.tiling: bundle.manifest.get_tiling(step) for step in steps}
    manifest = bundle.manifest.model_copy(update={"steps": tuple(steps), "tilings": tilings})
    return replace(bundle, manifest=manifest)
