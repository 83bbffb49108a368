"""The run that Kaggle scores and that the user never sees. It must write a valid submission.

This process only supervises and writes. Grading runs in child processes, which may fail in any way.
"""

import logging
import math
import os
import tempfile
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from panda_kit.errors import FailureKind, KitError, OutputExistsError
from panda_kit.execution.signals import treat_sigterm_as_interrupt
from panda_kit.execution.time_budget import compute_deadline, subtract_safety_margin
from panda_kit.kaggle.kernel.competition import (
    PLACEHOLDER_GRADE,
    SUBMISSION_FILE,
    read_test_ids,
)
from panda_kit.kaggle.kernel.grading_attempt import AttemptResult, GradingAttempt
from panda_kit.kaggle.kernel.submission import check_table_path, get_details_path, write_submission
from panda_kit.outputs import write_output
from panda_kit.tables import write_table

logger = logging.getLogger(__name__)

# An attempt that makes no progress for this fraction of the budget is terminated.
STALL_TIMEOUT_FRACTION = 1 / 24
MIN_STALL_TIMEOUT_SECONDS = 120.0
# Ungraded slides are retried, with exponential backoff, until none has gained a grade for this
# long. An outage, in which most slides are unreadable, gets longer than a few corrupt files do.
RETRY_SECONDS = 60.0
OUTAGE_RETRY_SECONDS = 1200.0
RETRY_SECONDS_VARIABLE = "PANDA_KIT_RETRY_SECONDS"  # replaces both
FIRST_RETRY_DELAY_SECONDS = 5.0
MAX_RETRY_DELAY_SECONDS = 120.0
# If slides were unreadable, the first attempt leaves this fraction of its time for retrying them.
RETRY_RESERVE_FRACTION = 0.2


class BestResults:
    """The best result of any attempt for each slide, and the two files that hold them."""

    def __init__(self, image_ids: list[str], output_path: Path) -> None:
        self.image_ids = image_ids
        self.output_path = output_path
        self.results = {image_id: _create_untried_result(image_id) for image_id in image_ids}

    @property
    def grades(self) -> dict[str, int]:
        """The grade of each slide that has one."""
        return {
            image_id: result.isup_grade
            for image_id, result in self.results.items()
            if result.isup_grade is not None
        }

    def list_pending(self) -> list[AttemptResult]:
        """Return the results that another attempt may improve, those without a grade first."""
        pending = (result for result in self.results.values() if not result.is_final)
        return sorted(pending, key=lambda result: result.is_graded)

    def merge_results(self, results: Iterable[AttemptResult]) -> None:
        """Keep each result unless an earlier one had more passes."""
        for result in results:
            previous = self.results.get(result.image_id)
            if previous and result.pass_count >= previous.pass_count:
                self.results[result.image_id] = result

    def write_tables(self) -> None:
        """Replace the submission and its details, each atomically."""
        write_submission(self.output_path, self.image_ids, self.grades)
        rows = [result.details for result in self.results.values()]
        header = max(map(list, rows), key=len, default=["image_id"])
        with write_output(get_details_path(self.output_path), overwrite=True) as temporary_path:
            write_table(temporary_path, header, [list(map(row.get, header)) for row in rows])


class Supervisor:
    """Starts grading attempts until every slide is final or nothing more can be gained."""

    def __init__(
        self,
        best_results: BestResults,
        slide_directory: Path,
        arguments: Sequence[str],
        work_directory: Path,
        budget_seconds: float,
    ) -> None:
        self._best_results = best_results
        self._slide_directory = slide_directory
        self._arguments = arguments
        self._work_directory = work_directory
        self._deadline = compute_deadline(budget_seconds)
        self._min_attempt_seconds = budget_seconds - subtract_safety_margin(budget_seconds)
        self._stall_timeout_seconds = max(
            MIN_STALL_TIMEOUT_SECONDS, STALL_TIMEOUT_FRACTION * budget_seconds
        )
        self._attempt_count = 0

    def grade_slides(self) -> None:
        """Grade every slide, and retry those without a grade in case the cause is temporary."""
        self._run_round()
        last_gain_time = time.monotonic()
        delay_seconds = FIRST_RETRY_DELAY_SECONDS
        while self._should_retry(time.monotonic() - last_gain_time):
            time.sleep(min(delay_seconds, self._get_remaining_seconds() / 2))
            delay_seconds = min(2 * delay_seconds, MAX_RETRY_DELAY_SECONDS)
            graded_count = len(self._best_results.grades)
            self._run_round()
            if len(self._best_results.grades) > graded_count:
                last_gain_time = time.monotonic()

    def _should_retry(self, seconds_without_gain: float) -> bool:
        ungraded = [result for result in self._best_results.list_pending() if not result.is_graded]
        if not ungraded or self._get_remaining_seconds() < self._min_attempt_seconds:
            return False
        unreadable_count = sum(result.is_unreadable for result in ungraded)
        is_outage = unreadable_count > len(self._best_results.results) / 2
        return seconds_without_gain < _get_retry_seconds(is_outage)

    def _run_round(self) -> None:
        """Try the pending slides. After a crash or a stall try again, and then on the CPU."""
        self._run_attempt(self._best_results.list_pending())
        if not all(result.is_unreadable for result in self._best_results.list_pending()):
            self._run_attempt(self._best_results.list_pending())
        ungraded = [result for result in self._best_results.list_pending() if not result.is_graded]
        self._run_attempt([result for result in ungraded if not result.is_unreadable], on_cpu=True)

    def _run_attempt(self, pending: list[AttemptResult], on_cpu: bool = False) -> None:
        duration_seconds = self._get_remaining_seconds()
        if not pending or duration_seconds < self._min_attempt_seconds:
            return
        self._attempt_count += 1
        device = "the CPU" if on_cpu else "the requested device"
        logger.info("Attempt %d: %d slides on %s.", self._attempt_count, len(pending), device)
        attempt = GradingAttempt(
            self._slide_directory,
            [result.image_id for result in pending],
            [*self._arguments, "--device", "cpu"] if on_cpu else self._arguments,
            self._work_directory / ("cpu" if on_cpu else "requested"),
        )
        stall_timeout_seconds = math.inf if on_cpu else self._stall_timeout_seconds
        with closing(attempt.iter_results(duration_seconds, stall_timeout_seconds)) as polls:
            for results in polls:
                self._best_results.merge_results(results)
                with suppress(OSError):  # the last submission stands, and the next write may work
                    self._best_results.write_tables()
                is_in_reserve = (
                    self._get_remaining_seconds() < RETRY_RESERVE_FRACTION * duration_seconds
                )
                has_unreadable = any(result.is_unreadable for result in results)
                if self._attempt_count == 1 and is_in_reserve and has_unreadable:
                    break

    def _get_remaining_seconds(self) -> float:
        return max(0.0, self._deadline - time.monotonic())


def grade_test_set(
    competition: Path,
    arguments: Sequence[str],
    output_path: Path,
    budget_seconds: float,
    overwrite: bool = False,
) -> None:
    """Write a submission of placeholders at once, and replace them as grades arrive.

    Args:
        competition: The competition's directory, with `test.csv` and `test_images`.
        arguments: The arguments of `panda-kit grade`.
        output_path: The submission. Its details are written beside it.
        budget_seconds: The time limit, counted from the start of this process.
        overwrite: Whether to replace files that the kit did not write.
    """
    best_results = BestResults(_wait_for_test_ids(competition), output_path)
    _prepare_output(output_path, best_results.image_ids, overwrite)
    best_results.write_tables()
    try:
        with treat_sigterm_as_interrupt(), tempfile.TemporaryDirectory() as work_directory:
            slide_directory = competition / "test_images"
            supervisor = Supervisor(
                best_results, slide_directory, arguments, Path(work_directory), budget_seconds
            )
            supervisor.grade_slides()
    except (Exception, KeyboardInterrupt):
        logger.exception("Grading stopped early. The grades so far stand.")
    with suppress(OSError):
        best_results.write_tables()
    grades = best_results.grades
    logger.info(
        "Wrote %s: %d rows, %d with the placeholder %d.",
        output_path,
        len(best_results.image_ids),
        sum(image_id not in grades for image_id in best_results.image_ids),
        PLACEHOLDER_GRADE,
    )


def _get_retry_seconds(is_outage: bool) -> float:
    default_seconds = OUTAGE_RETRY_SECONDS if is_outage else RETRY_SECONDS
    return float(os.environ.get(RETRY_SECONDS_VARIABLE, default_seconds))


def _wait_for_test_ids(competition: Path) -> list[str]:
    """Read `test.csv`, retrying through an outage, since no submission is possible without it."""
    deadline = time.monotonic() + _get_retry_seconds(is_outage=True)
    while time.monotonic() < deadline:
        with suppress(KitError, OSError):
            return read_test_ids(competition)
        time.sleep(FIRST_RETRY_DELAY_SECONDS)
    return read_test_ids(competition)


def _prepare_output(output_path: Path, image_ids: list[str], overwrite: bool) -> None:
    """Check that the tables may be written.

    Kaggle scores only `submission.csv` and this run must not fail, so a file of the user's under
    that name is renamed instead of stopping the run.
    """
    output_path.parent.mkdir(parents=True, exist_ok=True)
    user_paths = []
    for path in output_path, get_details_path(output_path):
        try:
            check_table_path(path, output_path, image_ids, overwrite)
        except OutputExistsError:
            if output_path.name != SUBMISSION_FILE:
                raise
            user_paths.append(path)
    for path in user_paths:
        backup_path = path.rename(path.with_stem(f"{path.stem}.{uuid.uuid4().hex[:8]}"))
        logger.warning("%s was not written by panda-kit, and is now %s.", path, backup_path)


def _create_untried_result(image_id: str) -> AttemptResult:
    return AttemptResult.parse_row(
        {
            "image_id": image_id,
            "isup_grade": "",
            "status": "failed",
            "reason": "not graded: grading did not start",
            "failure_kind": FailureKind.NOT_REACHED.value,
            "passes": "0",
        }
    )
