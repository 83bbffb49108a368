"""The training loop.

Every random draw is seeded by its position in the run. A checkpoint therefore needs no random
state, and a resumed run ends with the same weights as an uninterrupted one.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from panda_kit.errors import KitError
from panda_kit.execution.prefetch import map_in_threads
from panda_kit.execution.time_budget import TimeBudget, TimeBudgetExpiredError
from panda_kit.models.network import Network
from panda_kit.models.spec import DetectorHeadSpec
from panda_kit.progress import create_progress_bar
from train.engine.batch_loss import (
    LogitsAndTargets,
    compute_batch_loss,
    concatenate_outputs,
    gather_other_batches,
)
from train.engine.batches import Batch, Dataset, Example, collate_examples
from train.engine.distributed import ProcessGroup
from train.engine.losses import compute_total_loss
from train.engine.metrics import MetricFunction
from train.engine.optimisers import create_optimiser
from train.engine.records import Checkpoint, History, read_checkpoint, write_checkpoint
from train.engine.schedules import compute_learning_rate, is_finished, rank_epochs
from train.engine.top_instances import select_top_instances
from train.specs import FitSpec

logger = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 300
PREFETCHED_BATCH_COUNT = 2


@dataclass(frozen=True)
class TrainingJob:
    """The data and bookkeeping of one network's training.

    Attributes:
        key: The digest of everything that determines the result. Only a checkpoint with this key
            is resumed.
        validation_set: May be empty.
        report_epoch: Called in the main process with the history, after each epoch.
    """

    name: str
    key: str
    seed: int
    checkpoint_path: Path
    training_set: Dataset
    validation_set: Dataset
    compute_metrics: MetricFunction
    report_epoch: Callable[[History], None]


class Trainer:
    """Trains one network in place, with gradient accumulation over micro-batches and processes.

    Attributes:
        step: The number of optimiser steps taken.
        history: One row of losses and metrics per finished epoch.
        best_states: The state dicts of the `spec.keep_best` best epochs, best first.
    """

    def __init__(
        self,
        network: Network,
        spec: FitSpec,
        process_group: ProcessGroup,
        time_budget: TimeBudget,
    ) -> None:
        self.spec = spec
        self.process_group = process_group
        self.time_budget = time_budget
        self.device = process_group.device
        self.is_norm_synchronised = (
            spec.sync_norm and process_group.size > 1 and self.device.type == "cuda"
        )
        self._check_batch_size()
        if self.is_norm_synchronised:
            network = convert_sync_batchnorm(network)
        self.network: Network = network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.norm_layers = [layer for layer in network.modules() if isinstance(layer, _BatchNorm)]
        self.micro_batch_size = spec.micro_batch or spec.batch_size
        self.autocast_dtype = get_autocast_dtype(self.device) if spec.precision == "mixed" else None
        self.scaler = torch.amp.GradScaler(
            self.device.type, enabled=self.autocast_dtype == torch.float16
        )
        self.optimiser = create_optimiser(spec, network)
        self.averaged_model = create_moving_average(network, spec.average) if spec.average else None
        self.step = 0
        self.history: History = []
        self.best_states: dict[int, dict[str, Tensor]] = {}
        self.epoch_loss = 0.0
        self.epoch_seconds = 0.0

    @property
    def evaluation_network(self) -> Network:
        """The network that is validated and finally kept: the moving average, if there is one."""
        return cast(Network, self.averaged_model.module) if self.averaged_model else self.network

    def fit(self, job: TrainingJob) -> History:
        """Train until the last epoch, starting from the job's checkpoint if it exists.

        Raises:
            TimeBudgetExpiredError: The run must pause. A checkpoint has been saved.
        """
        self._resume_from_checkpoint(job)
        step_count = count_steps_per_epoch(len(job.training_set), self.spec)
        self.time_budget.reset_interval()
        progress_bar = create_progress_bar(
            job.name,
            total=step_count * self.spec.epochs,
            unit="step",
            initial=self.step,
            is_visible=self.process_group.is_main_process,
        )
        try:
            with progress_bar:
                while not is_finished(self.spec, self.history):
                    epoch = len(self.history)
                    for loss in self._train_epoch(job, epoch, step_count):
                        progress_bar.set_postfix(epoch=epoch + 1, loss=f"{loss:.3f}", refresh=False)
                        progress_bar.update()
                    self._finish_epoch(job, epoch, step_count)
        except TimeBudgetExpiredError:
            self._save_checkpoint(job)
            raise
        self.network.load_state_dict(self.evaluation_network.state_dict())
        return self.history

    def train_step(self, examples: list[Example], learning_rate: float, name: str) -> float:
        """Take one optimiser step on this process's examples, and return the batch's mean loss.

        `name` identifies the network in error messages.
        """
        self.optimiser.zero_grad()
        batches = [
            collate_examples(examples[start : start + self.micro_batch_size], self.device)
            for start in range(0, len(examples), self.micro_batch_size)
        ]
        other_outputs = gather_other_batches(
            self.spec, batches, self._compute_training_logits, self.process_group
        )
        loss_and_count = self.process_group.run_synchronised(
            lambda: self._accumulate_gradients(batches, other_outputs, name)
        )
        parameters = list(self.network.parameters())
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        self.process_group.all_reduce_tensors([loss_and_count, *gradients])
        mean_loss = float(loss_and_count[0] / loss_and_count[1])
        if not math.isfinite(mean_loss):
            reason = self._explain_non_finite_loss(examples, learning_rate)
            raise KitError(f"{name}: the loss is not finite at step {self.step + 1}: {reason}")

        if self.spec.clip:
            self.scaler.unscale_(self.optimiser)
            torch.nn.utils.clip_grad_norm_(parameters, self.spec.clip)
        for group in self.optimiser.param_groups:
            group["lr"] = learning_rate
        self.scaler.step(self.optimiser)
        self.scaler.update()
        if self.averaged_model:
            self.averaged_model.update_parameters(self.network)
        return mean_loss

    def select_top_instances(self, example: Example) -> Example:
        """Reduce a detector's example to its top tiles. Other examples are returned unchanged."""
        return select_top_instances(example, self.network, self._compute_logits)

    def _check_batch_size(self) -> None:
        batch_size = self.spec.batch_size
        process_count = self.process_group.size
        if batch_size < process_count:
            raise KitError(
                f"fit.batch_size ({batch_size}) must be at least the process count "
                f"({process_count})"
            )
        if self.is_norm_synchronised and batch_size % process_count:
            raise KitError(
                f"fit.batch_size ({batch_size}) must be a multiple of the process count "
                f"({process_count}) when fit.sync_norm is true"
            )

    def _train_epoch(self, job: TrainingJob, epoch: int, step_count: int) -> Iterator[float]:
        """Take the remaining steps of the epoch, yielding each step's loss."""
        self.network.train()
        if self.network.encoder:
            self.network.encoder.requires_grad_(epoch >= self.spec.frozen_epochs)
        checkpoint_time = step_start_time = time.monotonic()
        for examples in self._load_batches(job, epoch, step_count):
            torch.manual_seed(hash((job.seed, self.step, self.process_group.rank)))
            fractional_epoch = (self.step + 0.5) / step_count
            learning_rate = compute_learning_rate(self.spec, fractional_epoch, self.history)
            loss = self.train_step(examples, learning_rate, job.name)
            now = time.monotonic()
            self.step += 1
            self.epoch_loss += loss
            self.epoch_seconds += now - step_start_time
            step_start_time = now
            yield loss
            should_pause, is_checkpoint_due = self.process_group.reduce_any(
                self.time_budget.is_expired(),
                now - checkpoint_time > CHECKPOINT_INTERVAL_SECONDS,
            )
            if should_pause:
                raise TimeBudgetExpiredError
            if is_checkpoint_due:
                self._save_checkpoint(job)
                checkpoint_time = now

    def _finish_epoch(self, job: TrainingJob, epoch: int, step_count: int) -> None:
        row = {"epoch": epoch + 1, "loss": self.epoch_loss / step_count}
        row |= self._validate_network(job)
        row["seconds"] = self.epoch_seconds
        self.history.append(row)
        self._update_best_states(epoch)
        self.epoch_loss = 0.0
        self.epoch_seconds = 0.0
        self._save_checkpoint(job)
        self.process_group.run_on_main_process(lambda: job.report_epoch(self.history))

    def _load_batches(
        self, job: TrainingJob, epoch: int, step_count: int
    ) -> Iterator[list[Example]]:
        """Yield this process's examples for each remaining step of the epoch."""
        indices = job.training_set.sample_epoch_indices(np.random.default_rng([job.seed, epoch]))
        batch_size = min(self.spec.batch_size, len(indices))
        first_step = self.step - epoch * step_count
        shards = [
            self.process_group.get_shard(range(step * batch_size, (step + 1) * batch_size))
            for step in range(first_step, step_count)
        ]

        def load_example(position: int) -> Example:
            rng = np.random.default_rng([job.seed, epoch, 1, position])
            example = job.training_set.get_example(indices[position], rng)
            return example.halve_resolution() if epoch < self.spec.half_size_epochs else example

        prefetch_count = PREFETCHED_BATCH_COUNT * batch_size // self.process_group.size
        loaded = self._prefetch_examples(load_example, chain(*shards), prefetch_count)
        examples = map(self.select_top_instances, loaded)
        for shard in shards:
            yield self.process_group.run_synchronised(partial(list, islice(examples, len(shard))))

    def _prefetch_examples(
        self, load_example: Callable[[int], Example], indices: Iterable[int], prefetch_count: int
    ) -> Iterator[Example]:
        # Before top-instance selection, a detector's batch is too large to hold in memory.
        if isinstance(self.network.readout.spec.head, DetectorHeadSpec):
            prefetch_count = 0
        thread_count = self.process_group.thread_count
        return map_in_threads(load_example, indices, thread_count, prefetch_count)

    def _accumulate_gradients(
        self, batches: list[Batch], other_outputs: list[list[LogitsAndTargets]], name: str
    ) -> Tensor:
        """Backpropagate each micro-batch, and return the loss sum and the example count."""
        loss_and_count = torch.zeros(2, device=self.device)
        for batch, outputs in zip(batches, other_outputs, strict=True):
            try:
                logits = self._compute_training_logits(batch)
                loss = compute_batch_loss(self.spec, logits, batch, outputs)
                self.scaler.scale(loss.differentiated / self.spec.batch_size).backward()
            except torch.OutOfMemoryError:
                raise KitError(
                    f"{name}: a micro-batch of {len(batch.items)} images exceeds the GPU's memory; "
                    f"lower fit.micro_batch from {self.micro_batch_size}, or set most_tiles"
                ) from None
            loss_and_count += torch.stack([loss.reported.detach(), batch.row_weights.sum()])
        return loss_and_count

    def _compute_training_logits(self, batch: Batch) -> Tensor:
        use_batch_statistics = self._uses_batch_statistics(batch)
        for layer in self.norm_layers:
            layer.training = use_batch_statistics
        return self._compute_logits(self.network, batch)

    def _uses_batch_statistics(self, batch: Batch) -> bool:
        """Return whether batch norm normalises with the micro-batch's own statistics.

        Normalising one slide by itself removes its mean features, which carry its grade, and
        grading would then normalise differently. A lone slide uses the running statistics.
        """
        has_several_slides = batch.example_count > 1 or self.is_norm_synchronised
        return has_several_slides and not self.spec.frozen_norm

    def _compute_logits(self, network: Network, batch: Batch) -> Tensor:
        is_enabled = self.autocast_dtype is not None
        with torch.autocast(self.device.type, self.autocast_dtype, enabled=is_enabled):
            return network.forward_bags(batch.items, batch.bag_sizes)

    def _update_best_states(self, epoch: int) -> None:
        if not self.spec.keep_best:
            return
        state = self.evaluation_network.state_dict()
        candidates = self.best_states | {
            epoch: {key: tensor.to("cpu", copy=True) for key, tensor in state.items()}
        }
        ranking = [index for index in rank_epochs(self.spec, self.history) if index in candidates]
        self.best_states = {index: candidates[index] for index in ranking[: self.spec.keep_best]}

    def _validate_network(self, job: TrainingJob) -> dict[str, float]:
        """Return the validation columns of the epoch's history row."""
        if len(job.validation_set) == 0:
            return {}
        self.evaluation_network.eval()
        # Each process has accumulated batch-norm statistics of its own.
        self.process_group.broadcast_tensors(list(self.evaluation_network.buffers()))
        shards = self.process_group.gather_results(
            lambda: list(self._predict_shard(job.validation_set))
        )
        logits, targets = concatenate_outputs(list(chain(*shards)))
        loss = float(compute_total_loss(self.spec, logits, targets).mean())
        metrics = job.compute_metrics(logits.numpy(), targets)
        return {"held_out_loss": loss} | metrics.to_columns(self.spec)

    @torch.no_grad()
    def _predict_shard(self, dataset: Dataset) -> Iterator[LogitsAndTargets]:
        network = self.evaluation_network
        indices = self.process_group.get_shard(range(len(dataset)))
        loaded = self._prefetch_examples(
            lambda index: dataset.get_example(index, None), indices, self.micro_batch_size
        )
        examples = (
            select_top_instances(example, network, self._compute_logits) for example in loaded
        )
        while micro_batch := list(islice(examples, self.micro_batch_size)):
            batch = collate_examples(micro_batch, self.device)
            logits = self._compute_logits(network, batch)
            yield LogitsAndTargets(logits, batch.targets).move_to("cpu")
            self.time_budget.raise_if_expired()

    def _explain_non_finite_loss(self, examples: list[Example], learning_rate: float) -> str:
        local_names = [example.name for example in examples if not np.isfinite(example.items).all()]
        invalid_names = list(chain(*self.process_group.gather_results(lambda: local_names)))
        if invalid_names:
            return f"the input of {', '.join(invalid_names)} is not finite"
        if self.step == 0:
            reason = "the initial weights give a non-finite output"
        else:
            reason = f"training diverged at a rate of {learning_rate:.2g}; lower fit.learning_rate"
        if self.autocast_dtype == torch.float16:
            reason += ", or fp16 overflowed: set fit.precision=fp32"
        return reason

    def _save_checkpoint(self, job: TrainingJob) -> None:
        def write_state() -> None:
            checkpoint = Checkpoint(
                key=job.key,
                name=job.name,
                network=self.network.state_dict(),
                optimiser=self.optimiser.state_dict(),
                scaler=self.scaler.state_dict(),
                average=self.averaged_model.state_dict() if self.averaged_model else None,
                step=self.step,
                history=self.history,
                epoch_loss=self.epoch_loss,
                epoch_seconds=self.epoch_seconds,
                best=self.best_states,
            )
            write_checkpoint(job.checkpoint_path, checkpoint)

        self.process_group.run_on_main_process(write_state)

    def _resume_from_checkpoint(self, job: TrainingJob) -> None:
        if not job.checkpoint_path.exists():
            return
        checkpoint = read_checkpoint(job.checkpoint_path)
        if checkpoint.key != job.key:
            logger.warning(
                "%s: ignoring this checkpoint of step %d, since the data or the recipe has changed",
                job.checkpoint_path,
                checkpoint.step,
            )
            return
        logger.info("  %s: resuming from step %d", job.name, checkpoint.step)
        self.network.load_state_dict(checkpoint.network)
        self.optimiser.load_state_dict(checkpoint.optimiser)
        if checkpoint.scaler:  # The state is empty unless the checkpoint was written in fp16.
            self.scaler.load_state_dict(checkpoint.scaler)
        if self.averaged_model:
            self.averaged_model.load_state_dict(checkpoint.average)
        self.step = checkpoint.step
        self.history = checkpoint.history
        self.epoch_loss = checkpoint.epoch_loss
        self.epoch_seconds = checkpoint.epoch_seconds
        self.best_states = checkpoint.best


def count_steps_per_epoch(example_count: int, spec: FitSpec) -> int:
    """Return the number of full batches, or 1. Each epoch skips a different random remainder."""
    return max(1, example_count // spec.batch_size)


def create_moving_average(network: Network, decay: float) -> AveragedModel:
    """Return an exponential moving average of a network's parameters and buffers.

    The decay is lower in the first updates, so that a short run forgets its initial weights.
    """

    def update_averages(averages: Any, values: Any, update_count: Any) -> None:
        warmup_decay = (1 + int(update_count)) / (10 + int(update_count))
        get_ema_multi_avg_fn(min(decay, warmup_decay))(averages, values, update_count)

    return AveragedModel(network, multi_avg_fn=update_averages, use_buffers=True)


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type that the device supports in hardware, if any."""
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None
