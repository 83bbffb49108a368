"""A toy problem: bags of features that encode their grade.

Run as a module under torchrun, it trains in each process and saves that process's results.
"""

import math
import sys
from pathlib import Path

import numpy as np
import torch

from panda_kit.errors import KitError
from panda_kit.execution.time_budget import TimeBudget
from panda_kit.isup import encode_ordinal_bins
from panda_kit.models.spec import AttentionSpec, NetworkSpec, OrdinalSpec
from train.engine.backbones import create_network
from train.engine.batches import Example, Target
from train.engine.distributed import ProcessGroup, join_process_group
from train.engine.metrics import ValidationMetrics
from train.engine.trainer import Trainer, TrainingJob
from train.specs import FitSpec

DEFAULT_FIT_OPTIONS = {"epochs": 3, "batch_size": 5, "learning_rate": 0.05, "precision": "fp32"}


class ToyBagDataset:
    def __len__(self):
        return 26

    def sample_epoch_indices(self, rng):
        return rng.permutation(len(self))

    def get_example(self, index, rng):
        bins = encode_ordinal_bins(index % 6)
        items = np.tile(2 * bins - 1, (1 + index % 3, 1))
        noise = rng.normal(0, 0.1, items.shape) if rng else 0
        return Example(f"bag{index}", np.float32(items + noise), Target(bins))


class UnreadableDataset(ToyBagDataset):
    def get_example(self, index, rng):
        raise KitError("unreadable")


def train_toy_network(
    directory,
    *,
    time_budget=None,
    process_group=None,
    training_set=None,
    dropout=0.0,
    key="key",
    **fit_options,
):
    """Train with a checkpoint in `directory`, and return the head's weights and the history."""
    spec = NetworkSpec(bag_pooling=AttentionSpec(hidden=4), head=OrdinalSpec(dropout=dropout))
    network = create_network(spec, pretrained=False, seed=0, feature_count=5)
    directory.mkdir(exist_ok=True)
    job = TrainingJob(
        name="toy",
        key=key,
        seed=0,
        checkpoint_path=directory / "toy.pt",
        training_set=training_set or ToyBagDataset(),
        validation_set=ToyBagDataset(),
        compute_metrics=compute_toy_metrics,
        report_epoch=lambda history: None,
    )
    trainer = Trainer(
        network,
        FitSpec(**DEFAULT_FIT_OPTIONS | fit_options),
        process_group or ProcessGroup(torch.device("cpu")),
        time_budget or TimeBudget(),
    )
    history = trainer.fit(job)
    return network.readout.head.linear.weight.detach(), history


def compute_toy_metrics(logits, targets):
    accuracy = float(((logits > 0) == targets.values.numpy()).mean())
    return ValidationMetrics(math.nan, math.nan, {"accuracy": accuracy, "count": len(logits)})


def train_in_process_group(directory):
    with join_process_group("cpu") as process_group:
        error_message = ""
        training_set = ToyBagDataset() if process_group.is_main_process else UnreadableDataset()
        try:
            train_toy_network(directory, process_group=process_group, training_set=training_set)
        except KitError as error:
            error_message = str(error)
        weights, history = train_toy_network(directory, process_group=process_group, drop_worst=1)
        torch.save((weights, history, error_message), directory / f"rank{process_group.rank}.pt")


if __name__ == "__main__":
    train_in_process_group(Path(sys.argv[1]))
