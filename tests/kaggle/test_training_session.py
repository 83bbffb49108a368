"""A training session around a fake `train` that does as it is told."""

import json
import shutil

import pytest

from panda_kit.errors import KitError
from panda_kit.execution.subprocesses import run_module
from panda_kit.kaggle.kernel import training_session
from panda_kit.kaggle.kernel.records import SessionReport, TrainingSession
from panda_kit.kaggle.kernel.train_interface import describe_recipe

FIRST_SESSION = TrainingSession(dataset="alice/job", content="digest", gpu=False)
FAKE_TRAIN = """
import json, pathlib, sys, time
run, cache = (pathlib.Path(sys.argv[sys.argv.index(flag) + 1]) for flag in ("--output", "--cache"))
def save(path, size=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
def declare(state, **details):
    run.mkdir(exist_ok=True)
    (run / "state.json").write_text(json.dumps({"state": state, **details}))
"""
WORK_AND_PAUSE = (
    "save(run / 'weights/w'); [save(cache / str(n), 100) for n in range(600)]; declare('paused')"
)


@pytest.fixture(scope="module")
def recipe_description():
    return describe_recipe("panda", [])


@pytest.fixture
def commands():
    return []


@pytest.fixture
def run_session(tmp_path, monkeypatch, recipe_description, commands):
    """Run a session whose output is then mounted. Returns its report and its output directory."""
    input_directory = tmp_path / "input"
    (input_directory / "job").mkdir(parents=True)
    (input_directory / "job/kit.json").write_text('{"content": "digest"}')
    (tmp_path / "test.csv").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def run_fake_train(module, arguments, grace_seconds):
        commands.append([module, *map(str, arguments)])
        return run_module("fake_train", arguments, grace_seconds)

    def run_with_code(code, **changes):
        (tmp_path / "fake_train.py").write_text(FAKE_TRAIN + code)
        session = FIRST_SESSION.model_copy(update=changes)
        output_directory = input_directory / "notebooks" / session.kernel_reference
        shutil.rmtree(output_directory, ignore_errors=True)
        output_directory.mkdir(parents=True)
        training_session.run_session(session, input_directory, tmp_path, output_directory)
        return json.loads((output_directory / "session.json").read_text()), output_directory

    monkeypatch.setattr(training_session, "run_module", run_fake_train)
    monkeypatch.setattr(training_session, "describe_recipe", lambda *_: recipe_description)
    return run_with_code


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_session_passes_run_and_cache_in_one_archive(run_session):
    report, output = run_session(WORK_AND_PAUSE)
    assert report["state"] == "paused" and list_names(output) == ["session.json", "work.tar"]
    code = "assert (run / 'weights/w').exists() and len(list(cache.iterdir())) == 600\n"
    code += "save(run / 'bundle/manifest.json'); save(run / 'metrics.csv'); declare('finished')"
    report, output = run_session(code, number=2)
    assert report["state"] == "finished"
    assert list_names(output) == ["bundle", "metrics.csv", "session.json"]


def test_session_drops_cache_beyond_output_limit(run_session, monkeypatch):
    monkeypatch.setattr(training_session, "MAX_OUTPUT_BYTES", 100_000)
    report, output = run_session(WORK_AND_PAUSE)
    assert report["state"] == "paused" and list_names(output) == ["session.json", "work.tar"]
    assert sum(path.stat().st_size for path in output.iterdir()) < 100_000 * 20 / 19
    code = "assert 40 < len(list(cache.iterdir())) < 50\n"
    report, _ = run_session(code + "save(cache / 'again', 200_000); declare('paused')", number=2)
    assert "too short to make any progress" in report["cause"]


def test_session_fails_without_progress(run_session):
    run_session(WORK_AND_PAUSE)
    code = "save(run / 'metrics.csv'); save(run / '.panda-kit/record'); declare('paused')"
    report, _ = run_session(code, number=2)
    assert report["state"] == "failed"


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("declare('failed', cause='the loss is nan'); sys.exit(2)", "the loss is nan"),
        ("declare('running'); sys.exit(9)", "exit status 9"),
        ("sys.exit(2)", "exit status 2"),
        ("time.sleep(600)", "did not pause in time"),
    ],
)
def test_failed_session_keeps_work_and_reports_own_reason(run_session, monkeypatch, code, reason):
    run_session("save(run / 'weights/w'); declare('failed', cause='an earlier one'); sys.exit(2)")
    monkeypatch.setattr(training_session, "OVERRUN_SECONDS", 0 if "sleep" in code else 600)
    report, _ = run_session(code, number=2, budget_seconds=1)
    assert report["state"] == "failed" and reason in report["cause"]
    report, _ = run_session("assert (run / 'weights/w').exists();" + WORK_AND_PAUSE, number=3)
    assert report["state"] == "paused"


def test_session_rejects_missing_or_stale_inputs(run_session):
    with pytest.raises(KitError, match=r"session 1 .* is not mounted"):
        run_session(WORK_AND_PAUSE, number=2)
    run_session(WORK_AND_PAUSE)
    with pytest.raises(KitError, match=r"session 3 .* is not mounted"):
        run_session(WORK_AND_PAUSE, number=4)
    with pytest.raises(KitError, match="not attached in the version that was pushed"):
        run_session(WORK_AND_PAUSE, content_digest="newer")


def test_session_uses_every_gpu_and_pauses_before_12_hours(run_session, commands):
    run_session(WORK_AND_PAUSE, use_gpu=True, overrides=("seed=1",))
    (command,) = commands
    launcher = ["torch.distributed.run", "--standalone", "--nproc-per-node=gpu", "-m", "train"]
    assert command[:5] == launcher
    budget, *options = command[-3:]
    assert options == ["--device=cuda", "--set=seed=1"]
    assert 10 * 3600 < float(budget.removeprefix("--budget=")[:-1]) <= 11.5 * 3600


def test_session_record_round_trips_and_rejects_newer_format():
    session = FIRST_SESSION.model_copy(update={"overrides": ('name="it\'s\n"',)})
    assert TrainingSession.parse_json(session.to_json(), "script") == session
    with pytest.raises(KitError, match="upgrade"):
        TrainingSession.parse_json('{"format": 2, "renamed": "key"}', "script")
    with pytest.raises(KitError, match="script: corrupt"):
        TrainingSession.parse_json('{"format": 1}', "script")


def test_records_keep_format_1_keys():
    session = {"dataset": "alice/job", "number": 3, "content": "digest", "settings": ["seed=1"]}
    session |= {"seconds": 41400.0, "gpu": False, "format": 1}
    assert json.loads(TrainingSession.parse_json(json.dumps(session), "").to_json()) == session
    report = {"state": "failed", "stage": "fit", "cause": "the loss is nan", "format": 1}
    report |= {"dataset": "alice/job", "number": 3}
    parsed = SessionReport.parse_json(json.dumps(report | {"recipe": "panda"}), "")
    assert json.loads(parsed.to_json()) == report
