"""Attribution: what the networks predict for each region of a slide by itself."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from panda_kit.bundle import Manifest, Step
from panda_kit.inference.aggregation import SlidePrediction
from panda_kit.inference.member_predictions import PassLogits
from panda_kit.models.spec import PatternHeadSpec
from panda_kit.models.tta import View, apply_view
from panda_kit.tiling import Layout, TiledSlide, TissueSelectorSpec, arrange_tiles


@dataclass(frozen=True)
class RegionLogits:
    """One step's logits on one tile grid, by region: a bag's tile, or a mosaic tile's quadrant.

    Attributes:
        step: The step's name.
        boxes: (region_count, 4): x, y, width and height in level-0 pixels.
        logits: (region_count, output_count), each as if the whole slide were like that region.
        weight: This step's and grid's part of the ensemble's weight.
        grid: The index of the tile grid.
    """

    step: str
    boxes: np.ndarray
    logits: np.ndarray
    weight: float
    grid: int = 0


@dataclass(frozen=True)
class SlideAttribution:
    """What the networks computed from one slide.

    Attributes:
        tiled_slide: The input.
        logits: The logits of each pass that has run.
        regions: The logits of each region, if they were requested.
        core_predictions: For each core, its own prediction or None. Empty if none was graded.
    """

    tiled_slide: TiledSlide
    logits: PassLogits
    regions: list[RegionLogits]
    core_predictions: Sequence[SlidePrediction | None] = ()


def find_attribution_steps(manifest: Manifest, step: Step) -> list[Step]:
    """Return the steps whose heads score single regions for `step`: itself, or its inputs."""
    if detector := manifest.find_detector(step):
        return [detector]
    if step.tiling:
        return [step]
    sources = [manifest.get_step(step_input.step) for step_input in step.inputs]
    reads_bags = all(source.network.input.layout == "bag" for source in sources)
    outputs = {step_input.output for step_input in step.inputs}
    if reads_bags and outputs <= {"tile_features", "tile_map"}:
        return [step]
    return [result for source in sources for result in find_attribution_steps(manifest, source)]


def has_pattern_model(manifest: Manifest) -> bool:
    """Return whether some step assigns Gleason patterns to regions."""
    return any(
        isinstance(step.network.head, PatternHeadSpec)
        for member in manifest.members
        for step in find_attribution_steps(manifest, member)
    )


def is_tile_model(manifest: Manifest) -> bool:
    """Return whether every backbone reads all the tissue's tiles, each independently."""
    return all(
        step.network.input.layout == "bag"
        and isinstance(manifest.tilings[step.tiling].select, TissueSelectorSpec)
        and not (step.keep or step.sample)
        for step in manifest.steps
        if step.tiling
    )


def compute_quadrant_indices(tile_order: np.ndarray, layout: Layout, view: View) -> np.ndarray:
    """Return each tile quadrant's row-major index in the mosaic that the network received.

    Args:
        tile_order: (tile_count,): the order in which the tiles were arranged.
        layout: How they were arranged.
        view: The view that was then applied to the mosaic.
    """
    # Each tile becomes a 2 × 2 image of its quadrants' numbers, and follows the real tile's path.
    numbers = np.arange(4 * len(tile_order), dtype=np.float32)
    tiles = numbers.reshape(-1, 2, 2, 1).repeat(3, axis=-1)
    [mosaic] = arrange_tiles(tiles[tile_order], layout)
    return np.argsort(apply_view(mosaic, view)[..., 0].ravel())
