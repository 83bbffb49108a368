"""Rotation of a slide about its centre, onto a canvas that holds all of it. Points are x + iy."""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

import cv2
import numpy as np

from panda_kit.slides import SparseImage
from panda_kit.slides.sparse_image import WHITE
from panda_kit.tiling.tiles import UNIT_CORNERS, compute_rotor
from panda_kit.tissue.segmentation import Tissue
from panda_kit.tissue.thumbnail import BORDER_PX, Thumbnail

BLOCK_SIZE_PX = 256
Points = TypeVar("Points", complex, np.ndarray)


@dataclass(frozen=True)
class Rotation:
    """A point of the rotated slide lies at `origin + rotor * point` on the original."""

    rotor: complex = 1
    origin: complex = 0

    def map_to_original(self, points: Points) -> Points:
        """Map points of the rotated slide to the original."""
        return self.origin + self.rotor * points

    def map_to_rotated(self, points: np.ndarray) -> np.ndarray:
        """Map points of the original to the rotated slide."""
        return (points - self.origin) / self.rotor


def rotate_tissue(tissue: Tissue, angle: float) -> tuple[Tissue, Rotation]:
    """Rotate an image and its masks anticlockwise by `angle` degrees."""
    if not angle:
        return tissue, Rotation()
    image = tissue.image
    rotor = compute_rotor(angle)
    _, _, width, height = _compute_bounds(_compute_corners(0, 0, image.width, image.height) / rotor)
    origin = (complex(image.width, image.height) - rotor * complex(width, height)) / 2
    rotation = Rotation(rotor, origin)

    downsample = tissue.thumbnail.downsample
    corner = complex(tissue.thumbnail.left, tissue.thumbnail.top)
    tissue_points = corner + (np.argwhere(tissue.mask) + 0.5) @ [1j, 1] * downsample
    rotated_points = rotation.map_to_rotated(tissue_points) / downsample
    x, y, column_count, row_count = _compute_bounds(rotated_points, BORDER_PX)
    start = (origin - corner) / downsample + rotor * complex(x, y)

    def rotate_array(array: np.ndarray, fill_value: int = 0) -> np.ndarray:
        size = (column_count, row_count)
        return _warp_image(array, start, rotor, size, cv2.INTER_NEAREST, fill_value)

    pixels = rotate_array(tissue.thumbnail.pixels, WHITE)
    rotated = replace(
        tissue,
        image=_rotate_image(image, rotation, width, height),
        thumbnail=Thumbnail(pixels, x * downsample, y * downsample, downsample),
        mask=rotate_array(tissue.mask),
        artefact_mask=rotate_array(tissue.artefact_mask),
        foreground_mask=rotate_array(tissue.foreground_mask),
    )
    return rotated, rotation


def _rotate_image(image: SparseImage, rotation: Rotation, width: int, height: int) -> SparseImage:
    """Compute only the blocks that have pixels, so that the background needs no memory."""
    keys = set()
    for _, x, y, pixels in image.iter_blocks():
        corners = rotation.map_to_rotated(_compute_corners(x, y, pixels.shape[1], pixels.shape[0]))
        left, top, column_count, row_count = _compute_bounds(corners / BLOCK_SIZE_PX)
        keys |= {(top + row, left + column) for row, column in np.ndindex(row_count, column_count)}

    blocks = {}
    block_size = (BLOCK_SIZE_PX, BLOCK_SIZE_PX)
    for row, column in sorted(keys):
        corners = _compute_corners(column * BLOCK_SIZE_PX, row * BLOCK_SIZE_PX, *block_size)
        corners = rotation.map_to_original(corners)
        box = _compute_bounds(corners, margin=1)
        if image.sum_darkness(*box):
            start = corners[0] - complex(*box[:2])
            block = _warp_image(image.crop(*box), start, rotation.rotor, block_size)
            if block.min() < WHITE:
                blocks[row, column] = block
    return SparseImage(width, height, image.microns_per_pixel, *block_size, blocks)


def _warp_image(
    image: np.ndarray,
    start: complex,
    rotor: complex,
    size: tuple[int, int],
    interpolation: int = cv2.INTER_LINEAR,
    fill_value: int = WHITE,
) -> np.ndarray:
    """Return the part of an image that has its corner at `start` and its rows along `rotor`."""
    shift = start + (rotor - 1) * (0.5 + 0.5j)  # OpenCV counts from the centres of pixels
    matrix = np.array([[rotor.real, -rotor.imag, shift.real], [rotor.imag, rotor.real, shift.imag]])
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix, size, flags=flags, borderValue=(fill_value,) * 3)


def _compute_corners(x: float, y: float, width: float, height: float) -> np.ndarray:
    return complex(x, y) + UNIT_CORNERS @ [width, height * 1j]


def _compute_bounds(points: np.ndarray, margin: int = 0) -> tuple[int, int, int, int]:
    """Return x, y, width and height of the integer box around points."""
    left = math.floor(points.real.min()) - margin
    top = math.floor(points.imag.min()) - margin
    right = math.ceil(points.real.max()) + margin
    bottom = math.ceil(points.imag.max()) + margin
    return left, top, right - left, bottom - top
