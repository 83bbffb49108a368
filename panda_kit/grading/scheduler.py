"""Deciding which slide gets how many passes next."""

import heapq
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from panda_kit.errors import FailureKind
from panda_kit.grading.results import SlideResult
from panda_kit.inference.pass_plan import PassPlan
from panda_kit.slides import SlideRef

EMA_DECAY = 0.8  # of the measured time per pass, at each result
SAFETY_FACTOR = 1.2  # the pending passes must fit even if they are this much slower


class SlideTask(NamedTuple):
    """A request to read a slide and run passes on it.

    Attributes:
        slide: The slide.
        previous_result: The result that this task refines, if there is one.
        target_pass_count: How many of the plan's passes the slide should have afterwards.
        unverified_result: A result from release 0.1.0, to reuse if the slide proves unchanged.
    """

    slide: SlideRef
    previous_result: SlideResult | None
    target_pass_count: int
    unverified_result: SlideResult | None = None

    def build_failure_result(
        self, kind: FailureKind, reason: str, seconds: float = 0.0
    ) -> SlideResult:
        """Return the result of this task failing. A previous task's grade stands."""
        if self.previous_result:
            reason = f"further passes failed: {reason}"
            return replace(self.previous_result, reason=reason, failure_kind=FailureKind.INCOMPLETE)
        return replace(SlideResult.from_failure(self.slide.image_id, kind, reason), seconds=seconds)


class PassScheduler:
    """Orders the tasks of a run.

    Without a deadline, each slide gets all its passes in one task. With one, every slide first
    gets the fewest passes that give a grade. The slide whose grade is least certain is then
    refined: to the full plan if all pending passes fit at the measured speed, and otherwise by one
    stage.

    Args:
        slides: The run's slides.
        known_results: Results to continue from, by image id.
        plan: The bundle's passes.
        deadline: When the run must end, in seconds on `clock`.
        clock: Returns the time in seconds.
        unverified_results: Results from release 0.1.0, by image id.
    """

    def __init__(
        self,
        slides: Iterable[SlideRef],
        known_results: Mapping[str, SlideResult],
        plan: PassPlan,
        deadline: float = math.inf,
        clock: Callable[[], float] = time.monotonic,
        unverified_results: Mapping[str, SlideResult] | None = None,
    ) -> None:
        self.plan = plan
        self.deadline = deadline
        self.clock = clock
        self._unverified_results = unverified_results or {}
        self._new_slides: deque[SlideRef] = deque()
        self._refinement_queue: list[tuple[float, str, SlideRef, SlideResult]] = []
        self._pending_pass_count = 0
        self._recent_seconds = 0.0
        self._recent_pass_count = 0.0
        self._last_result_time = clock()
        for slide in slides:
            if slide.image_id in known_results:
                self._enqueue_refinement(slide, known_results[slide.image_id])
            else:
                self._new_slides.append(slide)

    def pop_task(self) -> SlideTask | None:
        """Return the next task, or `None` if there is none until a running one finishes."""
        full_count = len(self.plan.passes)
        if self._new_slides:
            slide = self._new_slides.popleft()
            target_count = full_count if self.deadline == math.inf else self.plan.stages[0]
            unverified_result = self._unverified_results.get(slide.image_id)
            return SlideTask(slide, None, target_count, unverified_result)
        if not self._refinement_queue:
            return None
        has_time = self._can_finish_pending_passes()
        _, _, slide, result = heapq.heappop(self._refinement_queue)
        completed_count = len(result.partial_logits)
        self._pending_pass_count -= full_count - completed_count
        target_count = full_count if has_time else self.plan.get_next_stage(completed_count)
        return SlideTask(slide, result, target_count)

    def finish_task(self, task: SlideTask, result: SlideResult) -> None:
        """Update the measured speed, and queue the slide again if passes are pending."""
        previous_count = len(task.previous_result.partial_logits) if task.previous_result else 0
        completed_count = len(result.partial_logits) or task.target_pass_count
        now = self.clock()
        elapsed_seconds = now - self._last_result_time
        self._last_result_time = now
        self._recent_seconds = EMA_DECAY * self._recent_seconds + elapsed_seconds
        self._recent_pass_count *= EMA_DECAY
        self._recent_pass_count += completed_count - previous_count
        if len(result.partial_logits) > previous_count:  # a task without progress is not retried
            self._enqueue_refinement(task.slide, result)

    def _can_finish_pending_passes(self) -> bool:
        if not self._recent_pass_count:
            return self.deadline == math.inf
        seconds_per_pass = self._recent_seconds / self._recent_pass_count
        required_seconds = self._pending_pass_count * seconds_per_pass * SAFETY_FACTOR
        return self.clock() + required_seconds < self.deadline

    def _enqueue_refinement(self, slide: SlideRef, result: SlideResult) -> None:
        if result.prediction and result.partial_logits:
            entry = (result.prediction.z_score, slide.image_id, slide, result)
            heapq.heappush(self._refinement_queue, entry)
            self._pending_pass_count += len(self.plan.passes) - len(result.partial_logits)
