"""Grading on this machine: reader processes feed the inference workers.

The coordinator only passes messages. So reading overlaps with inference, a crash costs one slide,
and a deadline holds even if a worker hangs.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from panda_kit.bundle import Bundle
from panda_kit.errors import FailureKind, KitError, SlideError
from panda_kit.execution.resources import get_cpu_count
from panda_kit.execution.worker_pool import DEFAULT_TIMEOUT_SECONDS, create_reader_pool
from panda_kit.grading.dispatcher import Dispatcher
from panda_kit.grading.results import SlideResult
from panda_kit.grading.scheduler import SlideTask
from panda_kit.grading.slide_stages import grade_tiles, read_tiles
from panda_kit.grading.slide_writer import SlideWriter
from panda_kit.inference.attribution import SlideAttribution
from panda_kit.inference.inference_pool import InferencePool
from panda_kit.inference.options import GradingOptions
from panda_kit.inference.pass_plan import build_pass_plan
from panda_kit.slides import SlideRef

MIN_DEFAULT_READER_COUNT = 2
MAX_DEFAULT_READER_COUNT = 4
# Under a budget, one slide may hold a reader for this fraction of it, within these bounds.
READER_TIMEOUT_FRACTION = 0.02
READER_TIMEOUT_RANGE_SECONDS = (20.0, DEFAULT_TIMEOUT_SECONDS)


class InferenceBackend(Protocol):
    """Where the networks run. `InferencePool` documents the members."""

    capacity: int

    def load(self) -> str:
        """Load the networks, and return the runtime's description."""

    def call(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
        """Return `function(predictor, *arguments)` and its duration in seconds."""

    def close(self) -> None:
        """Release what `load` acquired."""


class LocalDispatcher(Dispatcher):
    """Starts the reader processes and loads the networks.

    Args:
        bundle: The weights.
        options: How to run them.
        worker_count: The number of reader processes; by default 2 to 4.
        deadline: When to stop, in seconds on `time.monotonic`.
        writers: The outputs to write for each slide.
        inference: Where the networks run; by default in a new `InferencePool`.
    """

    def __init__(
        self,
        bundle: Bundle,
        options: GradingOptions,
        *,
        worker_count: int | None = None,
        deadline: float = math.inf,
        writers: Sequence[SlideWriter] = (),
        inference: InferenceBackend | None = None,
    ) -> None:
        super().__init__(deadline)
        self.bundle = bundle
        self.options = options
        self.writers = writers
        self.plan = build_pass_plan(bundle.manifest)
        self.worker_count = worker_count or get_default_reader_count()
        self._inference = inference or InferencePool(bundle, options)
        self._readers = create_reader_pool(self.worker_count, _compute_reader_timeout(deadline))
        for _ in range(self.worker_count):  # unpickling the function imports the slide libraries
            self._threads.submit(self._readers.call, id, read_tiles)
        self._wait_for_runtime(self._inference.load)

    def get_capacity(self) -> int:
        """Return one task for each reader and each slot of the inference workers."""
        return self.worker_count + self._inference.capacity

    def close(self) -> None:
        """Kill the workers."""
        self._inference.close()
        self._readers.close()
        super().close()

    def run_task(self, task: SlideTask) -> SlideResult:
        """Read the slide, run its passes and write its outputs. A failure becomes its result."""
        start_time = time.monotonic()
        with_attribution = bool(self.writers)
        worker_failure_kind = FailureKind.READER_FAILED
        try:
            task.slide.raise_for_failure()
            tiles, read_seconds = self._readers.call(
                read_tiles, task.slide, self.bundle.manifest, self.options, with_attribution
            )
            worker_failure_kind = FailureKind.INFERENCE_FAILED
            graded, inference_seconds = self._inference.call(
                grade_tiles, task, tiles, with_attribution
            )
        except SlideError as error:
            return task.build_failure_result(
                error.kind, error.reason, time.monotonic() - start_time
            )
        except KitError as error:
            return task.build_failure_result(
                worker_failure_kind, str(error), time.monotonic() - start_time
            )
        seconds = graded.result.seconds + read_seconds + inference_seconds
        result = replace(graded.result, seconds=seconds)
        attribution = SlideAttribution(tiles.tiled_slide, graded.logits, graded.regions)
        return self._write_outputs(task.slide, result, attribution)

    def _write_outputs(
        self, slide: SlideRef, result: SlideResult, attribution: SlideAttribution
    ) -> SlideResult:
        final_result = result
        for writer in self.writers:
            try:
                self._readers.call(writer.write_slide, slide, result, attribution)
            except KitError as error:
                if result.prediction:  # the grade stands
                    reason = f"its report page or prediction table could not be written: {error}"
                    kind = FailureKind.REPORT_FAILED
                    final_result = replace(result, reason=reason, failure_kind=kind)
        return final_result


def get_default_reader_count() -> int:
    """Return half the CPU count, limited to the default range."""
    return min(max(get_cpu_count() // 2, MIN_DEFAULT_READER_COUNT), MAX_DEFAULT_READER_COUNT)


def _compute_reader_timeout(deadline: float) -> float:
    min_seconds, max_seconds = READER_TIMEOUT_RANGE_SECONDS
    timeout_seconds = READER_TIMEOUT_FRACTION * (deadline - time.monotonic())
    return min(max(timeout_seconds, min_seconds), max_seconds)
