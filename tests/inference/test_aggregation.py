import math

import pytest

from panda_kit.bundle import open_bundle
from panda_kit.bundle.rules import ArgmaxRule, HighestBinRule, MeanRule
from panda_kit.inference.aggregation import aggregate_logits
from panda_kit.inference.pass_plan import Pass, build_pass_plan
from testing import real_logits


@pytest.fixture
def manifest(minimal_bundle):
    return open_bundle(minimal_bundle).manifest


def make_logits(score):
    return [math.log(score / (5 - score))] * 5


def test_aggregate_logits_matches_worked_example(manifest):
    logits = {
        Pass("rows", 0, "identity"): [1.0] * 5,  # has weight 2, so this grid's logits are 0
        Pass("rows", 0, "turn90"): [-2.0] * 5,
        Pass("rows", 1, "mirror"): make_logits(3.5),
        Pass("bag", 0, "identity"): make_logits(1.5),
    }
    prediction = aggregate_logits(manifest, logits)
    assert prediction.score == pytest.approx((2 * (2.5 + 3.5) / 2 + 1.5) / 3)
    assert prediction.cancer_probability == pytest.approx(0.5)
    rule = MeanRule(thresholds=(0.1, 0.2, 0.3, 2.4, 4))
    prediction = aggregate_logits(manifest.model_copy(update={"combine": rule}), logits)
    assert prediction.isup_grade == 4
    assert prediction.margin == pytest.approx(0.1)


def test_standard_error_falls_to_zero_with_all_passes(manifest):
    passes = build_pass_plan(manifest).passes
    standard_errors = [
        aggregate_logits(manifest, dict.fromkeys(passes[:count], make_logits(2))).standard_error
        for count in range(1, 17)
    ]
    assert standard_errors == sorted(standard_errors, reverse=True)
    assert standard_errors[-1] == 0


def test_is_converged_needs_agreement_and_margin(manifest):
    passes = build_pass_plan(manifest).passes[:8]
    agreeing = dict.fromkeys(passes, make_logits(2))
    disagreeing = {step_pass: make_logits(0.5 + 3 * step_pass.grid) for step_pass in passes}
    near_threshold = dict.fromkeys(passes, make_logits(2.47))
    assert aggregate_logits(manifest, agreeing).is_converged
    assert not aggregate_logits(manifest, disagreeing).is_converged
    assert not aggregate_logits(manifest, near_threshold).is_converged


def test_argmax_rule_converges_like_highest_bin_between_adjacent_grades(manifest):
    passes = build_pass_plan(manifest).passes[:4]
    logits = dict.fromkeys(passes, (30, math.log(0.45 / 0.55), -30, -30, -30))  # a score of 1.45
    argmax_manifest = manifest.model_copy(update={"combine": ArgmaxRule()})
    bin_manifest = manifest.model_copy(update={"combine": HighestBinRule()})
    expected = aggregate_logits(bin_manifest, logits).z_score
    assert aggregate_logits(argmax_manifest, logits).z_score == pytest.approx(expected)


def test_pass_plan_runs_every_member_before_repeating(winner_bundle):
    plan = build_pass_plan(winner_bundle.manifest)
    assert len(set(plan.passes)) == 128
    assert plan.passes[0] == Pass("b0-fold0", 0, "identity")
    assert len({step_pass.step for step_pass in plan.passes[:8]}) == 8
    assert plan.stages == (1, 8, 16, 24, 32, 40, 56, 72, 96, 120, 128)


def test_pass_plan_starts_members_at_different_grids_and_views():
    first_round = build_pass_plan(real_logits.MANIFEST).passes[:5]
    assert len({step_pass.view for step_pass in first_round}) == 5
    assert {step_pass.grid for step_pass in first_round} == {0, 1}


def test_early_exit_keeps_grades_with_few_passes_on_real_logits(shared):
    logits = real_logits.read_real_logits(shared / "data")
    offsets = real_logits.read_real_offsets(shared / "data")
    pass_count, unchanged_fraction = real_logits.simulate_early_exit(logits, 1000, offsets)
    assert pass_count <= 12
    assert unchanged_fraction >= 0.98
