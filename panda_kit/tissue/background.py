"""Estimation of the colour of a slide's background, the bare glass."""

from dataclasses import dataclass

import cv2
import numpy as np

from panda_kit.slides.sparse_image import WHITE
from panda_kit.tissue.morphology import (
    count_pixels,
    dilate_mask,
    find_uniform_regions,
    mask_in_range,
)
from panda_kit.tissue.thumbnail import compute_pinkness

WHITE_RGB = (WHITE, WHITE, WHITE)
# Limits of a plausible background, in grey levels.
MIN_BACKGROUND_LEVEL = 140
MAX_GREEN_DEFICIT_LEVELS = 48
MAX_CHANNEL_RANGE_LEVELS = 70
MAX_LOCAL_RANGE_LEVELS = 5
MIN_TISSUE_PINKNESS_LEVELS = 11

MIN_BACKGROUND_PIXEL_COUNT = 100
MIN_BACKGROUND_FRACTION = 0.02  # of the scanned area
MAX_UNMASKED_WHITE_FRACTION = 0.03  # more pure white means that the scanner masked the background
MAX_SAMPLE_COUNT = 4096
DISCARDED_PERCENT = 70  # of the samples, the darkest first


@dataclass(frozen=True)
class TintLimit:
    """A background counts as white within these limits, which are in grey levels."""

    min_level: int
    max_channel_range: int

    def is_exceeded_by(self, colour: tuple[int, ...]) -> bool:
        """Return whether an RGB colour is too dark or too coloured to be left uncorrected."""
        return min(colour) < self.min_level or max(colour) - min(colour) > self.max_channel_range


UNMASKED_TINT_LIMIT = TintLimit(min_level=246, max_channel_range=4)
# PANDA's slides are white except for a rim of light grey around the tissue. Models were trained
# with that rim, so on such a slide only a stronger tint is corrected.
MASKED_TINT_LIMIT = TintLimit(min_level=228, max_channel_range=8)


@dataclass(frozen=True)
class Background:
    """The background's 8-bit RGB colour, and whether tiles need to be corrected for it."""

    colour: tuple[int, ...]
    is_tinted: bool

    def balance_white(self, pixels: np.ndarray) -> np.ndarray:
        """Return 8-bit RGB pixels as they would be on a white background."""
        gains = WHITE / np.array(self.colour)
        table = np.minimum(np.rint(np.arange(256)[:, None, None] * gains), WHITE)
        return cv2.LUT(pixels, table.astype(np.uint8))


def estimate_background(pixels: np.ndarray) -> Background:
    """Estimate the background from a thumbnail's pixels, ignoring pure white margins."""
    white = mask_in_range(pixels, WHITE_RGB, WHITE_RGB)
    uniform = find_uniform_regions(pixels, radius=2, max_range=MAX_LOCAL_RANGE_LEVELS)
    candidates = uniform & mask_in_range(pixels, (MIN_BACKGROUND_LEVEL,) * 3, WHITE_RGB)

    x, y, width, height = cv2.boundingRect(~white)
    scanned = np.s_[y : y + height, x : x + width]
    if width and count_pixels(white[scanned]) < MAX_UNMASKED_WHITE_FRACTION * width * height:
        min_count = max(MIN_BACKGROUND_PIXEL_COUNT, MIN_BACKGROUND_FRACTION * width * height)
        colour = _estimate_colour(pixels[scanned], candidates[scanned], min_count)
        return Background(colour, UNMASKED_TINT_LIMIT.is_exceeded_by(colour))

    pink = mask_in_range(compute_pinkness(pixels), (MIN_TISSUE_PINKNESS_LEVELS,), (WHITE,))
    rim = candidates & dilate_mask(pink & ~uniform, 3)
    candidates = rim if count_pixels(rim) else candidates & ~white
    colour = _estimate_colour(pixels, candidates, MIN_BACKGROUND_PIXEL_COUNT)
    return Background(colour, MASKED_TINT_LIMIT.is_exceeded_by(colour))


def _estimate_colour(pixels: np.ndarray, mask: np.ndarray, min_count: float) -> tuple[int, ...]:
    """Return the median of the brightest pixels in `mask`, or white if that is implausible."""
    colours = pixels.reshape(-1, 3)[np.flatnonzero(mask > 0)]
    if len(colours) < min_count:
        return WHITE_RGB
    samples = colours[:: len(colours) // MAX_SAMPLE_COUNT + 1]
    order = np.argsort(samples[:, 1], kind="stable")
    brightest = samples[order[len(samples) * DISCARDED_PERCENT // 100 :]]
    colour = np.sort(brightest, axis=0)[len(brightest) // 2]
    is_pink = colour.max() - colour[1] > MAX_GREEN_DEFICIT_LEVELS
    if is_pink or np.ptp(colour) > MAX_CHANNEL_RANGE_LEVELS:
        return WHITE_RGB
    return tuple(colour.tolist())
