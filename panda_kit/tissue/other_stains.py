"""Detection of images that are plainly not of an H&E slide."""

import cv2
import numpy as np

from panda_kit.tissue.morphology import (
    count_pixels,
    erode_mask,
    find_uniform_regions,
    select_seeded_components,
)
from panda_kit.tissue.stains import StainMasks

MIN_EVIDENCE_MM2 = 0.01
MAX_OTHER_TO_TISSUE_RATIO = 0.2  # with no more than this, the slide is H&E

# Tissue of any stain is textured, and a pen stroke is uniform.
MAX_UNIFORM_RANGE_LEVELS = 12
MAX_BLACK_INK_LEVEL = 40
MAX_GREY_RANGE_LEVELS = 3
MIN_TEXTURED_FRACTION = 0.3  # of a grey or brown interior
MIN_BROWN_TO_TISSUE_RATIO = 0.15
MIN_OTHER_STAIN_TO_TISSUE_RATIO = 5
MIN_OTHER_STAIN_TEXTURED_FRACTION = 0.4

# A pixel is typical of H&E if it is saturated and has few other colours around it.
NEIGHBOURHOOD_SIZE_PX = (9, 9)
MAX_TYPICAL_OTHER_RATIO = 0.15
MIN_TYPICAL_FRACTION = 0.4

DARK_FIELD_MIN_FILLED_FRACTION = 0.9
DARK_FIELD_MAX_UNLIT_LEVEL = 8
DARK_FIELD_MIN_COLOUR_RANGE_LEVELS = 24
DARK_FIELD_MIN_COLOURED_FRACTION = 0.2  # of the lit pixels
DARK_FIELD_MAX_MEDIAN_LEVEL = 30
DARK_FIELD_MIN_PALE_LEVEL = 110
DARK_FIELD_MAX_PALE_FRACTION = 0.1  # of the lit pixels


def detect_non_he_stain(pixels: np.ndarray, stains: StainMasks, pixel_area_mm2: float) -> str:
    """Return what a thumbnail shows instead of H&E, as a rejection reason, or an empty string."""
    tissue_count = count_pixels(stains.tissue)
    min_count = MIN_EVIDENCE_MM2 / pixel_area_mm2
    if not tissue_count and np.ptp(pixels, axis=2).max() <= MAX_GREY_RANGE_LEVELS:
        interior, textured = _find_textured_interior(pixels, stains.foreground, min_count)
        if count_pixels(textured) > max(min_count, MIN_TEXTURED_FRACTION * count_pixels(interior)):
            return "not H&E: a greyscale image"
    if count_pixels(stains.other) <= MAX_OTHER_TO_TISSUE_RATIO * tissue_count:
        return ""
    return _detect_dark_field(pixels, stains) or _detect_other_stain(pixels, stains, min_count)


def _detect_other_stain(pixels: np.ndarray, stains: StainMasks, min_count: float) -> str:
    tissue_count = count_pixels(stains.tissue)
    interior, textured = _find_textured_interior(pixels, stains.other, min_count)
    min_brown_count = max(
        min_count,
        MIN_BROWN_TO_TISSUE_RATIO * tissue_count,
        MIN_TEXTURED_FRACTION * count_pixels(interior & stains.brown),
    )
    if count_pixels(textured & stains.brown) > min_brown_count:
        return "not H&E: it is stained brown, as by immunohistochemistry"

    min_other_count = max(
        min_count,
        MIN_OTHER_STAIN_TO_TISSUE_RATIO * tissue_count,
        MIN_OTHER_STAIN_TEXTURED_FRACTION * count_pixels(interior),
    )
    is_mostly_other = count_pixels(textured) > min_other_count
    if tissue_count > min_count and (is_mostly_other or _has_mixed_colours(stains)):
        return "not H&E: it has another stain"
    return ""


def _find_textured_interior(
    pixels: np.ndarray, mask: np.ndarray, min_count: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask's interior and its textured part, without black ink, which thins to brown."""
    black = cv2.inRange(pixels, (0, 0, 0), (MAX_BLACK_INK_LEVEL,) * 3)
    interior = erode_mask(mask & ~select_seeded_components(mask, black, min_count), 2)
    uniform = find_uniform_regions(pixels, radius=1, max_range=MAX_UNIFORM_RANGE_LEVELS)
    return interior, interior & ~uniform


def _has_mixed_colours(stains: StainMasks) -> bool:
    """Other stains give some pink and purple too, but dull or among other colours."""
    stained = stains.stained & erode_mask(stains.foreground, 2)
    other_density = cv2.blur(stains.other, NEIGHBOURHOOD_SIZE_PX)
    stained_density = cv2.blur(stains.stained, NEIGHBOURHOOD_SIZE_PX)
    is_pure = other_density < MAX_TYPICAL_OTHER_RATIO * stained_density
    typical_count = int(np.count_nonzero((stains.saturated & stained)[is_pure]))
    return typical_count < MIN_TYPICAL_FRACTION * count_pixels(stained)


def _detect_dark_field(pixels: np.ndarray, stains: StainMasks) -> str:
    """Detect light on black. A slide in black padding has pale pixels, and these have none."""
    x, y, width, height = cv2.boundingRect(erode_mask(stains.tissue | stains.other, 1))
    field = np.s_[y : y + height, x : x + width]
    filled = stains.tissue | stains.other | stains.artefacts
    if not width or count_pixels(filled[field]) <= DARK_FIELD_MIN_FILLED_FRACTION * width * height:
        return ""

    max_level = pixels[field].max(axis=2)
    min_level = pixels[field].min(axis=2)
    lit_count = np.count_nonzero(max_level > DARK_FIELD_MAX_UNLIT_LEVEL)
    if max_level.any() and not lit_count:
        return "not a slide: nearly black throughout, as a label mask is"

    coloured_count = np.count_nonzero(max_level - min_level > DARK_FIELD_MIN_COLOUR_RANGE_LEVELS)
    pale_count = np.count_nonzero(min_level > DARK_FIELD_MIN_PALE_LEVEL)
    if (
        coloured_count > DARK_FIELD_MIN_COLOURED_FRACTION * lit_count
        and np.median(min_level) < DARK_FIELD_MAX_MEDIAN_LEVEL
        and pale_count < DARK_FIELD_MAX_PALE_FRACTION * lit_count
    ):
        return "not H&E: light on a dark field, as in fluorescence"
    return ""
