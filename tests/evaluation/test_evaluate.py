import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from PIL import Image
from PIL.PngImagePlugin import PngInfo

TRUTH = "image_id,isup_grade\n007,0\n7,1\nNA,2\nd,3\ne,0\n"
DETAILS = "image_id,isup_grade,cancer_probability\n007,0,.1\n7,1,.5\nNA,2,.9\nd,3,.8\ne,0,.6\n"
PATIENT_TRUTH = "Patient,Gleason\nP1,4+4\nP2,negative\nP3,3+4\nP4,3+3\n"


@pytest.fixture
def evaluate(run_cli):
    return partial(run_cli, "evaluate", "--truth", "truth.csv", truth=TRUTH)


def test_evaluate_reproduces_winner_metrics(evaluate, shared):
    predictions = shared / "data/scores/pnd-out-of-fold.csv"
    truth = shared / "data/panda/train.csv"
    results = evaluate(predictions, "--truth", truth, "--json", "--resamples=20", "--plot=a/b.png")
    centre_kappas = [results["by_centre"][name]["qwk"] for name in ("karolinska", "radboud")]
    values = [results["qwk"], *centre_kappas, results["accuracy"]]
    assert values == pytest.approx([0.876001, 0.892225, 0.831887, 0.651846], abs=5e-7)
    assert Image.open("a/b.png").width > 1000


def test_evaluate_reproduces_organiser_metrics(evaluate, shared):
    predictions = shared / "data/scores/organisers-submission.csv"
    truth = shared / "data/scores/organisers-reference.csv"
    results = evaluate(predictions, "--truth", truth, "--json", "--resamples", 5000)
    values = [results[key] for key in ("qwk", "linear_kappa", "sensitivity", "specificity")]
    assert values == pytest.approx([0.778860, 0.550208, 0.811321, 0.531915], abs=5e-7)
    assert results["intervals"]["qwk"] == pytest.approx([0.729, 0.820], abs=0.003)
    assert results["roc_auc"] is None


def test_evaluate_ignores_row_order_and_spelling(evaluate):
    clean = evaluate("a.csv", "--json", a="image_id,isup_grade\n007,0\n7,2\nNA,2\nd,3\ne,1\n")
    typed = "\ufeffRun 3\nImage ID; ISUP Grade\n\ne;1,0\nd;3.0\nNA; 2\n7;2\n007;negative\n"
    assert evaluate("a.csv", "--json", a=typed) == clean
    assert (clean["accuracy"], clean["specificity"]) == (0.6, 0.5)
    assert evaluate("a.csv", "--json", "--seed", 1, "--resamples", 9) != clean


def test_evaluate_reports_every_excluded_row(evaluate):
    table = "image_id,isup_grade\n007,0\n007,0\n7,\nNA,2\nNA,3\nd,3\nx,1\n"
    results = evaluate("a.csv", "--json", a=table, truth=TRUTH + "d,3\n", expected_status=1)
    expected = {
        "repeated": ["007"],
        "ungraded": ["7"],
        "conflicting": ["NA"],
        "unknown": ["x"],
        "missing": ["e"],
    }
    assert {key: results[key] for key in expected} == expected
    assert (results["slides"], results["truth"]["repeated"]) == (2, ["d"])
    text = evaluate("a.csv", expected_status=1)
    assert all(f": {image_id}\n" in text for (image_id,) in expected.values())


def test_evaluate_uses_detail_scores_only_where_grades_agree(evaluate):
    results = evaluate("a.csv", "--json", a=TRUTH, **{"a.details": DETAILS})
    assert results["roc_auc"] == pytest.approx(5 / 6)
    other_run = evaluate("a.csv", "--json", a=TRUTH.replace("d,3", "d,4"))
    assert (other_run["roc_auc"], other_run["unscored"]) == (None, ["d"])


def test_evaluate_resamples_by_patient(evaluate):
    patients = {f"s{index}": index // 20 for index in range(200)}
    predictions = "".join(f"{name},{patient % 2}\n" for name, patient in patients.items())
    labels = "".join(f"{name},{patient},1\n" for name, patient in patients.items())
    widths = []
    for column in ("note", "patient"):
        truth = f"image_id,{column},isup_grade\n{labels}"
        results = evaluate("a.csv", "--json", a=f"image_id,isup_grade\n{predictions}", truth=truth)
        lower, upper = results["intervals"]["accuracy"]
        widths.append(upper - lower)
    assert widths == pytest.approx([0.14, 0.6], abs=0.02)
    assert (results["resampled_by"], results["specificity"]) == ("patient", None)


def test_evaluate_pairs_submissions_and_takes_majority_vote(evaluate):
    overgraded = TRUTH.replace("d,3", "d,5")
    results = evaluate("a.csv", "b.csv", "c.csv", "--json", a=overgraded, b=overgraded, c=TRUTH)
    equal, worse, _ = results["differences"]
    assert (equal["qwk"], equal["intervals"]["qwk"]) == (0, [0, 0])
    assert worse["accuracy"] == pytest.approx(-0.2)
    assert worse["intervals"]["accuracy"][1] == 0
    assert results["majority_vote"]["confusion_matrix"][3][5] == 1
    assert "a.csv minus c.csv" in evaluate("a.csv", "c.csv")


def test_evaluate_compares_side_by_side_on_shared_slides(evaluate):
    shared_rows = "image_id,isup_grade\n007,0\n7,1\n"
    results = evaluate("a.csv", "b.csv", "--json", a=shared_rows + "d,0\n", b=shared_rows + "e,0\n")
    assert [(row["slides"], row["accuracy"]) for row in results["side_by_side"]] == [(2, 1)] * 2


def test_evaluate_matches_ids_with_file_extensions(evaluate):
    truth = "image_id,isup_grade\na.tiff,0\numeå/b,1\nc.ome.tif,2\nd,3\n"
    table = "image_id,isup_grade,score\na,0,0\numea\u030a\\b.SVS,1,1\nc,2,2\nd.svs,3,3\nd.png,0,0\n"
    results = evaluate("a.csv", "--json", a=table, truth=truth, expected_status=1)
    assert (results["slides"], results["accuracy"], results["roc_auc"]) == (3, 1, 1)
    assert (results["unknown"], results["missing"]) == (["d.png", "d.svs"], ["d"])


@pytest.mark.parametrize(
    ("table", "arguments", "message"),
    [
        ("image_id,isup_grade\nd,7\n", [], "a.csv, row 2: .* is not an ISUP grade"),
        ("image_id,isup_grade\nd,-1\n", [], "a.csv, row 2: "),
        ("image_id,isup_grade\nx/d,2\n", [], "ids are like 'x/d' here, and like '007' there"),
        ("image_id,isup_grade\n", [], "no rows"),
        (TRUTH, ["--column", "custom"], "no header with image_id and custom"),
        (TRUTH, ["--plot", "truth.csv"], "must end in .png"),
        (TRUTH, ["--plot", "a.png", "--roc-plot", "a.png"], "also an input or another output"),
        (TRUTH, ["a.csv"], "would vote twice"),
        (TRUTH, ["--resamples", -1], "--resamples must be from 0 to 100,000, got -1"),
        (TRUTH, ["--grade-thresholds", 5, 4, 3, 2, 1], "must be in ascending order"),
        (TRUTH, ["--cancer-threshold", 0.5], "need a cancer_probability or a score"),
        ("image_id,score\nd,2.2\n", ["--roc-plot", "a.png"], "got only cancer"),
        (TRUTH, ["--consensus", "c.csv"], "need --panel"),
    ],
)
def test_evaluate_rejects_invalid_input(evaluate, table, arguments, message):
    assert re.search(message, evaluate("a.csv", *arguments, a=table, expected_status=2))


def test_evaluate_does_not_import_torch(evaluate):
    evaluate("truth.csv")
    script = "import sys; from panda_kit.cli import main; main(); assert 'torch' not in sys.modules"
    subprocess.check_output(
        [sys.executable, "-c", script, "evaluate", "truth.csv", "--truth=truth.csv"]
    )


@pytest.mark.parametrize("column", ["isup_grade", "prediction", "score"])
def test_evaluate_accepts_continuous_scores(evaluate, column):
    table = f"image_id,{column}\n007,-0.2\n7,1\nNA,2.49\nd,5.3\ne,0.6\n"
    results = evaluate("a.csv", "--json", a=table)
    assert (results["accuracy"], results["roc_auc"]) == (0.6, 1)
    assert evaluate("a.csv", "--json", "--grade-thresholds", 0.8, 2, 3, 5.5, 5.6)["accuracy"] == 1
    assert "continuous scores, converted to grades at 0.5, 1.5" in evaluate("a.csv")


def test_evaluate_rounds_winner_scores_to_published_grades(evaluate, shared):
    table = shared / "data/scores/pnd-out-of-fold.csv"
    results = evaluate(table, "--truth", table, "--column=probs_raw", "--json", "--resamples=0")
    assert results["qwk"] == pytest.approx(0.876001, abs=5e-7)


def test_evaluate_takes_truth_from_label_column_of_out_of_fold_table(evaluate):
    table = "image_id,isup_grade,score,cancer_probability,label\n"
    table += "a,0,0.1,0.1,0\nb,2,1.9,0.8,3\nc,5,4.8,0.9,5\nd,1,0.7,0.6,0\n"
    assert evaluate("truth.csv", "--json", truth=table)["accuracy"] == 0.5


def test_evaluate_rejects_details_as_their_own_truth(evaluate):
    message = evaluate("truth.csv", truth=DETAILS, expected_status=2)
    assert "would be both the prediction and the ground truth" in message


@pytest.mark.parametrize(
    ("option", "threshold", "sensitivity", "specificity", "f1_score"),
    [("0.7", 0.7, 2 / 3, 1, 0.8), ("0.6", 0.6, 2 / 3, 0.5, 2 / 3), ("best-f1", 0.5, 1, 0.5, 6 / 7)],
)
def test_evaluate_reports_detection_at_threshold(
    evaluate, option, threshold, sensitivity, specificity, f1_score
):
    results = evaluate("a.csv", "--json", "--cancer-threshold", option, a=DETAILS)
    keys = ["cancer_threshold", "detection_sensitivity", "detection_specificity", "detection_f1"]
    expected = [threshold, sensitivity, specificity, f1_score]
    assert [results[key] for key in keys] == pytest.approx(expected)
    text = evaluate("a.csv", "--cancer-threshold", option)
    assert f"cancer_probability >= {threshold}" in text
    assert ("optimistic" in text) == (option == "best-f1")


def test_evaluate_reads_patients_table_for_truth_by_patient(evaluate):
    patients = "patient_id,highest_isup_grade,global_isup_grade,ungraded_slide_count\n"
    patients += "p1,4,3,1\nP2,0,0,0\nP3,3,2,0\nP4,0,0,1\n"
    evaluate = partial(evaluate, truth=PATIENT_TRUTH, expected_status=1)
    results = evaluate("a.csv", "--json", a=TRUTH, **{"a.patients": patients})
    assert (results["submission"], results["unit"]) == ("a.patients.csv", "patients")
    assert (results["slides"], results["ungraded"]) == (3, ["P4"])
    assert results["confusion_matrix"][2][3] == results["confusion_matrix"][4][4] == 1
    results = evaluate("a.patients.csv", "--json", "--column", "global_isup_grade")
    assert results["confusion_matrix"][2][2] == results["confusion_matrix"][4][3] == 1
    assert "a.patients.csv: 3 patients" in evaluate("a.csv")


def test_evaluate_aggregates_slides_for_truth_by_patient(evaluate):
    details = "image_id,patient_id,isup_grade,score,highest_core_isup_grade\n"
    details += "a,P1,2,2.2,4\nb,P1,0,0.1,0\nc,P1,,,\nd,P2,0,0.2,\ne,P3,2,1.8,\nf,P3,1,1.1,\n"
    details += "g,P4,0,0.1,0\nh,P4,,,\n"
    results = evaluate("a.csv", "--json", a=details, truth=PATIENT_TRUTH, expected_status=1)
    assert (results["slides"], results["accuracy"], results["roc_auc"]) == (3, 1, 1)
    assert results["ungraded"] == ["P4"]


def test_evaluate_needs_patient_ids_for_truth_by_patient(evaluate):
    message = evaluate("a.csv", a=TRUTH, truth=PATIENT_TRUTH, expected_status=2)
    assert "there is no a.patients.csv; grade with a patient_id column in --ids" in message


@pytest.mark.parametrize(("option", "name"), [("--plot", "a.png"), ("--roc-plot", "a.svg")])
def test_evaluate_replaces_only_unchanged_plots(evaluate, option, name):
    path = Path(name)
    Image.new("RGB", (8, 8), "pink").save(path, "PNG")
    slide_content = path.read_bytes()
    assert "--overwrite" in evaluate("a.csv", option, path, a=DETAILS, expected_status=2)
    assert path.read_bytes() == slide_content
    evaluate("a.csv", option, path, "--overwrite")
    evaluate("a.csv", option, path)
    path.write_bytes(path.read_bytes() + b"edited")
    assert "has changed" in evaluate("a.csv", option, path, expected_status=2)


def test_evaluate_replaces_legacy_plot(evaluate):
    metadata = PngInfo()
    metadata.add_text("Software", "panda-kit")
    Image.new("RGB", (8, 8)).save("a.png", pnginfo=metadata)
    evaluate("a.csv", "--plot", "a.png", a=TRUTH)
    assert Image.open("a.png").width > 100


@pytest.mark.parametrize("name", ["a.svg", "a.pdf"])
def test_evaluate_replaces_legacy_vector_plot_but_no_other_figure(evaluate, name):
    def save_figure(label):
        figure = Figure()
        figure.add_subplot(xlabel=label)
        figure.savefig(name)

    save_figure("a user's own label")
    evaluate("a.csv", "--plot", name, a=TRUTH, expected_status=2)
    save_figure("given grade")
    evaluate("a.csv", "--plot", name)
