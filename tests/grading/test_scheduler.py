"""The scheduler on a simulated clock, where a pass takes a known time."""

import math
from pathlib import Path

import pytest

from panda_kit.grading.results import SlideResult
from panda_kit.grading.scheduler import PassScheduler
from panda_kit.inference.aggregation import SlidePrediction
from panda_kit.inference.pass_plan import PassPlan
from panda_kit.slides import SlideRef

PLAN = PassPlan(passes=tuple(range(64)), stages=(1, 8, 16, 32, 64))
# The first slide is nearest to a threshold.
SLIDES = [SlideRef(f"{index:02}", Path()) for index in range(50)]


def build_result(image_id, pass_count):
    margin = (int(image_id) + 1) / 100
    prediction = SlidePrediction(1, 1.0, 1.0, margin, standard_error=pass_count**-0.5)
    partial_logits = dict.fromkeys(PLAN.passes[:pass_count], (0.0,)) if pass_count < 64 else {}
    return SlideResult(image_id, "ok", prediction=prediction, partial_logits=partial_logits)


def simulate_run(deadline, get_seconds_per_pass=lambda now: 1.0):
    """Return each task's target pass count, and each slide's final pass count."""
    now = 0.0
    targets = []
    pass_counts = {}
    scheduler = PassScheduler(SLIDES[::-1], {}, PLAN, deadline, clock=lambda: now)
    while task := scheduler.pop_task():
        image_id = task.slide.image_id
        now += (task.target_pass_count - pass_counts.get(image_id, 0)) * get_seconds_per_pass(now)
        if now > deadline:
            break
        scheduler.finish_task(task, build_result(image_id, task.target_pass_count))
        pass_counts[image_id] = task.target_pass_count
        targets.append(task.target_pass_count)
    return targets, [pass_counts.get(slide.image_id, 0) for slide in SLIDES]


def test_scheduler_reads_each_slide_once_without_deadline():
    assert simulate_run(math.inf) == ([64] * 50, [64] * 50)


def test_scheduler_runs_one_pass_then_all_with_ample_time():
    assert simulate_run(10_000) == ([1] * 50 + [64] * 50, [64] * 50)


def test_scheduler_runs_all_passes_when_they_fit_exactly():
    _, pass_counts = simulate_run(50 * 64)
    assert pass_counts == [64] * 50


@pytest.mark.parametrize("deadline", [60, 400, 1500])
def test_scheduler_prefers_slides_near_threshold(deadline):
    _, pass_counts = simulate_run(deadline)
    assert min(pass_counts) >= 1
    assert pass_counts == sorted(pass_counts, reverse=True)
    assert pass_counts[0] > pass_counts[-1]
    assert sum(pass_counts) > deadline - 32


def test_scheduler_returns_to_single_stages_after_slowdown():
    targets, pass_counts = simulate_run(5000, lambda now: 1.0 if now < 500 else 10.0)
    assert targets[50:55] == [64] * 5
    assert 8 in targets[55:]
    assert sum(count > 1 for count in pass_counts) > 25  # full plans would reach only 15


def test_scheduler_does_not_repeat_task_without_progress():
    partial_result = build_result("00", 1)
    scheduler = PassScheduler(SLIDES[:1], {"00": partial_result}, PLAN)
    scheduler.finish_task(scheduler.pop_task(), partial_result)
    assert scheduler.pop_task() is None
