import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import tifffile

from panda_kit import Grader
from panda_kit.cli import main
from panda_kit.grading import dry_run

KERNEL = [sys.executable, Path(__file__).parents[2] / "kernel.py"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_grade(*arguments):
    return main(["grade", *map(str, arguments)])


def read_details():
    return pd.read_csv("submission.details.csv", index_col="image_id")


def test_kernel_grades_real_slides_with_starter(real_slides):
    process = subprocess.run(
        [*KERNEL, "--input", real_slides[0].parent], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "Graded 2 of 2 slides" in process.stdout
    assert "bundle starter (trained on" in process.stdout
    assert "weights fetch pnd" in process.stdout.splitlines()[-1]
    grader = Grader()
    rows = [f"{path.stem},{grader.grade(path).isup_grade}\n" for path in real_slides]
    assert Path("submission.csv").read_text() == "".join(["image_id,isup_grade\n", *rows])
    assert list(read_details())[:7] == [
        *("isup_grade", "score", "cancer_probability", "status", "reason", "passes", "seconds")
    ]


def test_grade_isolates_bad_slides(cohort, minimal_bundle, capsys):
    slides = shutil.copytree(cohort, Path("slides"))
    (slides / "notes.docx").write_text("notes")
    os.truncate(slides / "s03.tiff", 5000)
    resolution_tags = {"resolution": (5000, 5000), "resolutionunit": "centimeter"}
    tifffile.imwrite(slides / "s04.tiff", np.full((600, 600, 3), 255, np.uint8), **resolution_tags)
    assert run_grade("--input", slides, "--weights", minimal_bundle) == 1
    output = capsys.readouterr().out
    assert "s03: failed: " in output
    assert "s04: no_tissue: " in output
    assert "Skipped 1 file that is not a slide: notes.docx" in output
    assert "Graded 10 of 12" in output
    assert "\ns03,\ns04,\ns05,5\n" in Path("submission.csv").read_text()
    assert read_details().status.value_counts().to_dict() == {"ok": 10, "failed": 1, "no_tissue": 1}


@pytest.mark.parametrize(
    ("invalid_arguments", "reason"),
    [
        (["--weights", "absent"], "absent: not a weight bundle"),
        (["--input", "absent"], "absent: no such"),
        (["--budget", "6"], "not a duration"),
        (["--budget", "1s"], "budget ran out before"),
        (["--ids", "ids.csv", "--output", "ids.csv"], "is the --ids table"),
        (["--slide-count", "5"], "needs --dry-run"),
        (["--output", "grades.xlsx"], "grades are written as CSV"),
    ],
)
def test_grade_writes_nothing_on_invalid_arguments(
    cohort, minimal_bundle, capsys, invalid_arguments, reason
):
    Path("ids.csv").write_text("image_id\ns00\n")
    assert run_grade("--input", cohort, "--weights", minimal_bundle, *invalid_arguments) == 2
    assert reason in capsys.readouterr().err
    assert [(p.name, p.read_text()) for p in Path().iterdir()] == [("ids.csv", "image_id\ns00\n")]


@pytest.mark.parametrize(
    ("options", "slide_count", "status"),
    [([], "12", 0), (["--budget", "2s", "--slide-count", "1000"], "1,000", 1)],
)
def test_dry_run_projects_and_writes_nothing(
    cohort, minimal_bundle, capsys, options, slide_count, status
):
    assert (
        run_grade("--input", cohort, "--weights", minimal_bundle, "--dry-run", *options) == status
    )
    output = capsys.readouterr().out
    assert f"Projected time for {slide_count} slides" in output
    assert "Peak memory" in output
    assert ("does not fit" in output) == bool(status)
    assert not list(Path().iterdir())


def test_output_rejects_directory_name(cohort, capsys):
    with pytest.raises(SystemExit):
        run_grade("--input", cohort, "--output", "results/")
    assert "got the directory 'results/'" in capsys.readouterr().err


def test_output_expands_tilde(cohort, minimal_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert (
        run_grade("--input", cohort / "s00.tiff", "--weights", minimal_bundle, "--output=~/a.csv")
        == 0
    )
    assert (tmp_path / "home/a.csv").is_file()


def test_run_estimate_checks_memory_and_time():
    assert dry_run.RunEstimate(1000, 5, 1, 4e9, 15e9, "", []).is_within_limits(3600)
    assert not dry_run.RunEstimate(1000, 5, 1, 17e9, 0, "", []).is_within_limits(3600)
    assert not dry_run.RunEstimate(1000, 5, 3.5, 4e9, 0, "", []).is_within_limits(
        3600
    )  # the margin counts


def restore_sigint():
    """A shell's background jobs, as these tests may be, start with it ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.fixture
def start_run(cohort, minimal_bundle):
    """Start a run on 240 slides, and return once it has journalled something new."""
    Path("slides").mkdir()
    for index in range(240):
        os.link(cohort / f"s{index % 12:02}.tiff", f"slides/{index:03}x.tiff")
    journal = Path("submission.journal.jsonl")

    def get_journal_size():
        return journal.stat().st_size if journal.exists() else 0

    def start_run(*options, wait=True):
        initial_size = get_journal_size()
        command = [*KERNEL, "--input", "slides", "--weights", minimal_bundle, *options]
        process = subprocess.Popen(
            command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL, preexec_fn=restore_sigint
        )
        while wait and get_journal_size() <= initial_size and process.poll() is None:
            time.sleep(0.005)
        return process

    return start_run


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_keeps_finished_grades(start_run, signal_number):
    process = start_run()
    process.send_signal(signal_number)
    assert process.wait(60) == 130
    table = read_details()
    assert 0 < table.isup_grade.count() < len(table) == 240
    assert set(table.reason.dropna()) == {"not graded: the run was interrupted"}


def test_repeated_kills_change_no_grade(start_run, cohort, minimal_bundle):
    rng = random.Random(0)
    orphans = []
    for kill in range(12):
        is_during_startup = kill % 4 == 0
        options = ["--budget", "1h"] if kill % 2 else []
        process = start_run(*options, wait=not is_during_startup)
        time.sleep(rng.uniform(0, 2 if is_during_startup else 0.05))
        orphans += psutil.Process(process.pid).children()
        process.kill()
        assert process.wait() == -signal.SIGKILL
        if Path("submission.csv").exists():
            assert len(pd.read_csv("submission.csv")) == 240
    assert start_run().wait() == 0
    grader = Grader(minimal_bundle)
    expected = [grader.grade(path) for path in sorted(cohort.iterdir())] * 20
    assert read_details().score.tolist() == [round(grade.score, 6) for grade in expected]
    assert read_details().isup_grade.tolist() == [grade.isup_grade for grade in expected]
    assert not [p for p in orphans if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
