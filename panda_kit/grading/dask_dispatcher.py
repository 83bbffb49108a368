"""Grading on a Dask cluster. Each Dask worker holds a `LocalDispatcher`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

from panda_kit.bundle import Bundle
from panda_kit.errors import FailureKind
from panda_kit.execution.cluster import DaskCluster
from panda_kit.execution.worker import WorkerError
from panda_kit.grading.dispatcher import Dispatcher
from panda_kit.grading.local_dispatcher import LocalDispatcher
from panda_kit.grading.results import SlideResult
from panda_kit.grading.scheduler import SlideTask
from panda_kit.grading.slide_writer import SlideWriter
from panda_kit.inference.options import GradingOptions


class DaskDispatcher(Dispatcher):
    """Sends tasks to the Dask scheduler at `address`. Other arguments are `LocalDispatcher`'s."""

    def __init__(
        self,
        address: str,
        bundle: Bundle,
        options: GradingOptions,
        *,
        worker_count: int | None = None,
        deadline: float = math.inf,
        writers: Sequence[SlideWriter] = (),
    ) -> None:
        super().__init__(deadline)
        bundle = make_paths_absolute(bundle)
        create_state = partial(_create_local_dispatcher, bundle, options, worker_count, writers)
        self._cluster = DaskCluster(address, create_state)
        self._wait_for_runtime(partial(self._cluster.call, attrgetter("runtime")))

    def get_capacity(self) -> int:
        """Return the cluster's capacity, which changes as workers join and leave."""
        return self._cluster.get_capacity()

    def run_task(self, task: SlideTask) -> SlideResult:
        """Run `task` on whichever Dask worker is free."""
        absolute_task = task._replace(slide=task.slide.make_absolute())
        try:
            return self._cluster.call(LocalDispatcher.run_task, absolute_task)
        except WorkerError as error:
            return task.build_failure_result(FailureKind.READER_FAILED, str(error))

    def close(self) -> None:
        """Cancel the running tasks and release the workers' networks."""
        self._cluster.close()
        super().close()


def make_paths_absolute(bundle: Bundle) -> Bundle:
    """Return `bundle` for a process with another working directory."""
    files = {step.name: bundle.get_weights_path(step).absolute() for step in bundle.manifest.steps}
    return replace(bundle, directory=bundle.directory.absolute(), external_files=files)


def _create_local_dispatcher(
    bundle: Bundle,
    options: GradingOptions,
    worker_count: int | None,
    writers: Sequence[SlideWriter],
) -> LocalDispatcher:
    bundle.check_files()  # this machine may see other files than the coordinator does
    return LocalDispatcher(bundle, options, worker_count=worker_count, writers=writers)
