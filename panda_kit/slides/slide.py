"""One interface over every format: a slide that is read at a physical pixel size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from panda_kit.errors import KitError
from panda_kit.slides.backends.base import Backend, Level
from panda_kit.slides.backends.composite import combine_scenes
from panda_kit.slides.backends.raster import ArrayBackend
from panda_kit.slides.errors import PixelSizeError, TooLargeError, report_file_errors
from panda_kit.slides.formats import open_scenes
from panda_kit.slides.pixel_size import (
    MPP_TOLERANCE,
    MppPolicy,
    PixelSize,
    is_within_mpp_tolerance,
    validate_mpp_policy,
)
from panda_kit.slides.sparse_image import SparseImage

MAX_AREA_MM2 = 6000  # more than a double-width glass slide
OVERRIDE_ADVICE = "If that pixel size is wrong, give --mpp with --mpp-policy override"


@dataclass(frozen=True)
class Slide:
    """An upright sRGB image pyramid with square pixels.

    It holds no open file. Every method raises SlideError if the slide cannot be read.

    Attributes:
        path: The slide's file or directory.
        backend: The reader of its format.
    """

    path: Path
    backend: Backend

    @property
    def format(self) -> str:
        """The name of the file format."""
        return self.backend.format

    @property
    def levels(self) -> Sequence[Level]:
        """The resolutions, finest first."""
        return self.backend.levels

    @property
    def width(self) -> int:
        """The width of level 0 in pixels."""
        return self.levels[0].width

    @property
    def height(self) -> int:
        """The height of level 0 in pixels."""
        return self.levels[0].height

    @property
    def bounds_origin(self) -> tuple[int, int]:
        """The level-0 x and y at which the scanned area starts, in formats that pad it."""
        return self.backend.bounds[:2]

    @property
    def viewer_transform(self) -> np.ndarray:
        """The affine matrix, of shape (2, 3), from level-0 pixels to QuPath's pixels.

        QuPath shows the pixels as they are stored, cropped to the scanned area.
        """
        return self.backend.viewer_transform

    @property
    def pixel_size(self) -> PixelSize:
        """The size of a level-0 pixel, which may be unknown, and its origin."""
        return self.backend.pixel_size

    @property
    def microns_per_pixel(self) -> float:
        """The size of a level-0 pixel in µm. Raises SlideError if it is unknown."""
        with report_file_errors(self.path):
            return self.pixel_size.require_value()

    def select_level(self, microns_per_pixel: float) -> tuple[int, int]:
        """Return the coarsest level with enough detail, and a power of two to reduce it by.

        Raises:
            SlideError: If level 0 is too coarse for `microns_per_pixel`, or the slide too large.
        """
        level0_mpp = self.microns_per_pixel
        max_mpp = microns_per_pixel * (1 + MPP_TOLERANCE)
        area_mm2 = math.prod(self.backend.bounds[2:]) * (level0_mpp / 1000) ** 2
        with report_file_errors(self.path):
            if level0_mpp > max_mpp:  # enlarging cannot supply the detail, and changes the score
                raise PixelSizeError(
                    f"too coarse: it has {level0_mpp:.3g} µm/px, and {max_mpp:.3g} µm/px or finer "
                    f"is needed. {OVERRIDE_ADVICE}"
                )
            if area_mm2 > MAX_AREA_MM2:
                raise TooLargeError(
                    f"{area_mm2:,.0f} mm² at {level0_mpp:.3g} µm/px; "
                    f"the limit is {MAX_AREA_MM2:,} mm². {OVERRIDE_ADVICE}"
                )
        return self.backend.select_level(max_mpp / level0_mpp)

    def read_level(
        self, level: int, downsample: int = 1, boxes: np.ndarray | None = None
    ) -> SparseImage:
        """Read a level.

        Args:
            level: An index into `levels`.
            downsample: A power of two by which to reduce the level.
            boxes: Level-0 x, y, width and height in shape (count, 4). If given, pixels outside
                these boxes may be left white, and are not decoded.
        """
        level0_mpp = self.microns_per_pixel
        with report_file_errors(self.path):
            image = self.backend.read_level(level, downsample, boxes)
        level_mpp = level0_mpp * self.levels[level].downsample * downsample
        return replace(image, microns_per_pixel=level_mpp)

    def read_image(self, microns_per_pixel: float) -> SparseImage:
        """Read the whole slide: a level as it is if one is within 12%, and otherwise resampled."""
        image = self.read_level(*self.select_level(microns_per_pixel))
        if is_within_mpp_tolerance(image.microns_per_pixel, microns_per_pixel):
            return image
        return image.resample(microns_per_pixel)

    def read_region(
        self, x: int, y: int, width: int, height: int, microns_per_pixel: float
    ) -> np.ndarray:
        """Read a box at any pixel size, decoding only the tiles under it.

        Args:
            x: The left edge in level-0 pixels.
            y: The top edge in level-0 pixels.
            width: The width in level-0 pixels.
            height: The height in level-0 pixels.
            microns_per_pixel: The pixel size of the result.

        Returns:
            A uint8 RGB array of shape (rows, columns, 3), white outside the slide.
        """
        total_downsample = microns_per_pixel / self.microns_per_pixel
        level, downsample = self.backend.select_level(total_downsample * (1 + MPP_TOLERANCE))
        image = self.read_level(level, downsample, np.array([[x, y, width, height]]))
        step = self.levels[level].downsample * downsample
        pixels = image.crop(
            round(x / step),
            round(y / step),
            max(round(width / step), 1),
            max(round(height / step), 1),
        )
        size = max(round(width / total_downsample), 1), max(round(height / total_downsample), 1)
        interpolation = cv2.INTER_AREA if total_downsample > step else cv2.INTER_CUBIC
        return cv2.resize(pixels, size, interpolation=interpolation)


def open_slide(
    path: Path | str, microns_per_pixel: float | None = None, mpp_policy: MppPolicy = "check"
) -> Slide:
    """Open a slide in any supported format.

    Args:
        path: A slide file, any file of a DICOM series, or an OME-Zarr directory.
        microns_per_pixel: The size of a level-0 pixel, for a file that states no credible one.
        mpp_policy: What to do if the file states one too. "check" rejects a contradiction,
            "fallback" uses the file's value, and "override" uses `microns_per_pixel`.

    Raises:
        SlideError: If the file is corrupt, unsupported or too large.
    """
    validate_mpp_policy(mpp_policy)
    path = Path(path)
    with report_file_errors(path):
        return Slide(path, combine_scenes(open_scenes(path), microns_per_pixel, mpp_policy))


def open_array(pixels: np.ndarray, microns_per_pixel: float, name: str = "array") -> Slide:
    """Open an image in memory as a slide.

    Args:
        pixels: A uint8 RGB array of shape (height, width, 3).
        microns_per_pixel: The size of its pixels in µm.
        name: What error messages call the slide.
    """
    pixels = np.asarray(pixels)
    if pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise KitError(f"{name}: the shape must be (height, width, 3), got {pixels.shape}")
    if pixels.dtype != np.uint8:
        raise KitError(f"{name}: the dtype must be uint8, got {pixels.dtype}")
    path = Path(name)
    with report_file_errors(path):
        return Slide(path, combine_scenes([[ArrayBackend(pixels)]], microns_per_pixel, "check"))
