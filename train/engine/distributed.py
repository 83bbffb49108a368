"""The processes that train together: a single one, or those that torchrun started."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from panda_kit.errors import KitError
from panda_kit.execution.resources import get_cpu_count
from panda_kit.execution.time_budget import TimeBudgetExpiredError
from panda_kit.inference.devices import select_devices

T = TypeVar("T")
# The other processes wait in a collective call while the main process caches a whole cohort.
COLLECTIVE_TIMEOUT = timedelta(days=2)
MAX_LOADER_THREAD_COUNT = 16


@dataclass(frozen=True)
class ProcessGroup:
    """This process's view of the group. Every process must make the same calls in the same order.

    Attributes:
        device: The device that this process trains on.
        rank: This process's index. The main process has rank 0.
        size: The number of processes.
        thread_count: The number of threads that load data for this process.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    thread_count: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is the process that writes the run directory."""
        return self.rank == 0

    def get_shard(self, items: Sequence[T]) -> Sequence[T]:
        """Return this process's part of `items`."""
        return items[self.rank :: self.size]

    def gather_results(self, function: Callable[[], T]) -> list[T]:
        """Call `function` in every process, and return all results in rank order.

        A `KitError`, `OSError` or `TimeBudgetExpiredError` in any process is raised in all of them.
        """
        if self.size == 1:
            return [function()]
        try:
            local_outcome: Any = function()
        except (KitError, OSError, TimeBudgetExpiredError) as error:
            local_outcome = error
        outcomes: list[Any] = [None] * self.size
        distributed.all_gather_object(outcomes, local_outcome)
        errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        if errors:  # A failure takes precedence over a pause.
            raise min(errors, key=lambda error: isinstance(error, TimeBudgetExpiredError))
        return outcomes

    def run_synchronised(self, function: Callable[[], T]) -> T:
        """Like `gather_results`, but only errors are shared. Return this process's result."""
        local_results: list[T] = []
        self.gather_results(lambda: local_results.append(function()))
        return local_results[0]

    def run_on_main_process(self, function: Callable[[], T]) -> T:
        """Call `function` in the main process only, and return its result in every process."""
        results: list[Any] = self.gather_results(function if self.is_main_process else lambda: None)
        return results[0]

    def broadcast_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrite each tensor with the main process's."""
        if self.size > 1:
            for tensor in tensors:
                distributed.broadcast(tensor, 0)

    def all_reduce_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrite each tensor with its sum over all processes."""
        if self.size == 1:
            return
        flat_tensor = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(flat_tensor)
        totals = flat_tensor.split([tensor.numel() for tensor in tensors])
        for tensor, total in zip(tensors, totals, strict=True):
            tensor.copy_(total.view(tensor.shape))

    def reduce_any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether any process has set it."""
        counts = torch.tensor(flags, dtype=torch.float32)
        self.all_reduce_tensors([counts])
        return [bool(count) for count in counts]


@contextmanager
def join_process_group(device_name: str = "auto") -> Iterator[ProcessGroup]:
    """Join torchrun's process group, if any. Each process uses the GPU of its local rank.

    Args:
        device_name: `cuda`, `cpu`, or `auto` for a GPU if a usable one exists.
    """
    rank = int(os.environ.get("RANK", 0))
    size = int(os.environ.get("WORLD_SIZE", 1))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if rank > 0:  # Only the main process reports progress.
        logging.getLogger("train").setLevel(logging.ERROR)

    device = _select_device(device_name, local_rank, local_size)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True  # A resumed run must end with the same weights.
    if size > 1:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
    thread_count = min(max(1, get_cpu_count() // local_size), MAX_LOADER_THREAD_COUNT)
    try:
        yield ProcessGroup(device, rank, size, thread_count)
    finally:
        if size > 1:
            distributed.destroy_process_group()


def _select_device(device_name: str, local_rank: int, local_size: int) -> torch.device:
    devices = select_devices(device_name)
    if devices[0].type == "cpu":
        return devices[0]
    if len(devices) < local_size:
        raise KitError(f"{local_size} processes need one GPU each, but {len(devices)} are usable")
    return devices[local_rank]
