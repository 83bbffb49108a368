"""The heatmaps of a slide, each with its legend and an explanation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from panda_kit.bundle import Manifest
from panda_kit.bundle.rules import MultiBundleRule
from panda_kit.inference.attribution import RegionLogits
from panda_kit.isup import BIN_COUNT
from panda_kit.measurements.heatmap import (
    CANCER_CHANNEL,
    SCORE_CHANNEL,
    Heatmap,
    compute_heatmap,
    select_pattern_regions,
)
from panda_kit.report.images import (
    UNEXAMINED_COLOUR,
    Colour,
    render_class_overlay,
    render_gradient_overlay,
)
from panda_kit.report.rendering import format_area
from panda_kit.tiling import TiledSlide

PATTERN_EXPLANATION = (
    "The map shows the tile model's prediction for each tile of about {size} µm, averaged where "
    "tiles overlap. A pattern is shown where cancer is more likely than not. The grade comes from "
    "all the tiles together, so the map can show a pattern that the Gleason score omits."
)
DETECTOR_EXPLANATION = (
    "The map shows the detector's probability of cancer in each tile of about {size} µm. It was "
    "trained on the labels of whole slides, so it may miss part of a tumour. The slide's grade "
    "comes from all the tiles together."
)
SLIDE_MODEL_EXPLANATION = (
    "The map shows what the networks would predict for a slide that looked everywhere like each "
    "region of about {size} µm. They were trained on the grades of whole slides, so the map shows "
    "what drives the score, and is not the outline of a tumour."
)


@dataclass(frozen=True)
class HeatmapSource:
    """A heatmap, the regions that it averages, and in a blend the names of their bundles."""

    heatmap: Heatmap
    regions: Sequence[RegionLogits]
    bundle_names: Sequence[str]


@dataclass(frozen=True)
class Layer:
    """One choice in the viewer's list of heatmaps.

    Attributes:
        key: Unique on the page.
        title: The quantity that it shows.
        overlay: RGBA pixels on the tissue mask's grid.
        gradient_max: The value at the end of the colour map, or None for a map of classes.
        swatches: The label and colour of each flat colour that occurs in `overlay`.
        explanation: What the map means.
    """

    key: str
    title: str
    overlay: np.ndarray
    gradient_max: int | None
    swatches: list[tuple[str, Colour]]
    explanation: str


def compute_heatmap_sources(
    manifest: Manifest, regions: Sequence[RegionLogits], tiled_slide: TiledSlide
) -> list[HeatmapSource]:
    """Return the heatmap of the pattern models, and then that of the other models.

    They mean different things, so a blend's two kinds are never averaged. A kind without regions
    is omitted.
    """
    assert tiled_slide.report_thumbnail
    pattern_regions = select_pattern_regions(manifest, regions)
    pattern_steps = {region.step for region in pattern_regions}
    other_regions = [region for region in regions if region.step not in pattern_steps]
    return [
        HeatmapSource(
            heatmap=compute_heatmap(manifest, group, tiled_slide.report_thumbnail),
            regions=group,
            bundle_names=_list_bundle_names(manifest, group),
        )
        for group in (pattern_regions, other_regions)
        if group
    ]


def build_layers(sources: Sequence[HeatmapSource]) -> list[Layer]:
    """Return each source's map of cancer probability and its map of grade, where it has them."""
    return [
        layer
        for index, source in enumerate(sources)
        for layer in _build_source_layers(source, key_suffix=str(index or ""))
    ]


def _build_source_layers(source: HeatmapSource, key_suffix: str) -> list[Layer]:
    heatmap = source.heatmap
    title_suffix = f" ({', '.join(source.bundle_names)})" if source.bundle_names else ""
    unexamined_mask = heatmap.thumbnail.tissue_mask & ~heatmap.examined_mask
    common_swatches = _list_swatches(
        heatmap, [("Not examined", UNEXAMINED_COLOUR, unexamined_mask)]
    )

    def create_layer(
        key: str,
        title: str,
        overlay: np.ndarray,
        gradient_max: int | None = None,
        swatches: Sequence[tuple[str, Colour]] = (),
    ) -> Layer:
        return Layer(
            key=key + key_suffix,
            title=title + title_suffix,
            overlay=overlay,
            gradient_max=gradient_max,
            swatches=[*swatches, *common_swatches],
            explanation=_describe_source(source),
        )

    layers = []
    if heatmap.has_probabilities:
        overlay = render_gradient_overlay(heatmap, heatmap.values[..., CANCER_CHANNEL])
        layers.append(create_layer("cancer", "Cancer probability", overlay, gradient_max=1))
    if heatmap.has_patterns:
        class_masks = zip(heatmap.classes, heatmap.compute_class_masks(), strict=True)
        swatches = _list_swatches(heatmap, [(*entry, mask) for entry, mask in class_masks])
        overlay = render_class_overlay(heatmap)
        layers.append(create_layer("grade", "Gleason pattern", overlay, swatches=swatches))
    elif heatmap.has_scores:
        overlay = render_gradient_overlay(heatmap, heatmap.values[..., SCORE_CHANNEL] / BIN_COUNT)
        layers.append(create_layer("grade", "Score by region", overlay, gradient_max=BIN_COUNT))
    return layers


def _list_swatches(
    heatmap: Heatmap, masks: Sequence[tuple[str, Colour, np.ndarray]]
) -> list[tuple[str, Colour]]:
    return [
        (f"{name}, {format_area(heatmap.compute_area_mm2(mask))}", colour)
        for name, colour, mask in masks
        if mask.any()
    ]


def _describe_source(source: HeatmapSource) -> str:
    heatmap = source.heatmap
    if heatmap.has_patterns:
        explanation = PATTERN_EXPLANATION
    elif heatmap.has_scores:
        explanation = SLIDE_MODEL_EXPLANATION
    else:
        explanation = DETECTOR_EXPLANATION
    side_px = np.median([region.boxes[0, 2] for region in source.regions])
    return explanation.format(size=round(side_px * heatmap.thumbnail.microns_per_pixel))


def _list_bundle_names(manifest: Manifest, regions: Sequence[RegionLogits]) -> list[str]:
    if not isinstance(manifest.combine, MultiBundleRule):
        return []
    steps = {region.step for region in regions}
    names = [member.name for member in manifest.combine.seats if steps & set(member.steps)]
    return list(dict.fromkeys(names))
