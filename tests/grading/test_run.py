import json
import math
import os
import shutil
import time

import pandas as pd
import psutil
import pytest

from panda_kit import Grader, KitError
from panda_kit.bundle import open_bundle
from panda_kit.errors import FailureKind, SlideError
from panda_kit.execution import worker_pool
from panda_kit.grading import local_dispatcher, run, slide_stages
from panda_kit.grading.journal import Journal
from panda_kit.grading.result_tables import ResultTables
from panda_kit.grading.run import grade_slides
from panda_kit.grading.scheduler import SlideTask
from panda_kit.inference.options import GradingOptions
from panda_kit.slides import SlideRef, find_slides
from tests.grading import fault_injection


@pytest.fixture(scope="module")
def grader(minimal_bundle):
    return Grader(minimal_bundle)


@pytest.fixture(scope="module")
def expected(grader, cohort):
    return {path.stem: grader.grade(path).score for path in sorted(cohort.iterdir())}


@pytest.fixture
def slides(cohort, tmp_path):
    return shutil.copytree(cohort, tmp_path / "slides")


@pytest.fixture
def grade(slides, minimal_bundle, tmp_path):
    def grade(
        options=None, weights=minimal_bundle, output=tmp_path / "out.csv", source=slides, **settings
    ):
        options = options or GradingOptions()
        return grade_slides(find_slides(source), open_bundle(weights), output, options, **settings)

    return grade


def get_scores(summary):
    graded = [result for result in summary.results if result.prediction]
    return {result.image_id: result.prediction.score for result in graded}


def test_grade_slides_isolates_worker_failures(grade, slides, expected, tmp_path, monkeypatch):
    reasons = {
        "bug": "the reader failed (ZeroDivisionError: oops)",
        "crash": "the reader crashed (SIGSEGV)",
        "exceeds_memory": "the reader needed more than 0.5 GB of memory",
        "hang": "the reader hung for 8 s",
        "poison": "the inference worker crashed (SIGABRT)",
    }
    for name in [*reasons, "killed_once"]:
        shutil.copy(slides / "s00.tiff", slides / f"{name}.tiff")
    monkeypatch.setattr(local_dispatcher, "READER_TIMEOUT_RANGE_SECONDS", (8, 8))
    monkeypatch.setattr(worker_pool, "READER_MAX_MEMORY_BYTES", 5e8)
    fault_injection.install(monkeypatch.setattr)
    children_before = psutil.Process().children()
    summary = grade(worker_count=3)
    assert get_scores(summary) == expected | {"killed_once": expected["s00"]}
    failed = [result for result in summary.results if result.status == "failed"]
    assert {result.image_id: result.reason for result in failed} == reasons
    assert set(psutil.Process().children()) <= set(children_before)
    assert math.isnan(pd.read_csv(tmp_path / "out.csv", index_col=0).isup_grade["crash"])
    details = pd.read_csv(tmp_path / "out.details.csv", index_col=0)
    assert math.isnan(details.isup_grade["crash"])
    assert details.failure_kind["crash"] == "reader_failed"
    assert details.failure_kind["poison"] == "inference_failed"


def test_sufficient_budget_runs_full_ensemble(grade, expected):
    summary = grade(budget_seconds=1e6, worker_count=1)
    assert get_scores(summary) == expected
    assert {result.pass_count for result in summary.results} == {16}


def test_deadline_ends_hang_and_rerun_finishes(grade, slides, expected, monkeypatch):
    shutil.copy(slides / "s00.tiff", slides / "hang.tiff")
    iter_results = local_dispatcher.LocalDispatcher.iter_results

    def expire_during_refinement(self, scheduler):
        for result_count, result in enumerate(iter_results(self, scheduler), 1):
            if result_count == 14:
                self.deadline = time.monotonic()
            yield result

    with monkeypatch.context() as patch:
        patch.setattr(local_dispatcher.LocalDispatcher, "iter_results", expire_during_refinement)
        fault_injection.install(patch.setattr)
        hung, *others = grade(budget_seconds=1e6).results
    assert hung.reason == "not graded: the budget ran out"
    assert hung.failure_kind == FailureKind.NOT_REACHED
    assert all(result.prediction for result in others)
    incomplete = [result for result in others if result.failure_kind == FailureKind.INCOMPLETE]
    assert {result.reason for result in incomplete} == {"not all passes ran: the budget ran out"}
    assert get_scores(grade()) == expected | {"hang": expected["s00"]}


def test_journal_resumes_only_unchanged_slides_and_settings(
    grade, slides, minimal_bundle, expected, tmp_path
):
    assert grade().resumed_count == 0
    shutil.copy(slides / "s05.tiff", slides / "s00.tiff")
    with (tmp_path / "out.journal.jsonl").open("a") as journal:
        journal.write('{"format": 2, "key": "truncated')
    summary = grade()
    assert summary.resumed_count == 11
    assert get_scores(summary) == expected | {"s00": expected["s05"]}
    details = (tmp_path / "out.details.csv").read_text()
    assert grade().resumed_count == 12
    assert (tmp_path / "out.details.csv").read_text() == details
    assert grade(GradingOptions(fast=True)).resumed_count == 0

    other_bundle = shutil.copytree(minimal_bundle, tmp_path / "other")
    manifest = json.loads((other_bundle / "manifest.json").read_text())
    manifest["steps"][0]["weight"] = 5
    (other_bundle / "manifest.json").write_text(json.dumps(manifest))
    assert grade(weights=other_bundle).resumed_count == 0


def copy_with_fixed_size_and_time(source, destination):
    destination.parent.mkdir(exist_ok=True)
    destination.write_bytes(source.read_bytes().ljust(1_000_000, b"\0"))
    os.utime(destination, (1e9, 1e9))


def test_journal_distinguishes_files_with_equal_size_and_time(grade, slides, expected, tmp_path):
    for directory, name in ("a", "s00"), ("b", "s05"), ("a", "s03"):
        copy_with_fixed_size_and_time(slides / f"{name}.tiff", tmp_path / directory / "1.tiff")
        assert get_scores(grade(source=tmp_path / directory)) == {"1": expected[name]}


def test_journal_discards_grade_of_temporarily_swapped_file(grade, slides, expected, monkeypatch):
    run_task = local_dispatcher.LocalDispatcher.run_task

    def swap_during_task(self, task):
        if task.slide.image_id != "s00":
            return run_task(self, task)
        original_path = task.slide.path.rename(slides / "original")
        shutil.copy(slides / "s05.tiff", task.slide.path)
        result = run_task(self, task)
        original_path.replace(task.slide.path)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(local_dispatcher.LocalDispatcher, "run_task", swap_during_task)
        assert get_scores(grade())["s00"] == expected["s05"]
    assert get_scores(grade()) == expected


def test_read_tiles_rejects_file_changed_while_reading(grader, slides, monkeypatch):
    def replace_file(*_):
        shutil.copy(slides / "s05.tiff", slides / "s00.tiff")

    monkeypatch.setattr(slide_stages, "extract_slide_tiles", replace_file)
    slide = SlideRef("s00", slides / "s00.tiff")
    with pytest.raises(SlideError, match="changed while"):
        slide_stages.read_tiles(slide, grader.bundle.manifest, grader.options)


def test_grade_tiles_discards_passes_of_replaced_file(grader, slides, expected):
    slide = SlideRef("s00", slides / "s00.tiff")

    def run_task(previous_result, pass_count):
        tiles = slide_stages.read_tiles(slide, grader.bundle.manifest, grader.options)
        task = SlideTask(slide, previous_result, pass_count)
        return slide_stages.grade_tiles(grader, task, tiles).result

    partial_result = run_task(None, 2)
    shutil.copy(slides / "s05.tiff", slide.path)
    assert run_task(partial_result, 4).prediction.score == expected["s05"]


def test_journal_lock_rejects_concurrent_run(grade, tmp_path):
    with Journal(tmp_path / "out.journal.jsonl"), pytest.raises(KitError, match="another run"):
        grade()


def test_failed_start_changes_no_file(grade, tmp_path):
    (tmp_path / "out.csv").write_text("earlier")
    with pytest.raises(KitError, match="device cuda:99 is not available"):
        grade(GradingOptions(device="cuda:99"), overwrite=True)
    assert (tmp_path / "out.csv").read_text() == "earlier"
    assert {path.name for path in tmp_path.iterdir()} == {"slides", "out.csv"}


def test_unwritable_output_is_rejected_before_loading(grade, slides, monkeypatch):
    monkeypatch.setattr(run, "LocalDispatcher", None)
    for output, reason in [
        (slides, "not a file"),
        (slides / "s00.tiff", "is one of the slides"),
        (slides / "s00.tiff/out.csv", "cannot be written"),
    ]:
        with pytest.raises(KitError, match=reason):
            grade(output=output, overwrite=True)
    usage = shutil.disk_usage(slides)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100))
    with pytest.raises(KitError, match="100 bytes free"):
        grade()


def raise_disk_full(*_):
    raise OSError(28, os.strerror(28))


def test_full_disk_stops_run_and_keeps_grades(grade, monkeypatch, tmp_path):
    monkeypatch.setattr(Journal, "append_result", raise_disk_full)
    assert "No space left" in str(grade().stopped_by)
    assert pd.read_csv(tmp_path / "out.csv").isup_grade.count() == 1


def test_disk_that_stays_full_is_early_stop_not_failed_start(grade, monkeypatch):
    monkeypatch.setattr(ResultTables, "write", raise_disk_full)
    summary = grade()
    assert "No space left" in str(summary.stopped_by)
    assert not summary.is_saved
