"""Each loss, optimiser and schedule against a worked example or a library."""

import math

import numpy as np
import pytest
import torch
from sklearn.metrics import cohen_kappa_score
from torch import distributions
from torch.testing import assert_close

from panda_kit.tables import Label
from train.engine.batch_loss import compute_batch_loss, gather_other_batches
from train.engine.batches import Example, Target, collate_examples, stack_targets
from train.engine.distributed import ProcessGroup
from train.engine.losses import (
    compute_clustering_loss,
    compute_consistency_loss,
    compute_total_loss,
    zero_largest_losses,
)
from train.engine.optimisers import create_optimiser
from train.engine.schedules import compute_learning_rate, is_finished, rank_epochs
from train.engine.targets import create_slide_target
from train.specs import FitSpec

CPU = torch.device("cpu")


def create_fit_spec(**overrides):
    defaults = {"epochs": 10, "batch_size": 6, "learning_rate": 1, "warmup_epochs": 0}
    return FitSpec(**defaults | overrides)


def compute_slide_losses(spec, head_kind, logits, grades, centres=None):
    targets = [
        create_slide_target(Label("", grade, centre=centre), grade, head_kind, spec)
        for grade, centre in zip(grades, centres or [None] * len(grades), strict=True)
    ]
    return compute_total_loss(spec, torch.tensor(logits).float(), stack_targets(targets)).tolist()


def test_slide_target_encodes_head_and_tasks():
    spec = create_fit_spec(
        tasks=[{"label": "primary"}, {"label": "gleason_sum", "form": "classes"}]
    )
    target = create_slide_target(Label("", 3, (4, 3)), 2.25, "classes", spec)
    head_values = [0, 0, 0.75, 0.25, 0, 0]
    assert target.values.tolist() == [*head_values, *(1, 1, 1, 1, 0), *(0, 0, 1, 0, 0, 0)]
    assert target.grade == 2.25
    assert target.loss_weights.tolist() == [1]
    reached_target = create_slide_target(Label("", 1), 1, "reached", create_fit_spec())
    assert reached_target.values.tolist() == [1, 1, 0, 0, 0, 0]


def test_pseudo_label_does_not_reach_auxiliary_tasks():
    spec = create_fit_spec(tasks=[{"label": "grade", "form": "classes"}])
    target = create_slide_target(Label("", 3), 2.25, "regression", spec)
    assert target.values.tolist() == [2.25, 0, 0, 0, 1, 0, 0]


def test_task_loss_is_weighted_and_ignores_unknown_labels():
    spec = create_fit_spec(tasks=[{"label": "primary", "form": "classes", "weight": 0.08}])
    expected = [math.log(2) + 0.08 * math.log(6), math.log(2)]  # Benign implies Gleason 0+0.
    assert compute_slide_losses(spec, "ordinal", [[0] * 11] * 2, [0, 3]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("squared", [0.25, 9]), ("huber", [0.125, 2.5]), ("log_cosh", np.log(np.cosh([0.5, 3])))],
)
def test_regression_losses(kind, expected):
    spec = create_fit_spec(loss={"kind": kind})
    losses = compute_slide_losses(spec, "regression", [[1.5], [2]], [1, 5])
    assert losses == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("labels", "predicted"),
    [
        ([0, 1, 2, 3, 4, 5], [1, 0, 2, 5, 3, 4]),
        ([0, 0, 0, 1, 1, 4], [1, 0, 2, 3, 1, 5]),
        ([0, 0, 1, 1, 1, 3], [1, 1, 1, 1, 1, 1]),
    ],
)
def test_kappa_loss_is_one_minus_qwk(labels, predicted):
    spec = create_fit_spec(loss={"kind": "kappa"})
    losses = compute_slide_losses(spec, "regression", [[grade] for grade in predicted], labels)
    qwk = cohen_kappa_score(labels, predicted, labels=range(6), weights="quadratic")
    assert np.mean(losses) == pytest.approx(1 - qwk)


def test_mean_variance_loss():
    spec = create_fit_spec(loss={"kind": "classes", "mean": 0.2, "variance": 0.05})
    logits = [[-99, 0, -99, 0, -99, -99]]  # mean 2 and variance 1
    expected = [math.log(2) + 0.2 / 2 + 0.05]
    assert compute_slide_losses(spec, "classes", logits, [3]) == pytest.approx(expected)


def test_centre_selects_loss():
    spec = create_fit_spec(loss={"kind": "squared"}, centres={"Radboud": {"kind": "huber"}})
    centres = ["RADBOUD", "other", None]
    assert compute_slide_losses(spec, "regression", [[3]] * 3, [0] * 3, centres) == [2.5, 9, 9]


def test_mixup_blends_losses_of_both_centres():
    """Half of the default loss and half of the second centre's; none of the first centre's."""
    centres = {"first": {"kind": "log_cosh"}, "second": {"kind": "huber"}}
    spec = create_fit_spec(loss={"kind": "squared"}, centres=centres)
    default_target = create_slide_target(Label("", 0), 0, "regression", spec)
    second_target = create_slide_target(Label("", 0, centre="second"), 0, "regression", spec)
    targets = stack_targets([default_target.blend_with(second_target, 0.5)])
    assert compute_total_loss(spec, torch.tensor([[3.0]]), targets).item() == (9 + 2.5) / 2


def test_tile_loss_combines_with_regression():
    spec = create_fit_spec(loss={"kind": "squared"}, clustering=0.25)
    tile_logits = np.linspace(-2, 2, 12).tolist()
    tile_loss = compute_clustering_loss(torch.tensor([tile_logits]), torch.eye(6)[[4]]).item()
    losses = compute_slide_losses(spec, "regression", [[1, *tile_logits]], [4])
    assert losses == pytest.approx([0.75 * 9 + 0.25 * tile_loss])


def test_zero_largest_losses_keeps_nan():
    assert zero_largest_losses(torch.tensor([3.0, 1, 4, 2]), 2).tolist() == [0, 1, 0, 2]
    assert zero_largest_losses(torch.tensor([1, math.nan]), 1).sum().isnan()


def test_consistency_loss_is_kl_divergence():
    first, second = torch.randn(2, 4, 6)
    categorical_divergence = distributions.kl_divergence(
        distributions.Categorical(logits=first), distributions.Categorical(logits=second)
    )
    class_spec = create_fit_spec(loss={"kind": "classes"})
    assert_close(compute_consistency_loss(class_spec, first, second), categorical_divergence)
    bin_divergences = distributions.kl_divergence(
        distributions.Bernoulli(logits=first), distributions.Bernoulli(logits=second)
    )
    assert_close(
        compute_consistency_loss(create_fit_spec(), first, second), bin_divergences.sum(-1)
    )


def test_micro_batches_give_gradient_of_whole_batch_kappa():
    spec = create_fit_spec(loss={"kind": "kappa"}, consistency=0.5)
    view_pairs = np.random.default_rng(0).normal(size=(6, 2, 1, 3)).astype(np.float32)
    examples = [
        Example("", first_view, Target(np.float32([grade])), second_view)
        for grade, (first_view, second_view) in enumerate(view_pairs)
    ]

    def compute_gradient(micro_batch_size):
        weights = torch.ones(3, 1, requires_grad=True)
        batches = [
            collate_examples(examples[start : start + micro_batch_size], CPU)
            for start in range(0, len(examples), micro_batch_size)
        ]
        other_outputs = gather_other_batches(
            spec, batches, lambda batch: batch.items @ weights, ProcessGroup(CPU)
        )
        for batch, outputs in zip(batches, other_outputs, strict=True):
            compute_batch_loss(
                spec, batch.items @ weights, batch, outputs
            ).differentiated.backward()
        return weights.grad

    assert_close(compute_gradient(2), compute_gradient(6))


def test_over9000_scales_radam_step_and_applies_lookahead():
    layer = torch.nn.Linear(1, 1, bias=False)
    expected = 20.0
    layer.weight.data.fill_(expected)
    optimiser = create_optimiser(create_fit_spec(optimiser="over9000"), layer)
    layer.weight.grad = torch.ones(1, 1)
    for _ in range(3):  # RAdam's first steps are not adaptive.
        optimiser.step()
        expected -= 10 / (expected - 1)
        assert layer.weight.item() == pytest.approx(expected)
    for _ in range(3):  # The sixth step initialises the slow weight.
        optimiser.step()
    slow_weight = layer.weight.item()

    layer.weight.data.fill_(slow_weight - 4)
    optimiser.param_groups[0].update(lookahead_step=11, lr=0)
    optimiser.step()
    assert layer.weight.item() == pytest.approx(slow_weight - 2)


@pytest.mark.parametrize(
    ("schedule", "expected_rates"),
    [
        ({"kind": "cosine", "flat": 0.6}, {0: 1, 6: 1, 8: 0.5, 10: 0}),
        ({"kind": "steps", "after": [3, 5]}, {2.9: 1, 3: 0.1, 6: 0.01}),
        (
            {"kind": "exponential", "sustain": 3, "factor": 0.5, "least": 0.2},
            {3.5: 1, 4: 0.6, 5: 0.4},
        ),
        ({"kind": "cyclic", "least": 0.2}, {2: 0.2, 2.25: 0.6, 2.5: 1}),
    ],
)
def test_schedule_gives_expected_rates(schedule, expected_rates):
    spec = create_fit_spec(schedule=schedule)
    rates = {epoch: compute_learning_rate(spec, epoch, []) for epoch in expected_rates}
    assert rates == pytest.approx(expected_rates)


def test_history_drives_plateau_ranking_and_early_stopping():
    qwks = [math.nan, 0.5, 0.4, 0.3, 0.6, 0.1, 0.2, 0.55]
    history = [
        {"loss": 1, "held_out_qwk": qwk, "held_out_loss": -epoch} for epoch, qwk in enumerate(qwks)
    ]
    spec = create_fit_spec(schedule={"kind": "plateau", "patience": 2}, patience=3)
    rates = [compute_learning_rate(spec, epoch, history[:epoch]) for epoch in range(9)]
    assert rates == [1, 1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25]
    assert [is_finished(spec, history[:count]) for count in (4, 7, 8)] == [False, False, True]
    assert rank_epochs(spec, history)[:3] == [4, 7, 1]
    assert rank_epochs(create_fit_spec(watch="loss"), history)[0] == 7
