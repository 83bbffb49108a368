"""The loop that keeps slide tasks running, on this machine or on a cluster."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Self

from panda_kit.errors import KitError
from panda_kit.execution.worker import POLL_INTERVAL_SECONDS
from panda_kit.grading.results import SlideResult
from panda_kit.grading.scheduler import PassScheduler, SlideTask

MAX_RUNNING_TASKS = 1024


class Dispatcher(ABC):
    """Runs tasks concurrently until the scheduler is empty or the deadline passes.

    Attributes:
        runtime: The description of the runtime that runs the backbones.
        deadline: When to stop, in seconds on `time.monotonic`.
        interrupted: Whether `interrupt` was called.
    """

    runtime: str

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.interrupted = False
        self._threads = ThreadPoolExecutor(MAX_RUNNING_TASKS)  # threads start on demand

    @abstractmethod
    def get_capacity(self) -> int:
        """Return how many concurrent tasks keep every worker busy."""

    @abstractmethod
    def run_task(self, task: SlideTask) -> SlideResult:
        """Run one task to its end. Many threads call this at once."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the workers and wait for the threads."""
        self._threads.shutdown(cancel_futures=True)

    def interrupt(self) -> None:
        """Make `iter_results` return. A signal handler may call this."""
        self.interrupted = True

    def iter_results(self, scheduler: PassScheduler) -> Iterator[SlideResult]:
        """Yield each task's result as it finishes."""
        running_tasks: dict[Future[SlideResult], SlideTask] = {}
        while time.monotonic() < self.deadline and not self.interrupted:
            capacity = min(self.get_capacity(), MAX_RUNNING_TASKS)
            while len(running_tasks) < capacity and (task := scheduler.pop_task()):
                running_tasks[self._threads.submit(self.run_task, task)] = task
            if not running_tasks:
                return
            for future in wait(running_tasks, POLL_INTERVAL_SECONDS, FIRST_COMPLETED).done:
                scheduler.finish_task(running_tasks.pop(future), future.result())
                yield future.result()

    def _wait_for_runtime(self, load_runtime: Callable[[], str]) -> None:
        """Set `runtime` to the result of `load_runtime`, or close the dispatcher and raise."""
        timeout_seconds = None if self.deadline == math.inf else self.deadline - time.monotonic()
        try:
            self.runtime = self._threads.submit(load_runtime).result(timeout_seconds)
        except TimeoutError:
            self.close()
            raise KitError("the budget ran out before the networks were loaded") from None
        except BaseException:
            self.close()
            raise
