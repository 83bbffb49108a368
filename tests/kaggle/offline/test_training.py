"""The chain of sessions, with mocked kernel runs. test_end_to_end.py trains."""

import ast
import functools
import itertools
import json
import shutil

import pytest
from filelock import FileLock

from panda_kit.files import get_cache_directory
from panda_kit.kaggle.deploy import push, remote_training
from panda_kit.kaggle.kernel.records import TrainingSession
from panda_kit.kaggle.kernel.train_interface import describe_recipe
from testing.synthetic_cohort import MINIMAL_RECIPE
from tests.kaggle.mock_service import HttpError


def parse_session(run):
    first_line = run.request["text"].splitlines()[0]
    return TrainingSession.parse_json(ast.literal_eval(first_line.partition(" = ")[2]), "script")


@functools.cache
def describe_minimal_recipe():
    return describe_recipe(MINIMAL_RECIPE, [])


def describe_with_cache(recipe, overrides):
    """Spare most tests the subprocess."""
    if recipe == str(MINIMAL_RECIPE) and not overrides:
        return describe_minimal_recipe()
    return describe_recipe(recipe, overrides)


@pytest.fixture
def endings():
    """How each next kernel run ends: paused, failed, finished or killed."""
    return []


@pytest.fixture
def run_training(run_kaggle, service, minimal_bundle, monkeypatch, endings):
    def execute_mock_kernel(run):
        session = parse_session(run)
        ending = endings.pop(0)
        mounted = [json.loads(path.read_text()) for path in run.root.glob("input/**/session.json")]
        expected = [(session.dataset_reference, session.number - 1)] if session.number > 1 else []
        assert [(report["dataset"], report["number"]) for report in mounted] == expected
        if ending == "finished":
            shutil.copytree(minimal_bundle, run.output / "bundle")
        report = {"state": ending, "stage": "fit", "cause": "the loss is nan"}
        report |= {"dataset": session.dataset_reference, "number": session.number}
        (run.output / "session.json").write_text(json.dumps(report))
        return ending == "killed", "the last line\n"

    def run_training(*options, recipe=MINIMAL_RECIPE):
        return run_kaggle("push", "--train", recipe, *options)

    service.execute = execute_mock_kernel
    monkeypatch.setattr(remote_training, "run_training_smoke_test", lambda *_: "the plan")
    monkeypatch.setattr(remote_training, "describe_recipe", describe_with_cache)
    return run_training


def list_sessions(service):
    return [f"{parse_session(run).number}{run.request['slug'][-1]}" for run in service.runs]


def test_training_alternates_two_kernels_until_finished(run_training, service, endings, tmp_path):
    endings += ["paused", "paused", "paused", "finished"]
    status, output = run_training()
    assert status == 0, output
    assert list_sessions(service) == ["1a", "2b", "3a", "4b"]
    assert all(run.request["enableInternet"] and run.request["isPrivate"] for run in service.runs)
    (dataset,) = service.datasets.values()
    assert dataset.is_private and len(dataset.versions) == 1
    (manifest,) = (tmp_path / "current").glob("runs/*/bundle/manifest.json")
    assert f"push --weights {manifest.parent.relative_to(tmp_path / 'current')}" in output
    assert run_training()[0] == 0
    assert run_training("--output", "elsewhere")[0] == 0
    assert run_training("--output", "elsewhere", "--set", "seed=1")[0] == 2
    (tmp_path / "current/elsewhere/session.json").unlink()  # as an interrupted download leaves it
    assert run_training("--output", "elsewhere")[0] == 0
    assert len(service.runs) == 4


@pytest.mark.parametrize("poll_number", range(1, 9))
def test_training_resumes_after_interrupt_at_any_poll(
    run_training, service, endings, monkeypatch, poll_number
):
    def raise_interrupt(_):
        if next(poll_numbers) == poll_number:
            raise KeyboardInterrupt

    poll_numbers = itertools.count(1)
    endings += ["paused", "paused", "finished"]
    monkeypatch.setattr(push, "sleep", raise_interrupt)
    assert run_training()[0] == 130
    if poll_number % 2:  # in half of the cases, the kernel ends before the rerun
        for run in service.runs * 2:
            service.advance_run(run)
    assert run_training()[0] == 0 and list_sessions(service) == ["1a", "2b", "3a"]


@pytest.mark.parametrize(
    ("ending", "reason", "next_session"),
    [("failed", "loss is nan", "3a"), ("killed", "in an error", "2b")],
)
def test_training_stops_on_failure_and_resumes_on_rerun(
    run_training, service, endings, ending, reason, next_session
):
    endings += ["paused", ending, "finished"]
    status, output = run_training()
    assert status == 1 and reason in output and "| the last line" in output
    assert list_sessions(service) == ["1a", "2b"]
    assert run_training()[0] == 0 and list_sessions(service) == ["1a", "2b", next_session]


def test_training_keeps_separate_state_for_each_recipe(run_training, service, endings, tmp_path):
    endings += ["failed", "finished", "finished", "finished"]
    edited = tmp_path / "tiny.toml"
    run_training()
    assert run_training("--set", "seed=1")[0] == 0
    edited.write_text(MINIMAL_RECIPE.read_text().replace("epochs = 3", "epochs = 4"))
    assert run_training(recipe=edited)[0] == 0
    edited.write_text(
        f"\ufeff# Only a comment is new.\n{MINIMAL_RECIPE.read_text()}", newline="\r\n"
    )
    assert run_training(recipe=edited)[0] == 0
    assert list_sessions(service) == ["1a", "1a", "1a", "2b"]
    assert len({parse_session(run).dataset_reference for run in service.runs}) == 3


def test_session_is_shortened_to_gpu_quota(run_training, service, endings):
    endings += ["failed", "finished"]
    service.quota_seconds = 3 * 3600
    run_training()
    assert 2.5 * 3600 < parse_session(service.runs[0]).budget_seconds < 3 * 3600
    service.quota_seconds = 600
    status, output = run_training()
    assert status == 1 and "after 2030-01-05 00:00 UTC" in output and len(service.runs) == 1
    assert run_training("--cpu")[0] == 0 and not service.runs[1].request.get("enableGpu")


def test_training_does_not_restart_after_outage(run_training, service, endings):
    endings += ["paused", "failed"]
    run_training()
    service.injected_responses["GetKernel"] = [HttpError(500, "down")]
    assert run_training()[0] == 2 and len(service.runs) == 2


def test_training_discards_corrupt_download(run_training, service, endings, tmp_path):
    endings += ["finished"]
    service.injected_responses["Get"] = [None, b"truncated"]
    status, output = run_training("--output", tmp_path / "result")
    assert status == 2 and "corrupt" in output and not (tmp_path / "result").exists()
    assert run_training("--output", tmp_path / "result")[0] == 0 and len(service.runs) == 1


def test_training_rejects_invalid_job_before_upload(run_training, service, tmp_path):
    for options, recipe, message in [
        ([], "starter", "trains on patches"),
        ([], "pand", "panda, pnd"),
        (["--budget", "12h"], MINIMAL_RECIPE, "at most 11.50 h"),
        (["--output", tmp_path], MINIMAL_RECIPE, "--overwrite"),
        (["--set", f"data.labels={tmp_path}/labels.csv"], MINIMAL_RECIPE, "data.labels is a path"),
        (["--weights", "starter"], MINIMAL_RECIPE, "cannot be given with --train"),
    ]:
        status, output = run_training(*options, recipe=recipe)
        assert status == 2 and message in output
    job = remote_training.create_job(str(MINIMAL_RECIPE), [])
    with FileLock(get_cache_directory() / f"{job.slug}.lock"):
        assert "another command" in run_training()[1]
    assert not service.blobs


def test_smoke_test_detects_misspelt_recipe_key(run_kaggle, service):
    status, output = run_kaggle("push", "--train", MINIMAL_RECIPE, "--set", "folds.cuont=3")
    assert status == 2 and f"{MINIMAL_RECIPE}: " in output and "cuont" in output
    assert not service.blobs


def test_training_overwrites_only_result_files(run_training, service, endings, tmp_path):
    endings += ["finished"]
    for name in "notes.txt", "session.json":
        (tmp_path / "current" / name).write_text("mine")
    assert run_training("--output", ".")[0] == 2
    assert run_training("--output", ".", "--overwrite")[0] == 0
    assert (tmp_path / "current/notes.txt").read_text() == "mine"
    assert (tmp_path / "current/bundle/manifest.json").is_file()


def test_job_slug_is_stable_across_releases(tmp_path):
    (tmp_path / "recipe.toml").write_text('name = "mine"\nseed = 1\n[folds]\ncount = 3\n')
    job = remote_training.create_job(str(tmp_path / "recipe.toml"), ["seed=2"])
    assert job.slug == "panda-kit-train-66187d8c7b"  # as release 0.1.0 named it
