"""The checks that mark regions of a slide as unusable.

Each statistic of `window_features` is averaged over a neighbourhood of 310 µm and thresholded with
hysteresis. A region is unusable if it is past the `seed` threshold, and it extends over adjoining
tissue that is past the milder `spread` threshold. A uniform defect is therefore flagged everywhere
or nowhere, and not in random spots.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from panda_kit.quality.result import Quality, QualityFlag
from panda_kit.quality.window_features import EPSILON, WindowFeatures
from panda_kit.quality.window_grid import Neighbourhoods, WindowGrid
from panda_kit.slides import SparseImage
from panda_kit.tissue.morphology import (
    count_pixels,
    dilate_mask,
    erode_mask,
    fill_holes,
    find_nearest_indices,
    find_uniform_regions,
    mask_in_range,
    select_seeded_components,
)
from panda_kit.tissue.segmentation import Tissue
from panda_kit.tissue.thumbnail import compute_pinkness


class CheckResult(NamedTuple):
    """For each measured window, whether it is past each of a check's thresholds."""

    is_severe: np.ndarray
    is_seed: np.ndarray
    is_suspect: np.ndarray
    is_marginal: np.ndarray

    def restrict_seeds(self, condition: np.ndarray) -> "CheckResult":
        """Return the result with seeds only where `condition` holds."""
        return self._replace(is_seed=self.is_seed & condition)


class Threshold(NamedTuple):
    """Hysteresis thresholds, from the worst value to the mildest.

    Attributes:
        seed: Starts an unusable region.
        spread: Extends one.
        marginal: Replaces `spread` if much of the slide fails narrowly. Tissue that passes
            narrowly on such a slide has the same defect.
    """

    seed: float
    spread: float
    marginal: float

    def check_values(self, values: np.ndarray) -> CheckResult:
        """Compare one value for each window with the thresholds."""
        is_past = np.less if self.seed < self.spread else np.greater
        severe = 2 * self.seed - self.spread
        return CheckResult(*(is_past(values, threshold) for threshold in (severe, *self)))


# Differences of log2 power.
DIRECTIONAL_SHARPNESS = Threshold(seed=-3.7, spread=-2.8, marginal=-1.9)
FINEST_SHARPNESS = Threshold(seed=-6.3, spread=-5.4, marginal=-4.2)
# log2 power, in squared grey levels. Sensor noise can hide blur from the two differences above.
DETAIL_POWER = Threshold(seed=3.5, spread=4.5, marginal=5.5)
STRUCTURE_POWER = Threshold(seed=-1.0, spread=1.0, marginal=1.0)
# Optical densities of green.
PEAK_DENSITY = Threshold(seed=0.65, spread=0.85, marginal=1.05)
MEAN_DENSITY = Threshold(seed=2.4, spread=2.0, marginal=1.8)
MIN_DENSITY_FOR_HUE = 0.15
# Ratios of red or blue density to green density.
SMALLER_DENSITY_RATIO = Threshold(seed=0.08, spread=0.14, marginal=0.17)  # magenta, violet
GREY_DENSITY_RATIO = Threshold(seed=0.86, spread=0.8, marginal=0.76)
# From the slopes of red and blue density on green density. Nuclei make dark structures bluer than
# the rest: less so if red and blue are swapped, and redder in blood.
DARK_STRUCTURE_BLUENESS = Threshold(seed=-0.13, spread=-0.04, marginal=0.0)
DARK_STRUCTURE_REDNESS = Threshold(seed=0.56, spread=0.48, marginal=0.42)
# Red cells are a third colour, so noise must show at the finest frequencies too.
COLOUR_NOISE_LEVELS = Threshold(seed=9.0, spread=7.5, marginal=6.0)
MIN_NOISE_FINEST_SHARPNESS = -1.3
FLAT_CHROMA_FRACTION = Threshold(seed=0.27, spread=0.13, marginal=0.07)
# A random texture has no distinct dark spots, and the same power everywhere. Dense tumour can have
# either property, so both are required.
SKEWNESS = Threshold(seed=0.6, spread=0.7, marginal=0.8)
MAX_RANDOM_POWER_DEVIATION = 0.43  # standard deviation of log2 power
RANDOMNESS_RADIUS = 4  # windows
MIN_RANDOMNESS_WINDOW_COUNT = 20

MIN_WINDOW_COVERAGE = 0.4  # the fraction of a window that must be tissue for it to be measured
MAX_BACKGROUND_DENSITY = 0.2
MAX_BACKGROUND_POWER = 1.0  # log2 coarse power in the smoothest direction, so along any edge
NEIGHBOURHOOD_RADIUS = 2  # windows
MIN_SEED_WINDOW_COUNT = 3
MIN_WIDESPREAD_FRACTION = 0.2  # of the measured windows
MIN_FLAGGED_FRACTION = 0.02  # of the tissue; smaller defects occur on clean slides

# Foreground that segmentation excluded is tissue after all if it has the texture of tissue.
MIN_EXCLUDED_WINDOW_COUNT = 9  # in one neighbourhood, which a line or a speck does not reach
MAX_BACKGROUND_RANGE_LEVELS = 1
MIN_FADED_PINKNESS_LEVELS = 2
MIN_DISCOLOURED_POWER = 3.5  # log2 fine power in every direction; an edge has it in only one
MIN_FADED_POWER = 0.5  # log2 power; sensor noise of three grey levels has less
MAX_TISSUE_FINEST_SHARPNESS = 0.7  # white noise has 1.7
# Ratios of the larger of red and blue density to green density. Grey background has about 1.
MAX_FADED_DENSITY_RATIO = 0.82
MIN_DISCOLOURED_DENSITY_RATIO = 1.1


class PixelSizeLimit(NamedTuple):
    """Slide medians beyond both of these values show nuclei of about one pixel."""

    min_finest_sharpness: float
    max_peak_width: float


# Very sharp scans come close to a wrong pixel size, so the tissue's shape decides which applies.
NARROW_TISSUE_LIMIT = PixelSizeLimit(min_finest_sharpness=-1.8, max_peak_width=0.43)
ANY_TISSUE_LIMIT = PixelSizeLimit(min_finest_sharpness=-0.15, max_peak_width=0.31)
MIN_PIXEL_SIZE_WINDOW_COUNT = 25
MAX_NARROW_WIDTH_MM = 0.25  # needle cores are 0.4 to 1 mm wide
MIN_NARROW_EXTENT_MM = 0.4
MIN_NARROW_ASPECT_RATIO = 2.5
WIDTH_PERCENTILE = 90
MAX_LUMEN_MM2 = 0.25

_FLAGS = tuple(QualityFlag)  # label 0 is usable, and label n is `_FLAGS[n - 1]`


def assess_quality(
    scanned: SparseImage, tissue: Tissue, level0_microns_per_pixel: float
) -> Quality:
    """Find the unusable regions of a slide.

    Args:
        scanned: The image as read, at `QUALITY_MICRONS_PER_PIXEL` or finer.
        tissue: Its segmentation, which must contain some tissue.
        level0_microns_per_pixel: The pixel size of the slide's level 0.
    """
    if tissue.non_he_reason:
        all_tissue = tissue.build_slide_mask(tissue.mask > 0, level0_microns_per_pixel)
        return Quality(0.0, (QualityFlag.ABNORMAL_COLOUR,), all_tissue)

    excluded = _find_excluded_foreground(tissue)
    grid = WindowGrid(scanned, tissue, tissue.mask | excluded)
    coverage = grid.compute_coverage(tissue.mask)
    is_measured = coverage >= min(MIN_WINDOW_COVERAGE, coverage.max() / 2)
    is_excluded = (coverage + grid.compute_coverage(excluded) >= MIN_WINDOW_COVERAGE) & ~is_measured

    window_labels = _label_tissue_windows(grid, is_measured, tissue)
    excluded_labels = _label_excluded_windows(grid, is_excluded)
    labels = grid.upsample_values(np.where(excluded_labels > 0, excluded_labels, window_labels))
    is_tissue = tissue.mask[grid.box] > 0
    is_tissue |= grid.upsample_values(excluded_labels > 0) & (excluded[grid.box] > 0)

    fractions = np.bincount(labels[is_tissue], minlength=len(_FLAGS) + 1) / is_tissue.sum()
    flagged_labels = [
        label
        for label in np.argsort(-fractions, kind="stable").tolist()
        if label > 0 and fractions[label] >= MIN_FLAGGED_FRACTION
    ]
    unusable = np.zeros(tissue.mask.shape, bool)
    if flagged_labels:
        # Lumens and the blurred edge belong to the region, although they are not tissue.
        near_tissue = dilate_mask(is_tissue.view(np.uint8), 2) > 0
        unusable[grid.box] = np.isin(labels, flagged_labels) & near_tissue
    return Quality(
        usable_tissue_fraction=1 - float(unusable[grid.box][is_tissue].mean()),
        flags=tuple(_FLAGS[label - 1] for label in flagged_labels),
        unusable=tissue.build_slide_mask(unusable, level0_microns_per_pixel),
    )


def _get_label(flag: QualityFlag) -> int:
    return _FLAGS.index(flag) + 1


def _label_tissue_windows(grid: WindowGrid, is_measured: np.ndarray, tissue: Tissue) -> np.ndarray:
    """Return each window's label. A window that was not measured takes a neighbour's."""
    features, is_measured = _drop_background_windows(grid.measure_windows(is_measured), is_measured)
    labels = np.zeros(grid.shape, np.uint8)
    for flag, result in _iter_checks(features, is_measured):
        if not result.is_seed.any():
            continue
        is_unusable = _grow_regions(result.is_seed, result.is_suspect, is_measured)
        fails_narrowly = is_unusable[is_measured] & ~result.is_severe & (labels[is_measured] == 0)
        if fails_narrowly.mean() >= MIN_WIDESPREAD_FRACTION:
            is_unusable = _grow_regions(result.is_seed, result.is_marginal, is_measured)
        labels[is_unusable & (labels == 0)] = _get_label(flag)

    is_mostly_usable = np.mean(labels[is_measured] == 0) > 0.5
    if is_mostly_usable and _has_wrong_pixel_size(features, tissue):
        return np.full(grid.shape, _get_label(QualityFlag.PIXEL_SIZE), np.uint8)
    if not labels.any():
        return labels
    return labels[is_measured][find_nearest_indices(is_measured)]


def _drop_background_windows(
    features: WindowFeatures, is_measured: np.ndarray
) -> tuple[WindowFeatures, np.ndarray]:
    """Drop pale windows without structure, unless there is nothing else.

    Secretion, and a pinkish background in a small image, are segmented as tissue. They are no sign
    of blur or fading, since faded tissue keeps its structure and blurred tissue its density.
    """
    is_pale = features.density[:, 1] < MAX_BACKGROUND_DENSITY
    is_kept = ~is_pale | (features.coarse_power.min(axis=1) > MAX_BACKGROUND_POWER)
    if not is_kept.any():
        return features, is_measured
    is_tissue = is_measured.copy()
    is_tissue[is_measured] = is_kept
    return WindowFeatures(*(values[is_kept] for values in features)), is_tissue


def _grow_regions(
    is_seed: np.ndarray, is_candidate: np.ndarray, is_measured: np.ndarray
) -> np.ndarray:
    """Return, on the window grid, the candidates that are connected to enough seeds."""
    seeds = np.zeros(is_measured.shape, np.uint8)
    seeds[is_measured] = is_seed
    candidates = np.zeros_like(seeds)
    candidates[is_measured] = is_candidate
    connected = dilate_mask(candidates, 1)  # across lumens and tears
    regions = select_seeded_components(connected, seeds, min(MIN_SEED_WINDOW_COUNT, len(is_seed)))
    return (regions > 0) & (candidates > 0)


def _iter_checks(
    features: WindowFeatures, is_measured: np.ndarray
) -> Iterator[tuple[QualityFlag, CheckResult]]:
    """Yield each check's flag and result.

    One defect can fail several checks: blur also lowers the peak density, for example. The first
    check that fails names the defect, so the order matters.
    """
    means = Neighbourhoods(is_measured, NEIGHBOURHOOD_RADIUS).average_features(features)
    red, green, blue = means.density.T
    has_hue = green > MIN_DENSITY_FOR_HUE
    green = np.maximum(green, EPSILON)
    smaller_ratio = np.minimum(red, blue) / green
    redness = means.blue_slope - means.red_slope
    blueness = (blue - red) / green - redness

    for result in (
        SMALLER_DENSITY_RATIO.check_values(smaller_ratio),
        GREY_DENSITY_RATIO.check_values(smaller_ratio),
        MEAN_DENSITY.check_values(green),
    ):
        yield QualityFlag.ABNORMAL_COLOUR, result.restrict_seeds(has_hue)
    flatness = STRUCTURE_POWER.check_values(means.coarse_power.mean(axis=1))
    yield QualityFlag.NOT_HISTOLOGY, flatness.restrict_seeds(has_hue)

    yield QualityFlag.BLUR, DIRECTIONAL_SHARPNESS.check_values(means.directional_sharpness)
    yield QualityFlag.BLUR, FINEST_SHARPNESS.check_values(means.finest_sharpness)
    yield QualityFlag.FADED_STAIN, PEAK_DENSITY.check_values(means.peak_density)
    yield QualityFlag.BLUR, DETAIL_POWER.check_values(means.middle_power)

    yield QualityFlag.NOT_HISTOLOGY, _check_randomness(features, is_measured)
    yield QualityFlag.NOT_HISTOLOGY, DARK_STRUCTURE_REDNESS.check_values(redness)
    is_grainy = means.finest_sharpness > MIN_NOISE_FINEST_SHARPNESS
    noise = COLOUR_NOISE_LEVELS.check_values(means.colour_noise)
    yield QualityFlag.NOISE, noise.restrict_seeds(is_grainy)
    yield QualityFlag.COMPRESSION, FLAT_CHROMA_FRACTION.check_values(means.flat_chroma)
    yield QualityFlag.ABNORMAL_COLOUR, DARK_STRUCTURE_BLUENESS.check_values(blueness)


def _check_randomness(features: WindowFeatures, is_measured: np.ndarray) -> CheckResult:
    neighbourhoods = Neighbourhoods(is_measured, RANDOMNESS_RADIUS)
    power = features.middle_power
    moments = neighbourhoods.average_values(np.column_stack([features.skewness, power, power**2]))
    skewness, mean_power, mean_squared_power = moments.T
    is_stationary = mean_squared_power - mean_power**2 < MAX_RANDOM_POWER_DEVIATION**2
    has_evidence = neighbourhoods.counts >= MIN_RANDOMNESS_WINDOW_COUNT
    return SKEWNESS.check_values(skewness).restrict_seeds(is_stationary & has_evidence)


def _find_excluded_foreground(tissue: Tissue) -> np.ndarray:
    """Return the mask of what is visible or faintly pink, and is neither tissue nor uniform."""
    pixels = tissue.thumbnail.pixels
    pink = mask_in_range(compute_pinkness(pixels), (MIN_FADED_PINKNESS_LEVELS,), (255,))
    if tissue.background.is_tinted:  # its own tint or noise could pass for faded tissue
        pink &= dilate_mask(tissue.foreground_mask, 2)
    uniform = find_uniform_regions(pixels, 1, MAX_BACKGROUND_RANGE_LEVELS)
    return (tissue.foreground_mask | pink) & ~tissue.mask & ~uniform


def _label_excluded_windows(grid: WindowGrid, is_excluded: np.ndarray) -> np.ndarray:
    """Label tissue that is too faded or too discoloured to have been segmented.

    Without this check, a benign result could come from the small part that was segmented. Pen lies
    on the coverslip, out of the focal plane, so it has sharp texture only where it covers tissue.
    """
    labels = np.zeros(grid.shape, np.uint8)
    if np.count_nonzero(is_excluded) < MIN_EXCLUDED_WINDOW_COUNT:
        return labels
    neighbourhoods = Neighbourhoods(is_excluded, NEIGHBOURHOOD_RADIUS)
    means = neighbourhoods.average_features(grid.measure_windows(is_excluded))
    red, green, blue = means.density.T
    is_textured = (
        (neighbourhoods.counts >= MIN_EXCLUDED_WINDOW_COUNT)
        & (means.directional_sharpness > DIRECTIONAL_SHARPNESS.spread)
        & (means.finest_sharpness < MAX_TISSUE_FINEST_SHARPNESS)
    )
    is_faded = (
        (means.middle_power > MIN_FADED_POWER)
        & (means.skewness > SKEWNESS.spread)
        & (means.peak_density < PEAK_DENSITY.seed)
        & (np.maximum(red, blue) < MAX_FADED_DENSITY_RATIO * green)
    )
    is_discoloured = (means.fine_power.min(axis=1) > MIN_DISCOLOURED_POWER) & (
        np.maximum(red, blue) > MIN_DISCOLOURED_DENSITY_RATIO * green
    )
    labels[is_excluded] = np.select(
        [is_textured & is_faded, is_textured & is_discoloured],
        [_get_label(QualityFlag.FADED_STAIN), _get_label(QualityFlag.ABNORMAL_COLOUR)],
    )
    return labels


def _has_wrong_pixel_size(features: WindowFeatures, tissue: Tissue) -> bool:
    """Return whether the stated pixel size is far too small. Too large a one shows as blur."""
    finest_sharpness = np.median(features.finest_sharpness)
    peak_width = np.median(features.peak_width)

    def is_beyond(limit: PixelSizeLimit) -> bool:
        return bool(
            finest_sharpness > limit.min_finest_sharpness and peak_width < limit.max_peak_width
        )

    if len(features.peak_width) >= MIN_PIXEL_SIZE_WINDOW_COUNT and is_beyond(ANY_TISSUE_LIMIT):
        return True
    return is_beyond(NARROW_TISSUE_LIMIT) and _is_narrower_than_core(tissue)


def _is_narrower_than_core(tissue: Tissue) -> bool:
    """Return whether the tissue is elongated, and much narrower than a needle core."""
    pixel_mm = tissue.mask_pixel_mm
    solid = fill_holes(erode_mask(dilate_mask(tissue.mask, 1), 1), MAX_LUMEN_MM2 / pixel_mm**2)
    depths_px = cv2.distanceTransform(solid, cv2.DIST_L2, 3)[solid > 0]
    width_mm = 2 * np.percentile(depths_px, WIDTH_PERCENTILE) * pixel_mm
    extent_mm = max(cv2.boundingRect(solid)[2:]) * pixel_mm
    aspect_ratio = count_pixels(solid) * pixel_mm**2 / width_mm**2
    return bool(
        width_mm < MAX_NARROW_WIDTH_MM
        and extent_mm >= MIN_NARROW_EXTENT_MM
        and aspect_ratio >= MIN_NARROW_ASPECT_RATIO
    )
