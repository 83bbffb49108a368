"""Each `combine` rule, including the one that blends bundles."""

import json
import shutil

import pytest

from panda_kit import Grader, KitError
from panda_kit.bundle import open_bundles
from panda_kit.bundle.rules import (
    ArgmaxRule,
    BundleMember,
    HighestBinRule,
    MeanRule,
    MultiBundleRule,
    VoteRule,
)
from panda_kit.inference.decision_rules import apply_rule
from panda_kit.inference.member_predictions import MemberPrediction


def make_predictions(*scores):
    return [
        MemberPrediction(str(index), 1, score, None, None, [score])
        for index, score in enumerate(scores)
    ]


def get_grade_and_margin(rule, predictions):
    decision = apply_rule(rule, predictions)
    return decision.grade, round(decision.margin, 6)


def test_vote_rule_ignores_outlier():
    predictions = make_predictions(0.9, 1.2, 1.45, 4.9)
    assert get_grade_and_margin(MeanRule(), predictions) == (2, 0.3875)
    assert get_grade_and_margin(VoteRule(), predictions) == (1, 0.3)  # two votes must change


def test_vote_rule_falls_back_to_mean_when_split():
    predictions = make_predictions(0, 0.1, 3, 4, 5, 2)
    assert apply_rule(VoteRule(), predictions).grade == 0
    assert apply_rule(VoteRule(split=0.334), predictions).grade == 2
    assert apply_rule(VoteRule(split=0.334), make_predictions(0, 0.1, 0.2, 4, 5, 3)).grade == 0


@pytest.mark.parametrize(("among", "expected_grade"), [("members", 2), ("passes", 1)])
def test_vote_rule_counts_members_or_passes(among, expected_grade):
    predictions = [MemberPrediction("a", 1, 2.0, None, None, [1, 1, 4])]
    assert apply_rule(VoteRule(among=among), predictions).grade == expected_grade


def test_highest_bin_rule_matches_published_example():
    member_bins = [[0.9, 0.8, 0.2, 0.8, 0.1], [0.9, 0.8, 0.2, 0.4, 0.3]]
    predictions = [MemberPrediction("a", 1, sum(bins), bins[0], bins, []) for bins in member_bins]
    assert get_grade_and_margin(HighestBinRule(), predictions) == (4, 0.1)


def test_argmax_rule_differs_from_rounded_mean():
    probabilities = [0.05, 0.45, 0.05, 0.05, 0.0, 0.4]
    bins = [sum(probabilities[grade:]) for grade in range(1, 6)]
    prediction = MemberPrediction("a", 1, sum(bins), bins[0], bins, [sum(bins)])
    decision = apply_rule(ArgmaxRule(), [prediction])
    assert decision.grade == 1
    assert round(decision.score) == 3
    assert decision.margin == pytest.approx(0.05 / 4)


def test_multi_bundle_rule_respects_each_bundles_thresholds():
    narrow_rule = MeanRule(thresholds=(1, 2, 2.2, 2.4, 4))  # 2.3 is the middle of its grade 3
    bundles = [
        BundleMember(steps=[str(index)], rule=rule)
        for index, rule in enumerate([narrow_rule, MeanRule(), MeanRule()])
    ]
    predictions = make_predictions(2.3, 3, 0)
    mean_rule = MultiBundleRule(by="mean", seats=bundles)
    vote_rule = MultiBundleRule(by="vote", seats=bundles)
    assert apply_rule(mean_rule, predictions).score == pytest.approx(2)
    assert apply_rule(vote_rule, predictions).grade == 3
    assert apply_rule(vote_rule, predictions[2:]).grade == 0


def test_multi_bundle_rule_applies_ratios_and_thresholds():
    bundles = [
        BundleMember(steps=[str(index)], rule=MeanRule(), ratio=ratio)
        for index, ratio in enumerate([3, 1])
    ]
    rule = MultiBundleRule(by="mean", seats=bundles, thresholds=(0.5, 1.5, 1.9, 3.5, 4.5))
    decision = apply_rule(rule, make_predictions(1, 5))
    assert decision.score == pytest.approx(2)
    assert decision.grade == 3


def test_grader_weights_bundles_equally_and_shares_tilings(minimal_bundle, cohort, tmp_path):
    other_bundle = shutil.copytree(minimal_bundle, tmp_path / "other")
    manifest = json.loads((other_bundle / "manifest.json").read_text())
    manifest["steps"][1]["weight"] = 100
    (other_bundle / "manifest.json").write_text(json.dumps(manifest))
    first_score, second_score, blend_score = (
        Grader(weights, runtime="torch").grade(cohort / "s02.tiff").score
        for weights in (minimal_bundle, other_bundle, [minimal_bundle, other_bundle])
    )
    assert first_score != second_score
    assert blend_score == pytest.approx((first_score + second_score) / 2)
    assert len(open_bundles([minimal_bundle, other_bundle]).manifest.tilings) == 1
    with pytest.raises(KitError, match="more than once"):
        open_bundles([minimal_bundle, other_bundle, minimal_bundle])
