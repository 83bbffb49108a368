"""The tables that `grade` writes, and the files that it must not replace."""

import shutil
import stat
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest

from panda_kit.cli import main
from panda_kit.grading.result_tables import PROBABILITY_COLUMNS
from panda_kit.slides import open_slide

LABELS = "image_id,isup_grade\ns00,3\n"


@pytest.fixture
def run_grade(cohort, minimal_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("slides").mkdir()
    for name in "s00.tiff", "s05.tiff":
        shutil.copy(cohort / name, "slides")
    return lambda *options: main(
        ["grade", "--input=slides", f"--weights={minimal_bundle}", *options]
    )


def read_table(name):
    return pd.read_csv(f"submission.{name}.csv", index_col=0)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("submission.csv", LABELS.encode()),
        ("submission.csv", LABELS.encode("utf-16")),
        ("submission.csv", b"Slide;Gleason;Notes\ns00;3+4;reviewed\n"),
        ("submission.csv", b"accession,isup_grade,\ns00,3,\n"),
        ("submission.csv", b""),
        ("submission.details.csv", b"notes"),
        ("submission.cores.csv", b"notes"),
        ("submission.tiles.csv", b"notes"),
        ("submission.journal.jsonl", b'{"note": 1}\n'),
    ],
)
def test_grade_keeps_user_file(run_grade, capsys, name, content):
    Path(name).write_bytes(content)
    assert run_grade("--save-predictions") == 2
    message = capsys.readouterr().err
    assert name in message
    assert "--overwrite" in message
    assert {path.name: path.read_bytes() for path in Path().glob("submission*")} == {name: content}


def test_grade_keeps_slide_that_ids_excludes(run_grade):
    Path("ids.csv").write_text("image_id\ns00\n")
    content = Path("slides/s05.tiff").read_bytes()
    assert run_grade("--ids=ids.csv", "--output=slides/s05.tiff") == 2
    assert Path("slides/s05.tiff").read_bytes() == content


def test_grade_replaces_edited_submission_only_with_overwrite(run_grade):
    submission = Path("submission.csv")
    assert run_grade() == 0
    expected = submission.read_text()
    submission.write_text(LABELS)
    submission.chmod(0o600)
    assert run_grade() == 2
    assert submission.read_text() == LABELS
    assert run_grade("--overwrite") == 0
    assert submission.read_text() == expected
    assert stat.S_IMODE(submission.stat().st_mode) == 0o600


def test_save_predictions_reproduces_scores_across_resumed_runs(run_grade, cohort):
    assert run_grade("--save-predictions") == 0
    shutil.copy(cohort / "s03.tiff", "slides")
    assert run_grade("--save-predictions") == 0
    details = read_table("details")
    assert np.allclose(details[list(PROBABILITY_COLUMNS)] @ np.arange(6), details.score, atol=1e-4)

    members = read_table("members")
    weighted_scores = (members.score * members.weight).groupby("image_id").sum()
    assert np.allclose(weighted_scores / 3, details.score, atol=1e-5)
    passes = read_table("passes")
    assert passes.groupby("image_id").size().to_dict() == {"s00": 16, "s03": 16, "s05": 16}
    for table in passes, read_table("tiles"):
        bins = 1 / (1 + np.exp(-table.filter(like="logit")))
        assert np.allclose(bins.sum(axis=1), table.score, atol=1e-4)

    assert run_grade("--tta=none") == 0  # the saved tables would contradict these grades
    assert not Path("submission.passes.csv").exists()


def test_patients_table_counts_ungraded_slide(run_grade):
    Path("ids.csv").write_text("image_id,patient_id\ns05,a\ns00,b\nabsent,b\n")
    assert run_grade("--ids=ids.csv") == 1
    assert read_table("details").patient_id.tolist() == ["a", "b", "b"]
    patients = read_table("patients")
    assert patients.highest_isup_grade["a"] == 5
    assert patients.ungraded_slide_count.to_dict() == {"a": 0, "b": 1}
    assert np.isnan(patients.highest_isup_grade["b"])


def test_per_core_grades_each_core_as_if_alone(run_grade):
    slides = [open_slide(Path(f"slides/{name}.tiff")) for name in ("s00", "s05")]
    mpp = slides[0].microns_per_pixel
    benign, cancer = (slide.read_region(0, 0, slide.width, slide.height, mpp) for slide in slides)
    gap = np.full((1536, benign.shape[1], 3), 255, np.uint8)
    cv2.imwrite("slides/both.png", np.vstack([benign, gap, cancer])[..., ::-1])
    assert run_grade(f"--mpp={mpp}", "--per-core") == 0
    details = read_table("details")
    cores = read_table("cores").loc["both"]
    assert cores.score.tolist() == pytest.approx(details.score[["s00", "s05"]].tolist(), abs=0.3)
    assert details.core_count["both"] == 2
    assert details.highest_core_isup_grade["both"] == 5


def test_quality_control_withholds_grade_unless_off(run_grade, shared, capsys):
    pixels = cv2.imread(str(next(shared.glob("data/biopsies/7f8e10f3*.png"))))
    cv2.imwrite("slides/blurred.png", cv2.GaussianBlur(pixels, (0, 0), 4))
    options = ["--mpp=1.94", "--mpp-policy=fallback"]
    assert run_grade(*options) == 1
    assert "blurred: low_quality: " in capsys.readouterr().out
    assert "blurred,\n" in Path("submission.csv").read_text()
    row = read_table("details").loc["blurred"]
    assert "blur" in row.quality_flags
    assert row[["score", "cancer_probability", "isup0_probability"]].isna().all()
    assert run_grade(*options, "--quality-control=off") == 0
    assert "blur" in read_table("details").quality_flags["blurred"]
