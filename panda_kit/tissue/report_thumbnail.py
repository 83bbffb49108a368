"""A small image of a slide's tissue, on which a report draws."""

from dataclasses import dataclass

import cv2
import numpy as np

from panda_kit.slides import Slide, SparseImage
from panda_kit.tissue.segmentation import Tissue
from panda_kit.tissue.slide_mask import SlideMask

MIN_MICRONS_PER_PIXEL = 3.5
MAX_SIDE_PX = 3000
MARGIN_MASK_PX = 10
RESAMPLING_BLOCK_PX = 128


@dataclass(frozen=True)
class ReportThumbnail:
    """An image and two masks that cover the same part of a slide.

    Attributes:
        pixels: 8-bit RGB as scanned, with any pen. It has a finer grid than the masks.
        tissue_mask: Booleans for all the tissue that was segmented, usable or not.
        unusable_mask: Booleans for the regions that quality control found unusable.
        left: The left edge, in level-0 pixels.
        top: The top edge, in level-0 pixels.
        mask_pixel_size: The side of one mask pixel, in level-0 pixels.
        microns_per_pixel: The pixel size of level 0.
        viewer_transform: Shape (2, 3). The affine map from level-0 pixels to QuPath's.
    """

    pixels: np.ndarray
    tissue_mask: np.ndarray
    unusable_mask: np.ndarray
    left: float
    top: float
    mask_pixel_size: float
    microns_per_pixel: float
    viewer_transform: np.ndarray


def build_report_thumbnail(
    slide: Slide, scanned: SparseImage, tissue: Tissue, unusable: SlideMask
) -> ReportThumbnail:
    """Crop and downsample `scanned`, the image that `tissue` was segmented from."""
    unusable_mask = tissue.resample_mask(unusable, slide.microns_per_pixel)
    x, y, width, height = cv2.boundingRect(tissue.mask | unusable_mask.view(np.uint8))
    box = np.s_[y : y + height, x : x + width]
    tissue_mask = np.pad(tissue.mask[box] > 0, MARGIN_MASK_PX)

    thumbnail = tissue.thumbnail
    left = tissue.offset[0] + thumbnail.left + (x - MARGIN_MASK_PX) * thumbnail.downsample
    top = tissue.offset[1] + thumbnail.top + (y - MARGIN_MASK_PX) * thumbnail.downsample
    row_count, column_count = tissue_mask.shape
    window = scanned.get_window(
        left, top, column_count * thumbnail.downsample, row_count * thumbnail.downsample
    )
    microns_per_pixel = max(
        window.microns_per_pixel,
        MIN_MICRONS_PER_PIXEL,
        window.microns_per_pixel * max(window.width, window.height) / MAX_SIDE_PX,
    )
    image = window.resample(microns_per_pixel, RESAMPLING_BLOCK_PX)

    level_downsample = scanned.microns_per_pixel / slide.microns_per_pixel
    return ReportThumbnail(
        pixels=image.crop(0, 0, image.width, image.height),
        tissue_mask=tissue_mask,
        unusable_mask=np.pad(unusable_mask[box], MARGIN_MASK_PX),
        left=left * level_downsample,
        top=top * level_downsample,
        mask_pixel_size=thumbnail.downsample * level_downsample,
        microns_per_pixel=slide.microns_per_pixel,
        viewer_transform=slide.viewer_transform,
    )
