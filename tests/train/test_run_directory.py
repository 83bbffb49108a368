import json

import pytest
import torch

from panda_kit.errors import KitError, OutputExistsError
from panda_kit.execution.time_budget import TimeBudgetExpiredError
from train.engine import layout
from train.engine.distributed import ProcessGroup
from train.engine.fingerprints import fingerprint_file
from train.engine.fit_stage import fit_network
from train.engine.interruptible_budget import InterruptibleBudget
from train.engine.run_directory import Run, open_run
from train.specs import FitSpec


def open_test_run(directory, overwrite=False):
    process_group = ProcessGroup(torch.device("cpu"))
    run = Run(directory, directory / "cache", process_group, InterruptibleBudget(), overwrite)
    return open_run(run, "recipe")


def read_state(directory):
    return json.loads((directory / "state.json").read_text())


def test_stage_reruns_only_if_inputs_or_files_change(tmp_path):
    path = tmp_path / "product"
    calls = []

    def write_product():
        path.write_text("expected")
        calls.append(1)
        return len(calls)

    with open_test_run(tmp_path) as run:
        results = [run.run_cached_stage("stage", key, write_product, [path]) for key in "aab"]
        assert results == [1, 1, 2]
        path.write_text("modified")
        assert run.run_cached_stage("stage", "b", write_product, [path]) == 3
        (tmp_path / "stages/stage.json").write_text("{")
        assert run.run_cached_stage("stage", "b", write_product, [path]) == 4


def test_state_records_how_run_ended(tmp_path):
    with open_test_run(tmp_path):
        assert read_state(tmp_path)["state"] == "running"
        raise TimeBudgetExpiredError
    assert read_state(tmp_path)["state"] == "paused"
    with pytest.raises(KitError), open_test_run(tmp_path):
        raise KitError("the reason")
    assert read_state(tmp_path)["state"] == "failed"
    assert read_state(tmp_path)["cause"] == "the reason"


def test_lock_rejects_concurrent_run(tmp_path):
    with open_test_run(tmp_path):
        with pytest.raises(KitError, match="another run"), open_test_run(tmp_path):
            pass
        assert read_state(tmp_path)["state"] == "running"


@pytest.mark.parametrize("name", ["bundle/notes.txt", "state.json", *layout.RESULT_FILES])
def test_user_files_need_overwrite(tmp_path, name):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("the user's")
    with pytest.raises(OutputExistsError, match=r"not written by a training run.*--overwrite"):
        open_test_run(tmp_path).__enter__()
    assert path.read_text() == "the user's"
    with open_test_run(tmp_path, overwrite=True):
        assert read_state(tmp_path)["state"] == "running"


def test_edited_result_needs_overwrite(tmp_path):
    path = tmp_path / layout.CHECK_FILE
    with open_test_run(tmp_path) as run:
        run.write_table(path.name, ["finding"], [["first"]])
    path.chmod(0o600)
    with open_test_run(tmp_path) as run:
        run.write_table(path.name, ["finding"], [["second"]])
    assert path.stat().st_mode & 0o777 == 0o600

    path.write_text("edited")
    with pytest.raises(OutputExistsError, match="has changed"):
        open_test_run(tmp_path).__enter__()
    with open_test_run(tmp_path, overwrite=True) as run:
        run.write_table(path.name, ["finding"], [["third"]])
    assert [file.read_text().split() for file in tmp_path.glob("*.csv")] == [["finding", "third"]]


def test_result_edited_during_run_is_preserved(tmp_path):
    with open_test_run(tmp_path) as run:
        run.write_table(layout.CHECK_FILE, ["finding"], [])
        (tmp_path / layout.CHECK_FILE).write_text("edited")
        run.write_table(layout.CHECK_FILE, ["finding"], [])
    assert [path.read_text() for path in tmp_path.glob("check.edited-*.csv")] == ["edited"]


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "state.json").write_text('{"format": 99, "recipe": "x"}')
    with pytest.raises(KitError, match="upgrade"), open_test_run(tmp_path):
        pass


def test_fit_network_rejects_keep_best_above_epochs_before_training(tmp_path):
    spec = FitSpec(epochs=3, keep_best=3, batch_size=1, learning_rate=1)
    shortened_spec = spec.model_copy(update={"epochs": 2})
    with pytest.raises(KitError, match=r"keep_best \(3\)"), open_test_run(tmp_path) as run:
        fit_network(run, "network", [], 0, shortened_spec, pytest.fail, pytest.fail)


def test_second_interrupt_raises_keyboard_interrupt():
    budget = InterruptibleBudget()
    assert not budget.is_expired()
    budget.interrupt()
    assert budget.is_expired()
    with pytest.raises(KeyboardInterrupt):
        budget.interrupt()


def test_fingerprint_depends_on_content(tmp_path):
    contents = [bytes(10**6), bytes(10**6), bytes(10**6 - 1) + b"x", b""]
    fingerprints = []
    for index, content in enumerate(contents):
        (tmp_path / str(index)).write_bytes(content)
        fingerprints.append(fingerprint_file(tmp_path / str(index)))
    assert [fingerprints[0] == other for other in fingerprints[1:]] == [True, False, False]
