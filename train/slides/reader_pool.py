"""Reads slides in worker processes, so that a crash or timeout affects only one slide."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from panda_kit.errors import FailureKind, KitError, SlideError
from panda_kit.execution.resources import get_cpu_count
from panda_kit.execution.worker_pool import DEFAULT_TIMEOUT_SECONDS, WorkerPool, create_reader_pool
from panda_kit.slides import SlideRef

Result = TypeVar("Result")
MAX_READER_COUNT = 16


@dataclass(frozen=True)
class ReadFailure:
    """Why a slide could not be read."""

    kind: FailureKind
    reason: str


class ReaderPool:
    """Reader processes on this machine, or on each worker of a Dask cluster.

    Args:
        worker_count: The number of local processes.
        scheduler_address: A Dask scheduler, whose workers then replace the local processes.
    """

    def __init__(self, worker_count: int, scheduler_address: str | None = None) -> None:
        self._worker_count = worker_count
        self._cluster = None
        if scheduler_address:
            from panda_kit.execution.cluster import DaskCluster

            self._cluster = DaskCluster(scheduler_address, _create_node_pool)
        local_count = 0 if scheduler_address else worker_count
        self._local_pool = create_reader_pool(local_count, DEFAULT_TIMEOUT_SECONDS)

    @property
    def capacity(self) -> int:
        """The number of slides that can be read concurrently."""
        return max(self._worker_count, self._cluster.get_capacity() if self._cluster else 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        (self._cluster or self._local_pool).close()

    def try_read(
        self, function: Callable[..., Result], slide: SlideRef, *arguments: Any
    ) -> Result | ReadFailure:
        """Return `function(slide, *arguments)` from a reader process. This is thread-safe."""
        try:
            if self._cluster:
                absolute_slide = slide.make_absolute()
                return self._cluster.call(WorkerPool.call, function, absolute_slide, *arguments)[0]
            return self._local_pool.call(function, slide, *arguments)[0]
        except SlideError as error:
            return ReadFailure(error.kind, error.reason)
        except KitError as error:
            return ReadFailure(FailureKind.READER_FAILED, str(error))


def get_default_reader_count() -> int:
    """Return the number of reader processes that keeps this machine's CPUs busy."""
    return min(get_cpu_count(), MAX_READER_COUNT)


def _create_node_pool() -> WorkerPool:
    return create_reader_pool(get_default_reader_count())
