"""The steps of a tiling's `finish` list, which change a grid's tiles in place."""

import cv2
import numpy as np

from panda_kit.slides.sparse_image import WHITE
from panda_kit.tiling.spec import (
    ContrastSpec,
    CropForegroundSpec,
    DropPenSpec,
    MultiscaleSelectorSpec,
    TilingSpec,
)
from panda_kit.tiling.tiles import Tiles, resize_into, round_boxes

MAX_TISSUE_GREEN_LEVEL = 220  # both stains absorb green
CONTRAST_STANDARD_DEVIATIONS = 2  # either side of the mean


def postprocess_tiles(tiles: Tiles, spec: TilingSpec) -> Tiles:
    """Apply `spec.finish`, then move padding tiles to the end, or drop them if no count is set."""
    for step in spec.finish:
        match step:
            case DropPenSpec():
                _drop_pen_tiles(tiles, step.least_ratio)
            case CropForegroundSpec():
                _crop_foreground(tiles)
            case ContrastSpec():
                _normalise_contrast(tiles)
    if isinstance(spec.select, MultiscaleSelectorSpec):  # its mosaic has a fixed order
        return tiles
    real_indices = np.flatnonzero(tiles.is_real)
    tile_count = spec.tile_count or len(real_indices)
    if real_indices[-1] == len(real_indices) - 1 and len(tiles) == tile_count:
        return tiles
    return tiles.select_indices(real_indices, tile_count)


def _drop_pen_tiles(tiles: Tiles, min_ratio: float) -> None:
    """A slide on which every tile fails the test merely has a bluer stain, and keeps them all."""
    mean_colours = np.array([cv2.mean(tile)[:3] for tile in tiles.pixels])
    absorbed_red, absorbed_green, _ = WHITE - mean_colours.T
    is_pen = absorbed_green < min_ratio * absorbed_red
    if (~is_pen & (absorbed_green > 0)).any():
        tiles.pixels[is_pen] = WHITE
        tiles.boxes[is_pen] = 0


def _crop_foreground(tiles: Tiles) -> None:
    size = tiles.pixels.shape[1]
    windows = np.tile([0, 0, size, size], (len(tiles), 1, 1))
    for tile, window in zip(tiles.pixels, windows, strict=True):
        green = cv2.medianBlur(cv2.extractChannel(tile, 1), 3)  # removes isolated pixels
        is_tissue = green <= MAX_TISSUE_GREEN_LEVEL
        x, y, width, height = cv2.boundingRect(is_tissue.view(np.uint8))
        if width:
            resize_into(tile, tile[y : y + height, x : x + width].copy())
            window[:] = x, y, width, height
    tiles.boxes[:] = round_boxes(tiles.compute_window_boxes(windows / size))


def _normalise_contrast(tiles: Tiles) -> None:
    """The range is shifted down where it would end above white, which would turn white grey."""
    real_tiles = [tiles.pixels[index] for index in np.flatnonzero(tiles.is_real)]
    statistics = np.array([cv2.meanStdDev(tile.reshape(-1)) for tile in real_tiles])
    means, deviations = statistics.reshape(-1, 2).T
    deviation = max(np.sqrt(np.mean(deviations**2) + means.var()), 1)
    half_range = CONTRAST_STANDARD_DEVIATIONS * deviation
    upper = min(means.mean() + half_range, WHITE)
    table = np.rint(np.interp(range(256), [upper - 2 * half_range, upper], [0, WHITE]))
    for tile in real_tiles:
        cv2.LUT(tile, table.astype(np.uint8), tile)
