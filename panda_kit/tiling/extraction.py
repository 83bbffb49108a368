"""Extraction of one grid's tiles from a segmented image."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import zip_longest

import numpy as np

from panda_kit.errors import FailureKind, SlideError
from panda_kit.slides import Slide, SparseImage
from panda_kit.slides.slide import is_within_mpp_tolerance
from panda_kit.slides.sparse_image import WHITE
from panda_kit.tiling.postprocessing import postprocess_tiles
from panda_kit.tiling.rotation import rotate_tissue
from panda_kit.tiling.selectors import select_squares
from panda_kit.tiling.selectors.grid import Square
from panda_kit.tiling.spec import MIN_TILE_SIZE_PX, AdaptiveSizeSelectorSpec, TilingSpec
from panda_kit.tiling.tiles import Tiles, resize_into, round_boxes
from panda_kit.tissue.segmentation import Tissue

MAX_TILE_BYTES = 1100 * 10**6  # of all the grids of one tiling
MIN_DEFERRED_BYTES = 100 * 10**6  # smaller tilings are cropped at once, in the reader process


class DeferredTiles(Tiles):
    """Tiles that are cropped from their image when `pixels` is first read.

    Overlapping grids hold each pixel several times. Deferred, they share one image while they pass
    from the reader through the coordinator's queue to the inference worker.
    """

    def __init__(
        self,
        image: SparseImage,
        squares: Sequence[Square | None],
        tile_size: int,
        boxes: np.ndarray,
        angle: float,
    ) -> None:
        self._image = image
        self._squares = squares
        self._tile_size = tile_size
        vars(self).update(boxes=boxes, angle=angle)  # the base class is frozen

    @cached_property
    def pixels(self) -> np.ndarray:
        """8-bit RGB, shape (n, size, size, 3)."""
        pixels = np.empty((len(self), self._tile_size, self._tile_size, 3), np.uint8)
        for tile, square in zip_longest(pixels, self._squares):
            if square is None:
                tile[:] = WHITE
            else:
                resize_into(tile, self._image.crop(*square.box))
        return pixels

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "pixels"}


def extract_tiles(slide: Slide, tissue: Tissue, spec: TilingSpec, grid_index: int) -> Tiles:
    """Select and crop the tiles of one grid.

    If the image's pixel size is not close to the tiling's, each tile is resampled separately.

    Raises:
        SlideError: The tiles of all the tiling's grids would exceed `MAX_TILE_BYTES`.
    """
    shift, angle, zoom = spec.get_grid_transform(grid_index)
    side_length = round(zoom * _compute_side_length(tissue, spec))
    rotated, rotation = rotate_tissue(tissue, angle)
    squares = select_squares(rotated, spec.select, side_length, shift)
    tile_count = spec.tile_count or len(squares)
    validate_tile_count(slide, tile_count * spec.grid_count, spec.tile_size)
    validate_tile_count(slide, 1, side_length)

    boxes = np.zeros((tile_count, 4))
    to_centre = complex(side_length, side_length) / 2
    for index, square in enumerate(squares):
        if square is not None:
            centre = rotation.map_to_original(complex(square.x, square.y) + to_centre)
            corner = centre - to_centre + complex(*tissue.offset)
            boxes[index] = corner.real, corner.imag, side_length, side_length
    boxes = round_boxes(boxes * tissue.image.microns_per_pixel / slide.microns_per_pixel)

    tiles = DeferredTiles(rotated.image, squares, spec.tile_size, boxes, angle)
    if _should_defer(tissue.image, spec, tile_count):
        return tiles
    return postprocess_tiles(Tiles(tiles.pixels, boxes, angle), spec)


def validate_tile_count(slide: Slide, tile_count: int, tile_size: int) -> None:
    """Raise SlideError if `tile_count` RGB tiles of `tile_size` px exceed `MAX_TILE_BYTES`."""
    if tile_count * tile_size**2 * 3 > MAX_TILE_BYTES:
        reason = (
            f"too large: its {tile_count:,} tiles of {tile_size:,} px exceed the limit of "
            f"{MAX_TILE_BYTES // 10**6:,} MB"
        )
        raise SlideError(slide.path, reason, FailureKind.TOO_LARGE)


def _should_defer(image: SparseImage, spec: TilingSpec, tile_count: int) -> bool:
    """Return whether the tiles of all grids are large, and larger than the image they share."""
    if spec.finish or any(spec.angles):
        return False
    tile_bytes = tile_count * spec.grid_count * spec.tile_size**2 * 3
    image_bytes = sum(block.nbytes for block in image.blocks.values())
    return tile_bytes > max(MIN_DEFERRED_BYTES, image_bytes)


def _compute_side_length(tissue: Tissue, spec: TilingSpec) -> float:
    """Return the side of the square that becomes one tile, in the image's pixels."""
    microns_per_pixel = tissue.image.microns_per_pixel
    if isinstance(spec.select, AdaptiveSizeSelectorSpec):
        side_microns = 1000 * math.sqrt(tissue.area_mm2 * spec.select.factor / spec.select.count)
        return max(side_microns / microns_per_pixel, MIN_TILE_SIZE_PX)
    if is_within_mpp_tolerance(microns_per_pixel, spec.microns_per_pixel):
        return spec.tile_size
    return spec.tile_size * spec.microns_per_pixel / microns_per_pixel
