"""Conversions between an ISUP grade and the amounts of Gleason patterns 3, 4 and 5.

Pattern amounts are arrays of shape (3,), in that order.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from panda_kit.isup import convert_gleason_to_grade

CANCER_PATTERNS = np.array([3, 4, 5])
# The ISUP convention ignores a lower pattern below this fraction of the tumour. A reported
# secondary pattern has at least this fraction.
MIN_SECONDARY_FRACTION = 0.05
# The primary pattern leads by this fraction, so that it still leads in whole percentages.
MIN_PRIMARY_LEAD = 0.02


class GleasonEstimate(NamedTuple):
    """A Gleason score such as "3+4", and percentages of the tumour that agree with it."""

    gleason_score: str
    pattern4_percent: int
    pattern5_percent: int


def convert_patterns_to_grade(pattern_amounts: np.ndarray) -> int:
    """Return the grade of a needle biopsy: the commonest pattern plus the worst other one.

    Args:
        pattern_amounts: Areas or lengths in any unit, with a positive sum. A tie for the
            commonest pattern goes to the higher one.
    """
    fractions = dict(zip(CANCER_PATTERNS.tolist(), _normalise_sum(pattern_amounts), strict=True))
    primary = max(fractions, key=lambda pattern: (fractions[pattern], pattern))
    secondary_candidates = [
        pattern
        for pattern, fraction in fractions.items()
        if (pattern > primary and fraction > 0)
        or (pattern < primary and fraction >= MIN_SECONDARY_FRACTION)
    ]
    return convert_gleason_to_grade(primary, max(secondary_candidates, default=primary))


def estimate_gleason(isup_grade: int, pattern_amounts: np.ndarray) -> GleasonEstimate:
    """Return the Gleason score of `isup_grade` that needs the smallest change to the amounts.

    Args:
        isup_grade: From 1 to 5.
        pattern_amounts: Areas in any unit, with a positive sum.
    """
    fractions = _normalise_sum(pattern_amounts)
    candidates = {
        f"{primary}+{secondary}": _constrain_fractions(fractions, primary, secondary)
        for primary, secondary in product(CANCER_PATTERNS.tolist(), repeat=2)
        if convert_gleason_to_grade(primary, secondary) == isup_grade
    }
    gleason_score = min(candidates, key=lambda name: np.square(candidates[name] - fractions).sum())
    # Rounding the cumulative sums keeps the three percentages' total at exactly 100.
    percents = np.diff(np.rint(100 * candidates[gleason_score].cumsum()))
    return GleasonEstimate(gleason_score, int(percents[0]), int(percents[1]))


def _constrain_fractions(fractions: np.ndarray, primary: int, secondary: int) -> np.ndarray:
    """Adjust pattern fractions until they give the Gleason score `primary`+`secondary`."""
    is_primary = np.equal(CANCER_PATTERNS, primary)
    is_secondary = np.equal(CANCER_PATTERNS, secondary)
    if primary == secondary:
        return is_primary.astype(float)

    # A third pattern can be present only if it is lower than the secondary one.
    is_allowed = is_primary | (secondary >= CANCER_PATTERNS)
    fractions = _normalise_sum(np.where(is_allowed, fractions + np.finfo(float).eps, 0))

    # Mix in the pure primary pattern, and then the pure secondary one, as far as needed.
    lead = fractions[is_primary].item() - fractions[~is_primary].max()
    if lead < MIN_PRIMARY_LEAD:
        weight = (MIN_PRIMARY_LEAD - lead) / (1 - lead)
        fractions = (1 - weight) * fractions + weight * is_primary
    secondary_fraction = fractions[is_secondary].item()
    if secondary_fraction < MIN_SECONDARY_FRACTION:
        weight = (MIN_SECONDARY_FRACTION - secondary_fraction) / (1 - secondary_fraction)
        fractions = (1 - weight) * fractions + weight * is_secondary
    return fractions


def _normalise_sum(amounts: np.ndarray) -> np.ndarray:
    return amounts / amounts.sum(dtype=float)
