import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from panda_kit import Grader
from panda_kit.bundle import open_bundle
from panda_kit.evaluation import compute_quadratic_kappa
from testing.synthetic_cohort import MINIMAL_RECIPE
from tests.train.helpers import REPOSITORY_ROOT, TORCHRUN_ARGUMENTS, CountdownBudget, run_python
from train.__main__ import main

EPOCHS_OVERRIDE = "--set=models.bag.fit.epochs=14"  # Fewer leave all scores nearly equal.
LEGACY_TRAINING_DIRECTORY = REPOSITORY_ROOT / "tests/stored/format-1/training"


def build_arguments(data_directory, run_directory, *options, recipe=MINIMAL_RECIPE):
    directories = [f"--data={data_directory}", f"--output={run_directory}"]
    return [str(recipe), *directories, EPOCHS_OVERRIDE, *options]


def read_state(run_directory):
    return json.loads((run_directory / "state.json").read_text())


def read_scored_slides(run_directory):
    table = pd.read_csv(run_directory / "out-of-fold.csv", index_col="image_id")
    table = table.dropna(subset="score")
    assert len(table) >= 10
    assert table.score.std() > 0.01
    return table


def read_bundle_digest(run_directory):
    return open_bundle(run_directory / "bundle").digest


def assert_bundle_reproduces_scores(run_directory, data_directory):
    grader = Grader(run_directory / "bundle", runtime="torch", precision="fp32")
    table = read_scored_slides(run_directory)
    paths = [data_directory / f"train_images/{image_id}.tiff" for image_id in table.index]
    scores = [grader.grade(path).score for path in paths]
    np.testing.assert_allclose(scores, table.score, rtol=0, atol=1e-4)


def find_trained_networks(log):
    return {line.split(":")[0].strip() for line in log.splitlines() if ": epoch " in line}


def reverse_labels(data_directory):
    path = data_directory / "train.csv"
    table = pd.read_csv(path).drop(columns="gleason_score")
    table.assign(isup_grade=5 - table.isup_grade).to_csv(path, index=False)


@pytest.fixture(scope="module")
def finished_run(panda_directory, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("finished")
    assert main(build_arguments(panda_directory, run_directory)) == 0
    return run_directory


@pytest.fixture
def moved_run(finished_run, tmp_path):
    """A copy of the finished run, without its cache."""
    return shutil.copytree(finished_run, tmp_path / "moved", ignore=shutil.ignore_patterns("cache"))


@pytest.fixture
def rerun(moved_run, data_directory):
    """Return a function that trains again in `moved_run`, and returns the exit status."""
    return lambda *options: main(build_arguments(data_directory, moved_run, *options))


def test_kernel_reproduces_out_of_fold_scores(finished_run, panda_directory, tmp_path):
    options = ["--input", panda_directory, "--output", tmp_path / "s.csv", "--precision", "fp32"]
    run_python("kernel.py", "--weights", finished_run / "bundle", *options)
    table = read_scored_slides(finished_run)
    details = pd.read_csv(tmp_path / "s.details.csv", index_col="image_id").loc[table.index]
    tolerance = 3e-3 if torch.cuda.is_available() else 2e-4  # A GPU scores in fp16.
    np.testing.assert_allclose(details.score, table.score, rtol=0, atol=tolerance)
    assert (details.isup_grade == table.isup_grade).all()


def test_run_writes_state_card_metrics_and_curves(finished_run):
    expected_state = {"format": 1, "state": "finished", "recipe": "tiny", "bundle": "bundle"}
    assert read_state(finished_run) == expected_state
    table = read_scored_slides(finished_run)
    card = (finished_run / "bundle/README.md").read_text()
    for centre, rows in [("all centres", table), *table.groupby("centre")]:
        qwk = compute_quadratic_kappa(rows.label, rows.isup_grade)
        assert f"| {centre} | {len(rows)} | {qwk:.3f} |" in card
    assert all(text in card for text in ("graded 5", "torch 2", '"epochs": 14', "slides used | 24"))
    assert "s000" not in card
    epoch_counts = pd.read_csv(finished_run / "metrics.csv").groupby("network").size()
    assert epoch_counts.to_dict() == {"scout-fold0": 2, "scout-fold1": 2, "bag-fold0": 14}
    assert Image.open(finished_run / "curves.png").width > 600
    manifest = open_bundle(finished_run / "bundle").manifest
    assert [step.name for step in manifest.steps] == ["bag-fold0"]


def test_tensorboard_events_match_latest_training(rerun, moved_run):
    assert rerun("--set=models.bag.fit.epochs=2") == 0
    accumulator = EventAccumulator(str(moved_run / "tensorboard/bag-fold0")).Reload()
    events = accumulator.Scalars("held_out_loss")
    expected = pd.read_csv(moved_run / "metrics.csv").query("network == 'bag-fold0'")
    assert [event.step for event in events] == [1, 2]
    assert [event.value for event in events] == pytest.approx(list(expected.held_out_loss), 1e-4)


def test_moved_run_on_moved_data_repeats_nothing(rerun, moved_run, capsys):
    assert rerun() == 0
    log = capsys.readouterr().err
    assert "export: already done" in log
    assert not find_trained_networks(log)
    assert not list(moved_run.glob("cache/*/*"))


def test_changed_recipe_repeats_only_dependent_stages(rerun, moved_run, capsys):
    assert rerun("--set=models.scout.weight=[3, 1]", "--set=fit_thresholds=true") == 0
    assert not find_trained_networks(capsys.readouterr().err)
    table = read_scored_slides(moved_run)
    fold0_scores = (3 * table.scout_score + table.bag_score) / 4
    expected_scores = np.where(table.fold == 0, fold0_scores, table.scout_score)
    np.testing.assert_allclose(table.score, expected_scores, atol=1e-5)
    assert "thresholds fitted without it" in (moved_run / "bundle/README.md").read_text()
    assert rerun("--set=models.bag.fit.epochs=1") == 0
    assert find_trained_networks(capsys.readouterr().err) == {"bag-fold0"}


def test_changed_slide_retrains_only_its_members(rerun, moved_run, data_directory, capsys):
    fold0_id = read_scored_slides(moved_run).index[0]
    path = data_directory / f"train_images/{fold0_id}.tiff"
    path.write_bytes(path.read_bytes() + b"\0")
    assert rerun() == 0
    assert find_trained_networks(capsys.readouterr().err) == {"scout-fold1"}


def test_cleaning_excludes_slides_from_training_but_not_scoring(rerun, moved_run, capsys):
    before = pd.read_csv(moved_run / "out-of-fold.csv", index_col="image_id")
    assert rerun("--set=models.bag.clean.centres.radboud=1.5", "--set=models.bag.fit.epochs=1") == 0
    after = pd.read_csv(moved_run / "out-of-fold.csv", index_col="image_id")
    is_noisy = (before.centre == "radboud") & (abs(before.scout_score - before.label) > 1.5)
    assert is_noisy.any()
    assert (after.bag_kept == ~is_noisy).all()
    assert find_trained_networks(capsys.readouterr().err) == {"bag-fold0"}
    assert after.score.count() == before.score.count()
    assert rerun("--set=models.bag.clean.gap=0.1") == 2
    assert "leaves no slide of grade 0" in capsys.readouterr().err


def test_paused_run_resumes_to_same_bundle(finished_run, data_directory, tmp_path, monkeypatch):
    run_directory = tmp_path / "run"
    assert main(build_arguments(data_directory, run_directory, "--budget=1s")) == 0
    assert read_state(run_directory)["state"] == "paused"
    assert read_state(run_directory)["stage"] == "check"
    monkeypatch.setattr("train.__main__.InterruptibleBudget", lambda _: CountdownBudget(62))
    paused_stages = []
    while read_state(run_directory)["state"] == "paused" and len(paused_stages) < 20:
        assert main(build_arguments(data_directory, run_directory)) == 0
        paused_stages.append(read_state(run_directory).get("stage", ""))
    assert {"train", "score"} <= {stage.split("-")[0] for stage in paused_stages}
    assert read_bundle_digest(run_directory) == read_bundle_digest(finished_run)


def test_terminated_and_killed_run_resumes_to_same_bundle(
    finished_run, data_directory, tmp_path, capsys
):
    run_directory = tmp_path / "run"
    arguments = build_arguments(data_directory, run_directory)

    def send_signal_after(log_text, signal_number):
        command = [sys.executable, "-m", "train", *arguments]
        options = {"cwd": REPOSITORY_ROOT, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **options) as process:
            assert any(log_text in line for line in process.stderr)
            process.send_signal(signal_number)
            return process.stderr.read(), process.wait()

    log, exit_status = send_signal_after("bag-fold0: epoch 1,", signal.SIGTERM)
    assert exit_status == 130
    assert "paused in train-bag-fold0: interrupted by a signal" in log
    assert read_state(run_directory)["state"] == "paused"

    send_signal_after("bag-fold0: epoch ", signal.SIGKILL)
    shutil.rmtree(run_directory / "cache")
    assert main(arguments) == 0
    log = capsys.readouterr().err
    assert "bag-fold0: epoch 14," in log
    assert "epoch 1," not in log
    assert read_bundle_digest(run_directory) == read_bundle_digest(finished_run)


def test_two_processes_train_bundle(panda_directory, tmp_path):
    run_directory = tmp_path / "run"
    options = [f"--cache={tmp_path / 'cache'}", "--device=cpu", "--set=models.scout.frozen=true"]
    arguments = build_arguments(panda_directory, run_directory, *options)
    process = run_python(*TORCHRUN_ARGUMENTS, "-m", "train", *arguments)
    assert process.stderr.count("finished: ") == 1
    assert not (run_directory / "cache").exists()
    assert_bundle_reproduces_scores(run_directory, panda_directory)


def test_frozen_models_share_encoder_and_features(panda_directory, tmp_path):
    recipe = tmp_path / "frozen.toml"
    second_model = '[models.more]\nlike = "bag"\nnetwork.bag_pooling.kind = "maximum"\n'
    recipe.write_text(MINIMAL_RECIPE.read_text() + second_model)
    overrides = [
        "frozen=true",
        "pretrained=true",
        "fit.learning_rate=0.1",
        "fit.epochs=4",
        "network.backbone.name=resnet18.a1_in1k",
        "network.backbone.options={ layers = [1, 1, 0, 0], channels = [64, 128, 128, 128] }",
    ]
    options = [f"--set=models.{name}.{text}" for name in ("bag", "more") for text in overrides]
    run_directory = tmp_path / "run"
    assert main(build_arguments(panda_directory, run_directory, *options, recipe=recipe)) == 0
    steps = open_bundle(run_directory / "bundle").manifest.steps
    assert [step.name for step in steps] == ["bag-encoder", "bag-fold0", "more-fold0"]
    assert len(list(run_directory.glob("cache/features-*/*.npz"))) == 24
    assert_bundle_reproduces_scores(run_directory, panda_directory)


def test_centre_name_is_escaped_in_card_and_table(rerun, moved_run, data_directory):
    path = data_directory / "train.csv"
    path.write_text(path.read_text().replace("radboud", "=a|<b>"))
    assert rerun() == 0
    assert r"| =a\|\<b\> | 6 |" in (moved_run / "bundle/README.md").read_text()
    assert ",'=a|<b>," in (moved_run / "out-of-fold.csv").read_text()


def test_bundle_omits_local_paths(rerun, moved_run, data_directory, tmp_path):
    (tmp_path / "groups.csv").write_text("image_id,group_id\ns000,a\n")
    overrides = [
        f"data.labels={data_directory}/train.csv",
        f"data.slides=../../{tmp_path.name}/data/train_images",
        f"data.masks.folder={data_directory}/train_label_masks",
        f"folds.groups={tmp_path}/groups.csv",
    ]
    assert rerun(*(f"--set={override}" for override in overrides)) == 0
    for name in ("README.md", "manifest.json"):
        assert tmp_path.name not in (moved_run / "bundle" / name).read_text()
    assert '"labels": "train.csv"' in (moved_run / "bundle/README.md").read_text()


def test_export_preserves_user_files(rerun, moved_run):
    bundle = moved_run / "bundle"
    original_names = {path.name for path in bundle.iterdir()}
    edited_card = (bundle / "README.md").read_text() + "a remark"
    (bundle / "README.md").write_text(edited_card)
    (bundle / "notes.txt").write_text("notes")
    (bundle / "scout-fold0.safetensors").write_text("in the way")
    assert rerun("--set=models.scout.weight=1") == 0
    assert rerun() == 0
    added_paths = [path for path in sorted(bundle.iterdir()) if path.name not in original_names]
    assert [path.read_text() for path in added_paths] == [edited_card, "notes", "in the way"]


def test_other_recipe_replaces_bundle_only_with_overwrite(rerun, moved_run, capsys):
    assert rerun("--set=name=other") == 2
    assert "has the bundle of the recipe tiny" in capsys.readouterr().err
    assert read_state(moved_run)["state"] == "finished"
    assert rerun("--set=name=other", "--overwrite") == 0
    assert open_bundle(moved_run / "bundle").manifest.name == "other"


def test_other_labels_replace_bundle_only_with_overwrite(
    rerun, moved_run, finished_run, data_directory, capsys
):
    reverse_labels(data_directory)
    assert rerun() == 2
    assert "was trained on other labels" in capsys.readouterr().err
    assert read_state(moved_run)["state"] == "finished"
    assert read_bundle_digest(moved_run) == read_bundle_digest(finished_run)
    assert rerun("--overwrite", "--set=models.bag.fit.epochs=1") == 0
    assert read_bundle_digest(moved_run) != read_bundle_digest(finished_run)


def test_other_labels_do_not_replace_legacy_bundle(tmp_path, capsys):
    data_directory = shutil.copytree(LEGACY_TRAINING_DIRECTORY / "data", tmp_path / "data")
    run_directory = shutil.copytree(LEGACY_TRAINING_DIRECTORY / "finished", tmp_path / "run")
    reverse_labels(data_directory)
    recipe = LEGACY_TRAINING_DIRECTORY / "recipe.toml"
    assert main([str(recipe), f"--data={data_directory}", f"--output={run_directory}"]) == 2
    assert "was trained on other labels" in capsys.readouterr().err
