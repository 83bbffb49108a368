from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import cohen_kappa_score

from panda_kit.tables import read_labels, write_table

SLIDE_COUNT = 90
# The probability that each rater is off by up to two grades.
ERROR_RATES = {"isup_grade": 0, "Dr Å": 0.05, "B": 0.6, "$C$": 0.95, "model": 0.3}
READERS = ["Dr Å", "B", "$C$"]
SMALL_PANEL = "image_id,A,B,C\na,2,2,2\nb,2,3,2\nc,1,4,2\nd,0,0,1\ne,5,,2\nf,1,1,4\ng,,3+4,\nh,,,\n"

compute_reference_qwk = partial(cohen_kappa_score, labels=range(6), weights="quadratic")


@pytest.fixture
def grades(tmp_path):
    """Write `panel.csv`, which also has the ground truth, and `model.csv`."""
    rng = np.random.default_rng(0)
    labels = np.arange(SLIDE_COUNT) % 6
    grades = {}
    for name, error_rate in ERROR_RATES.items():
        errors = rng.choice([-2, -1, 1, 2], SLIDE_COUNT) * (rng.random(SLIDE_COUNT) < error_rate)
        grades[name] = (labels + errors).clip(0, 5)
    ids = [f"s{index}" for index in range(SLIDE_COUNT)]
    columns = ["isup_grade", *READERS]
    panel_rows = zip(ids, *(grades[column] for column in columns), strict=True)
    write_table(tmp_path / "panel.csv", ["image_id", *columns], panel_rows)
    model_rows = zip(ids, grades["model"] + 0.1, strict=True)
    write_table(tmp_path / "model.csv", ["image_id", "score"], model_rows)
    return grades


@pytest.fixture
def evaluate(run_cli):
    return partial(run_cli, "evaluate", "--panel", "panel.csv", "--resamples", 200)


def test_panel_compares_raters_with_truth_and_each_other(evaluate, grades):
    panel = evaluate("model.csv", "--truth", "panel.csv", "--json")["panel"]
    expected = {name: compute_reference_qwk(grades["isup_grade"], grades[name]) for name in READERS}
    assert {row["reader"]: row["qwk"] for row in panel["readers"]} == pytest.approx(expected)
    assert panel["median_reader_qwk"] == pytest.approx(expected["B"])
    raters = [*READERS, "model"]
    pairwise = np.array(
        [[compute_reference_qwk(grades[row], grades[name]) for name in raters] for row in raters]
    )
    assert panel["pairwise"]["names"] == [*READERS, "model.csv"]
    assert np.array(panel["pairwise"]["qwk"]) == pytest.approx(pairwise)
    (model,) = panel["submissions"]
    assert model["mean_pairwise_qwk"] == pytest.approx(pairwise[-1, :-1].mean())
    assert (model["rank"], model["significantly_lower_count"]) == (2, 1)
    assert model["significantly_higher_count"] >= 1


def test_panel_prints_ranking_and_writes_plots(evaluate, grades):
    plots = ["--panel-plot", "panel.png", "--roc-plot", "roc.png"]
    text = evaluate("model.csv", "--truth", "panel.csv", *plots)
    ranking = text.partition("mean pairwise\n")[2].splitlines()[:4]
    assert [line.partition("  ")[0] for line in ranking] == ["Dr Å", "* model.csv", "B", "$C$"]
    assert "model.csv ranks 2 of 4" in text
    assert Image.open("panel.png").width > Image.open("roc.png").width > 500


def test_panel_without_truth_excludes_reader_from_own_reference(evaluate, grades):
    results = evaluate("model.csv", "--json")
    consensus = np.median([grades[name] for name in READERS], axis=0).astype(int)
    assert results["qwk"] == pytest.approx(compute_reference_qwk(consensus, grades["model"]))
    other_readers = np.maximum(grades["B"], grades["$C$"])
    expected = compute_reference_qwk(other_readers, grades["Dr Å"])
    assert results["panel"]["readers"][0]["qwk"] == pytest.approx(expected)


def test_panel_ranks_on_slides_that_each_reader_graded(evaluate):
    """The model is perfect on the slides of A, and wrong only on those that A skipped."""
    truth = "image_id,isup_grade\na,0\nb,2\nc,5\nd,0\ne,5\nunread,1\n"
    model = "image_id,isup_grade\na,0\nb,2\nc,5\nd,5\ne,0\nunread,1\n"
    panel = "image_id,A,B\na.tiff,0,0\nb,3,2\nc,5,5\nd,,0\ne,NA,5\nx,1,1\n"
    results = evaluate(
        "model.csv", "--truth=truth.csv", "--json", truth=truth, model=model, panel=panel
    )
    (submission,) = results["panel"]["submissions"]
    assert [row["slides"] for row in results["panel"]["readers"]] == [3, 5]
    assert (submission["slides"], submission["rank"]) == (5, 2)
    assert results["panel"]["unknown"] == ["x"]


def test_consensus_is_majority_or_median_and_flags_disagreement(evaluate):
    evaluate("--consensus", "consensus.csv", panel=SMALL_PANEL)
    assert Path("consensus.csv").read_text().splitlines()[1:] == [
        "a,2,unanimous,3,0,,",
        "b,2,majority,3,0,,",
        "c,2,median,3,1,,",
        "d,0,majority,3,1,,",
        "e,5,median,2,1,,",
        "f,1,majority,3,1,,",
        "g,2,single,1,0,,",
    ]
    assert len(read_labels(Path("consensus.csv")).labels) == 7


def test_consensus_preserves_user_files(evaluate):
    arguments = ["--consensus", "labels.csv"]
    message = evaluate(*arguments, panel=SMALL_PANEL, labels="id,isup\na,1\n", expected_status=2)
    assert "--overwrite" in message
    evaluate(*arguments, "--overwrite")
    evaluate(*arguments)
    assert "also an input" in evaluate("--consensus=panel.csv", "--overwrite", expected_status=2)
    assert Path("panel.csv").read_text() == SMALL_PANEL


@pytest.mark.parametrize(
    ("panel", "message"),
    [
        ("image_id,A,B\na,1,\n", "must have 2 to 100 columns of readers' grades, got 1"),
        ("image_id,A,B\na,1,7\n", "row 2: B '7' is not an ISUP grade"),
        ("image_id,A,A\na,1,2\n", "row 2: two columns are named A"),
        ("image_id,A,B\na,1,2\na,1,3\n", "row 3: a is also in row 2"),
        ("image_id,A,B\na,1,\nb,,2\n", "A: no graded id in common"),
    ],
)
def test_panel_rejects_invalid_table(evaluate, panel, message):
    assert message in evaluate(panel=panel, expected_status=2)


def test_roc_plot_uses_only_panel_slides(evaluate):
    truth = "image_id,isup_grade\na,0\nb,2\nunread,0\n"
    model = "image_id,score\na,0.1\nb,2.2\nunread,4.5\n"
    panel = "image_id,A,B\na,0,1\nb,3,2\n"
    arguments = ["model.csv", "--truth=truth.csv", "--roc-plot=roc.svg", "--json"]
    assert evaluate(*arguments, truth=truth, model=model, panel=panel)["roc_auc"] == 0.5
    assert "AUC 1.000 (n = 2): model.csv" in Path("roc.svg").read_text()


def test_panel_ignores_columns_without_grades(evaluate):
    panel = "image_id,A,Remarks,B,C\na,0,checked,1,\nb,3,,2,\n"
    assert evaluate("--json", panel=panel)["panel"]["pairwise"]["names"] == ["A", "B"]
