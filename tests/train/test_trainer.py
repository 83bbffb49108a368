import itertools
from contextlib import suppress

import numpy as np
import pytest
import torch

from panda_kit.errors import KitError
from panda_kit.execution.time_budget import TimeBudget, TimeBudgetExpiredError
from panda_kit.isup import encode_ordinal_bins
from panda_kit.models.spec import BackboneSpec, NetworkSpec
from tests.train.helpers import TORCHRUN_ARGUMENTS, CountdownBudget, run_python
from tests.train.toy_problem import ToyBagDataset, train_toy_network
from train.engine.backbones import create_network
from train.engine.batches import Example, Target
from train.engine.distributed import ProcessGroup, join_process_group
from train.engine.schedules import compute_learning_rate
from train.engine.trainer import Trainer, create_moving_average
from train.specs import FitSpec


def test_trainer_learns_toy_problem(tmp_path):
    _, history = train_toy_network(tmp_path, epochs=12, average=0.9, clip=1.0, precision="mixed")
    assert history[-1]["accuracy"] == 1
    assert history[-1]["loss"] < history[0]["loss"] / 2


def test_learning_rate_warms_up_and_follows_cosine():
    fit = FitSpec(epochs=5, batch_size=1, learning_rate=2)
    rates = [compute_learning_rate(fit, epoch, []) for epoch in (0, 0.5, 1, 3, 5)]
    assert rates == pytest.approx([0, 1, 2, 1, 0])


@pytest.mark.parametrize("drop_worst", [0, 2])
def test_gradient_accumulation_matches_whole_batch(tmp_path, drop_worst):
    expected, _ = train_toy_network(tmp_path / "whole", drop_worst=drop_worst)
    weights, _ = train_toy_network(tmp_path / "micro", drop_worst=drop_worst, micro_batch=2)
    torch.testing.assert_close(weights, expected)


def test_two_processes_match_one_and_share_errors(tmp_path):
    expected_weights, expected_history = train_toy_network(tmp_path / "one", drop_worst=1)
    run_python(*TORCHRUN_ARGUMENTS, "-m", "tests.train.toy_problem", tmp_path / "two")
    for rank in range(2):
        weights, history, error_message = torch.load(tmp_path / f"two/rank{rank}.pt")
        assert error_message == "unreadable"
        torch.testing.assert_close(weights, expected_weights)
        for column in ("loss", "held_out_loss", "count"):
            assert history[-1][column] == pytest.approx(expected_history[-1][column], rel=1e-4)


@pytest.mark.parametrize(
    ("check_count", "optimiser"), [(7, "adam"), (8, "over9000"), (11, "rmsprop")]
)
def test_paused_training_ends_with_same_weights(tmp_path, check_count, optimiser):
    options = {"dropout": 0.3, "average": 0.9, "batch_size": 6, "epochs": 6, "optimiser": optimiser}
    expected_weights, expected_history = train_toy_network(tmp_path / "whole", **options)
    for pause_count in itertools.count():
        with suppress(TimeBudgetExpiredError):
            budget = CountdownBudget(check_count)
            weights, history = train_toy_network(tmp_path / "paused", time_budget=budget, **options)
            break
        assert pause_count < 30
    assert pause_count > 1
    assert torch.equal(weights, expected_weights)
    assert [row["loss"] for row in history] == [row["loss"] for row in expected_history]


def test_checkpoint_with_other_key_is_ignored_with_warning(tmp_path, caplog):
    train_toy_network(tmp_path / "used", key="other", learning_rate=1.0)
    weights, _ = train_toy_network(tmp_path / "used")
    assert "toy.pt: ignoring this checkpoint of step 15" in caplog.text
    assert torch.equal(weights, train_toy_network(tmp_path / "fresh")[0])


def test_corrupt_checkpoint_is_named(tmp_path):
    train_toy_network(tmp_path)
    path = tmp_path / "toy.pt"
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(KitError, match=r"toy\.pt: corrupt checkpoint"):
        train_toy_network(tmp_path)


def test_moving_average_includes_buffers():
    layer = torch.nn.BatchNorm1d(1)
    average = create_moving_average(layer, 0.1)
    for value in (0.0, 10.0):
        layer.weight.data.fill_(value)
        layer.running_mean.fill_(value)
        average.update_parameters(layer)
    assert average.module.weight.item() == 9
    assert average.module.running_mean.item() == 9


def test_trained_network_equals_validated_average(tmp_path):
    weights, _ = train_toy_network(tmp_path, average=0.9)
    checkpoint = torch.load(tmp_path / "toy.pt")
    assert torch.equal(weights, checkpoint["average"]["module.readout.head.linear.weight"])
    assert not torch.equal(weights, checkpoint["network"]["readout.head.linear.weight"])


def test_non_finite_loss_names_input(tmp_path):
    class NanDataset(ToyBagDataset):
        def get_example(self, index, rng):
            example = super().get_example(index, rng)
            return example._replace(items=example.items * np.nan) if index == 7 else example

    with pytest.raises(KitError, match=r"not finite at step \d+: the input of bag7"):
        train_toy_network(tmp_path, training_set=NanDataset())


def test_non_finite_loss_names_learning_rate(tmp_path):
    with pytest.raises(KitError, match=r"diverged .* lower fit\.learning_rate"):
        train_toy_network(tmp_path, learning_rate=1e37, weight_decay=1.0)


@pytest.mark.parametrize(
    ("fit_options", "uses_running_statistics"),
    [({"micro_batch": 1}, True), ({"frozen_norm": True}, True), ({"micro_batch": 2}, False)],
)
def test_batch_norm_never_normalises_one_slide_by_itself(fit_options, uses_running_statistics):
    """With running statistics, training sees the same logits as grading does."""
    network = create_network(NetworkSpec(backbone=BackboneSpec(name="test_resnet")), False, seed=0)
    images = np.random.default_rng(0).integers(256, size=(2, 3, 32, 32, 3), dtype=np.uint8)
    bins = encode_ordinal_bins(5)
    grading_logits = network.eval()(torch.from_numpy(images))
    grading_loss = -torch.nn.functional.logsigmoid(grading_logits).mean().item()

    fit = FitSpec(epochs=1, batch_size=2, learning_rate=1, precision="fp32", **fit_options)
    trainer = Trainer(network.train(), fit, ProcessGroup(torch.device("cpu")), TimeBudget())
    loss = trainer.train_step([Example("", bag, Target(bins)) for bag in images], 0.0, "network")
    assert (loss == pytest.approx(grading_loss, abs=1e-5)) == uses_running_statistics
    assert (network.encoder.backbone.bn1.num_batches_tracked == 0) == uses_running_statistics


def test_unusable_gpu_falls_back_to_cpu_unless_requested(monkeypatch, caplog):
    """With an old driver, torch counts a GPU that it cannot initialise."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with join_process_group("auto") as process_group:
        assert process_group.device.type == "cpu"
    assert "cuda:0 cannot be used" in caplog.text
    with pytest.raises(KitError, match="driver"), join_process_group("cuda"):
        pass
