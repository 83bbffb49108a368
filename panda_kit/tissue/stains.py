"""Classification of a thumbnail's pixels by colour: H&E tissue, artefacts and background.

A density is an optical density (natural logarithm) above the background's, and a transmittance is
the fraction of the background's light that passes. Both stains absorb green most. Among pens only
red does, and it absorbs nearly as much blue.
"""

from dataclasses import dataclass

import numpy as np

from panda_kit.slides.sparse_image import WHITE
from panda_kit.tissue.morphology import (
    count_pixels,
    dilate_mask,
    find_uniform_regions,
    mask_in_range,
    remove_thin_structures,
    select_seeded_components,
)

OPTICAL_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)  # by grey level
BACKGROUND_TOLERANCE_LEVELS = 7

MIN_STROKE_MM2 = 0.025  # dust, blood and marking dye at a core's edge are smaller or thinner
MIN_BLACK_STROKE_MM2 = 0.008
MIN_INK_TRACE_MM2 = 0.003
MIN_FRAGMENT_MM2 = 0.002
MIN_TINTED_REGION_MM2 = 0.1

# The stain margin is the green density less the larger of the red and blue densities.
MIN_STAIN_MARGIN_DENSITY = 0.015
MIN_STAIN_MARGIN_FRACTION = 0.05  # of the green density
MIN_SATURATED_MARGIN_FRACTION = 0.2
MAX_PALE_DENSITY = 0.35
MIN_SHADED_DENSITY = 0.11
MAX_NEUTRAL_DENSITY_RANGE = 0.08
MAX_TINTED_RANGE_LEVELS = 3

# Ratios are to the green density.
VIOLET_INK_MIN_DENSITY = 0.6
VIOLET_INK_MIN_RED_RATIO = 0.75
HAEMATOXYLIN_MAX_RED_RATIO = 1.05
HAEMATOXYLIN_MIN_BLUE_RATIO = 0.25
HAEMATOXYLIN_MAX_BLUE_RATIO = 0.75
BROWN_MIN_BLUE_OVER_GREEN_DENSITY = 0.03
BROWN_MIN_BLUE_OVER_RED_DENSITY = 0.1

# Black ink, by the density of its least absorbed channel.
BLACK_LIKELY_DENSITY = 0.95
BLACK_CORE_DENSITY = 1.4  # darker than a cluster of nuclei
BLACK_CERTAIN_DENSITY = 1.6
BLACK_MIN_CORE_PIXEL_COUNT = 2
# Blue ink, by the excess of blue transmittance over red and green.
BLUE_LIKELY_TRANSMITTANCE = 0.22
BLUE_CERTAIN_TRANSMITTANCE = 0.3
# Red ink. Redness is the excess of red transmittance over green. Hue 0 is red and 1 is magenta.
RED_MIN_HUE = -0.25
RED_CERTAIN_REDNESS_BY_MAX_HUE = {0.13: 0.25, 0.22: 0.45, 0.33: 0.62}
RED_LIKELY_REDNESS = 0.05
RED_LIKELY_HUE_FRACTION = 0.58  # of the hue of the slide's eosin
RED_LIKELY_HUE_LIMITS = (0.22, 0.42)
EOSIN_SAMPLE_STRIDE = 16

# Widths, in thumbnail pixels, over which an artefact fades out on tissue and on background.
TISSUE_MARGIN_PX = 2
BACKGROUND_MARGIN_PX = 4
FRINGE_PX = 3


@dataclass(frozen=True)
class StainMasks:
    """Masks of 0 and 255 with the thumbnail's shape.

    Attributes:
        tissue: Haematoxylin and eosin.
        artefacts: Pen, padding, tinted regions and coverslip edges, with their blurred rims.
        foreground: Everything that is not clear background.
        stained: Everything that could be H&E, before rims and specks are removed.
        saturated: The part of `stained` that is clearly pink or purple.
        other: Everything that is neither background nor H&E, however small.
        brown: The colour of an immunostain.
    """

    tissue: np.ndarray
    artefacts: np.ndarray
    foreground: np.ndarray
    stained: np.ndarray
    saturated: np.ndarray
    other: np.ndarray
    brown: np.ndarray


class _ForegroundPixels:
    """The n pixels that are not clear background, with their RGB densities of shape (3, n)."""

    def __init__(
        self, pixels: np.ndarray, background_colour: tuple[int, ...], pixel_area_mm2: float
    ) -> None:
        darkest_background = tuple(
            level - BACKGROUND_TOLERANCE_LEVELS for level in background_colour
        )
        self.mask = ~mask_in_range(pixels, darkest_background, (WHITE,) * 3)
        self.pixel_area_mm2 = pixel_area_mm2
        self._indices = np.flatnonzero(self.mask > 0)
        levels = np.ascontiguousarray(pixels.reshape(-1, 3).take(self._indices, axis=0).T)
        self.density = OPTICAL_DENSITY.take(levels) - OPTICAL_DENSITY[list(background_colour), None]

    def build_mask(self, is_selected: np.ndarray) -> np.ndarray:
        """Turn n booleans into a mask with the thumbnail's shape."""
        mask = np.zeros_like(self.mask)
        mask.ravel()[self._indices[is_selected]] = 255
        return mask

    def remove_small_components(self, mask: np.ndarray, min_area_mm2: float) -> np.ndarray:
        return select_seeded_components(mask, mask, min_area_mm2 / self.pixel_area_mm2)

    def find_ink(
        self, is_likely: np.ndarray, is_certain: np.ndarray, min_stroke_mm2: float
    ) -> np.ndarray:
        """Once a slide has one certain stroke, its smaller and fainter traces count too."""
        if np.count_nonzero(is_certain) * self.pixel_area_mm2 >= min_stroke_mm2:
            strokes = self.remove_small_components(self.build_mask(is_certain), min_stroke_mm2)
            if count_pixels(strokes):
                traces = self.build_mask(is_likely | is_certain)
                return self.remove_small_components(traces, MIN_INK_TRACE_MM2)
        return np.zeros_like(self.mask)


def classify_pixels(
    pixels: np.ndarray, background_colour: tuple[int, ...], pixel_area_mm2: float
) -> StainMasks:
    """Classify a thumbnail's 8-bit RGB pixels, each of which covers `pixel_area_mm2`."""
    foreground = _ForegroundPixels(pixels, background_colour, pixel_area_mm2)
    red, green, blue = foreground.density
    max_density = foreground.density.max(axis=0)
    density_range = max_density - foreground.density.min(axis=0)
    margin = green - np.maximum(red, blue)

    is_violet_ink = (
        (green > VIOLET_INK_MIN_DENSITY)
        & (red > VIOLET_INK_MIN_RED_RATIO * green)
        & (blue < HAEMATOXYLIN_MIN_BLUE_RATIO * green)
    )
    min_margin = np.maximum(MIN_STAIN_MARGIN_DENSITY, MIN_STAIN_MARGIN_FRACTION * green)
    is_stained = (margin > min_margin) & ~is_violet_ink
    is_visible = (max_density > MAX_PALE_DENSITY) | (density_range > MAX_NEUTRAL_DENSITY_RANGE)
    is_other = ~is_stained & is_visible
    is_shaded = max_density > MIN_SHADED_DENSITY
    could_be_tint = np.where(is_stained, max_density < MAX_PALE_DENSITY, is_shaded)

    artefacts = _find_stain_coloured_inks(foreground, is_stained)
    tinted_regions = _find_tinted_regions(foreground, pixels, could_be_tint)
    stained = foreground.build_mask(is_stained) & ~artefacts & ~tinted_regions
    other = foreground.build_mask(is_other)
    artefacts |= _find_other_artefacts(foreground, is_other, stained, artefacts)
    tissue, artefacts = _add_artefact_margins(foreground, stained, artefacts, tinted_regions)
    if count_pixels(tinted_regions):
        shaded_regions = tinted_regions & foreground.build_mask(is_shaded)
        artefacts |= dilate_mask(shaded_regions, TISSUE_MARGIN_PX) & ~dilate_mask(tissue, 1)

    is_brown = (blue > green + BROWN_MIN_BLUE_OVER_GREEN_DENSITY) & (
        blue > red + BROWN_MIN_BLUE_OVER_RED_DENSITY
    )
    return StainMasks(
        tissue=tissue,
        artefacts=artefacts,
        foreground=foreground.mask,
        stained=stained,
        saturated=foreground.build_mask(margin > MIN_SATURATED_MARGIN_FRACTION * green) & stained,
        other=other,
        brown=foreground.build_mask(is_brown),
    )


def _find_stain_coloured_inks(foreground: _ForegroundPixels, is_stained: np.ndarray) -> np.ndarray:
    """Find black, blue and red ink, whose hues could pass for tissue, by their intensity."""
    min_density = foreground.density.min(axis=0)
    inks = foreground.find_ink(
        is_likely=min_density > BLACK_LIKELY_DENSITY,
        is_certain=min_density > BLACK_CERTAIN_DENSITY,
        min_stroke_mm2=MIN_BLACK_STROKE_MM2,
    )
    if count_pixels(inks):
        darkest = inks & foreground.build_mask(min_density > BLACK_CORE_DENSITY)
        inks = select_seeded_components(inks, darkest, BLACK_MIN_CORE_PIXEL_COUNT)

    transmittance = np.exp(-foreground.density)
    red, green, blue = transmittance
    blueness = blue - np.maximum(red, green)
    inks |= foreground.find_ink(
        is_likely=blueness > BLUE_LIKELY_TRANSMITTANCE,
        is_certain=blueness > BLUE_CERTAIN_TRANSMITTANCE,
        min_stroke_mm2=MIN_STROKE_MM2,
    )
    is_likely_red, is_certainly_red = _classify_red_ink(transmittance, is_stained)
    return inks | foreground.find_ink(is_likely_red, is_certainly_red, MIN_STROKE_MM2)


def _classify_red_ink(
    transmittance: np.ndarray, is_stained: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return what is redder than this slide's eosin, and what is redder than any eosin."""
    red, green, blue = transmittance
    redness = red - green
    hue = (blue - green) / np.maximum(redness, 0.01)
    min_redness = np.select(
        [hue < max_hue for max_hue in RED_CERTAIN_REDNESS_BY_MAX_HUE],
        list(RED_CERTAIN_REDNESS_BY_MAX_HUE.values()),
        default=np.inf,
    )
    is_certain = (hue >= RED_MIN_HUE) & (redness > min_redness)

    eosin_hues = hue[is_stained & ~is_certain][::EOSIN_SAMPLE_STRIDE]
    eosin_hue = np.median(eosin_hues) if len(eosin_hues) else 0
    max_hue = np.clip(RED_LIKELY_HUE_FRACTION * eosin_hue, *RED_LIKELY_HUE_LIMITS)
    is_likely = (hue > RED_MIN_HUE) & (hue < max_hue) & (redness > RED_LIKELY_REDNESS)
    return is_likely, is_certain


def _find_tinted_regions(
    foreground: _ForegroundPixels, pixels: np.ndarray, could_be_tint: np.ndarray
) -> np.ndarray:
    """Find background of another tint than the rest, which is too uniform to be tissue."""
    uniform = find_uniform_regions(pixels, radius=2, max_range=MAX_TINTED_RANGE_LEVELS)
    candidates = uniform & foreground.build_mask(could_be_tint)
    regions = foreground.remove_small_components(candidates, MIN_TINTED_REGION_MM2)
    return dilate_mask(regions, 2) if count_pixels(regions) else regions


def _find_other_artefacts(
    foreground: _ForegroundPixels, is_other: np.ndarray, stained: np.ndarray, inks: np.ndarray
) -> np.ndarray:
    """Find artefacts whose colour is neither stain's. Traces count only on a marked slide."""
    other = foreground.build_mask(is_other)
    if count_pixels(other) * foreground.pixel_area_mm2 < MIN_INK_TRACE_MM2:
        return np.zeros_like(other)

    red, green, blue = foreground.density
    is_haematoxylin = (
        (red < HAEMATOXYLIN_MAX_RED_RATIO * green)
        & (blue > HAEMATOXYLIN_MIN_BLUE_RATIO * green)
        & (blue < HAEMATOXYLIN_MAX_BLUE_RATIO * green)
    )
    seeds = foreground.build_mask(is_other & ~is_haematoxylin)
    near_tissue = dilate_mask(remove_thin_structures(stained), TISSUE_MARGIN_PX)
    seeds &= remove_thin_structures(seeds) | ~near_tissue

    if not count_pixels(inks):
        strokes = select_seeded_components(other, seeds, MIN_STROKE_MM2 / foreground.pixel_area_mm2)
        if not count_pixels(strokes):
            return strokes
    return select_seeded_components(other, seeds, MIN_INK_TRACE_MM2 / foreground.pixel_area_mm2)


def _add_artefact_margins(
    foreground: _ForegroundPixels,
    stained: np.ndarray,
    artefacts: np.ndarray,
    tinted_regions: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the final tissue and artefact masks. An artefact's blurred rim can have any colour."""
    if not count_pixels(artefacts) and not count_pixels(tinted_regions):
        return foreground.remove_small_components(stained, MIN_FRAGMENT_MM2), artefacts
    artefacts = dilate_mask(artefacts, TISSUE_MARGIN_PX)
    fringe = dilate_mask(artefacts | tinted_regions, FRINGE_PX)
    tissue = stained & ~artefacts
    tissue &= remove_thin_structures(tissue) | ~fringe
    tissue = foreground.remove_small_components(tissue, MIN_FRAGMENT_MM2)
    rim = dilate_mask(artefacts, BACKGROUND_MARGIN_PX) & ~dilate_mask(tissue, TISSUE_MARGIN_PX)
    return tissue, artefacts | rim
