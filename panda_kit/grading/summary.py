"""The text that ends a run or a dry run."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from panda_kit.bundle import Bundle
from panda_kit.errors import FailureKind
from panda_kit.execution.time_budget import format_duration, get_process_age, subtract_safety_margin
from panda_kit.grading.dry_run import MEMORY_LIMIT_BYTES, RunEstimate
from panda_kit.grading.results import SlideResult
from panda_kit.grading.run import RunSummary

MAX_LISTED_SLIDES = 50  # the details table lists all
MAX_LISTED_FILES = 5


def describe_run(summary: RunSummary, bundle: Bundle) -> str:
    """List the slides that have no grade with their reasons, then summarise the run in one line."""
    results = summary.results
    ungraded = [result for result in results if not result.prediction]
    rejected = [result for result in ungraded if result.failure_kind != FailureKind.NOT_REACHED]
    lines = [_describe_failure(result) for result in rejected[:MAX_LISTED_SLIDES]]
    if len(rejected) > MAX_LISTED_SLIDES:
        lines.append(f"... and {len(rejected) - MAX_LISTED_SLIDES} more, in the details table")
    not_reached = Counter(
        result.reason for result in ungraded if result.failure_kind == FailureKind.NOT_REACHED
    )
    lines += [f"{count:,} {reason}" for reason, count in not_reached.items()]

    graded = [result for result in results if result.prediction]
    counts = {
        "from the journal": summary.resumed_count,
        "with quality flags": sum(bool(result.quality_flags) for result in graded),
        "with fewer passes than planned": sum(bool(result.partial_logits) for result in graded),
        "without a report page or prediction table": sum(
            result.failure_kind == FailureKind.REPORT_FAILED for result in graded
        ),
    }
    notes = ", ".join(f"{count} {label}" for label, count in counts.items() if count)
    totals = f"Graded {len(graded)} of {len(results)} slides"
    if notes:
        totals += f" ({notes})"
    duration = format_duration(get_process_age())
    lines.append(f"{totals} in {duration}, by {summary.runtime}, with the bundle {bundle.label}.")
    return "\n".join(lines)


def describe_skipped_files(paths: Sequence[Path]) -> str:
    """Count the files in the input that are not slides, and name the first few."""
    names = [path.name for path in paths[:MAX_LISTED_FILES]]
    if len(paths) > MAX_LISTED_FILES:
        names.append("...")
    subject = "1 file that is not a slide"
    if len(paths) > 1:
        subject = f"{len(paths):,} files that are not slides"
    return f"Skipped {subject}: {', '.join(names)}"


def describe_estimate(estimate: RunEstimate, bundle: Bundle, budget_seconds: float) -> str:
    """Compare a dry run's projected time and memory with the budget and the memory limit."""
    lines = [_describe_failure(result) for result in estimate.sample if not result.prediction]
    lines.append(
        f"Timed {len(estimate.sample)} slides by {estimate.runtime}, "
        f"with the bundle {bundle.label}."
    )
    lines += estimate.runtime_notes
    lines.append(
        f"Start-up takes {format_duration(estimate.startup_seconds)}, "
        f"and a slide {estimate.seconds_per_slide:.2f} s."
    )
    usable_seconds = subtract_safety_margin(budget_seconds)
    lines.append(
        f"Projected time for {estimate.slide_count:,} slides: "
        f"{_describe_usage(estimate.seconds, usable_seconds, format_duration)} "
        f"(the budget of {format_duration(budget_seconds)} less its margin)"
    )
    lines.append(f"Peak memory: {_describe_memory(estimate.host_memory)}")
    if estimate.gpu_memory:
        lines.append(f"Peak GPU memory: {_describe_memory(estimate.gpu_memory)}")
    conclusion = "fits" if estimate.is_within_limits(budget_seconds) else "does not fit"
    lines.append(f"The ensemble {conclusion}.")
    return "\n".join(lines)


def _describe_failure(result: SlideResult) -> str:
    return f"{result.image_id}: {result.status}: {result.reason}"


def _describe_usage(used: float, limit: float, format_value: Callable[[float], str]) -> str:
    direction = "to spare" if used <= limit else "over"
    difference = format_value(abs(limit - used))
    return f"{format_value(used)} of {format_value(limit)}, {difference} {direction}"


def _describe_memory(byte_count: float) -> str:
    return _describe_usage(byte_count, MEMORY_LIMIT_BYTES, lambda size: f"{size / 1e9:.1f} GB")
