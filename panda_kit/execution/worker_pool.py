"""A pool of worker processes that retries a call after a crash."""

import math
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

import psutil

from panda_kit.execution.worker import Worker, WorkerCrashError, WorkerError

Result = TypeVar("Result")

DEFAULT_TIMEOUT_SECONDS = 600.0
READER_MAX_MEMORY_BYTES = 6e9


class WorkerPool:
    """Identical single-threaded `Worker` processes, shared by any number of calling threads.

    Args:
        worker_count: The number of processes.
        name: What error messages call a worker.
        timeout_seconds: The longest time that a call may take without sending a heartbeat.
        max_memory_bytes: The limit on each process's resident memory.
    """

    def __init__(
        self,
        worker_count: int,
        name: str,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
        max_memory_bytes: float = math.inf,
    ) -> None:
        self.workers = [
            Worker(name, timeout_seconds, max_memory_bytes) for _ in range(worker_count)
        ]
        self._idle_workers: SimpleQueue[Worker] = SimpleQueue()
        for worker in self.workers:
            self._idle_workers.put(worker)

    def call(self, function: Callable[..., Result], *arguments: Any) -> tuple[Result, float]:
        """Wait for an idle worker, and return the call's result and its duration in seconds."""
        worker = self._idle_workers.get()
        start_time = time.monotonic()
        try:
            result = call_with_retry(worker, function, *arguments)
        finally:
            self._idle_workers.put(worker)
        return result, time.monotonic() - start_time

    def close(self) -> None:
        """Kill the processes. Calls in other threads then fail at once."""
        for worker in self.workers:
            worker.close()


def call_with_retry(
    worker: Worker, function: Callable[..., Result], *arguments: Any, is_shared: bool = False
) -> Result:
    """Run `worker.call`, and once more, alone, if the failure may have had another cause.

    Args:
        worker: The process to run in.
        function: A function that pickle can import.
        *arguments: Its picklable arguments.
        is_shared: Other calls run in the worker too, so any failure may be theirs. Otherwise only
            a crash is retried, since the system may have killed the process.
    """
    retried_error = WorkerError if is_shared else WorkerCrashError
    try:
        return worker.call(function, *arguments)
    except retried_error:
        return worker.call(function, *arguments, alone=True)


def create_reader_pool(
    worker_count: int, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
) -> WorkerPool:
    """Start processes for reading slides, each limited to 6 GB or half the machine's memory."""
    max_memory_bytes = min(READER_MAX_MEMORY_BYTES, psutil.virtual_memory().total / 2)
    return WorkerPool(worker_count, "reader", timeout_seconds, max_memory_bytes)
