"""The dry run: a cohort's time and memory, projected from a sample that is really graded."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from panda_kit.bundle import Bundle
from panda_kit.errors import KitError
from panda_kit.execution.resources import MemoryMonitor
from panda_kit.execution.time_budget import get_process_age, subtract_safety_margin
from panda_kit.grading.local_dispatcher import LocalDispatcher
from panda_kit.grading.results import SlideResult
from panda_kit.grading.scheduler import PassScheduler
from panda_kit.grading.slide_writer import SlideWriter
from panda_kit.inference.inference_pool import InferencePool
from panda_kit.inference.options import GradingOptions
from panda_kit.slides import SlideRef

MEMORY_LIMIT_BYTES = 16e9  # on the host, and on each GPU
# The sample would take this long if every slide were as slow as the largest.
MAX_SAMPLE_SECONDS = 40.0
MIN_SAMPLE_SIZE = 4
MAX_SAMPLE_SIZE = 40


@dataclass(frozen=True)
class RunEstimate:
    """A projected run.

    Attributes:
        slide_count: The number of slides that it is projected to.
        startup_seconds: The time from the process's start until the networks were loaded.
        seconds_per_slide: The time per slide, with reading and inference overlapped.
        host_memory: The peak resident bytes of all processes together.
        gpu_memory: The peak bytes on any one GPU, or 0 without one.
        runtime: The description of the runtime that ran the backbones.
        sample: The results of the slides that were timed.
        runtime_notes: The runtime's fallbacks and start-up timings.
    """

    slide_count: int
    startup_seconds: float
    seconds_per_slide: float
    host_memory: int
    gpu_memory: int
    runtime: str
    sample: list[SlideResult]
    runtime_notes: Sequence[str] = ()

    @property
    def seconds(self) -> float:
        """The projected duration."""
        return self.startup_seconds + self.slide_count * self.seconds_per_slide

    def is_within_limits(self, budget_seconds: float) -> bool:
        """Return whether the run fits the budget less its safety margin, and the memory limit."""
        fits_memory = max(self.host_memory, self.gpu_memory) <= MEMORY_LIMIT_BYTES
        return fits_memory and self.seconds <= subtract_safety_margin(budget_seconds)


def estimate_run(
    slides: Sequence[SlideRef],
    bundle: Bundle,
    options: GradingOptions,
    worker_count: int | None = None,
    slide_count: int | None = None,
    writers: Sequence[SlideWriter] = (),
) -> RunEstimate:
    """Grade a sample of `slides` without writing any table, and project the whole run.

    Args:
        slides: The slides to sample from.
        bundle: The weights.
        options: How to run the bundle.
        worker_count: The number of reader processes.
        slide_count: Project to this many similar slides; by default, to `slides` themselves.
        writers: Outputs whose time is included.

    Raises:
        KitError: None of the largest slides can be graded.
    """
    slides = [slide for slide in slides if not slide.failure and slide.path.exists()]
    slides.sort(key=_measure_size)
    slide_count = slide_count or len(slides)
    options = replace(options, expected_slide_count=slide_count)
    inference_pool = InferencePool(bundle, options)
    with (
        MemoryMonitor() as memory,
        LocalDispatcher(
            bundle, options, worker_count=worker_count, writers=writers, inference=inference_pool
        ) as dispatcher,
    ):
        startup_seconds = get_process_age()
        largest = _grade_largest_slide(dispatcher, slides)
        sample_size = MAX_SAMPLE_SECONDS / largest.seconds
        sample_size = int(np.clip(sample_size, MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE))
        start_time = time.monotonic()
        sample = _grade_sample(dispatcher, sample_by_size(slides, sample_size))
        sample_seconds = time.monotonic() - start_time
        gpu_memory = inference_pool.get_peak_gpu_memory()
    graded_count = sum(result.pass_count > 0 for result in sample)
    return RunEstimate(
        slide_count=slide_count,
        startup_seconds=startup_seconds,
        seconds_per_slide=sample_seconds / graded_count if graded_count else largest.seconds,
        host_memory=memory.peak_bytes,
        gpu_memory=gpu_memory,
        runtime=dispatcher.runtime,
        sample=sample,
        runtime_notes=inference_pool.notes,
    )


def sample_by_size(sorted_slides: Sequence[SlideRef], sample_size: int) -> list[SlideRef]:
    """Split slides sorted by size into equal groups, and take the one nearest each group's mean."""
    sizes = np.array([_measure_size(slide) for slide in sorted_slides])
    sample = []
    for indices in np.array_split(np.arange(len(sizes)), min(sample_size, len(sizes))):
        distances = np.abs(sizes[indices] - sizes[indices].mean())
        sample.append(sorted_slides[indices[distances.argmin()]])
    return sample


def _grade_sample(dispatcher: LocalDispatcher, slides: Sequence[SlideRef]) -> list[SlideResult]:
    return list(dispatcher.iter_results(PassScheduler(slides, {}, dispatcher.plan)))


def _grade_largest_slide(
    dispatcher: LocalDispatcher, sorted_slides: Sequence[SlideRef]
) -> SlideResult:
    """The largest gradable slide sets the peak memory, and warms up the runtime."""
    message = "none of the slides tried can be graded"
    example = ""
    for slide in reversed(sorted_slides[-MAX_SAMPLE_SIZE:]):
        [result] = _grade_sample(dispatcher, [slide])
        if result.prediction:
            return result
        example = f" ({result.image_id}: {result.reason})"
    raise KitError(message + example)


def _measure_size(slide: SlideRef) -> int:
    """Return the bytes of a slide's files, which grow with its tissue, as the work does."""
    return sum(path.stat().st_size for path in slide.list_files() if path.is_file())
