"""Tiles with their positions, and their arrangement into a network's input."""

import math
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from panda_kit.slides.sparse_image import WHITE
from panda_kit.tiling.blue_ratio import compute_blue_ratio

Layout = Literal["bag", "rows", "columns"]
UNIT_CORNERS = np.array([(0, 0), (1, 0), (0, 1), (1, 1)])  # x and y, in reading order
OUTLINE_CORNERS = UNIT_CORNERS[[0, 1, 3, 2]]  # clockwise


@dataclass(frozen=True)
class Tiles:
    """The tiles of one grid.

    Attributes:
        pixels: 8-bit RGB, shape (n, size, size, 3).
        boxes: Shape (n, 4): x, y, width and height in level-0 pixels, or zeros for a white padding
            tile. A rotated tile has the upright box with the same centre, width and height.
        angle: The degrees by which the slide was rotated anticlockwise.
    """

    pixels: np.ndarray
    boxes: np.ndarray
    angle: float = 0.0

    def __len__(self) -> int:
        return len(self.boxes)

    @property
    def is_real(self) -> np.ndarray:
        """For each tile, whether it comes from the slide and is not padding."""
        return self.boxes[:, 2] > 0

    def select_indices(self, indices: np.ndarray, count: int) -> "Tiles":
        """Return exactly `count` tiles: those at `indices` first, then padding."""
        indices = indices[:count]
        pixels = np.full((count, *self.pixels.shape[1:]), WHITE, np.uint8)
        pixels[: len(indices)] = self.pixels[indices]
        boxes = np.zeros((count, 4), self.boxes.dtype)
        boxes[: len(indices)] = self.boxes[indices]
        return Tiles(pixels, boxes, self.angle)

    def select_top_k(self, scores: np.ndarray, count: int) -> "Tiles":
        """Return exactly `count` tiles: the real ones by descending score, then padding."""
        order = np.argsort(-scores, kind="stable")
        return self.select_indices(order[self.is_real[order]], count)

    def extract_zoom_windows(self, count: int, size: int) -> "Tiles":
        """Return `count` windows of `size` px from each tile.

        They are centred on the regions of half that size that have the highest blue ratio.
        """
        tile_size = self.pixels.shape[1]
        if not 2 <= size <= tile_size:
            raise ValueError(f"size must be from 2 to the tile size ({tile_size}), got {size}")
        region_size = size // 2
        column_count = tile_size // region_size
        extent = column_count * region_size
        pixels = np.full((len(self), count, size, size, 3), WHITE, np.uint8)
        windows = np.zeros((len(self), count, 4))
        for index in np.flatnonzero(self.is_real):
            ratios = compute_blue_ratio(self.pixels[index, :extent, :extent])
            ratios = ratios.reshape(column_count, region_size, column_count, region_size)
            regions = np.argsort(-ratios.mean(axis=(1, 3)).ravel(), kind="stable")
            for rank, region in enumerate(regions[:count]):
                region_corner = np.array(divmod(region, column_count)) * region_size
                y, x = np.clip(region_corner - region_size // 2, 0, tile_size - size)
                pixels[index, rank] = self.pixels[index, y : y + size, x : x + size]
                windows[index, rank] = x, y, size, size
        boxes = round_boxes(self.compute_window_boxes(windows / tile_size))
        return Tiles(pixels.reshape(-1, size, size, 3), boxes, self.angle)

    def compute_quadrant_boxes(self) -> np.ndarray:
        """Return four level-0 boxes for each tile, in the reading order of its pixels."""
        return self.compute_window_boxes(np.column_stack([UNIT_CORNERS, np.ones((4, 2))]) / 2)

    def compute_outlines(self) -> np.ndarray:
        """Return level-0 x and y of each tile's rotated corners, clockwise, shape (n, 4, 2)."""
        return self._compute_points(OUTLINE_CORNERS)

    def compute_window_boxes(self, windows: np.ndarray) -> np.ndarray:
        """Convert boxes in fractions of a tile, (k, 4) or (n, k, 4), to level 0, (n * k, 4)."""
        sizes = windows[..., 2:] * self.boxes[:, None, 2:]
        centres = self._compute_points(windows[..., :2] + windows[..., 2:] / 2)
        boxes = np.concatenate([centres - sizes / 2, sizes], axis=-1)
        return np.where(sizes[..., :1] > 0, boxes, 0).reshape(-1, 4)

    def _compute_points(self, fractions: np.ndarray) -> np.ndarray:
        corners = self.boxes[:, None, :2]
        sizes = self.boxes[:, None, 2:]
        offsets = ((fractions - 0.5) * sizes) @ [1, 1j] * compute_rotor(self.angle)
        return corners + sizes / 2 + np.stack([offsets.real, offsets.imag], axis=-1)


def compute_rotor(angle: float) -> complex:
    """Return the factor that maps x + iy on a slide rotated by `angle` degrees to the original.

    It is rounded so that right angles are exact.
    """
    return complex(np.round(np.exp(1j * math.radians(angle)), 12))


def append_grid_coordinates(features: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Append each tile's column and row on its grid to features of shape (n, channels)."""
    centres = boxes[:, :2] + boxes[:, 2:] / 2
    coordinates = np.rint((centres - centres.min(axis=0)) / boxes[:, 2:].max())
    return np.concatenate([features, coordinates], axis=1, dtype=np.float32)


def round_boxes(boxes: np.ndarray) -> np.ndarray:
    """Round boxes to integers. A real tile keeps a size of at least 1, as 0 marks padding."""
    rounded = np.rint(boxes).astype(np.int64)
    rounded[:, 2:] = np.maximum(rounded[:, 2:], boxes[:, 2:] > 0)
    return rounded


def resize_into(tile: np.ndarray, pixels: np.ndarray) -> None:
    """Resize `pixels` to the size of the square `tile`, and store the result in it."""
    interpolation = cv2.INTER_AREA if pixels.size > tile.size else cv2.INTER_CUBIC
    cv2.resize(pixels, tile.shape[:2], tile, interpolation=interpolation)


def arrange_tiles(pixels: np.ndarray, layout: Layout) -> np.ndarray:
    """Arrange tiles of shape (n, size, size, 3) as a batch of images.

    A `bag` is the tiles themselves. `rows` and `columns` fill one square mosaic in that order.
    """
    if layout == "bag":
        return pixels
    column_count = math.isqrt(len(pixels))
    size = pixels.shape[1]
    grid = pixels.reshape(column_count, column_count, size, size, 3)
    axes = (0, 2, 1, 3, 4) if layout == "rows" else (1, 2, 0, 3, 4)
    return grid.transpose(axes).reshape(1, column_count * size, column_count * size, 3)
