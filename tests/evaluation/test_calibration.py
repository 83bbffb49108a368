import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from panda_kit import Grader
from panda_kit.bundle import open_bundle, write_blend
from panda_kit.evaluation import compute_quadratic_kappa
from panda_kit.evaluation.thresholds import compute_cross_fitted_grades, fit_thresholds
from panda_kit.isup import threshold_score
from panda_kit.tables import write_table


def write_predictions(labels, scores, bundle_name="tiny", slides_per_patient=1):
    ids = [f"s{index:03}" for index in range(len(labels))]
    patients = np.arange(len(labels)) // slides_per_patient
    truth_rows = zip(ids, labels, patients, strict=True)
    write_table(Path("truth.csv"), ["image_id", "isup_grade", "patient_id"], truth_rows)
    rows = [
        [image_id, threshold_score(score), score, 0.5, bundle_name]
        for image_id, score in zip(ids, scores, strict=True)
    ]
    rows.append(["failed", None, None, None, bundle_name])
    header = ["image_id", "isup_grade", "score", "cancer_probability", "bundle"]
    write_table(Path("details.csv"), header, rows)


def parse_kappas(text):
    return [float(value) for value in re.search(r"QWK is (\S+) .* and (\S+) after", text).groups()]


@pytest.fixture
def calibrate(run_cli):
    options = ["--predictions=details.csv", "--truth=truth.csv", "--output=calibrated"]
    return partial(run_cli, "weights", "calibrate", *options)


def test_fit_thresholds_keeps_rounding_when_it_is_perfect():
    labels = np.arange(60) % 6
    assert fit_thresholds(labels, labels.astype(float)) == (0.5, 1.5, 2.5, 3.5, 4.5)


def test_cross_fitted_grades_do_not_depend_on_own_labels():
    rng = np.random.default_rng(0)
    labels = np.arange(100) % 6
    scores = (labels * 0.7 + rng.normal(0, 0.5, 100)).clip(0, 5)
    groups = np.arange(100) // 4
    is_held_out = groups % 5 == 0
    changed_labels = np.where(is_held_out, 5 - labels, labels)
    grades = compute_cross_fitted_grades(labels, scores, groups)
    changed_grades = compute_cross_fitted_grades(changed_labels, scores, groups)
    assert (grades == changed_grades)[is_held_out].all()
    assert (grades != changed_grades).any()


@pytest.mark.parametrize("is_blend", [False, True])
def test_calibrate_corrects_biased_scores(calibrate, minimal_bundle, cohort, is_blend):
    bundle = open_bundle(minimal_bundle)
    if is_blend:
        renamed = replace(bundle, manifest=bundle.manifest.model_copy(update={"name": "other"}))
        bundle = write_blend([bundle, renamed], Path("blend"), ratios=[2, 1])
    labels = np.arange(120) % 6
    scores = labels * 0.6 + np.random.default_rng(0).uniform(0, 0.4, 120)
    write_predictions(labels, scores, bundle.manifest.name)
    text = calibrate(bundle.directory)
    original_qwk, cross_validated_qwk = parse_kappas(text)
    expected = compute_quadratic_kappa(labels, threshold_score(scores))
    assert original_qwk == pytest.approx(expected, abs=1e-4)
    assert cross_validated_qwk > 0.98 > original_qwk + 0.05
    assert "no reliable gain" not in text
    assert "Excluded for lack of a grade or a label: 1." in text

    thresholds = open_bundle("calibrated").manifest.combine.thresholds
    assert (threshold_score(scores, thresholds) == labels).all()
    result = Grader("calibrated", runtime="torch").grade(cohort / "s04.tiff")
    assert result.isup_grade == threshold_score(result.score, thresholds)
    assert result.isup_grade > threshold_score(result.score)


def test_calibrate_reports_cross_validated_gain_not_fitted_gain(calibrate, minimal_bundle):
    labels = np.arange(36) % 6
    scores = (labels + np.random.default_rng(1).normal(0, 1.2, 36)).clip(0, 5)
    write_predictions(labels, scores)
    text = calibrate(minimal_bundle)
    original_qwk, cross_validated_qwk = parse_kappas(text)
    manifest = open_bundle("calibrated").manifest
    fitted_grades = threshold_score(scores, manifest.combine.thresholds)
    assert compute_quadratic_kappa(labels, fitted_grades) > original_qwk > cross_validated_qwk
    assert "no reliable gain" in text
    assert [score.value for score in manifest.scores] == [cross_validated_qwk]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (np.arange(19) % 6, {}, "at least 20 slides with a score and a label, got 19"),
        (np.ones(30, int), {}, "2 or more grades, got only 1"),
        (np.arange(40) % 6, {"slides_per_patient": 10}, "at least 5 patients, got 4"),
        (np.arange(30) % 6, {"bundle_name": "pnd"}, "of the bundle 'tiny', got those of 'pnd'"),
    ],
)
def test_calibrate_rejects_unusable_predictions(
    calibrate, minimal_bundle, labels, options, message
):
    write_predictions(labels, labels * 0.9, **options)
    assert message in calibrate(minimal_bundle, expected_status=2)
    assert not Path("calibrated").exists()


def test_calibrate_replaces_only_unchanged_output(calibrate, minimal_bundle):
    labels = np.arange(30) % 6
    write_predictions(labels, labels * 0.9)
    calibrate(minimal_bundle)
    calibrate(minimal_bundle)
    Path("calibrated/README.md").write_text("edited")
    assert "README.md: has changed" in calibrate(minimal_bundle, expected_status=2)
    calibrate(minimal_bundle, "--overwrite")
    assert "must differ from the input" in calibrate("calibrated", expected_status=2)
