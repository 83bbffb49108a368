"""Conversions between Gleason scores, ISUP grades, ordinal bins and continuous scores."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

GRADES = range(6)
BIN_COUNT = 5  # bin k is the probability that the grade is above k
ROUNDING_THRESHOLDS = (0.5, 1.5, 2.5, 3.5, 4.5)


def convert_gleason_to_grade(primary: int, secondary: int) -> int:
    """Return the ISUP grade of a Gleason score. 0+0 is benign, which is grade 0."""
    if primary == secondary == 0:
        return 0
    if not {primary, secondary} <= {3, 4, 5}:
        raise ValueError(f"{primary}+{secondary} is not a Gleason score")
    match primary + secondary:
        case 6:
            return 1
        case 7:
            return 2 if primary == 3 else 3
        case 8:
            return 4
        case _:
            return 5


def encode_ordinal_bins(grade: ArrayLike) -> np.ndarray:
    """Return the (..., 5) targets of grades: 3 is [1, 1, 1, 0, 0], and 1.5 is [1, 0.5, 0, 0, 0]."""
    return np.clip(np.asarray(grade)[..., None] - np.arange(BIN_COUNT), 0, 1).astype(np.float32)


def compute_grade_probabilities(bins: ArrayLike) -> np.ndarray:
    """Convert (..., 5) bins to (..., 6) probabilities. Each bin is capped at the previous one."""
    return -np.diff(np.minimum.accumulate(bins, axis=-1), prepend=1, append=0)


def threshold_score(
    score: ArrayLike, thresholds: Sequence[float] = ROUNDING_THRESHOLDS
) -> np.ndarray:
    """Return the grade of each score: the number of ascending `thresholds` that it reaches."""
    return np.asarray(np.searchsorted(thresholds, score, side="right"))


def select_majority_grade(grades: Sequence[int]) -> int:
    """Return the most frequent grade. A tie goes to the one nearest the mean, then the higher."""

    def rank_grade(grade: int) -> tuple[int, int, int]:
        distance_to_mean = abs(grade * len(grades) - sum(grades))  # scaled, to stay an integer
        return grades.count(grade), -distance_to_mean, grade

    return max(set(grades), key=rank_grade)
