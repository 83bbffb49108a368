"""YAAGGS and its baselines against the paper, and the components that only they use."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from panda_kit.errors import KitError
from panda_kit.models import spec
from panda_kit.models.network import Network
from panda_kit.models.readout import Readout
from panda_kit.tables import Label
from testing.minimal_bundle import make_network_spec
from train.engine.batches import Example, Target
from train.engine.losses import compute_clustering_loss, compute_loss
from train.engine.targets import create_slide_target
from train.engine.top_instances import select_top_instances
from train.recipe import load_recipe
from train.slides.members import plan_steps


def test_grader_has_published_architecture():
    step = plan_steps(load_recipe("yaaggs"))["grader-fold0"]
    (step_input,) = step.inputs
    assert (step_input.step, step_input.output) == ("detector-fold0", "tile_map")
    readout = Readout(step.network, 1024 + 2)
    pointwise_layers = [layer for layer in readout.map.pointwise if isinstance(layer, nn.Linear)]
    assert pointwise_layers[0].in_features == 1024
    assert len(pointwise_layers) == 5
    assert len(readout.map.blocks) == 16
    assert readout.map.layout.size == 64
    assert readout.head.linear.out_features == 6


@pytest.mark.parametrize("name", ["yaaggs-imagenet", "yaaggs-multiclass", "clam"])
def test_baseline_shares_splits_and_tilings_with_yaaggs(name):
    expected = load_recipe("yaaggs")
    baseline = load_recipe(name)
    assert baseline.setting == expected.setting
    assert baseline.folds == expected.folds
    assert baseline.tilings == expected.tilings


def test_untrained_baselines_have_no_detector():
    grader = load_recipe("yaaggs").models["grader"].model_copy(update={"start_from": None})
    assert load_recipe("yaaggs-imagenet").models == {"grader": grader}
    assert list(load_recipe("clam").models) == ["clam"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("models.detector.weight=1", "weight must be 0"),
        ("models.detector.network.bag_pooling.kind=average", 'kind must be "maximum"'),
        ("models.grader.frozen=false", "frozen must be true when network.map"),
        ("models.grader.views={mirror=1}", "detector must have the same tiling, views"),
        ("tilings.patches.select={kind='darkest',count=36}", "must read every tile of a tiling"),
        ("models.grader.fit.clustering=0.3", "must be set together"),
    ],
)
def test_recipe_rejects_incompatible_components(override, message):
    with pytest.raises(KitError, match=message):
        plan_steps(load_recipe("yaaggs", [override]))


@pytest.mark.parametrize("head", [spec.AnyCancerSpec(), spec.AnyPatternSpec()])
def test_top_instances_give_logits_of_whole_slide(head):
    tile_layers = [spec.DenseSpec(width=head.output_count, activation="none")]
    network = Network(
        make_network_spec(head=head, bag_pooling=spec.MaximumSpec(), tile_layers=tile_layers)
    )
    tiles = np.random.default_rng(0).integers(256, size=(9, 256, 256, 3), dtype=np.uint8)
    example = Example("a", tiles, Target(np.ones(1, np.float32)), augment_selected=np.asarray)

    def compute_logits(network, batch):
        return network.forward_bags(batch.items, batch.bag_sizes)

    selected_tiles = select_top_instances(example, network, compute_logits).items
    assert network.training
    assert len(selected_tiles) == head.output_count
    expected = network.eval()(torch.from_numpy(tiles)[None])
    torch.testing.assert_close(network(torch.from_numpy(selected_tiles)[None]), expected)


@pytest.mark.parametrize(
    ("grade", "gleason", "expected"),
    [
        (0, None, [1, 0, 0, 0]),
        (2, None, [1, 1, 1, 0]),
        (4, (3, 5), [1, 1, 0, 1]),
        (4, None, [1, math.nan, math.nan, math.nan]),
        (5, None, [1, 0, math.nan, 1]),
    ],
)
def test_any_pattern_target_marks_patterns_implied_by_label(grade, gleason, expected):
    fit = load_recipe("yaaggs-multiclass").models["detector"].fit
    target = create_slide_target(Label("a", grade, gleason=gleason), grade, "any_pattern", fit)
    np.testing.assert_array_equal(target.values, expected)


def test_weighted_class_loss_matches_torch():
    loss = load_recipe("yaaggs").models["grader"].fit.loss
    logits = torch.randn(6, 6)
    weights = torch.tensor([1, 1, 1.5, 1.4, 1.7, 1.6])
    expected = nn.functional.cross_entropy(logits, torch.arange(6), weights, reduction="none")
    torch.testing.assert_close(compute_loss(loss, logits, torch.eye(6)), expected)


def test_clustering_loss_matches_worked_example():
    def compute_hinge(margin):
        return math.log(1 + math.exp(1 - margin))

    top_tile_logits = [-3.0, -3, 2, -3, -3, 0]
    bottom_tile_logits = [9.0, 9, -1, 9, 9, 9]
    logits = torch.tensor([top_tile_logits + bottom_tile_logits])
    in_class_loss = (compute_hinge(2) + compute_hinge(1)) / 2
    expected = (in_class_loss + 4 * compute_hinge(3) + compute_hinge(0)) / 6
    assert compute_clustering_loss(logits, torch.eye(6)[[2]]).item() == pytest.approx(expected)


def test_clustered_tiles_have_highest_and_lowest_attention():
    network = spec.NetworkSpec(
        bag_pooling=spec.AttentionSpec(), head=spec.ClassesSpec(), clustered=2
    )
    readout = Readout(network, 4)
    tiles = torch.randn(7, 4)
    order = readout.compute_tile_scores(tiles)[:, 0].argsort(descending=True)
    expected = torch.cat([readout(tiles), readout.clusters(tiles[order[[0, 1, -1, -2]]]).flatten()])
    torch.testing.assert_close(readout.forward_bags(tiles, [7])[0], expected)
