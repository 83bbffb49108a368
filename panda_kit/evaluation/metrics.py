"""Grading and cancer detection metrics, vectorised over bootstrap resamples.

In every function, `weights` has shape (slides, resamples) and says how often each slide is drawn.
Cancer is any grade above 0.
"""

from typing import Literal, NamedTuple

import numpy as np

from panda_kit.evaluation.agreement import compute_kappa
from panda_kit.isup import GRADES

GRADE_METRIC_LABELS = {
    "qwk": "quadratic kappa",
    "linear_kappa": "linear kappa",
    "kappa": "plain kappa",
    "accuracy": "accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
}
SCORE_METRIC_LABELS = {"roc_auc": "ROC AUC", "pr_auc": "PR AUC"}
DETECTION_METRIC_LABELS = {
    "detection_sensitivity": "sensitivity",
    "detection_specificity": "specificity",
    "detection_accuracy": "accuracy",
    "detection_f1": "F1",
}

# Each metric's values by JSON key, of shape (resamples,). An undefined value is NaN.
MetricSamples = dict[str, np.ndarray]


class ThresholdCounts(NamedTuple):
    """For each distinct score, in descending order, how many slides have at least that score."""

    thresholds: np.ndarray
    true_positives: np.ndarray
    false_positives: np.ndarray


@np.errstate(invalid="ignore")
def compute_grade_metrics(
    labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray
) -> MetricSamples:
    """Compute the metrics of `GRADE_METRIC_LABELS` from grades of shape (slides,)."""
    matrices = _compute_weighted_matrices(labels, predictions, weights, len(GRADES))
    return {
        "qwk": compute_kappa(matrices, "quadratic"),
        "linear_kappa": compute_kappa(matrices, "linear"),
        "kappa": compute_kappa(matrices, "plain"),
        "accuracy": matrices.trace(axis1=1, axis2=2) / matrices.sum((1, 2)),
        "sensitivity": matrices[:, 1:, 1:].sum((1, 2)) / matrices[:, 1:].sum((1, 2)),
        "specificity": matrices[:, 0, 0] / matrices[:, 0].sum(1),
    }


@np.errstate(invalid="ignore")
def compute_detection_metrics(
    is_cancer: np.ndarray, is_detected: np.ndarray, weights: np.ndarray
) -> MetricSamples:
    """Compute the metrics of `DETECTION_METRIC_LABELS` from Booleans of shape (slides,)."""
    matrices = _compute_weighted_matrices(is_cancer, is_detected, weights, class_count=2)
    true_negatives, false_positives, false_negatives, true_positives = matrices.reshape(-1, 4).T
    error_count = false_positives + false_negatives
    return {
        "detection_sensitivity": true_positives / (true_positives + false_negatives),
        "detection_specificity": true_negatives / (true_negatives + false_positives),
        "detection_accuracy": 1 - error_count / matrices.sum((1, 2)),
        "detection_f1": 2 * true_positives / (2 * true_positives + error_count),
    }


@np.errstate(invalid="ignore")
def compute_score_metrics(
    is_cancer: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> MetricSamples:
    """Compute the ROC AUC, and the PR AUC as average precision. Equal scores share a threshold."""
    order = np.argsort(-scores, kind="stable")
    positive_indices = order[is_cancer[order]]
    negative_indices = order[~is_cancer[order]]
    positive_weights = weights[positive_indices]
    positive_sums = _accumulate_weights(positive_weights)
    negative_sums = _accumulate_weights(weights[negative_indices])

    def count_higher(indices: np.ndarray, side: Literal["left", "right"]) -> np.ndarray:
        """For each positive, count `indices` with a higher score; with "right", ties too."""
        return np.searchsorted(-scores[indices], -scores[positive_indices], side)

    higher_negatives = negative_sums[count_higher(negative_indices, "left")]
    false_positives = negative_sums[count_higher(negative_indices, "right")]
    true_positives = positive_sums[count_higher(positive_indices, "right")]
    # A pair with equal scores counts as half misordered.
    misordered_pairs = (positive_weights * (higher_negatives + false_positives)).sum(0, float) / 2
    detections = np.maximum(true_positives + false_positives, 1)
    precision_sums = (positive_weights * true_positives / detections).sum(0, float)
    positive_count = positive_sums[-1]
    negative_count = negative_sums[-1]
    return {
        "roc_auc": 1 - misordered_pairs / positive_count / negative_count,
        "pr_auc": np.where(negative_count > 0, precision_sums / positive_count, np.nan),
    }


def count_detections(is_cancer: np.ndarray, scores: np.ndarray) -> ThresholdCounts:
    """Count the true and false positives at every threshold, as a ROC curve needs."""
    thresholds, threshold_indices = np.unique(scores, return_inverse=True)
    positives = np.bincount(threshold_indices[is_cancer], minlength=len(thresholds))
    negatives = np.bincount(threshold_indices[~is_cancer], minlength=len(thresholds))
    return ThresholdCounts(thresholds[::-1], positives[::-1].cumsum(), negatives[::-1].cumsum())


def find_best_f1_threshold(is_cancer: np.ndarray, scores: np.ndarray) -> float:
    """Return the score at or above which detection has the highest F1; the highest if tied."""
    counts = count_detections(is_cancer, scores)
    detection_counts = counts.true_positives + counts.false_positives
    f1_scores = 2 * counts.true_positives / (detection_counts + is_cancer.sum())
    return float(counts.thresholds[f1_scores.argmax()])


def _compute_weighted_matrices(
    labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray, class_count: int
) -> np.ndarray:
    """Return confusion matrices of shape (resamples, true class, predicted class)."""
    one_hot = np.eye(class_count**2, dtype=weights.dtype)[labels * class_count + predictions]
    return (weights.T @ one_hot).reshape(-1, class_count, class_count).astype(float)


def _accumulate_weights(weights: np.ndarray) -> np.ndarray:
    """Return the sums of the first 0, 1, ..., n rows of `weights`."""
    sums = np.zeros((len(weights) + 1, weights.shape[1]), weights.dtype)
    np.cumsum(weights, axis=0, out=sums[1:])
    return sums
