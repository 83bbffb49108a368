"""Aggregate the logits of the passes that have run into a slide's grade and its uncertainty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from panda_kit.bundle import Manifest
from panda_kit.bundle.rules import ArgmaxRule, MeanRule
from panda_kit.inference.decision_rules import apply_rule
from panda_kit.inference.member_predictions import (
    MemberPrediction,
    PassLogits,
    compute_member_predictions,
    compute_weighted_mean,
)

# These priors come from five real EfficientNet-B0s on real biopsies; `benchmarks.fast` tests them.
PRIOR_MEMBER_STD = 0.4  # of the score, between members
# Where members disagree, so do one member's passes. Their variance is expected to be
# MIN_PASS_STD² + (PASS_TO_MEMBER_STD_RATIO × the members' standard deviation)².
MIN_PASS_STD = 0.1
PASS_TO_MEMBER_STD_RATIO = 0.4
# How many observations each prior counts as, so that chance agreement does not stop a slide.
PRIOR_MEMBER_COUNT = 1
PRIOR_PASS_COUNT = 3
CONVERGED_Z_SCORE = 1.9


@dataclass(frozen=True, slots=True)
class SlidePrediction:
    """The ensemble's prediction for one slide.

    Attributes:
        isup_grade: From 0 to 5.
        score: The continuous grade, from 0 to 5.
        cancer_probability: None if no member predicts one.
        margin: How far the members' scores must move for the grade to change.
        standard_error: Of `margin`, against its value after all passes; 0 once all ran. For
            `HighestBinRule` it is the score's, which is an upper estimate for any one bin.
    """

    isup_grade: int
    score: float
    cancer_probability: float | None
    margin: float
    standard_error: float

    @property
    def z_score(self) -> float:
        """The margin, in standard errors."""
        return self.margin / self.standard_error if self.standard_error else math.inf

    @property
    def is_converged(self) -> bool:
        """Whether further passes are unlikely to change the grade."""
        return self.z_score >= CONVERGED_Z_SCORE


def aggregate_logits(manifest: Manifest, logits: PassLogits) -> SlidePrediction:
    """Predict a grade from one or more passes, with weights normalised over the members present."""
    member_predictions = compute_member_predictions(manifest, logits)
    decision = apply_rule(manifest.combine, member_predictions)
    standard_error = _estimate_standard_error(manifest, member_predictions)
    if isinstance(manifest.combine, ArgmaxRule):
        # Moving probability p to the next grade moves the score by p, and their gap by 2p.
        standard_error *= 2
    return SlidePrediction(
        isup_grade=decision.grade,
        score=decision.score,
        cancer_probability=compute_weighted_mean(member_predictions, "cancer_probability"),
        margin=decision.margin,
        standard_error=standard_error,
    )


def _estimate_standard_error(
    manifest: Manifest, member_predictions: Sequence[MemberPrediction]
) -> float:
    """Treat the passes as a stratified sample without replacement, with a stratum per member."""
    pass_counts = {member.step: len(member.pass_scores) for member in member_predictions}
    member_scores = [member.score for member in member_predictions]
    member_variance = _pool_variance([member_scores], PRIOR_MEMBER_STD**2, PRIOR_MEMBER_COUNT)
    prior_pass_variance = MIN_PASS_STD**2 + PASS_TO_MEMBER_STD_RATIO**2 * member_variance
    pass_scores = [member.pass_scores for member in member_predictions]
    pass_variance = _pool_variance(pass_scores, prior_pass_variance, PRIOR_PASS_COUNT)

    total_weight = sum(step.weight for step in manifest.members)
    # Errors cancel in a mean, but one member alone can change a vote.
    weight_exponent = 2 if isinstance(manifest.combine, MeanRule) else 1
    variance = 0.0
    missing_weights = []
    for step in manifest.members:
        weight = step.weight / total_weight
        if step.name in pass_counts:
            planned_count = manifest.get_grid_count(step) * len(step.views)
            sampling_factor = 1 / pass_counts[step.name] - 1 / planned_count
            variance += weight**weight_exponent * pass_variance * sampling_factor
        else:
            missing_weights.append(weight)
    if missing_weights:  # the mean of the members that ran stands in for the mean of the others
        sampling_factor = 1 / len(member_predictions) + 1 / len(missing_weights)
        variance += sum(missing_weights) ** 2 * member_variance * sampling_factor
    return math.sqrt(variance)


def _pool_variance(
    groups: Sequence[Sequence[float]], prior_variance: float, prior_count: int
) -> float:
    """Pool the variance within groups, with a prior that counts as `prior_count` observations."""
    sum_of_squares = prior_count * prior_variance
    degrees_of_freedom = prior_count
    for group in groups:
        sum_of_squares += float(np.var(group)) * len(group)
        degrees_of_freedom += len(group) - 1
    return sum_of_squares / degrees_of_freedom
