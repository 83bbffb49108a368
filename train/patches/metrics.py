"""Metrics of the out-of-fold predictions. An undefined metric is NaN."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

from panda_kit.evaluation import compute_confusion_matrix, compute_kappa, compute_quadratic_kappa
from panda_kit.isup import threshold_score
from panda_kit.models.spec import PATTERNS, NetworkSpec, PatternsSpec
from train.engine.batches import TargetBatch
from train.engine.metrics import ValidationMetrics, compute_pr_auc
from train.patches.isup_calibration import compute_rule_bins
from train.patches.predictions import OutOfFoldPredictions
from train.patches.synthetic_biopsies import (
    CANCER_FRACTIONS,
    MIN_PATCHES_PER_SLIDE,
    SyntheticBiopsies,
)

CANCER_PROBABILITY_THRESHOLD = 0.5
HELD_OUT_SLIDES = "held-out slides"


class DetectionMetrics(NamedTuple):
    """The accuracy of cancer against benign."""

    sensitivity: float
    specificity: float


class PatchMetrics(NamedTuple):
    """The metrics of a set of patches.

    Attributes:
        patch_count: The size of the set.
        cancer_auc: The area under the ROC curve of cancer against benign.
        pattern_qwk: The quadratic weighted kappa of `confusion_matrix`.
        confusion_matrix: Of shape (4, 4), over the patches whose label allows one class.
        detection: At `CANCER_PROBABILITY_THRESHOLD`.
    """

    patch_count: int
    cancer_auc: float
    pattern_qwk: float
    confusion_matrix: np.ndarray
    detection: DetectionMetrics


class ColourMetrics(NamedTuple):
    """Cancer detection in one colouring, and its agreement with that in the original colours."""

    agreement: float
    detection: DetectionMetrics


class SlideMetrics(NamedTuple):
    """Cancer detection on real slides, each graded from its patches alone."""

    benign_count: int
    cancer_count: int
    detection: DetectionMetrics


class BiopsyMetrics(NamedTuple):
    """The metrics of the grades of synthetic biopsies."""

    biopsy_count: int
    qwk: float
    detection: DetectionMetrics
    sensitivity_by_cancer_fraction: dict[float, float]


class SelectionScores(NamedTuple):
    """All metrics of a model card. The keys of each dictionary are its table's row names."""

    patches: dict[str, PatchMetrics]
    members: dict[str, PatchMetrics]
    colourings: dict[str, ColourMetrics]
    slides: SlideMetrics
    biopsies: BiopsyMetrics


def compute_validation_metrics(logits: np.ndarray, targets: TargetBatch) -> ValidationMetrics:
    """Evaluate an epoch on the held-out patches. `fit.watch = "qwk"` is the pattern QWK."""
    allowed_classes = targets.values.numpy()
    metrics = evaluate_patches(logits, allowed_classes)
    cancer_probabilities = PatternsSpec().compute_cancer_probability(logits)
    return ValidationMetrics(
        qwk=metrics.pattern_qwk,
        pr_auc=compute_pr_auc(allowed_classes[:, 0] == 0, cancer_probabilities),
        extra_columns={"cancer_auc": metrics.cancer_auc, "pattern_qwk": metrics.pattern_qwk},
    )


def predict_classes(logits: np.ndarray) -> np.ndarray:
    """Map (patches, 4) logits to class indices: benign, or the rounded expected pattern."""
    head = PatternsSpec()
    expected_classes = head.compute_probabilities(logits[:, 1:]) @ np.arange(1, len(PATTERNS))
    is_cancer = head.compute_cancer_probability(logits) > CANCER_PROBABILITY_THRESHOLD
    return np.where(is_cancer, np.rint(expected_classes), 0).astype(int)


def evaluate_patches(logits: np.ndarray, allowed_classes: np.ndarray) -> PatchMetrics:
    """Compare logits with the classes that each label allows. Both are of shape (patches, 4)."""
    is_cancer = allowed_classes[:, 0] == 0
    cancer_auc = math.nan
    if is_cancer.any() and not is_cancer.all():
        cancer_auc = roc_auc_score(is_cancer, PatternsSpec().compute_cancer_probability(logits))
    predicted_classes = predict_classes(logits)
    has_one_class = allowed_classes.sum(1) == 1
    confusion_matrix = compute_confusion_matrix(
        allowed_classes[has_one_class].argmax(1), predicted_classes[has_one_class], len(PATTERNS)
    )
    return PatchMetrics(
        patch_count=len(logits),
        cancer_auc=float(cancer_auc),
        pattern_qwk=float(compute_kappa(confusion_matrix)),
        confusion_matrix=confusion_matrix,
        detection=_evaluate_detection(is_cancer, predicted_classes > 0),
    )


def compute_patch_metrics(
    predictions: OutOfFoldPredictions, left_out_sources: Sequence[str]
) -> dict[str, PatchMetrics]:
    """Evaluate the held-out slides, together and by source, and each source that was left out."""
    sources = np.array([patch.source for patch in predictions.patches])
    is_held_out_by_slide = ~np.isin(sources, left_out_sources)
    subsets = {HELD_OUT_SLIDES: is_held_out_by_slide}
    for source in np.unique(sources[is_held_out_by_slide]):
        subsets[f"{HELD_OUT_SLIDES}, {source}"] = sources == source
    for source in left_out_sources:
        subsets[f"{source}, left out"] = sources == source
    logits = predictions.mean_logits[0]
    targets = predictions.targets
    return {
        name: evaluate_patches(logits[mask], targets[mask])
        for name, mask in subsets.items()
        if mask.any()
    }


def compute_member_metrics(
    predictions: OutOfFoldPredictions, member_names: Sequence[str]
) -> dict[str, PatchMetrics]:
    """Evaluate each member alone on all held-out patches."""
    return {
        name: evaluate_patches(logits[0], predictions.targets)
        for name, logits in zip(member_names, predictions.logits, strict=True)
    }


def compute_colour_metrics(
    predictions: OutOfFoldPredictions, sources: Sequence[str]
) -> dict[str, ColourMetrics]:
    """Evaluate cancer detection in the original colours, and in those of each of `sources`."""
    detections = [predict_classes(logits) > 0 for logits in predictions.mean_logits]
    return {
        name: ColourMetrics(
            agreement=_compute_fraction(is_detected == detections[0]),
            detection=_evaluate_detection(predictions.is_cancer, is_detected),
        )
        for name, is_detected in zip(["as scanned", *sources], detections, strict=True)
    }


def compute_slide_metrics(predictions: OutOfFoldPredictions, rule: NetworkSpec) -> SlideMetrics:
    """Grade each slide that has `MIN_PATCHES_PER_SLIDE` patches, with those as its tiles."""
    slides = np.array([patch.slide or "" for patch in predictions.patches])
    names, patch_counts = np.unique(slides[slides != ""], return_counts=True)
    masks = [slides == name for name in names[patch_counts >= MIN_PATCHES_PER_SLIDE]]
    is_cancer_patch = predictions.is_cancer
    is_cancer = np.array([is_cancer_patch[mask].any() for mask in masks], bool)
    scores = [compute_rule_bins(rule, predictions.logits[:, 0, mask]).sum() for mask in masks]
    return SlideMetrics(
        benign_count=int((~is_cancer).sum()),
        cancer_count=int(is_cancer.sum()),
        detection=_evaluate_detection(is_cancer, threshold_score(scores) > 0),
    )


def compute_biopsy_metrics(biopsies: SyntheticBiopsies, rule: NetworkSpec) -> BiopsyMetrics:
    """Grade synthetic biopsies with `rule`, and evaluate the grades."""
    grades = threshold_score(compute_rule_bins(rule, biopsies.logits).sum(-1))
    return BiopsyMetrics(
        biopsy_count=len(grades),
        qwk=compute_quadratic_kappa(biopsies.grades, grades),
        detection=_evaluate_detection(biopsies.grades > 0, grades > 0),
        sensitivity_by_cancer_fraction={
            fraction: _compute_fraction(grades[biopsies.cancer_fractions == fraction] > 0)
            for fraction in CANCER_FRACTIONS
        },
    )


def _evaluate_detection(is_cancer: np.ndarray, is_detected: np.ndarray) -> DetectionMetrics:
    return DetectionMetrics(
        sensitivity=_compute_fraction(is_detected[is_cancer]),
        specificity=_compute_fraction(~is_detected[~is_cancer]),
    )


def _compute_fraction(flags: np.ndarray) -> float:
    return float(flags.mean()) if len(flags) else math.nan
