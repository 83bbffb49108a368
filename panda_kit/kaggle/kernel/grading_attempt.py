"""One `panda-kit grade` in a child process, monitored through its details table."""

import csv
import logging
import math
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from panda_kit.errors import FailureKind
from panda_kit.execution.subprocesses import run_module, wait_for_exit
from panda_kit.execution.time_budget import subtract_safety_margin
from panda_kit.tables import write_table

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 5.0
# Failures of the run or of the network, which say nothing about the slide.
RUN_FAILURES = frozenset({FailureKind.NOT_REACHED, FailureKind.INFERENCE_FAILED})
# Findings about pixels that were read correctly, and a failure that leaves the grade complete.
FINAL_FAILURES = frozenset(
    {
        FailureKind.NO_TISSUE,
        FailureKind.NOT_H_AND_E,
        FailureKind.LOW_QUALITY,
        FailureKind.TOO_LARGE,
        FailureKind.REPORT_FAILED,
    }
)


@dataclass(frozen=True)
class AttemptResult:
    """What an attempt has made of one slide so far.

    Attributes:
        image_id: The slide's id.
        isup_grade: The grade, or None if there is none yet.
        pass_count: The number of backbone passes behind the grade.
        failure_kind: Why there is no grade, or why passes are missing. None if it is complete.
        details: Its row of the details table, for output only.
    """

    image_id: str
    isup_grade: int | None
    pass_count: int
    failure_kind: FailureKind | None
    details: Mapping[str, str]

    @classmethod
    def parse_row(cls, row: Mapping[str, str]) -> Self:
        """Parse a row of the details table."""
        return cls(
            image_id=row["image_id"],
            isup_grade=int(row["isup_grade"]) if row["isup_grade"] else None,
            pass_count=int(row["passes"]),
            failure_kind=FailureKind(row["failure_kind"]) if row["failure_kind"] else None,
            details=row,
        )

    @property
    def is_graded(self) -> bool:
        """Whether the slide has a grade, perhaps from fewer passes than planned."""
        return self.isup_grade is not None

    @property
    def is_final(self) -> bool:
        """Whether no later attempt can improve on this result."""
        return self.failure_kind is None or self.failure_kind in FINAL_FAILURES

    @property
    def is_unreadable(self) -> bool:
        """Whether the slide was missing or could not be read, which may be temporary."""
        return not (self.is_graded or self.is_final or self.failure_kind in RUN_FAILURES)


@dataclass(frozen=True)
class GradingAttempt:
    """The inputs of one `panda-kit grade`.

    Attributes:
        slide_directory: Holds the slides.
        image_ids: The slides to grade, in order.
        arguments: Further arguments of `panda-kit grade`.
        work_directory: Receives its tables. Attempts that share one resume from one journal.
    """

    slide_directory: Path
    image_ids: Sequence[str]
    arguments: Sequence[str]
    work_directory: Path

    def iter_results(
        self, duration_seconds: float, stall_timeout_seconds: float = math.inf
    ) -> Generator[list[AttemptResult], None, None]:
        """Run the attempt, and yield all its results so far at each poll and at its end.

        The process is terminated if it overruns `duration_seconds`, if it makes no progress for
        `stall_timeout_seconds`, or if the generator is closed.
        """
        self.work_directory.mkdir(exist_ok=True)
        ids_path = self.work_directory / "ids.csv"
        write_table(ids_path, ["image_id"], [[image_id] for image_id in self.image_ids])
        # The child subtracts this margin from its budget again.
        margin_seconds = duration_seconds - subtract_safety_margin(duration_seconds)
        grace_seconds = margin_seconds / 3
        arguments = [
            *("grade", *self.arguments),
            *("--input", self.slide_directory),
            *("--ids", ids_path),
            *("--output", self.work_directory / "grades.csv"),
            *("--budget", f"{duration_seconds + margin_seconds:.1f}s"),
        ]
        last_progress = 0
        last_progress_time = time.monotonic()
        deadline = last_progress_time + duration_seconds + grace_seconds
        with run_module("panda_kit", arguments, grace_seconds) as process:
            while not wait_for_exit(
                process, min(POLL_INTERVAL_SECONDS, deadline - time.monotonic())
            ):
                results = self._read_results()
                yield results
                progress = _measure_progress(results)
                if progress != last_progress:
                    last_progress = progress
                    last_progress_time = time.monotonic()
                if time.monotonic() > min(deadline, last_progress_time + stall_timeout_seconds):
                    logger.warning("Grading has stalled or overrun its budget, and is terminated.")
                    break
        yield self._read_results()

    def _read_results(self) -> list[AttemptResult]:
        path = self.work_directory / "grades.details.csv"
        if not path.exists():
            return []
        with path.open(encoding="utf-8", newline="") as table:
            return [AttemptResult.parse_row(row) for row in csv.DictReader(table)]


def _measure_progress(results: list[AttemptResult]) -> int:
    """Return a count that grows with each pass, and with each slide that is rejected."""
    return sum(result.pass_count + (result.failure_kind not in RUN_FAILURES) for result in results)
