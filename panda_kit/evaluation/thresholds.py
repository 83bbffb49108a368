"""Fitting the thresholds that convert scores into grades, to maximise the QWK."""

import numpy as np

from panda_kit.bundle.rules import Thresholds
from panda_kit.evaluation.agreement import compute_kappa
from panda_kit.isup import BIN_COUNT, GRADES, ROUNDING_THRESHOLDS, threshold_score

CANDIDATE_THRESHOLDS = np.arange(1, 500) / 100
FOLD_COUNT = 5
TIE_DECIMALS = 12  # kappas that differ only by rounding error are tied


def fit_thresholds(labels: np.ndarray, scores: np.ndarray) -> Thresholds:
    """Fit thresholds by coordinate ascent on the QWK, starting from plain rounding.

    Args:
        labels: The true grades, of shape (slides,).
        scores: The predicted scores from 0 to 5, of shape (slides,).
    """
    counts_below = np.stack(
        [
            np.searchsorted(np.sort(scores[labels == grade]), CANDIDATE_THRESHOLDS)
            for grade in GRADES
        ]
    )
    label_counts = np.bincount(labels, minlength=len(GRADES))
    indices = np.searchsorted(CANDIDATE_THRESHOLDS, ROUNDING_THRESHOLDS)
    while True:
        previous_indices = indices
        for position in range(BIN_COUNT):
            trials = _list_trials(indices, position)
            indices = trials[_compute_trial_kappas(trials, counts_below, label_counts).argmax()]
        if np.array_equal(indices, previous_indices):
            return tuple(CANDIDATE_THRESHOLDS[indices].tolist())


def compute_cross_fitted_grades(
    labels: np.ndarray, scores: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Grade each slide with thresholds that were fitted on the other folds.

    Args:
        labels: The true grades, of shape (slides,).
        scores: The predicted scores, of shape (slides,).
        groups: An integer for each slide. Its fold is that integer modulo `FOLD_COUNT`.
    """
    grades = np.zeros(len(scores), int)
    for fold in range(FOLD_COUNT):
        is_held_out = groups % FOLD_COUNT == fold
        thresholds = fit_thresholds(labels[~is_held_out], scores[~is_held_out])
        grades[is_held_out] = threshold_score(scores[is_held_out], thresholds)
    return grades


def _list_trials(indices: np.ndarray, position: int) -> np.ndarray:
    """Return copies of `indices` with each value that fits at `position`, the nearest first."""
    first = indices[position - 1] + 1 if position > 0 else 0
    end = indices[position + 1] if position < BIN_COUNT - 1 else len(CANDIDATE_THRESHOLDS)
    values = np.arange(first, end)
    trials = np.tile(indices, (len(values), 1))
    trials[:, position] = values[np.argsort(abs(values - indices[position]), kind="stable")]
    return trials


def _compute_trial_kappas(
    trials: np.ndarray, counts_below: np.ndarray, label_counts: np.ndarray
) -> np.ndarray:
    """Return each trial's QWK, from the counts below each candidate for each true grade."""
    cumulative_counts = np.moveaxis(counts_below[:, trials], 0, 1)  # (trials, grades, thresholds)
    totals = np.broadcast_to(label_counts[:, None], (len(trials), len(GRADES), 1))
    matrices = np.diff(cumulative_counts, prepend=0, append=totals)
    return np.nan_to_num(compute_kappa(matrices)).round(TIE_DECIMALS)
