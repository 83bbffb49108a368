"""Turn the members' predictions into a grade, and find how far that grade is from changing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from panda_kit.bundle.rules import (
    ArgmaxRule,
    BundleMember,
    HighestBinRule,
    MeanRule,
    MultiBundleRule,
    Rule,
    ThresholdRule,
    VoteRule,
)
from panda_kit.inference.member_predictions import MemberPrediction, compute_weighted_mean
from panda_kit.isup import (
    BIN_COUNT,
    GRADES,
    ROUNDING_THRESHOLDS,
    compute_grade_probabilities,
    select_majority_grade,
    threshold_score,
)

EPSILON = 1e-9
MAX_MARGIN = BIN_COUNT  # the whole range of scores, for a grade that no offset changes
BIN_THRESHOLD = 0.5  # the probability above which `HighestBinRule` counts a bin as reached


@dataclass(frozen=True)
class Decision:
    """A rule's outcome.

    Attributes:
        score: The continuous grade, from 0 to 5.
        grade_at_offset: Returns the grade if an offset were added to every member's prediction.
        critical_offsets: The only offsets at which that grade can change.
    """

    score: float
    grade_at_offset: Callable[[float], int]
    critical_offsets: Sequence[float]

    @property
    def grade(self) -> int:
        """The ISUP grade."""
        return self.grade_at_offset(0)

    @property
    def margin(self) -> float:
        """The size of the smallest offset that changes the grade.

        It is in score units for rules with thresholds, and a probability for those that read bins.
        """
        grade = self.grade
        for offset in sorted(self.critical_offsets, key=abs):
            grade_below = self.grade_at_offset(offset - EPSILON)
            grade_above = self.grade_at_offset(offset + EPSILON)
            if grade_below != grade or grade_above != grade:
                return abs(offset)
        return MAX_MARGIN


class BundleScore(NamedTuple):
    """One bundle's part in a multi-bundle decision.

    Attributes:
        member: The bundle's steps and rule.
        decision: Its own score and grade, by its own rule.
        rescaled_score: The score that enters the mean. It is mapped piecewise linearly so that the
            bundle's thresholds fall on 0.5, 1.5, ..., 4.5.
    """

    member: BundleMember
    decision: Decision
    rescaled_score: float


def apply_rule(
    rule: Rule | MultiBundleRule, member_predictions: Sequence[MemberPrediction]
) -> Decision:
    """Apply a manifest's `combine` rule to the predictions of one or more of its members."""
    score = compute_weighted_mean(member_predictions, "score")
    match rule:
        case MeanRule():
            return _apply_thresholds(score, rule.thresholds)
        case VoteRule():
            return _apply_vote_rule(rule, score, member_predictions)
        case HighestBinRule():
            return _select_highest_bin(score, compute_weighted_mean(member_predictions, "bins"))
        case ArgmaxRule():
            return _select_argmax(score, compute_weighted_mean(member_predictions, "bins"))
        case MultiBundleRule():
            return _apply_multi_bundle_rule(rule, member_predictions)


def compute_bundle_scores(
    rule: MultiBundleRule, member_predictions: Sequence[MemberPrediction]
) -> list[BundleScore]:
    """Apply each bundle's own rule. Bundles that have no prediction yet are omitted."""
    bundle_scores = []
    for bundle in rule.seats:
        predictions = [member for member in member_predictions if member.step in bundle.steps]
        if not predictions:
            continue
        decision = apply_rule(bundle.rule, predictions)
        thresholds = ROUNDING_THRESHOLDS
        if isinstance(bundle.rule, ThresholdRule):
            thresholds = bundle.rule.thresholds
        rescaled_score = np.interp(
            decision.score, [0, *thresholds, BIN_COUNT], [0, *ROUNDING_THRESHOLDS, BIN_COUNT]
        )
        bundle_scores.append(BundleScore(bundle, decision, float(rescaled_score)))
    return bundle_scores


def _apply_thresholds(score: float, thresholds: Sequence[float]) -> Decision:
    def compute_grade(offset: float) -> int:
        return int(threshold_score(score + offset, thresholds))

    return Decision(score, compute_grade, [threshold - score for threshold in thresholds])


def _select_highest_bin(score: float, bins: Sequence[float]) -> Decision:
    shortfalls = BIN_THRESHOLD - np.array(bins)
    grades = np.arange(1, BIN_COUNT + 1)

    def compute_grade(offset: float) -> int:
        return int(grades[offset > shortfalls].max(initial=0))

    return Decision(score, compute_grade, shortfalls.tolist())


def _select_argmax(score: float, bins: Sequence[float]) -> Decision:
    """An offset is added to each grade's probability in proportion to the grade."""
    probabilities = compute_grade_probabilities(bins)

    def compute_grade(offset: float) -> int:
        return int((probabilities + offset * np.array(GRADES)).argmax())

    critical_offsets = [
        float(probabilities[lower] - probabilities[higher]) / (higher - lower)
        for lower, higher in combinations(GRADES, 2)
    ]
    return Decision(score, compute_grade, critical_offsets)


def _apply_vote_rule(
    rule: VoteRule, mean_score: float, member_predictions: Sequence[MemberPrediction]
) -> Decision:
    if rule.among == "passes":
        scores = [score for member in member_predictions for score in member.pass_scores]
    else:
        scores = [member.score for member in member_predictions]
    votes = [_apply_thresholds(score, rule.thresholds) for score in scores]
    return _count_votes(votes, _apply_thresholds(mean_score, rule.thresholds), rule.split)


def _apply_multi_bundle_rule(
    rule: MultiBundleRule, member_predictions: Sequence[MemberPrediction]
) -> Decision:
    bundle_scores = compute_bundle_scores(rule, member_predictions)
    scores = [bundle.rescaled_score for bundle in bundle_scores]
    ratios = [bundle.member.ratio for bundle in bundle_scores]
    mean_decision = _apply_thresholds(float(np.average(scores, weights=ratios)), rule.thresholds)
    if rule.by == "vote":
        return _count_votes([bundle.decision for bundle in bundle_scores], mean_decision)
    return mean_decision


def _count_votes(
    votes: Sequence[Decision], fallback: Decision, split_fraction: float = 0.0
) -> Decision:
    """The commonest grade wins if it has more than `split_fraction` of the votes."""

    def compute_grade(offset: float) -> int:
        grades = [vote.grade_at_offset(offset) for vote in votes]
        winner = select_majority_grade(grades)
        if grades.count(winner) > split_fraction * len(grades):
            return winner
        return fallback.grade_at_offset(offset)

    critical_offsets = [offset for vote in (*votes, fallback) for offset in vote.critical_offsets]
    return Decision(fallback.score, compute_grade, critical_offsets)
