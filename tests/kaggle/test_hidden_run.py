"""The hidden run's supervisor, with a fake `panda-kit grade` that fails as it is told to."""

import json
import time
from typing import NamedTuple

import psutil
import pytest

from panda_kit.errors import OutputExistsError
from panda_kit.execution.subprocesses import run_module
from panda_kit.kaggle.kernel import grading_attempt, hidden_run
from tests.kaggle.mock_inputs import read_submission

IMAGE_IDS = ["a", "b", "c", "a"]
FAKE_GRADER = """
import json, os, pathlib, signal, sys, time
options = dict(zip(sys.argv[2::2], sys.argv[3::2]))
directory = pathlib.Path(__file__).parent
index = len(list(directory.glob("call*")))
image_ids = "".join(pathlib.Path(options["--ids"]).read_text().split()[1:])
call = [image_ids, options.get("--device"), os.getpid()]
(directory / f"call{index:03}").write_text(json.dumps(call))
signal.signal(signal.SIGTERM, signal.SIG_IGN)
attempts = json.loads((directory / "attempts").read_text())
rows, ending = attempts[min(index, len(attempts) - 1)]
(directory / "table").write_text("\\n".join(["image_id,isup_grade,failure_kind,passes", *rows]))
(directory / "table").replace(options["--output"].replace(".csv", ".details.csv"))
exec(ending)
"""
EXIT = ""
CRASH = "os.kill(os.getpid(), signal.SIGKILL)"
HANG = "time.sleep(600)"
ALL_GRADED = ["a,5,,8", "b,1,,8", "c,0,,8"]


class Outcome(NamedTuple):
    grades: list  # of the submission
    calls: list  # each attempt's ids and --device


@pytest.fixture
def supervise(tmp_path, monkeypatch):
    """Run the supervisor. Each argument is an attempt's rows and ending; the last one repeats."""
    (tmp_path / "fake_grader.py").write_text(FAKE_GRADER)
    (tmp_path / "test.csv").write_text("\n".join(["image_id", *IMAGE_IDS]))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(grading_attempt, "POLL_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(hidden_run, "FIRST_RETRY_DELAY_SECONDS", 0.05)
    monkeypatch.setattr(
        grading_attempt,
        "run_module",
        lambda _, arguments, grace_seconds: run_module("fake_grader", arguments, 0.1),
    )

    def run_supervisor(
        *attempts,
        seconds=600,
        stall_seconds=600,
        retry_seconds=0,
        outage_seconds=0,
        output_name="submission.csv",
        overwrite=False,
    ):
        (tmp_path / "attempts").write_text(json.dumps(attempts))
        monkeypatch.setattr(hidden_run, "MIN_STALL_TIMEOUT_SECONDS", stall_seconds)
        monkeypatch.setattr(hidden_run, "RETRY_SECONDS", retry_seconds)
        monkeypatch.setattr(hidden_run, "OUTAGE_RETRY_SECONDS", outage_seconds)
        monkeypatch.setattr(hidden_run, "compute_deadline", lambda _: time.monotonic() + seconds)
        hidden_run.grade_test_set(tmp_path, [], tmp_path / output_name, 24, overwrite)
        calls = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("call*"))]
        assert not any(psutil.pid_exists(pid) for *_, pid in calls)
        image_ids, grades = zip(*read_submission(tmp_path / output_name), strict=True)
        assert list(image_ids) == IMAGE_IDS
        return Outcome(list(grades), [(image_ids, device) for image_ids, device, _ in calls])

    return run_supervisor


def test_supervisor_does_not_retry_blank_slide(supervise):
    outcome = supervise([["a,5,,8", "b,,no_tissue,0", "c,0,,8"], EXIT], retry_seconds=600)
    assert outcome == ([5, 2, 0, 5], [("abc", None)])


@pytest.mark.parametrize("kind", ["unreadable", "not_found", "reader_failed", "unsupported_format"])
def test_supervisor_retries_unreadable_slide(supervise, kind):
    failure = [["a,5,,8", f"b,,{kind},0", "c,0,,8"], EXIT]
    outcome = supervise(failure, failure, failure, [["b,1,,8"], EXIT], retry_seconds=600)
    assert outcome == ([5, 1, 0, 5], [("abc", None), *[("b", None)] * 3])


def test_supervisor_stops_retrying_corrupt_slide(supervise):
    failure = [["a,5,,8", "b,,unreadable,0", "c,0,,8"], EXIT]
    outcome = supervise(failure, retry_seconds=0.5, outage_seconds=600)
    assert outcome.grades == [5, 2, 0, 5]
    assert 2 <= len(outcome.calls) <= 5


def test_supervisor_waits_longer_when_most_slides_are_unreadable(supervise):
    outage = [[f"{image_id},,unreadable,0" for image_id in "abc"], EXIT]
    outcome = supervise(outage, outage, [ALL_GRADED, EXIT], retry_seconds=0, outage_seconds=600)
    assert outcome == ([5, 1, 0, 5], [("abc", None)] * 3)


def test_supervisor_retries_when_grading_cannot_start(supervise):
    failure = [[], "sys.exit(2)"]
    outcome = supervise(*[failure] * 3, [ALL_GRADED, EXIT], retry_seconds=600)
    assert outcome.grades == [5, 1, 0, 5]


def test_supervisor_reserves_time_for_unreadable_slides(supervise, monkeypatch):
    monkeypatch.setattr(hidden_run, "RETRY_RESERVE_FRACTION", 0.999)
    refining = [["a,5,incomplete,1", "b,,unreadable,0", "c,0,,8"], HANG]
    outcome = supervise(refining, [["b,1,,8", "a,4,,8"], EXIT])
    assert outcome == ([4, 1, 0, 4], [("abc", None), ("ba", None)])


def test_supervisor_waits_for_unreadable_test_table(supervise, monkeypatch):
    responses = iter([OSError("Input/output error"), IMAGE_IDS])

    def read_test_ids(_):
        response = next(responses)
        if isinstance(response, OSError):
            raise response
        return response

    monkeypatch.setattr(hidden_run, "read_test_ids", read_test_ids)
    assert supervise([ALL_GRADED, EXIT], outage_seconds=600).grades == [5, 1, 0, 5]


def test_supervisor_keeps_grades_after_crash_and_ends_on_cpu(supervise):
    outcome = supervise([["a,5,,8"], CRASH], [["b,,inference_failed,0"], CRASH], [["b,1,,8"], EXIT])
    assert outcome == ([5, 1, 2, 5], [("abc", None), ("bc", None), ("bc", "cpu")])


def test_supervisor_prefers_grade_with_more_passes(supervise):
    outcome = supervise(
        [["a,5,incomplete,4", "b,3,incomplete,1", "c,0,,8"], CRASH],
        [["a,4,incomplete,1", "b,4,,8"], CRASH],
    )
    assert outcome == ([5, 4, 0, 5], [("abc", None), ("ab", None)])


def test_supervisor_terminates_stalled_attempt(supervise):
    outcome = supervise([["a,5,,8"], HANG], [["b,1,,8", "c,0,,8"], EXIT], stall_seconds=3)
    assert outcome.grades == [5, 1, 0, 5]
    assert len(outcome.calls) == 2


def test_supervisor_terminates_attempt_at_deadline(supervise):
    outcome = supervise([["a,5,,8"], HANG], seconds=3, retry_seconds=600)
    assert outcome == ([5, 2, 2, 5], [("abc", None)])


def test_supervisor_keeps_submission_after_internal_error(supervise):
    outcome = supervise([["a,5,,8"], CRASH], [["b,1,,many"], EXIT])
    assert outcome.grades == [5, 2, 2, 5]


def test_supervisor_replaces_own_submission(supervise, tmp_path):
    supervise([ALL_GRADED, EXIT])
    assert supervise([["a,3,,8", "b,3,,8", "c,3,,8"], EXIT]).grades == [3] * 4
    assert len(list(tmp_path.glob("submission*"))) == 2


def test_supervisor_renames_user_file_named_submission(supervise, tmp_path):
    (tmp_path / "submission.csv").write_text("my notes")
    assert supervise([ALL_GRADED, EXIT]).grades == [5, 1, 0, 5]
    assert "my notes" in [path.read_text() for path in tmp_path.glob("submission.*.csv")]


def test_supervisor_needs_overwrite_for_other_user_file(supervise, tmp_path):
    (tmp_path / "labels.csv").write_text("my labels")
    with pytest.raises(OutputExistsError):
        supervise([ALL_GRADED, EXIT], output_name="labels.csv")
    assert (tmp_path / "labels.csv").read_text() == "my labels"
    outcome = supervise([ALL_GRADED, EXIT], output_name="labels.csv", overwrite=True)
    assert outcome.grades == [5, 1, 0, 5]
