import numpy as np
import pytest
from sklearn import metrics

from panda_kit.evaluation.bootstrap import Bootstrap
from panda_kit.evaluation.metrics import (
    compute_detection_metrics,
    compute_grade_metrics,
    compute_score_metrics,
    count_detections,
    find_best_f1_threshold,
)
from panda_kit.isup import select_majority_grade

SLIDE_COUNT = 80
CANCER_THRESHOLD = 3


def make_predictions(seed):
    """Return labels, predicted grades and scores with ties. No label is 3 or 4."""
    rng = np.random.default_rng(seed)
    labels = rng.choice([0, 1, 2, 5], SLIDE_COUNT)
    predictions = (labels + rng.integers(-1, 2, SLIDE_COUNT)).clip(0, 5)
    return labels, predictions, labels + rng.integers(0, 4, SLIDE_COUNT)


def compute_reference_metrics(labels, predictions, scores):
    is_cancer = labels > 0
    is_detected = scores >= CANCER_THRESHOLD
    weightings = {"qwk": "quadratic", "linear_kappa": "linear", "kappa": None}
    kappas = {
        key: metrics.cohen_kappa_score(labels, predictions, labels=range(6), weights=weighting)
        for key, weighting in weightings.items()
    }
    return kappas | {
        "accuracy": metrics.accuracy_score(labels, predictions),
        "sensitivity": metrics.recall_score(is_cancer, predictions > 0),
        "specificity": metrics.recall_score(~is_cancer, predictions == 0),
        "roc_auc": metrics.roc_auc_score(is_cancer, scores),
        "pr_auc": metrics.average_precision_score(is_cancer, scores),
        "detection_sensitivity": metrics.recall_score(is_cancer, is_detected),
        "detection_specificity": metrics.recall_score(~is_cancer, ~is_detected),
        "detection_accuracy": metrics.accuracy_score(is_cancer, is_detected),
        "detection_f1": metrics.f1_score(is_cancer, is_detected),
    }


@pytest.mark.parametrize("seed", range(5))
def test_metrics_match_scikit_learn_on_each_resample(seed):
    labels, predictions, scores = make_predictions(seed)
    weights = np.hstack(list(Bootstrap(2, seed).iter_weights(range(SLIDE_COUNT))))
    samples = compute_grade_metrics(labels, predictions, weights)
    samples |= compute_score_metrics(labels > 0, scores, weights)
    samples |= compute_detection_metrics(labels > 0, scores >= CANCER_THRESHOLD, weights)
    for index, counts in enumerate(weights.T.astype(int)):
        expected = compute_reference_metrics(
            labels.repeat(counts), predictions.repeat(counts), scores.repeat(counts)
        )
        assert {key: values[index] for key, values in samples.items()} == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_roc_curve_and_best_f1_threshold_match_scikit_learn(seed):
    labels, _, scores = make_predictions(seed)
    is_cancer = labels > 0
    counts = count_detections(is_cancer, scores)
    false_rates, true_rates, _ = metrics.roc_curve(is_cancer, scores, drop_intermediate=False)
    assert counts.true_positives / is_cancer.sum() == pytest.approx(true_rates[1:])
    assert counts.false_positives / (~is_cancer).sum() == pytest.approx(false_rates[1:])
    f1_scores = {score: metrics.f1_score(is_cancer, scores >= score) for score in set(scores)}
    assert f1_scores[find_best_f1_threshold(is_cancer, scores)] == max(f1_scores.values())


def test_bootstrap_draws_patient_slides_together():
    weights = np.hstack(list(Bootstrap(50).iter_weights("abacb")))
    assert weights.shape == (5, 51)
    assert (weights[[0, 1]] == weights[[2, 4]]).all()
    assert (weights[[0, 1, 3]].sum(0) == 3).all()
    assert weights[0].std() > 0.5


@pytest.mark.parametrize(
    ("grades", "expected"), [([0, 0, 5], 0), ([0, 2, 5], 2), ([1, 1, 4, 4, 0], 1), ([2, 3], 3)]
)
def test_majority_grade_breaks_ties_independently_of_order(grades, expected):
    assert select_majority_grade(grades) == select_majority_grade(grades[::-1]) == expected
