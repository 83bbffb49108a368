import math

import pytest
import torch
from pytest import approx

from panda_kit.models import spec
from panda_kit.models.pooling import build_pooling

ITEMS = torch.tensor([[[1.0, 0.0], [2.0, 6.0]]])


def count_patterns(tile_probabilities, **options):
    pooling = build_pooling(spec.PatternCountsSpec(**options), 4)
    return pooling(torch.tensor(tile_probabilities).log()).tolist()


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        (spec.AverageSpec(), [1.5, 3]),
        (spec.MaximumSpec(), [2, 6]),
        (spec.GeMSpec(exponent=1), [1.5, 3]),
        (spec.GeMSpec(exponent=3), [4.5 ** (1 / 3), 108 ** (1 / 3)]),
        (spec.ClassTokenSpec(), [1, 0]),
        (spec.ClassTokenAndAverageSpec(), [1, 0, 2, 6]),
    ],
)
def test_pooling_matches_worked_example(pooling, expected):
    assert build_pooling(pooling, 2)(ITEMS)[0].tolist() == approx(expected, abs=1e-5)
    assert pooling.get_output_width(2) == len(expected)


def test_gem_has_finite_gradients_at_zero():
    pooling = build_pooling(spec.GeMSpec(), 2)
    items = torch.zeros(1, 3, 2, requires_grad=True)
    pooling(items).sum().backward()
    assert items.grad.isfinite().all()
    assert pooling.exponent.grad.isfinite().all()


def test_attention_weights_items_by_gated_scores():
    pooling = build_pooling(spec.AttentionSpec(hidden=1), 2).requires_grad_(False)
    for layer, weights in (pooling.content, [1, 0]), (pooling.gate, [0, 0]), (pooling.rate, [4]):
        layer.weight[:] = torch.tensor(weights)
        layer.bias[:] = 0
    second_weight = 1 / (1 + math.exp(2 * (math.tanh(1) - math.tanh(2))))
    assert pooling(ITEMS)[0].tolist() == approx([1 + second_weight, 6 * second_weight])


def test_pattern_counts_sum_probabilities_at_sharpness_one():
    tiles = [[0.7, 0.1, 0.1, 0.1], [0.1, 0.6, 0.2, 0.1]]
    assert count_patterns(tiles, sharpness=1) == approx([0.8, 0.7, 0.3, 0.2])


def test_pattern_counts_give_half_at_confidence():
    counts = count_patterns([[0.2, 0.4, 0.2, 0.2]], confidence=0.8)
    assert counts == approx([1 / 2, 1 / 3, 1 / 12, 1 / 12])


def test_pattern_offsets_keep_cancer_count():
    counts = count_patterns([[0.4, 0.2, 0.2, 0.2]], sharpness=1, offsets=(0, math.log(4), 0))
    assert counts == approx([0.4, 0.1, 0.4, 0.1])
