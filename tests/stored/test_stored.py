"""Files written by earlier releases. Each new format gets a directory of its own."""

import json
import os
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from panda_kit import Grader, cli
from panda_kit.bundle import open_bundle
from panda_kit.grading.journal_format import JournalEntry, ResultRecord, iter_entries
from tests.train.toy_problem import train_toy_network
from train.__main__ import main
from train.engine.fingerprints import compute_digest
from train.recipe import load_recipe

FORMAT_1 = Path(__file__).parent / "format-1"
DIGESTS = json.loads((FORMAT_1 / "digests.json").read_text())


def test_journal_matches_stored_bundle():
    grader = Grader(FORMAT_1 / "bundle", runtime="torch")
    entries = iter_entries(FORMAT_1 / "journal.jsonl")
    results = [entry.result.to_result(grader.bundle.manifest) for entry in entries]
    assert sorted(result.image_id for result in results) == ["s00", "s05"]
    for result in results:
        score = grader.grade(FORMAT_1 / f"{result.image_id}.tiff").score
        assert score == pytest.approx(result.prediction.score, abs=0.01)


def test_format_2_journal_round_trips():
    manifest = open_bundle(FORMAT_1 / "bundle").manifest
    path = FORMAT_1.with_name("format-2") / "journal.jsonl"
    entries = list(iter_entries(path))
    for entry, line in zip(entries, path.read_text().splitlines(), strict=True):
        record = ResultRecord.from_result(entry.result.to_result(manifest))
        encoded = json.loads(JournalEntry(key=entry.key, result=record).encode_line())
        assert json.loads(line)["result"].items() <= encoded["result"].items()


def test_format_1_partial_logits_get_their_passes(minimal_bundle):
    stored = json.loads((FORMAT_1 / "journal.jsonl").read_text().splitlines()[0])["result"]
    record = ResultRecord.model_validate(stored | {"pending": [[0.0]] * 5})
    result = record.to_result(open_bundle(minimal_bundle).manifest)
    assert list(result.partial_logits) == [
        ("rows", 0, "identity"),
        ("bag", 0, "identity"),
        ("rows", 1, "mirror"),
        ("rows", 0, "mirror"),
        ("bag", 1, "mirror"),
    ]


@pytest.fixture
def grade_into_stored_outputs(tmp_path, monkeypatch):
    """Repeat the command that wrote `outputs`, in a copy of that directory."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1 / "outputs", tmp_path / "outputs"))
    Path("slides").mkdir()
    for name in "s00.tiff", "s05.tiff":
        os.utime(shutil.copy(FORMAT_1 / name, "slides"), (1_700_000_000, 1_700_000_000))
    arguments = ["grade", "--input=slides", f"--weights={FORMAT_1 / 'bundle'}", "--runtime=torch"]
    return lambda *options: cli.main([*arguments, "--device=cpu", *options])


def test_stored_journal_resumes(grade_into_stored_outputs, capsys):
    stored_details = pd.read_csv("submission.details.csv")
    assert grade_into_stored_outputs() == 0
    assert "2 from the journal" in capsys.readouterr().out
    details = pd.read_csv("submission.details.csv")
    assert details.score.tolist() == stored_details.score.tolist()
    assert details.usable_tissue_fraction.tolist() == [1, 1]


def test_stored_journal_is_not_trusted_for_other_pixels(grade_into_stored_outputs, capsys):
    journal = Path("submission.journal.jsonl")
    journal.write_text(journal.read_text().replace('"tissue_mm2": ', '"tissue_mm2": 1', 1))
    assert grade_into_stored_outputs() == 0
    assert "1 from the journal" in capsys.readouterr().out


def test_stored_outputs_are_replaced_without_overwrite(grade_into_stored_outputs):
    Path("submission.journal.jsonl").unlink()
    assert grade_into_stored_outputs("--report=report") == 0
    assert "quality_flags" in pd.read_csv("submission.details.csv")


@pytest.mark.parametrize(
    ("names", "pattern", "replacement"),
    [
        (["submission.csv"], r"s00,\d", "s00,"),
        (["submission.details.csv"], ",ok,", ",ok,checked by me"),
        (["submission.csv", "submission.details.csv"], r"s00,\d", "s00,"),
    ],
)
def test_edited_stored_tables_are_kept(grade_into_stored_outputs, names, pattern, replacement):
    edited = {name: re.sub(pattern, replacement, Path(name).read_text()) for name in names}
    for name, text in edited.items():
        Path(name).write_text(text)
    assert grade_into_stored_outputs() == 2
    assert {name: Path(name).read_text() for name in names} == edited


def test_checkpoint_resumes(tmp_path):
    shutil.copy(FORMAT_1 / "toy.pt", tmp_path)
    [first_epoch] = torch.load(tmp_path / "toy.pt")["history"]
    _, history = train_toy_network(tmp_path)
    assert history[0] == first_epoch
    assert len(history) == 3


def test_bundle_digest_is_unchanged():
    assert open_bundle(FORMAT_1 / "bundle").digest == DIGESTS["bundle"]


@pytest.mark.parametrize(("name", "expected"), DIGESTS["recipes"].items())
def test_recipe_digest_is_unchanged(name, expected, monkeypatch):
    monkeypatch.setattr("train.recipe.RECIPE_DIRECTORY", FORMAT_1 / "recipes")
    assert compute_digest(load_recipe(name, download=False)) == expected


def resume_run(source, name, tmp_path):
    """Run the stored command again on a copy of a run directory, and return the copy."""
    run_directory = shutil.copytree(source / name, tmp_path / name)
    arguments = [f"--data={source / 'data'}", f"--output={run_directory}", "--device=cpu"]
    assert main([str(source / "recipe.toml"), *arguments]) == 0
    assert json.loads((run_directory / "state.json").read_text())["state"] == "finished"
    return run_directory


def read_histories(run_directory):
    """Each network's epochs. They include durations, so retraining changes them."""
    return json.loads((run_directory / "stages/metrics.json").read_text())["histories"]


def read_weights(directory, pattern="*.safetensors"):
    return {path.name: path.read_bytes() for path in directory.glob(pattern)}


@pytest.mark.parametrize("kind", ["training", "patch-training"])
def test_finished_run_resumes_without_retraining(kind, tmp_path):
    stored = FORMAT_1 / kind / "finished"
    resumed = resume_run(FORMAT_1 / kind, "finished", tmp_path)
    assert read_histories(resumed) == read_histories(stored)
    assert read_weights(resumed / "bundle") == read_weights(stored / "bundle")
    for pattern in "train-*.json", "score-*.json", "predict-*.json":
        for stage in (stored / "stages").glob(pattern):
            assert (resumed / "stages" / stage.name).read_text() == stage.read_text()


def test_paused_run_resumes_from_its_checkpoint(tmp_path):
    stored = FORMAT_1 / "training/paused"
    resumed = resume_run(FORMAT_1 / "training", "paused", tmp_path)
    stored_histories = read_histories(stored)
    histories = read_histories(resumed)
    assert [len(history) for history in stored_histories.values()] == [2, 2, 2]
    assert len(histories["bag-fold0"]) == 3
    for network, stored_history in stored_histories.items():
        assert histories[network][:2] == stored_history
