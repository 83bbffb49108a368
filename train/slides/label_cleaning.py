"""Finds noisy labels, and computes pseudo-labels from out-of-fold scores."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TypeVar

from panda_kit.isup import GRADES
from panda_kit.tables import Label
from train.specs.labels import (
    CleaningRule,
    ErrorThresholdSpec,
    LargestErrorsSpec,
    MaskAgreementSpec,
    RelabelSpec,
)

OutOfFoldScores = Mapping[str, Mapping[str, float]]  # by model name, then by image id
Value = TypeVar("Value")
ROUNDING_TOLERANCE = 1e-9  # 0.29 * 100 is slightly less than 29 in floating point.


def find_noisy_labels(
    rule: CleaningRule,
    labels: Sequence[Label],
    scores: OutOfFoldScores,
    mask_has_cancer: Mapping[str, bool],
) -> set[str]:
    """Return the ids that `rule` excludes. `mask_has_cancer` has an entry for each mask."""
    match rule:
        case ErrorThresholdSpec():
            return {
                label.image_id
                for label in labels
                if not is_within_threshold(label, fmean(_get_scores(rule.by, label, scores)), rule)
            }
        case LargestErrorsSpec():
            return {
                image_id
                for grade in GRADES
                for image_id in _find_largest_errors(rule, grade, labels, scores)
            }
        case MaskAgreementSpec():
            return {
                label.image_id
                for label in labels
                if not _agrees_with_mask(rule, label, mask_has_cancer)
            }


def is_within_threshold(label: Label, score: float, rule: ErrorThresholdSpec) -> bool:
    """Return whether a score's absolute error is within the limit for its centre and grade."""
    threshold = get_centre_value(rule.centres, label, rule.gap)
    max_error = threshold[label.isup_grade] if isinstance(threshold, tuple) else threshold
    return abs(score - label.isup_grade) <= max_error


def compute_soft_grade(label: Label, scores: OutOfFoldScores, rule: RelabelSpec) -> float:
    """Return the weighted mean of a slide's label and its out-of-fold scores."""
    label_weight = get_centre_value(rule.centres, label, rule.own)
    slide_scores = _get_scores(rule.by, label, scores)
    weighted_sum = label_weight * label.isup_grade + sum(slide_scores)
    return weighted_sum / (label_weight + len(slide_scores))


def get_centre_value(values_by_centre: Mapping[str, Value], label: Label, default: Value) -> Value:
    """Return the value for the label's centre, ignoring letter case, or else `default`."""
    values = {centre.casefold(): value for centre, value in values_by_centre.items()}
    return values.get((label.centre or "").casefold(), default)


def _agrees_with_mask(
    rule: MaskAgreementSpec, label: Label, mask_has_cancer: Mapping[str, bool]
) -> bool:
    if label.image_id not in mask_has_cancer:
        return rule.keep_unmasked
    return mask_has_cancer[label.image_id] == (label.isup_grade > 0)


def _find_largest_errors(
    rule: LargestErrorsSpec, grade: int, labels: Sequence[Label], scores: OutOfFoldScores
) -> list[str]:
    squared_errors = {
        label.image_id: sum((score - grade) ** 2 for score in _get_scores(rule.by, label, scores))
        for label in labels
        if label.isup_grade == grade
    }
    excluded_count = int(rule.share * len(squared_errors) + ROUNDING_TOLERANCE)
    return sorted(squared_errors, key=lambda image_id: -squared_errors[image_id])[:excluded_count]


def _get_scores(model_names: Sequence[str], label: Label, scores: OutOfFoldScores) -> list[float]:
    return [scores[name][label.image_id] for name in model_names]
