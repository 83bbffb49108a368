"""Layers, poolings and heads against worked examples."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from panda_kit.models import spec
from panda_kit.models.heads import build_head
from panda_kit.models.layers import build_layers
from panda_kit.models.network import Network
from panda_kit.models.pooling import build_pooling


@pytest.fixture
def tiles():
    torch.manual_seed(0)
    return torch.randn(2, 5, 8)


def test_concat_tiles_pools_tiles_as_one_image():
    feature_maps = torch.randn(3, 7, 4)
    tile_pooling = build_pooling(spec.AverageAndMaximumSpec(), 4)
    bag_pooling = build_pooling(spec.ConcatTilesSpec(), 4)
    positions = feature_maps.flatten(0, 1)
    expected = torch.cat([positions.mean(0), positions.amax(0)])
    assert_close(bag_pooling(tile_pooling(feature_maps)), expected)


@torch.no_grad()
def test_netvlad_sums_residuals_of_each_cluster():
    pooling = build_pooling(spec.NetVLADSpec(clusters=2), 2)
    pooling.assign.weight[:] = torch.tensor([[99, 0], [-99, 0]])
    pooling.assign.bias[:] = 0
    pooling.centres[:] = torch.tensor([[1, 0], [-1, 0]])
    items = torch.tensor([[2.0, 1], [3, 3], [-1, -2]])  # residuals (3, 4) and (0, -2)
    assert_close(pooling(items), torch.tensor([0.6, 0.8, 0, -1]) / 2**0.5)


def test_excite_shares_weights_within_slide(tiles):
    module, _ = build_layers((spec.ExciteSpec(reduction=2),), 8)
    weights = module(tiles) / tiles
    assert_close(weights, weights[:, :1].expand_as(weights))
    assert not torch.allclose(weights[0], weights[1])


@pytest.mark.parametrize("layer", [spec.SelfAttentionSpec(heads=2), spec.RecurrentSpec(width=3)])
def test_sequence_layer_mixes_tiles_but_not_slides(tiles, layer):
    module, _ = build_layers((layer,), 8)
    module.eval()
    assert_close(module(tiles)[1], module(tiles[1]))
    assert not torch.allclose(module(tiles[1])[-1], module(tiles[1, 1:])[-1])
    ignores_order = torch.allclose(module(tiles.flip(1)).flip(1), module(tiles), atol=1e-5)
    assert ignores_order == (layer.kind == "self_attention")


@torch.no_grad()
def test_coral_bins_share_weights_and_are_monotonic(tiles):
    head = build_head(spec.CoralSpec(), 8)
    head.gaps.normal_()
    differences = head(tiles[0]).diff()
    assert (differences <= 0).all()
    assert_close(differences, differences[:1].expand_as(differences))


def test_classes_head_bins_are_upper_tail():
    logits = np.log([0.1, 0.2, 0.3, 0.2, 0.1, 0.1, 9])  # the last is auxiliary
    np.testing.assert_allclose(spec.ClassesSpec().compute_bins(logits), [0.9, 0.7, 0.4, 0.2, 0.1])
    assert spec.ClassesSpec().compute_score(logits) == pytest.approx(2.3)


def test_reached_head_ignores_first_logit():
    logits = np.array([9.0, 0, 0, 0, -99, -99])
    assert spec.ReachedSpec().compute_score(logits) == pytest.approx(1.5)


def test_regression_head_clips_score_and_has_no_probability():
    head = spec.RegressionSpec()
    assert head.compute_score(np.array([[-1.0], [2.2], [7]])).tolist() == [0, 2.2, 5]
    assert np.isnan(head.compute_cancer_probability(np.array([2.0])))


@torch.no_grad()
def test_regression_head_stays_in_range():
    head = build_head(spec.RegressionSpec(between=(-1, 6)), 1)
    head.linear.weight.fill_(1)
    assert head(torch.tensor([[-99.0], [0], [99]]))[:, 0].tolist() == [-1, 2.5, 6]


@torch.no_grad()
def test_weight_standardisation_ignores_filter_scale_and_offset():
    backbone = spec.BackboneSpec(name="test_resnet", standard_weights=True)
    network = Network(spec.NetworkSpec(backbone=backbone)).eval()
    images = 255 * torch.rand(1, 1, 32, 32, 3)
    expected = network(images)
    network.encoder.backbone.conv1[0].weight.mul_(3).add_(0.5)
    assert_close(network(images), expected, atol=1e-3, rtol=1e-3)
