"""Grading a cohort, with a journal and with tables that are complete at every moment."""

import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from panda_kit.bundle import Bundle
from panda_kit.errors import FailureKind, KitError
from panda_kit.execution.signals import handle_interrupts
from panda_kit.execution.time_budget import compute_deadline
from panda_kit.grading.dispatcher import Dispatcher
from panda_kit.grading.journal import Journal, RunSettings
from panda_kit.grading.legacy_outputs import make_legacy_check
from panda_kit.grading.local_dispatcher import LocalDispatcher
from panda_kit.grading.prediction_tables import PredictionTables
from panda_kit.grading.progress import RunProgress
from panda_kit.grading.result_tables import ResultTables
from panda_kit.grading.results import SlideResult, get_sidecar_path
from panda_kit.grading.scheduler import PassScheduler
from panda_kit.grading.slide_writer import SlideWriter
from panda_kit.inference.options import GradingOptions
from panda_kit.inference.pass_plan import build_pass_plan
from panda_kit.slides import SlideRef

MIN_SAVE_INTERVAL_SECONDS = 5.0
MAX_SAVE_TIME_FRACTION = 0.02  # of the run's duration
DISK_BYTES_PER_SLIDE = 4000
DISK_BYTES_PER_JOURNALLED_PASS = 600
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")
RUN_IN_PROGRESS = "the run has not finished"


@dataclass(frozen=True)
class RunSummary:
    """How a run ended.

    Attributes:
        results: One result for each slide, in the order of the slides.
        runtime: The description of the runtime that ran the backbones.
        resumed_count: How many slides continued from a result in the journal.
        stopped_by: The interrupt or write error that ended the run early.
        is_saved: Whether the tables hold `results`. If not, only the journal does.
    """

    results: list[SlideResult]
    runtime: str
    resumed_count: int
    stopped_by: BaseException | None = None
    is_saved: bool = True


def grade_slides(
    slides: Sequence[SlideRef],
    bundle: Bundle,
    output: Path,
    options: GradingOptions,
    *,
    budget_seconds: float | None = None,
    worker_count: int | None = None,
    report: SlideWriter | None = None,
    scheduler_address: str | None = None,
    overwrite: bool = False,
    save_predictions: bool = False,
) -> RunSummary:
    """Grade `slides`, and write the submission `output` and the tables beside it.

    Args:
        slides: The slides, in the order of the tables' rows.
        bundle: The weights.
        output: The submission's path.
        options: How to run the bundle.
        budget_seconds: End within this time of the process's start.
        worker_count: The number of reader processes.
        report: Writes the report's pages.
        scheduler_address: Grade on the Dask cluster with this address.
        overwrite: Replace files that are not the kit's own unchanged outputs.
        save_predictions: Also write the logits of each member, pass and tile.

    Raises:
        KitError: The run could not start. No slide was graded and no file was changed.
    """
    deadline = compute_deadline(budget_seconds)
    options = replace(options, expected_slide_count=len(slides))
    plan = build_pass_plan(bundle.manifest)
    _check_output_name(output, slides)
    name = bundle.manifest.name
    tables = ResultTables(output, slides, name, overwrite, make_legacy_check(output))
    tables.check_writable()
    prediction_tables = PredictionTables(output.absolute(), bundle, overwrite)
    writers: list[SlideWriter] = [report] if report else []
    if save_predictions:
        writers.append(prediction_tables)
    for writer in writers:
        writer.check_writable([])
    journalled_pass_count = len(plan.passes) if budget_seconds else 0
    if len(slides) == 1:  # starting more readers would only delay the networks
        worker_count = 1
    create_dispatcher = _select_dispatcher(scheduler_address)

    with (
        _open_journal(output, len(slides), journalled_pass_count, overwrite) as journal,
        create_dispatcher(
            bundle, options, worker_count=worker_count, deadline=deadline, writers=writers
        ) as dispatcher,
        handle_interrupts(dispatcher.interrupt),
    ):
        settings = RunSettings(bundle, options, dispatcher.runtime)
        results, unverified_results = journal.load_results(slides, settings)
        resumed_results = _select_fully_written(slides, results, writers)
        scheduler = PassScheduler(
            slides, resumed_results, plan, deadline, unverified_results=unverified_results
        )
        pending_slides = [
            slide
            for slide in slides
            if slide.image_id not in resumed_results or results[slide.image_id].partial_logits
        ]
        for writer in writers:
            writer.check_writable(pending_slides)
        if not save_predictions and pending_slides:
            prediction_tables.remove_tables()  # they would contradict the new grades

        recorder = _ResultRecorder(slides, results, journal, settings, tables, writers)
        resumed_count = len(resumed_results)
        stopped_by: BaseException | None = None
        is_saved = True
        stop_reason = "the budget ran out"
        try:
            recorder.save_outputs(RUN_IN_PROGRESS)
            with RunProgress(len(slides), resumed_results.values()) as progress:
                for result in dispatcher.iter_results(scheduler):
                    progress.add_result(result)
                    recorder.add_result(result)
                    resumed_count += result.is_resumed and result.image_id not in resumed_results
            if dispatcher.interrupted:
                stopped_by = KeyboardInterrupt()
                stop_reason = "the run was interrupted"
        except (OSError, KitError) as error:
            stopped_by = error
            stop_reason = f"the run stopped ({error})"
        finally:
            try:
                recorder.save_outputs(stop_reason)
            except (OSError, KitError) as error:
                stopped_by = stopped_by or error
                is_saved = False
    rows = recorder.list_rows(stop_reason)
    return RunSummary(rows, dispatcher.runtime, resumed_count, stopped_by, is_saved)


class _ResultRecorder:
    """Journals each result at once, and rewrites the tables from time to time."""

    def __init__(
        self,
        slides: Sequence[SlideRef],
        results: dict[str, SlideResult],
        journal: Journal,
        settings: RunSettings,
        tables: ResultTables,
        writers: Sequence[SlideWriter],
    ) -> None:
        self._slides = slides
        self._slides_by_id = {slide.image_id: slide for slide in slides}
        self._results = results
        self._journal = journal
        self._settings = settings
        self._tables = tables
        self._writers = writers
        self._next_save_time = 0.0

    def add_result(self, result: SlideResult) -> None:
        previous = self._results.get(result.image_id)
        if previous and previous.pass_count > result.pass_count:
            return  # grading again only to write a missing page must not discard passes
        self._results[result.image_id] = result
        self._journal.append_result(self._slides_by_id[result.image_id], result, self._settings)
        start_time = time.monotonic()
        if start_time > self._next_save_time:
            self.save_outputs(RUN_IN_PROGRESS)
            interval_seconds = (time.monotonic() - start_time) / MAX_SAVE_TIME_FRACTION
            self._next_save_time = start_time + max(MIN_SAVE_INTERVAL_SECONDS, interval_seconds)

    def save_outputs(self, stop_reason: str) -> None:
        rows = self.list_rows(stop_reason)
        self._tables.write(rows)
        for writer in self._writers:
            writer.write_cohort(self._slides, rows)

    def list_rows(self, stop_reason: str) -> list[SlideResult]:
        """Return a result for every slide. `stop_reason` explains missing and partial ones."""
        rows = []
        for slide in self._slides:
            result = self._results.get(slide.image_id)
            if result is None:
                reason = f"not graded: {stop_reason}"
                result = SlideResult.from_failure(slide.image_id, FailureKind.NOT_REACHED, reason)
            elif result.partial_logits and not result.failure_kind:
                reason = f"not all passes ran: {stop_reason}"
                result = replace(result, reason=reason, failure_kind=FailureKind.INCOMPLETE)
            rows.append(result)
        return rows


def _select_dispatcher(scheduler_address: str | None) -> Callable[..., Dispatcher]:
    if scheduler_address is None:
        return LocalDispatcher
    from panda_kit.grading.dask_dispatcher import DaskDispatcher

    return partial(DaskDispatcher, scheduler_address)


def _select_fully_written(
    slides: Sequence[SlideRef], results: Mapping[str, SlideResult], writers: Sequence[SlideWriter]
) -> dict[str, SlideResult]:
    """Leave out the results that lack a page or a prediction table, so that they run again."""
    selected = {}
    for slide in slides:
        result = results.get(slide.image_id)
        if result is None:
            continue
        has_output = result.status in ("ok", "low_quality")
        if not has_output or all(writer.has_slide(slide, result) for writer in writers):
            selected[slide.image_id] = result
    return selected


def _check_output_name(output: Path, slides: Sequence[SlideRef]) -> None:
    if output.suffix.lower() in SPREADSHEET_SUFFIXES:
        raise KitError(f"{output}: grades are written as CSV; end --output in .csv")
    same_name_paths = [slide.path for slide in slides if slide.path.name == output.name]
    if output.exists() and any(path.exists() and output.samefile(path) for path in same_name_paths):
        raise KitError(f"{output}: is one of the slides; choose another --output")


def _open_journal(output: Path, slide_count: int, pass_count: int, overwrite: bool) -> Journal:
    """Check before the run, not hours into it, that the directory can take the results."""
    bytes_per_slide = DISK_BYTES_PER_SLIDE + DISK_BYTES_PER_JOURNALLED_PASS * pass_count
    required_bytes = slide_count * bytes_per_slide
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        free_bytes = shutil.disk_usage(output.parent).free
        if free_bytes < required_bytes:
            reason = f"the disk has {free_bytes:,} bytes free, and {required_bytes:,} are needed"
            raise KitError(f"{output}: {reason}")
        with tempfile.TemporaryFile(dir=output.parent, buffering=0) as probe_file:
            probe_file.write(b"\0")
        return Journal(get_sidecar_path(output, "journal.jsonl"), overwrite)
    except OSError as error:
        raise KitError(f"{output}: cannot be written ({error.strerror})") from error
