"""Recognition of serial sections: slices of one core that are mounted on the same slide.

Such sections have the same bulges and the same dark and pale stretches along their length, whatever
their rotation, bending or overall stain.
"""

import itertools

import cv2
import numpy as np

PROFILE_STEP_MM = 0.1
TREND_SIGMA_MM = 1.0  # slower variation, such as a taper, is common to unrelated cores
END_MARGIN_MM = 0.2  # every core narrows at its ends
MIN_PROFILE_MM = 1.5  # shorter profiles match by chance
MIN_OVERLAP_FRACTION = 0.75  # of the longer core
STRETCH_FACTORS = (0.94, 0.97, 1.0, 1.03, 1.06)
MIN_CORRELATION = 0.5
# Fisher's z of the correlation, times the square root of the overlap in millimetres.
MIN_SIGNIFICANCE = 1.6


def compute_profile(positions_mm: np.ndarray, densities: np.ndarray) -> np.ndarray:
    """Return a core's width and mean stain along its length, as an array of shape (steps, 2).

    Args:
        positions_mm: The position of each tissue pixel along the centre line.
        densities: The optical density of each tissue pixel.
    """
    steps = (positions_mm / PROFILE_STEP_MM).astype(np.intp)
    counts = np.bincount(steps)
    profile = np.column_stack([counts, np.bincount(steps, densities) / np.maximum(counts, 1)])
    margin = round(END_MARGIN_MM / PROFILE_STEP_MM)
    profile = profile[margin:-margin]
    if len(profile) * PROFILE_STEP_MM < MIN_PROFILE_MM:
        return profile[:0]
    sigma = TREND_SIGMA_MM / PROFILE_STEP_MM
    return profile - cv2.GaussianBlur(profile, (1, 0), sigmaX=0, sigmaY=sigma)


def group_serial_sections(profiles: list[np.ndarray]) -> list[int]:
    """Return for each core the lowest index among the sections of the same core."""
    groups = np.arange(len(profiles))
    indices = [index for index, profile in enumerate(profiles) if len(profile)]
    for first, second in itertools.combinations(indices, 2):
        if groups[first] != groups[second] and _is_same_core(profiles[first], profiles[second]):
            kept, merged = sorted([groups[first], groups[second]])
            groups[groups == merged] = kept
    return groups.tolist()


def _is_same_core(first: np.ndarray, second: np.ndarray) -> bool:
    shorter, longer = sorted([len(first), len(second)])
    min_overlap = MIN_OVERLAP_FRACTION * longer
    if shorter < min_overlap:
        return False
    for factor in STRETCH_FACTORS:
        stretched = cv2.resize(second, (second.shape[1], round(len(second) * factor)))
        for oriented in stretched, stretched[::-1]:
            correlations, overlaps = _correlate_profiles(first, oriented)
            needed = np.tanh(MIN_SIGNIFICANCE / np.sqrt(overlaps * PROFILE_STEP_MM))
            is_match = correlations >= np.maximum(needed, MIN_CORRELATION)
            if (is_match & (overlaps >= min_overlap)).any():
                return True
    return False


def _correlate_profiles(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean correlation of the two columns, and the overlap in steps, at every shift."""
    first_ones = np.ones(len(first))
    second_ones = np.ones(len(second))
    correlations = []
    for first_values, second_values in zip(first.T, second.T, strict=True):
        products = np.correlate(first_values, second_values, "full")
        first_energy = np.correlate(first_values**2, second_ones, "full")
        second_energy = np.correlate(first_ones, second_values**2, "full")
        correlations.append(products / np.sqrt(first_energy * second_energy + 1e-12))
    return np.mean(correlations, axis=0), np.correlate(first_ones, second_ones, "full")
