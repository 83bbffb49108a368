"""A micro-batch's loss, including losses that depend on the whole batch (kappa and OUSM)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from train.engine.batches import Batch, TargetBatch, concatenate_targets
from train.engine.distributed import ProcessGroup
from train.engine.losses import compute_consistency_loss, compute_total_loss, zero_largest_losses
from train.specs import FitSpec


class LogitsAndTargets(NamedTuple):
    """The logits (rows, outputs) of some examples, and their targets."""

    logits: Tensor
    targets: TargetBatch

    def move_to(self, device: torch.device | str) -> "LogitsAndTargets":
        """Return a copy on `device`."""
        return LogitsAndTargets(self.logits.to(device), self.targets.move_to(device))


class BatchLoss(NamedTuple):
    """The summed loss of one micro-batch.

    Attributes:
        reported: The loss of the micro-batch's own examples.
        differentiated: `reported` plus the loss of the batch's other examples, whose gradient
            also depends on this micro-batch's logits.
    """

    reported: Tensor
    differentiated: Tensor


def concatenate_outputs(outputs: Sequence[LogitsAndTargets]) -> LogitsAndTargets:
    """Concatenate the rows of several micro-batches."""
    logits = torch.cat([output.logits for output in outputs])
    return LogitsAndTargets(logits, concatenate_targets(output.targets for output in outputs))


def compute_batch_loss(
    spec: FitSpec, logits: Tensor, batch: Batch, other_outputs: list[LogitsAndTargets]
) -> BatchLoss:
    """Return the loss of a micro-batch, given its entry of `gather_other_batches`."""
    row_count = batch.targets.row_count
    logits, *second_view_logits = logits.split(row_count)
    whole_batch = concatenate_outputs([LogitsAndTargets(logits, batch.targets), *other_outputs])
    losses = compute_total_loss(spec, whole_batch.logits, whole_batch.targets)
    losses = zero_largest_losses(losses, spec.drop_worst)
    row_losses = losses[:row_count]
    if second_view_logits:
        consistency_losses = compute_consistency_loss(spec, logits, second_view_logits[0])
        row_losses = row_losses + spec.consistency * consistency_losses
    reported = row_losses @ batch.row_weights
    return BatchLoss(reported, reported + losses[row_count:].sum())


@torch.no_grad()
def gather_other_batches(
    spec: FitSpec,
    batches: list[Batch],
    forward: Callable[[Batch], Tensor],
    process_group: ProcessGroup,
) -> list[list[LogitsAndTargets]]:
    """Return, for each micro-batch, the outputs of all other micro-batches of all processes.

    The lists are empty unless the loss depends on the whole batch.
    """
    is_single_batch = process_group.size == 1 and len(batches) == 1
    if is_single_batch or not spec.has_batch_dependent_loss:
        return [[] for _ in batches]
    device = process_group.device
    local_outputs = []
    # The random state is restored, so that the real forward passes get the same dropout masks.
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        for batch in batches:
            logits = forward(batch)[: batch.targets.row_count]
            local_outputs.append(LogitsAndTargets(logits, batch.targets).move_to("cpu"))
    all_outputs = {
        (rank, index): output.move_to(device)
        for rank, outputs in enumerate(process_group.gather_results(lambda: local_outputs))
        for index, output in enumerate(outputs)
    }
    return [
        [output for key, output in all_outputs.items() if key != (process_group.rank, index)]
        for index in range(len(batches))
    ]
