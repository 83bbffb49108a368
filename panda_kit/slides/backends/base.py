"""The interface that every format implements, and the size limits."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from panda_kit.slides.assembly import assemble_image
from panda_kit.slides.colour import convert_to_srgb
from panda_kit.slides.errors import CorruptFileError, TooLargeError
from panda_kit.slides.pixel_size import UNSTATED, PixelSize
from panda_kit.slides.sparse_image import Block, SparseImage

MAX_PIXEL_COUNT = 60 * 10**9
MAX_SIDE_LENGTH = 500_000
MAX_SEGMENT_PIXELS = 350 * 10**6  # of a tile, strip or image that must be decoded whole
DOWNSAMPLE_TOLERANCE = 0.005  # relative; a smaller difference is not worth resampling

Box = tuple[int, int, int, int]  # x, y, width and height
Boxes = np.ndarray | None  # shape (count, 4), in level-0 pixels; None is the whole image
Blocks = Generator[Block, None, None]


@dataclass(frozen=True)
class Level:
    """One resolution of a pyramid: its size in pixels, and level-0 pixels per pixel."""

    width: int
    height: int
    downsample: float


class Backend(ABC):
    """One image pyramid. It holds no open file, so threads and forked processes can share it.

    Attributes:
        format: The format's name, as `inspect` shows it.
        levels: The resolutions, finest first; never a label or macro image.
        pixel_size: The size of a level-0 pixel.
        scanned_box: The scanned part of level 0, in formats that pad it.
        position: The x and y of this scene on the glass slide in its level-0 pixels, if stated.
        orientation: The TIFF and EXIF orientation, from 1 (upright) to 8.
        icc_profile: The colour profile of the stored pixels.
    """

    format: str
    levels: Sequence[Level]
    pixel_size: PixelSize = UNSTATED
    scanned_box: Box | None = None
    position: tuple[float, float] | None = None
    orientation: int = 1
    icc_profile: bytes | None = None

    @abstractmethod
    def iter_blocks(self, level: int, downsample: int, boxes: Boxes) -> Blocks:
        """Yield the pixels of a level reduced by `downsample`, a power of two.

        Blocks that are white, or that touch none of `boxes`, may be omitted.
        """

    @property
    def bounds(self) -> Box:
        """The scanned part of level 0."""
        return self.scanned_box or (0, 0, self.levels[0].width, self.levels[0].height)

    @property
    def viewer_transform(self) -> np.ndarray:
        """The affine matrix, of shape (2, 3), from level-0 pixels to QuPath's pixels."""
        return np.array([[1, 0, -self.bounds[0]], [0, 1, -self.bounds[1]]], float)

    def select_level(self, max_downsample: float) -> tuple[int, int]:
        """Return the coarsest level, and a power of two, that reduce by at most this much."""
        max_downsample = max(max_downsample, 1)
        index = max(i for i, level in enumerate(self.levels) if level.downsample <= max_downsample)
        return index, 2 ** int(math.log2(max_downsample / self.levels[index].downsample))

    def read_level(self, level: int, downsample: int = 1, boxes: Boxes = None) -> SparseImage:
        """Return a level in sRGB. The result's pixel size is in level-0 pixels, not in µm."""
        size = self.levels[level]
        width = max(size.width // downsample, 1)
        height = max(size.height // downsample, 1)
        with closing(self.iter_blocks(level, downsample, boxes)) as blocks:
            image = assemble_image(blocks, width, height, size.downsample * downsample)
        return convert_to_srgb(image, self.icc_profile)

    def read_downsampled(self, total_downsample: float, boxes: Boxes = None) -> SparseImage:
        """Return level 0 reduced by any factor, read from the coarsest sufficient level."""
        level, downsample = self.select_level(total_downsample * (1 + DOWNSAMPLE_TOLERANCE))
        return resample_image(self.read_level(level, downsample, boxes), total_downsample)


def resample_image(image: SparseImage, pixel_size: float) -> SparseImage:
    """Return the image at a pixel size, within the memory limits of `assemble_image`."""
    step = pixel_size / image.microns_per_pixel
    if abs(step - 1) <= DOWNSAMPLE_TOLERANCE:
        return image
    width = max(round(image.width / step), 1)
    height = max(round(image.height / step), 1)
    blocks = image.iter_resampled_blocks(width, height, step, step)
    return assemble_image(blocks, width, height, pixel_size)


def match_level(base_size: tuple[int, int], size: tuple[int, int]) -> Level | None:
    """Return a (width, height) as a level of a base image, or None if their shapes differ.

    A ratio such as 4.0003 is 4 with a pixel rounded off, so whole factors are tried first.
    """
    side_pairs = list(zip(base_size, size, strict=True))
    base_side, side = max(side_pairs)
    ratio = base_side / side
    for downsample in 2 ** round(math.log2(ratio)), round(ratio), ratio:
        if downsample >= 1 and all(abs(full / downsample - part) <= 1 for full, part in side_pairs):
            return Level(*size, downsample)
    return None


def check_image_size(width: int, height: int) -> None:
    """Raise UnreadableFileError if an image is empty or exceeds the size limits."""
    if min(width, height) < 1:
        raise CorruptFileError(f"its size is {width} × {height} px")
    if max(width, height) > MAX_SIDE_LENGTH or width * height > MAX_PIXEL_COUNT:
        limit = f"{MAX_PIXEL_COUNT // 10**9} gigapixels and {MAX_SIDE_LENGTH:,} px a side"
        raise TooLargeError(f"{width:,} × {height:,} px; the limit is {limit}")


def check_segment_size(width: int, height: int) -> None:
    """Raise TooLargeError if this many pixels cannot be decoded in one call."""
    if width * height > MAX_SEGMENT_PIXELS:
        raise TooLargeError(
            f"{width:,} × {height:,} px are stored in one segment; the limit is "
            f"{MAX_SEGMENT_PIXELS // 10**6} megapixels. Save it as a tiled TIFF"
        )
