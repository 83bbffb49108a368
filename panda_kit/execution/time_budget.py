"""Durations, and time budgets that count from the start of the process."""

import math
import os
import re
import time

import psutil

from panda_kit.errors import KitError

KAGGLE_LIMIT_SECONDS = 6 * 3600.0
# Grading keeps this much of a budget for writing the tables and for the machine's own start-up.
SAFETY_MARGIN_FRACTION = 0.03
MIN_SAFETY_MARGIN_SECONDS = 1.0
# Training keeps this much of a budget for writing a checkpoint and exiting.
CHECKPOINT_RESERVE_FRACTION = 0.02
MIN_CHECKPOINT_RESERVE_SECONDS = 3.0
MAX_CHECKPOINT_RESERVE_SECONDS = 300.0
# The estimated time between two checks is the longest recent one, which decays at each check.
INTERVAL_DECAY = 0.9
MAX_INTERVAL_SECONDS = 600.0

_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION_TERM = re.compile(
    r"(\d+(?:\.\d*)?|\.\d+)\s*(days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s)\s*"
)


class TimeBudgetExpiredError(Exception):
    """The time budget is nearly spent, and the work so far is on disk."""


class TimeBudget:
    """A limit for resumable work, which checks between units whether another unit fits.

    Args:
        budget_seconds: Counted from the start of this process, or of the `torchrun` above it.
    """

    def __init__(self, budget_seconds: float = math.inf) -> None:
        reserve_seconds = min(
            MIN_CHECKPOINT_RESERVE_SECONDS + CHECKPOINT_RESERVE_FRACTION * budget_seconds,
            MAX_CHECKPOINT_RESERVE_SECONDS,
        )
        self._deadline = _get_start_time() + budget_seconds - reserve_seconds
        self._last_check_time = time.monotonic()
        self._interval_seconds = 0.0

    def is_expired(self) -> bool:
        """Return whether the next call, at the recent interval, would come after the deadline."""
        now = time.monotonic()
        elapsed_seconds = now - self._last_check_time
        self._interval_seconds = max(elapsed_seconds, INTERVAL_DECAY * self._interval_seconds)
        self._last_check_time = now
        return now + min(self._interval_seconds, MAX_INTERVAL_SECONDS) >= self._deadline

    def raise_if_expired(self) -> None:
        """Raise `TimeBudgetExpiredError` if `is_expired` is true."""
        if self.is_expired():
            raise TimeBudgetExpiredError

    def reset_interval(self) -> None:
        """Reset the estimated time between `is_expired` calls, at the start of each stage."""
        self._last_check_time = time.monotonic()
        self._interval_seconds = 0.0


def parse_duration(text: str) -> float:
    """Convert "6h", "90 min" or "1h30m" to seconds. A number without a unit is a `KitError`."""
    normalised = text.strip().lower()
    terms = _DURATION_TERM.findall(normalised)
    seconds = sum(float(number) * _SECONDS_PER_UNIT[unit[0]] for number, unit in terms)
    unparsed = _DURATION_TERM.sub("", normalised)
    if unparsed or not seconds:
        raise KitError(f"{text!r} is not a duration; give a number and a unit: 6h, 90m or 1h30m")
    return seconds


def format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours: the largest unit that it has two of."""
    if seconds < 2 * 60:
        return f"{seconds:.1f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.2f} h"


def get_process_age() -> float:
    """Return the seconds since the start of this process, or of the `torchrun` above it."""
    process = psutil.Process()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        process = process.parent() or process
    return time.time() - process.create_time()


def subtract_safety_margin(budget_seconds: float) -> float:
    """Return the seconds of a budget that grading may use."""
    margin_seconds = max(MIN_SAFETY_MARGIN_SECONDS, SAFETY_MARGIN_FRACTION * budget_seconds)
    return budget_seconds - margin_seconds


def compute_deadline(budget_seconds: float | None) -> float:
    """Return the `time.monotonic` value at which grading must stop; infinity without a budget."""
    if budget_seconds is None:
        return math.inf
    return _get_start_time() + subtract_safety_margin(budget_seconds)


def _get_start_time() -> float:
    return time.monotonic() - get_process_age()
