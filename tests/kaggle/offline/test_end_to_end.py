"""The staged kit goes through the real client and runs as it would on Kaggle."""

import shutil
import subprocess

import nbclient
import nbformat

from panda_kit import Grader
from testing.synthetic_cohort import MINIMAL_RECIPE, write_panda_directory
from tests.kaggle.mock_inputs import (
    TEST_IDS,
    get_competition_path,
    read_details,
    read_submission,
    write_test_set,
)

# A minute passes at each check of the time budget, so training pauses alike on any machine.
FAST_CLOCK = """
import itertools, sys, time
real_monotonic = time.monotonic
minutes = itertools.count(0, 60)
def monotonic():
    is_budget_check = sys._getframe(1).f_globals.get("__name__", "").endswith(".time_budget")
    return next(minutes) if is_budget_check else real_monotonic()
if "train" in sys.orig_argv:
    time.monotonic = monotonic
"""


def test_pushed_kernel_passes_visible_and_hidden_run(run_kaggle, service, minimal_bundle, cohort):
    status, output = run_kaggle("push", "--weights", minimal_bundle, "--submit")
    assert status == 0, output
    assert "Projected time for 1,000 slides" in output and "| s04: 4" in output
    (run,) = service.submissions
    assert "error:" not in run.log
    assert read_submission(run.output / "submission.csv") == [("a", 2), ("b", 2), ("c", 2)]

    shutil.rmtree(run.output)
    write_test_set(get_competition_path(run.root / "input"), cohort)
    status, log = service.execute_kernel(run)
    assert status == 0, log
    s03_grade = Grader(minimal_bundle, runtime="torch").grade(cohort / "s03.tiff").isup_grade
    grades = [0, 5, 2, 2, s03_grade, 0]
    assert read_submission(run.output / "submission.csv") == list(
        zip(TEST_IDS, grades, strict=True)
    )
    rows = read_details(run.output / "submission.details.csv")
    passes = {image_id: int(row["passes"]) for image_id, row in rows.items()}
    assert passes == {"s00": 16, "s05": 16, "s03": 16, "corrupt": 0, "missing": 0}


def test_training_resumes_across_sessions_and_submits_bundle(
    run_kaggle, service, tmp_path, monkeypatch
):
    write_test_set(write_panda_directory(tmp_path / "panda", 12))
    service.competition = tmp_path / "panda"
    service.old_layout = True
    (tmp_path / "sitecustomize.py").write_text(FAST_CLOCK)
    service.variables = {"PYTHONPATH": str(tmp_path)}
    monkeypatch.setattr("panda_kit.cli.kaggle.run_grading_smoke_test", lambda *_: None)
    status, output = run_kaggle(
        "push", "--train", MINIMAL_RECIPE, "--budget", "90m", "--cpu", "--submit"
    )
    assert status == 0, output
    *sessions, grading = service.runs
    assert len(sessions) >= 2 and "Session 1 paused" in output
    assert sum(run.log.count("check: already done") for run in sessions) == len(sessions) - 1
    assert service.submissions == [grading] and "bundle tiny" in grading.log
    (results,) = (tmp_path / "current/runs").iterdir()
    assert (results / "bundle/README.md").exists() and (results / "out-of-fold.csv").exists()


def test_mock_kernel_has_no_network_or_extra_packages(service, tmp_path):
    service.SaveKernel(
        {
            "slug": "alice/probe",
            "newTitle": "probe",
            "competitionDataSources": ["prostate-cancer-grade-assessment"],
            "datasetDataSources": [],
            "text": "import os, socket\n"
            "assert not os.access(os.environ['PANDA_KIT_KAGGLE_INPUT'], os.W_OK)\n"
            "assert socket.socket().connect_ex(('127.0.0.1', 80))\n",
        }
    )
    assert service.execute_kernel(service.runs[0]) == (0, "")
    if ".venv-kaggle" in service.python:
        probe = "import sys; from importlib.util import find_spec as has\n"
        probe += "assert not any(map(has, ['imagecodecs', 'openvino', 'openslide', 'panda_kit']))\n"
        subprocess.run([service.python, "-I", "-c", probe], check=True)


def test_pushed_notebook_grades_and_shows_heatmap(
    run_kaggle, service, minimal_bundle, cohort, monkeypatch
):
    def execute_notebook(run):
        monkeypatch.setenv("PANDA_KIT_KAGGLE_INPUT", str(run.root / "input"))
        notebook = nbformat.reads(run.request["text"], as_version=4)
        resources = {"metadata": {"path": str(run.output)}}
        nbclient.NotebookClient(notebook, resources=resources).execute()
        heatmap_outputs[:] = notebook.cells[-1].outputs
        return 0, ""

    heatmap_outputs = []
    service.execute = execute_notebook
    monkeypatch.setenv("PANDA_KIT_RETRY_SECONDS", "0")
    monkeypatch.setattr("panda_kit.cli.kaggle.run_grading_smoke_test", lambda *_: None)
    status, output = run_kaggle("push", "--weights", minimal_bundle, "--notebook", "--submit")
    assert status == 0, output
    (run,) = service.submissions
    assert run.request["kernelType"] == "notebook"
    assert read_submission(run.output / "submission.csv") == [("a", 2), ("b", 2), ("c", 2)]
    assert any("image/png" in output.get("data", {}) for output in heatmap_outputs)

    write_test_set(get_competition_path(run.root / "input"), cohort)
    shutil.rmtree(run.output)
    run.output.mkdir()
    execute_notebook(run)
    assert read_submission(run.output / "submission.csv")[:2] == [("s00", 0), ("s05", 5)]
    assert not heatmap_outputs
