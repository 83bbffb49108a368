"""Functions of the training history: the learning rate, the best epochs and early stopping."""

import math

from train.engine.records import History
from train.specs.fit import (
    CosineScheduleSpec,
    CyclicScheduleSpec,
    ExponentialScheduleSpec,
    FitSpec,
    PlateauScheduleSpec,
    StepScheduleSpec,
)


def compute_learning_rate(spec: FitSpec, epoch: float, history: History) -> float:
    """Return the learning rate at a fractional epoch: a linear warm-up, then the schedule."""
    warmup_epochs = min(spec.warmup_epochs, spec.epochs / 2)
    if epoch < warmup_epochs:
        return spec.learning_rate * epoch / warmup_epochs
    schedule = spec.schedule
    match schedule:
        case CosineScheduleSpec():
            progress = (epoch - warmup_epochs) / (spec.epochs - warmup_epochs)
            decay_progress = max(0, (progress - schedule.flat) / (1 - schedule.flat))
            multiplier = (1 + math.cos(math.pi * decay_progress)) / 2
        case StepScheduleSpec():
            multiplier = schedule.factor ** sum(epoch >= milestone for milestone in schedule.after)
        case ExponentialScheduleSpec():
            decay = schedule.factor ** max(0, int(epoch - warmup_epochs) - schedule.sustain)
            multiplier = schedule.least + (1 - schedule.least) * decay
        case CyclicScheduleSpec():
            multiplier = 1 - (1 - schedule.least) * abs(2 * (epoch % 1) - 1)
        case PlateauScheduleSpec():
            multiplier = schedule.factor ** _count_plateaus(spec, schedule.patience, history)
    return spec.learning_rate * multiplier


def rank_epochs(spec: FitSpec, history: History) -> list[int]:
    """Return the epoch indices, best first: by the metric `spec.watch`, then by the loss.

    Without a validation set, the training loss decides.
    """

    def get_sort_key(epoch: int) -> tuple[float, float]:
        row = history[epoch]
        loss = row["held_out_loss" if "held_out_loss" in row else "loss"]
        if spec.watch == "loss":
            return 0, loss
        metric_value = row.get(f"held_out_{spec.watch}", math.nan)
        return (-metric_value if math.isfinite(metric_value) else math.inf), loss

    return sorted(range(len(history)), key=get_sort_key)


def count_epochs_since_best(spec: FitSpec, history: History) -> int:
    """Return the number of epochs that followed the best one."""
    return len(history) - 1 - rank_epochs(spec, history)[0] if history else 0


def is_finished(spec: FitSpec, history: History) -> bool:
    """Return whether the last epoch has run, or the early-stopping patience has run out."""
    if len(history) == spec.epochs:
        return True
    if spec.patience is None or len(history) < spec.keep_best:
        return False
    return count_epochs_since_best(spec, history) >= spec.patience


def _count_plateaus(spec: FitSpec, patience: int, history: History) -> int:
    """Return how often `patience` further epochs have passed with no new best."""
    stall_lengths = [
        count_epochs_since_best(spec, history[: epoch + 1]) for epoch in range(len(history))
    ]
    return sum(length > 0 and length % patience == 0 for length in stall_lengths)
