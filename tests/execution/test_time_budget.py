import time

import pytest

from panda_kit import KitError
from panda_kit.execution import time_budget
from panda_kit.execution.time_budget import TimeBudget, TimeBudgetExpiredError


@pytest.fixture
def clock(monkeypatch):
    """A list that holds the value of `time.monotonic`, in a process that is 600 s old."""
    now = [0.0]
    monkeypatch.setattr(time_budget, "get_process_age", lambda: 600)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("6h", 21600), (" 1H 30M", 5400), ("90 min", 5400), ("1.5 hours", 5400), ("45s", 45)],
)
def test_parse_duration_accepts_units(text, seconds):
    assert time_budget.parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "6", "0h", "-1h", "1h30", "1,5h", "500ms", "6:00", "soon"])
def test_parse_duration_rejects_ambiguous_text(text):
    with pytest.raises(KitError, match="number and a unit"):
        time_budget.parse_duration(text)


def test_compute_deadline_counts_from_process_start(clock):
    assert time_budget.compute_deadline(10_000) == 9700 - 600


def test_time_budget_expires_when_next_interval_does_not_fit(clock):
    budget = TimeBudget(1000)  # 600 s are spent and 23 s are reserved
    clock[0] = 150
    assert not budget.is_expired()
    clock[0] = 300
    with pytest.raises(TimeBudgetExpiredError):
        budget.raise_if_expired()
    budget.reset_interval()
    assert not budget.is_expired()
    clock[0] = 377
    assert budget.is_expired()
