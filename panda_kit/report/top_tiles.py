"""Selection of the regions where cancer is most probable and of the highest grade."""

from typing import NamedTuple

import numpy as np

from panda_kit.isup import BIN_COUNT
from panda_kit.measurements.heatmap import CANCER_CHANNEL, SCORE_CHANNEL, Heatmap
from panda_kit.report.layers import HeatmapSource

MAX_TOP_TILE_COUNT = 6
MIN_TOP_TILE_COUNT = 3
# The crops share this many level-0 pixels, so a page has fewer of them if each is large.
CROP_PIXEL_BUDGET = 3_500_000
CONTEXT_MARGIN_MICRONS = 100
# A tile with less tissue than this shows little, so it ranks below all others.
MIN_TISSUE_FRACTION = 0.5


class TopTile(NamedTuple):
    """A tile, the crop that shows it with its surroundings, and its mean heatmap values.

    Both boxes are x, y, width and height in level-0 pixels.
    """

    box: list[int]
    crop_box: list[int]
    values: np.ndarray


def select_top_tiles(source: HeatmapSource) -> list[TopTile]:
    """Return the highest-ranking tiles. None overlaps the crop of an earlier one."""
    heatmap = source.heatmap
    margin_px = round(CONTEXT_MARGIN_MICRONS / heatmap.thumbnail.microns_per_pixel)
    boxes = np.concatenate([region.boxes for region in source.regions])
    candidates = []
    for box in np.unique(np.rint(boxes).astype(int), axis=0).tolist():
        values = heatmap.compute_box_mean(box)
        if values is not None:
            candidates.append(TopTile(box, _pad_box(box, margin_px), values))
    candidates.sort(key=lambda tile: _compute_rank(heatmap, tile), reverse=True)

    top_tiles: list[TopTile] = []
    pixel_count = 0
    for candidate in candidates:
        if any(_is_overlapping(candidate.box, tile.crop_box) for tile in top_tiles):
            continue
        pixel_count += candidate.crop_box[2] * candidate.crop_box[3]
        if len(top_tiles) >= MIN_TOP_TILE_COUNT and pixel_count > CROP_PIXEL_BUDGET:
            break
        top_tiles.append(candidate)
        if len(top_tiles) == MAX_TOP_TILE_COUNT:
            break
    return top_tiles


def _compute_rank(heatmap: Heatmap, tile: TopTile) -> tuple[bool, float]:
    has_enough_tissue = heatmap.compute_examined_fraction(tile.box) >= MIN_TISSUE_FRACTION
    return has_enough_tissue, tile.values[CANCER_CHANNEL] + tile.values[SCORE_CHANNEL] / BIN_COUNT


def _pad_box(box: list[int], margin_px: int) -> list[int]:
    x, y, width, height = box
    return [x - margin_px, y - margin_px, width + 2 * margin_px, height + 2 * margin_px]


def _is_overlapping(first: list[int], second: list[int]) -> bool:
    return all(
        first[axis] < second[axis] + second[axis + 2]
        and second[axis] < first[axis] + first[axis + 2]
        for axis in (0, 1)
    )
