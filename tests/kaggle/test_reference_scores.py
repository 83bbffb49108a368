import csv
import shutil

import numpy as np
import pytest
import torch

from panda_kit import cli
from panda_kit.bundle import open_bundle
from panda_kit.errors import KitError
from panda_kit.inference.options import GradingOptions
from panda_kit.kaggle.kernel import reference_scores, visible_run
from panda_kit.kaggle.kernel.reference_scores import PUBLISHED_SCORES, ScoreComparison
from panda_kit.slides.synthetic import SyntheticSlide
from testing import winner_reference

IMAGE_ID = next(iter(PUBLISHED_SCORES))


@torch.no_grad()
def score_as_notebook(model, image, all_views):
    """Return one model's score: the mean over both grids, in team PND's procedure."""
    scores = []
    for is_shifted in False, True:
        tile_size = model.tile_size // 8
        tiles = winner_reference.extract_tiles(image, tile_size, model.tile_count, is_shifted)
        mosaic = model.build_mosaic(tiles)
        views = list(winner_reference.generate_tta_views(mosaic)) if all_views else [mosaic]
        scores.append(model(torch.cat(views)).mean(0).sigmoid().sum().item())
    return np.mean(scores)


@pytest.fixture
def competition(tmp_path, cohort):
    (tmp_path / "train_images").mkdir()
    shutil.copy(cohort / "s03.tiff", tmp_path / f"train_images/{IMAGE_ID}.tiff")
    return tmp_path


def mock_error(monkeypatch, absolute_error):
    comparisons = [ScoreComparison(IMAGE_ID, "b1", 1.0, 1.0 + absolute_error)]
    monkeypatch.setattr(reference_scores, "compare_scores", lambda *_: comparisons)


def test_published_scores_match_notebook_outputs(shared):
    with (shared / "data/scores/pnd-notebook-scores.csv").open() as table:
        _, *rows = csv.reader(table)
    assert [row[0] for row in rows] == list(PUBLISHED_SCORES)
    expected = [(float(b0_score), float(b1_score)) for _, b0_score, b1_score in rows]
    np.testing.assert_allclose(list(PUBLISHED_SCORES.values()), expected, atol=1e-4)


def test_compare_scores_follows_notebook_procedure(tmp_path, winner_checkpoints, winner_bundle):
    path = SyntheticSlide(3, 1, 1024, 512, 800).write(tmp_path / f"{IMAGE_ID}.tiff")
    image = winner_reference.read_level1(path)
    groups = winner_reference.WinnerEnsemble(winner_checkpoints).groups
    b0_scores = [score_as_notebook(model, image, all_views=False) for model in groups[1][0]]
    b1_models = groups[2][0] + groups[3][0]
    b1_scores = [score_as_notebook(model, image, all_views=True) for model in b1_models]
    slides = reference_scores.find_reference_slides(tmp_path)
    options = GradingOptions(runtime="torch", precision="fp32")
    b0, b1 = reference_scores.compare_scores(winner_bundle, slides, options)
    assert (b0.published_score, b1.published_score) == PUBLISHED_SCORES[IMAGE_ID]
    expected = [np.dot(b0_scores, [0.6, 0.1, 0.1, 0.1, 0.1]), np.mean(b1_scores)]
    assert [b0.computed_score, b1.computed_score] == pytest.approx(expected, abs=1e-3)


def test_visible_run_fails_beyond_tolerance(competition, minimal_bundle, monkeypatch, caplog):
    caplog.set_level("INFO", "panda_kit")
    arguments = competition, open_bundle(minimal_bundle), GradingOptions()
    mock_error(monkeypatch, 0.03)
    visible_run.check_published_scores(*arguments)
    assert f"{IMAGE_ID}  b1          1.000     1.030  0.030" in caplog.text
    mock_error(monkeypatch, -0.06)
    with pytest.raises(KitError, match=f"b1 score of {IMAGE_ID} is 0.940"):
        visible_run.check_published_scores(*arguments)


def test_weights_verify_reports_result_in_exit_status(
    competition, minimal_bundle, cohort, monkeypatch, capsys
):
    def run_verify(directory):
        status = cli.main(["weights", "verify", str(minimal_bundle), "--input", str(directory)])
        return status, "".join(capsys.readouterr())

    status, output = run_verify(cohort)
    assert status == 2 and "none of the 17" in output
    status, output = run_verify(competition)
    assert status == 2 and "not team PND's ensemble" in output
    mock_error(monkeypatch, 0.01)
    status, output = run_verify(competition)
    assert status == 0 and "1 of the 17" in output
    mock_error(monkeypatch, 0.5)
    assert run_verify(competition)[0] == 1
