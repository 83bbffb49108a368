"""Tissue segmentation, and removal from the image of whatever could be mistaken for tissue."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from panda_kit.slides import SparseImage
from panda_kit.tissue.background import Background, estimate_background
from panda_kit.tissue.morphology import count_pixels, dilate_mask
from panda_kit.tissue.other_stains import detect_non_he_stain
from panda_kit.tissue.slide_mask import SlideMask
from panda_kit.tissue.stains import classify_pixels
from panda_kit.tissue.thumbnail import Thumbnail, build_thumbnail, remove_black_frame

TINTED_RIM_PX = 8  # thumbnail pixels of tinted background that are kept around the tissue


@dataclass(frozen=True)
class Tissue:
    """A segmented image. Masks are 0 or 255 and have the thumbnail's shape.

    Attributes:
        image: The image on a white background and without artefacts. For a clean slide it is the
            image as read. Positions are in its pixels.
        offset: The x and y at which `image` starts in the image as read.
        thumbnail: The thumbnail of the image before any correction.
        background: The background's colour before any correction.
        mask: H&E tissue.
        artefact_mask: Pen, padding and coverslip edges, which are white in `image`.
        foreground_mask: Everything that is not clear background.
        non_he_reason: What the image shows instead of H&E, or an empty string.
    """

    image: SparseImage
    offset: tuple[int, int]
    thumbnail: Thumbnail
    background: Background
    mask: np.ndarray
    artefact_mask: np.ndarray
    foreground_mask: np.ndarray
    non_he_reason: str

    @property
    def mask_pixel_mm(self) -> float:
        """The side of one mask pixel."""
        return _compute_pixel_size_mm(self.image, self.thumbnail)

    @property
    def area_mm2(self) -> float:
        """The area of the tissue."""
        return count_pixels(self.mask) * self.mask_pixel_mm**2

    @property
    def artefact_area_mm2(self) -> float:
        """The area of the artefacts, with their rims."""
        return count_pixels(self.artefact_mask) * self.mask_pixel_mm**2

    def compute_centroid(self) -> tuple[int, int]:
        """Return x and y of the thumbnail pixel corner just past the tissue's centre of mass."""
        thumbnail = self.thumbnail
        moments = cv2.moments(self.mask, binaryImage=True)
        column = int(moments["m10"] / moments["m00"] + 1)
        row = int(moments["m01"] / moments["m00"] + 1)
        x = thumbnail.left + column * thumbnail.downsample
        y = thumbnail.top + row * thumbnail.downsample
        return x, y

    def compute_tissue_fraction(self, x: int, y: int, side_length: int) -> float:
        """Return the fraction of a square that is tissue, given its corner and side in pixels."""
        downsample = self.thumbnail.downsample
        side_length = max(side_length, downsample)
        x += downsample // 2 - self.thumbnail.left  # so that the divisions round to the nearest
        y += downsample // 2 - self.thumbnail.top
        left = x // downsample
        top = y // downsample
        right = (x + side_length) // downsample
        bottom = (y + side_length) // downsample
        square = self.mask[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
        return np.count_nonzero(square) / ((right - left) * (bottom - top))

    def build_slide_mask(self, values: np.ndarray, level0_microns_per_pixel: float) -> SlideMask:
        """Attach level-0 geometry to an array with the thumbnail's shape."""
        level_downsample = self.image.microns_per_pixel / level0_microns_per_pixel
        return SlideMask(
            values,
            left=(self.thumbnail.left + self.offset[0]) * level_downsample,
            top=(self.thumbnail.top + self.offset[1]) * level_downsample,
            pixel_size=self.thumbnail.downsample * level_downsample,
        )

    def resample_mask(self, mask: SlideMask, level0_microns_per_pixel: float) -> np.ndarray:
        """Return the values of a slide mask on this thumbnail's grid."""
        grid = self.build_slide_mask(self.mask, level0_microns_per_pixel)
        return mask.resample(grid.left, grid.top, grid.pixel_size, self.mask.shape)

    def erase_region(self, region: np.ndarray) -> "Tissue":
        """Return a copy in which `region`, a mask, is white and is not tissue."""
        image = _whiten_region(self.image, self.thumbnail, region)
        return replace(self, image=image, mask=self.mask & ~region)


def segment_tissue(image: SparseImage) -> Tissue:
    """Find the H&E tissue in an image, balance a tinted background and remove artefacts."""
    image, left, top = remove_black_frame(image)
    thumbnail = build_thumbnail(image)
    background = estimate_background(thumbnail.pixels)
    pixel_area_mm2 = _compute_pixel_size_mm(image, thumbnail) ** 2
    stains = classify_pixels(thumbnail.pixels, background.colour, pixel_area_mm2)
    if background.is_tinted:
        region = stains.artefacts | ~dilate_mask(stains.tissue, TINTED_RIM_PX)
        image = _whiten_region(image, thumbnail, region, background)
    elif count_pixels(stains.artefacts):
        image = _whiten_region(image, thumbnail, stains.artefacts)
    return Tissue(
        image=image,
        offset=(left, top),
        thumbnail=thumbnail,
        background=background,
        mask=stains.tissue,
        artefact_mask=stains.artefacts,
        foreground_mask=stains.foreground,
        non_he_reason=detect_non_he_stain(thumbnail.pixels, stains, pixel_area_mm2),
    )


def _whiten_region(
    image: SparseImage,
    thumbnail: Thumbnail,
    region: np.ndarray,
    tinted_background: Background | None = None,
) -> SparseImage:
    """Return the image with `region` made white, balanced for `tinted_background` if given."""

    def compute_mask_indices(start: int, length: int, index_count: int) -> np.ndarray:
        indices = np.arange(start, start + length) // thumbnail.downsample
        return np.clip(indices, 0, index_count - 1)

    blocks = {}
    for (row, column), block in image.blocks.items():
        x = column * image.block_width - image.left - thumbnail.left
        y = row * image.block_height - image.top - thumbnail.top
        mask_rows = compute_mask_indices(y, block.shape[0], region.shape[0])
        mask_columns = compute_mask_indices(x, block.shape[1], region.shape[1])
        block_region = region[
            mask_rows[0] : mask_rows[-1] + 1, mask_columns[0] : mask_columns[-1] + 1
        ]
        if block_region.all():
            continue
        if tinted_background is not None:
            block = tinted_background.balance_white(block)
        if block_region.any():
            white = block_region.take(mask_columns - mask_columns[0], axis=1)
            white = white.take(mask_rows - mask_rows[0], axis=0)
            block = block | cv2.cvtColor(white, cv2.COLOR_GRAY2RGB)
        blocks[row, column] = block
    return replace(image, blocks=blocks)


def _compute_pixel_size_mm(image: SparseImage, thumbnail: Thumbnail) -> float:
    return thumbnail.downsample * image.microns_per_pixel / 1000
