"""The two stages of grading one slide: file to tiles, and tiles to a result.

A run calls the first in a reader process and the second in an inference worker.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from panda_kit.bundle import Manifest
from panda_kit.errors import FailureKind, SlideError
from panda_kit.grading.results import SlideResult
from panda_kit.grading.scheduler import SlideTask
from panda_kit.inference.aggregation import aggregate_logits
from panda_kit.inference.attribution import (
    RegionLogits,
    SlideAttribution,
    has_pattern_model,
    is_tile_model,
)
from panda_kit.inference.member_predictions import (
    PassLogits,
    compute_member_predictions,
    compute_weighted_mean,
)
from panda_kit.inference.options import GradingOptions
from panda_kit.inference.pass_plan import find_backbone_passes
from panda_kit.isup import compute_grade_probabilities
from panda_kit.measurements import measure_slide
from panda_kit.quality import Quality
from panda_kit.slides import Slide, SlideRef
from panda_kit.tiling import TiledSlide, tile_slide

if TYPE_CHECKING:
    from panda_kit.inference.predictor import Predictor


class TilesWithSignature(NamedTuple):
    """A slide's tiles, and the signature of the files that they were read from."""

    tiled_slide: TiledSlide
    slide_signature: str


class GradedTiles(NamedTuple):
    """A slide's result, with the logits of its passes and regions."""

    result: SlideResult
    logits: PassLogits
    regions: list[RegionLogits]


def read_tiles(
    slide: SlideRef, manifest: Manifest, options: GradingOptions, with_thumbnail: bool = False
) -> TilesWithSignature:
    """Read a slide's file and extract the tiles that `manifest` needs.

    Raises:
        SlideError: The slide cannot be graded, or its files changed while they were read.
    """
    slide.raise_for_failure()
    slide_signature = slide.compute_signature()
    tiled_slide = extract_slide_tiles(slide.open(), manifest, options, with_thumbnail)
    if slide.compute_signature() != slide_signature:
        raise SlideError(slide.path, "the file changed while it was being read; grade it again")
    return TilesWithSignature(tiled_slide, slide_signature)


def extract_slide_tiles(
    slide: Slide, manifest: Manifest, options: GradingOptions, with_thumbnail: bool = False
) -> TiledSlide:
    """Extract the tiles that `manifest` needs from an open slide."""
    return tile_slide(
        slide,
        manifest.tilings,
        with_attribution=with_thumbnail,
        quality_control=options.quality_control,
        require_he=options.quality_control,
        per_core=options.per_core and not is_tile_model(manifest),
    )


def grade_tiles(
    predictor: "Predictor",
    task: SlideTask,
    tiles: TilesWithSignature,
    with_attribution: bool = False,
) -> GradedTiles:
    """Run the passes that `task` asks for, and build the slide's result.

    Raises:
        SlideError: A network's output is not finite.
    """
    manifest = predictor.bundle.manifest
    tiled_slide = tiles.tiled_slide
    quality = tiled_slide.quality if predictor.options.quality_control else Quality()
    if reason := quality.get_rejection_reason(None):
        return _reject_slide(task, tiles, reason)

    previous_result = _select_previous_result(task, tiles)
    with_attribution = with_attribution or has_pattern_model(manifest)
    needs_networks = with_attribution or predictor.options.per_core or is_tile_model(manifest)
    is_already_final = previous_result and not previous_result.partial_logits
    if previous_result and previous_result.prediction and is_already_final and not needs_networks:
        measurements = measure_slide(manifest, previous_result.prediction, [], tiled_slide)
        result = replace(previous_result, measurements=measurements)
        return GradedTiles(_add_slide_properties(result, tiles), {}, [])

    # Run all passes if a benign grade would be withheld, or if the file has been replaced.
    needs_all_passes = quality.get_rejection_reason(0) or (
        task.previous_result and not previous_result
    )
    attribution = predictor.predict(
        task.slide.path,
        tiled_slide,
        previous_logits=previous_result.partial_logits if previous_result else None,
        pass_count=None if needs_all_passes else task.target_pass_count,
        with_attribution=with_attribution,
    )
    result = _build_result(predictor, task.slide.image_id, attribution)
    assert result.prediction
    if reason := quality.get_rejection_reason(result.prediction.isup_grade):
        return _reject_slide(task, tiles, reason)
    if previous_result and previous_result.partial_logits:
        result = replace(result, seconds=previous_result.seconds)
    return GradedTiles(
        _add_slide_properties(result, tiles), attribution.logits, attribution.regions
    )


def _select_previous_result(task: SlideTask, tiles: TilesWithSignature) -> SlideResult | None:
    """Return the task's earlier result, if it was computed from these same tiles."""
    if task.previous_result:
        is_unchanged = task.previous_result.slide_signature == tiles.slide_signature
        return task.previous_result if is_unchanged else None
    if task.unverified_result and not tiles.tiled_slide.quality.flags:
        # Release 0.1.0 stored no signature, but other pixels would give another tissue area.
        is_unchanged = task.unverified_result.tissue_mm2 == tiles.tiled_slide.tissue_mm2
        return task.unverified_result if is_unchanged else None
    return None


def _build_result(
    predictor: "Predictor", image_id: str, attribution: SlideAttribution
) -> SlideResult:
    manifest = predictor.bundle.manifest
    logits = attribution.logits
    prediction = aggregate_logits(manifest, logits)
    bins = compute_weighted_mean(compute_member_predictions(manifest, logits), "bins")
    measurements = measure_slide(
        manifest,
        prediction,
        attribution.regions,
        attribution.tiled_slide,
        attribution.core_predictions,
        quality_control=predictor.options.quality_control,
    )
    return SlideResult(
        image_id=image_id,
        status="ok",
        prediction=prediction,
        pass_count=len(find_backbone_passes(manifest, logits)),
        partial_logits={} if predictor.is_final(logits) else logits,
        grade_probabilities=bins and tuple(compute_grade_probabilities(bins).tolist()),
        measurements=measurements,
    )


def _reject_slide(task: SlideTask, tiles: TilesWithSignature, reason: str) -> GradedTiles:
    result = SlideResult.from_failure(task.slide.image_id, FailureKind.LOW_QUALITY, reason)
    return GradedTiles(_add_slide_properties(result, tiles), {}, [])


def _add_slide_properties(result: SlideResult, tiles: TilesWithSignature) -> SlideResult:
    quality = tiles.tiled_slide.quality
    return replace(
        result,
        tissue_mm2=tiles.tiled_slide.tissue_mm2,
        usable_tissue_fraction=quality.usable_tissue_fraction,
        quality_flags=tuple(flag.value for flag in quality.flags),
        slide_signature=tiles.slide_signature,
    )
