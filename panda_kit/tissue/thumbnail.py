"""A slide at about 16 µm/px, the resolution at which tissue is segmented."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from panda_kit.slides import SparseImage
from panda_kit.slides.sparse_image import WHITE

THUMBNAIL_MICRONS_PER_PIXEL = 16.0
BORDER_PX = 12  # of white around a thumbnail; more than any mask is dilated by
MAX_PADDING_LEVEL = 24  # the brightest grey level of black padding
# Grey levels by which red and blue exceed green in a stained pixel: first strict, then lenient.
STAIN_MARGIN_LEVELS = (32, 8)

Block = tuple[int, int, np.ndarray]  # x, y and pixels


@dataclass(frozen=True)
class Thumbnail:
    """A downsampled copy of the part of an image that is not blank.

    Attributes:
        pixels: 8-bit RGB, shape (rows, columns, 3). Each is the mean of a square of the image.
        left: The thumbnail's left edge, in the image's pixels.
        top: The thumbnail's top edge, in the image's pixels.
        downsample: The side of one thumbnail pixel in the image's pixels, a power of two.
    """

    pixels: np.ndarray
    left: int
    top: int
    downsample: int


def build_thumbnail(image: SparseImage) -> Thumbnail:
    """Downsample on a grid aligned with the first stained pixel, so margins do not change it."""
    exponent = round(math.log2(THUMBNAIL_MICRONS_PER_PIXEL / image.microns_per_pixel))
    downsample = 2 ** max(exponent, 0)
    blocks = [(x, y, pixels) for _, x, y, pixels in image.iter_blocks()]
    origin = np.array(_find_first_stained_pixel(blocks))

    boxes = [(x, y, x + pixels.shape[1], y + pixels.shape[0]) for x, y, pixels in blocks]
    corners = np.array(boxes or [(0, 0, 1, 1)])
    starts = (corners[:, :2] - origin) // downsample
    ends = (corners[:, 2:] - origin + downsample - 1) // downsample
    first = starts.min(axis=0) - BORDER_PX
    column_count, row_count = ends.max(axis=0) + BORDER_PX - first
    left, top = (origin + first * downsample).tolist()

    pixels = np.full((row_count, column_count, 3), WHITE, np.uint8)
    for x, y, right, bottom in np.hstack([starts - first, ends - first]).tolist():
        region = image.crop(
            left + x * downsample,
            top + y * downsample,
            (right - x) * downsample,
            (bottom - y) * downsample,
        )
        while len(region) > bottom - y:  # repeated halving is OpenCV's fastest area filter
            region = cv2.resize(region, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        pixels[y:bottom, x:right] = region
    return Thumbnail(pixels, left, top, downsample)


def remove_black_frame(image: SparseImage) -> tuple[SparseImage, int, int]:
    """Return the image without black padding along its sides, and the x and y where it starts."""
    corners = [image.crop(x, y, 1, 1) for x in (0, image.width - 1) for y in (0, image.height - 1)]
    if min(corner.max() for corner in corners) > MAX_PADDING_LEVEL:
        return image, 0, 0

    black_counts_by_column = np.zeros(image.width, int)
    black_counts_by_row = np.zeros(image.height, int)
    for _, x, y, pixels in image.iter_blocks():
        is_black = cv2.inRange(pixels, (0, 0, 0), (MAX_PADDING_LEVEL,) * 3) > 0
        black_counts_by_column[x : x + pixels.shape[1]] += is_black.sum(axis=0)
        black_counts_by_row[y : y + pixels.shape[0]] += is_black.sum(axis=1)
    columns = np.flatnonzero(black_counts_by_column < image.height).tolist()
    rows = np.flatnonzero(black_counts_by_row < image.width).tolist()
    if not columns:
        return image, 0, 0

    left = columns[0]
    top = rows[0]
    return image.get_window(left, top, columns[-1] + 1 - left, rows[-1] + 1 - top), left, top


def _find_first_stained_pixel(blocks: list[Block]) -> tuple[int, int]:
    """Return x and y of the first clearly pink or purple pixel in reading order, or (0, 0)."""
    for margin in STAIN_MARGIN_LEVELS:
        for block_top in sorted({y for _, y, _ in blocks}):
            candidates = []
            for x, y, pixels in blocks:
                position = _find_stained_pixel(pixels, margin) if y == block_top else None
                if position is not None:
                    candidates.append((y + position[0], x + position[1]))
            if candidates:
                row, column = min(candidates)
                return column, row
    return 0, 0


def _find_stained_pixel(pixels: np.ndarray, margin: int) -> tuple[int, int] | None:
    """Return the row and column of the first pixel whose red and blue exceed green by `margin`."""
    is_stained = compute_pinkness(pixels) >= margin
    index = int(is_stained.argmax())
    return divmod(index, is_stained.shape[1]) if is_stained.flat[index] else None


def compute_pinkness(pixels: np.ndarray) -> np.ndarray:
    """Return the grey levels by which both red and blue exceed green, or 0 where they do not."""
    red, green, blue = cv2.split(pixels)
    return cv2.subtract(cv2.min(red, blue), green)
