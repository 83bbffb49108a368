import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from panda_kit.isup import threshold_score
from panda_kit.models import spec
from panda_kit.models.heads import build_head

RULE = spec.IsupRuleSpec(false_tiles=3, false_share=0.02, minor_share=0.1)


def compute_rule_bins(*counts, rule=RULE):
    logits = build_head(rule, 4)(torch.tensor(counts, dtype=torch.float32))
    return rule.compute_bins(logits.numpy())


def test_ordinal_score_ignores_auxiliary_logits():
    head = spec.OrdinalSpec(auxiliary=5)
    logits = np.array([1e4, math.log(3), 0, -1e4, -1e4] + [9] * 5)
    assert head.compute_score(logits) == approx(2.25)
    assert head.compute_cancer_probability(logits) == 1
    assert build_head(head, 7)(torch.zeros(2, 7)).shape == (2, 10)


def test_head_gate_scales_features():
    head = build_head(spec.OrdinalSpec(gate=2), 3).requires_grad_(False)
    head.gate.excite.weight[:] = 0
    head.gate.excite.bias[:] = torch.tensor([0, 99, -99])
    assert head.gate(torch.tensor([4.0, 4.0, 4.0])).tolist() == approx([2, 4, 0])


def test_pattern_score_is_expected_grade_of_pure_slide():
    head = spec.PatternsSpec()
    logits = np.log([0.4, 0.3, 0.2, 0.1]) + 1e3
    assert head.compute_cancer_probability(logits) == approx(0.6)
    assert head.compute_score(logits) == approx(0.3 * 1 + 0.2 * 4 + 0.1 * 5)


@pytest.mark.parametrize(
    ("counts", "expected_grade"),
    [
        ((300, 0, 0, 0), 0),
        ((294, 0, 0, 6), 0),  # a few false positives, of any pattern
        ((2950, 20, 20, 10), 0),  # more of them on a larger slide
        ((285, 15, 0, 0), 1),  # a small focus
        ((200, 97, 2, 1), 1),
        ((200, 70, 30, 0), 2),
        ((200, 30, 70, 0), 3),
        ((200, 3, 97, 0), 4),
        ((200, 70, 0, 30), 4),
        ((200, 10, 60, 30), 5),
        ((200, 0, 0, 100), 5),
        ((0.9, 0.1, 0, 0), 0),  # fragments of one tile
        ((0.05, 0.95, 0, 0), 1),
        ((0, 0, 1, 0), 4),
    ],
)
def test_isup_rule_grades_counts(counts, expected_grade):
    assert threshold_score(compute_rule_bins(*counts).sum()) == expected_grade


def test_isup_rule_gives_probability_half_at_expected_false_positives():
    false_positive_count = 280 * (3 + 0.02 * 280) / (280 + 3 / 0.15)
    bins = compute_rule_bins(280 - false_positive_count, 0, false_positive_count, 0)
    assert bins == approx([0.5, 0, 0, 0, 0], abs=1e-4)


@pytest.mark.parametrize("counts", [(29.5, 0.5, 0, 0), (28, 2, 0, 0), (10, 12, 6, 2)])
def test_isup_rule_without_false_tiles_is_invariant_to_amount_of_tissue(counts):
    rule = spec.IsupRuleSpec(false_tiles=0, false_share=0.02)
    expected = compute_rule_bins(*counts, rule=rule)
    assert compute_rule_bins(*(10 * np.array(counts)), rule=rule) == approx(expected, abs=1e-5)


def test_isup_rule_spec_rejects_zero_expected_false_positives():
    with pytest.raises(ValueError, match="false_share must be above 0 when false_tiles is 0"):
        spec.IsupRuleSpec(false_tiles=0, false_share=0)


def test_isup_rule_probability_ranks_single_tiles():
    fractions = (1e-5, 1e-3, 0.1, 0.9, 0.999)
    probabilities = [compute_rule_bins(1 - fraction, fraction, 0, 0)[0] for fraction in fractions]
    assert (np.diff(probabilities) > 0.001).all()


@given(st.lists(st.integers(0, 400), min_size=4, max_size=4).filter(any), st.integers(0, 3))
def test_isup_rule_bins_are_monotonic_and_continuous(counts, class_index):
    bins = compute_rule_bins(*counts)
    assert (np.diff(bins) <= 1e-5).all()
    counts[class_index] *= 1.05
    assert compute_rule_bins(*counts).sum() == approx(bins.sum(), abs=0.28)
