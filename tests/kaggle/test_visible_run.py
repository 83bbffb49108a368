"""The conditions under which the visible run fails."""

import logging
from dataclasses import replace

import pytest

from panda_kit.bundle import open_bundle
from panda_kit.errors import KitError, OutputExistsError
from panda_kit.grading.dry_run import RunEstimate
from panda_kit.grading.results import SlideResult
from panda_kit.inference.options import GradingOptions
from panda_kit.kaggle.kernel import visible_run
from panda_kit.slides import find_slides
from tests.kaggle.mock_inputs import read_submission, write_competition

STARTUP_TIMINGS = "eager 20 ms, fused 8 ms"
GRADED = SlideResult("good", "ok", pass_count=16)


@pytest.fixture
def check_estimate(minimal_bundle, monkeypatch):
    def check_with(seconds_per_slide, sample):
        estimate = RunEstimate(
            1000, 10, seconds_per_slide, 1, 0, "torch", sample, [STARTUP_TIMINGS]
        )
        monkeypatch.setattr(visible_run, "estimate_run", lambda *_, **__: estimate)
        visible_run.check_estimate(
            [], open_bundle(minimal_bundle), GradingOptions(), None, 6 * 3600
        )

    return check_with


@pytest.fixture
def run_checks(tmp_path, cohort, minimal_bundle):
    """Run the checks, without the estimate, into tmp_path/out.csv."""
    slides = find_slides(write_competition(tmp_path, cohort) / "train_images")

    def run_with(arguments=(), bundle=None, overwrite=False):
        visible_run.run_visible_checks(
            tmp_path,
            slides,
            bundle or open_bundle(minimal_bundle),
            GradingOptions(),
            arguments=arguments,
            output_path=tmp_path / "out.csv",
            budget_seconds=visible_run.UNLIMITED_BUDGET_SECONDS,
            overwrite=overwrite,
        )

    return run_with


def test_check_estimate_accepts_slow_bundle_until_slides_lack_grades(check_estimate, caplog):
    caplog.set_level(logging.INFO, "panda_kit")
    check_estimate(300, [GRADED])
    assert "with fewer passes" in caplog.text and STARTUP_TIMINGS in caplog.text
    with pytest.raises(KitError, match="not every test slide would get a grade"):
        check_estimate(400, [GRADED])


def test_check_estimate_rejects_failed_slide_but_not_blank(check_estimate):
    check_estimate(1, [SlideResult("blank", "no_tissue")])
    with pytest.raises(KitError, match="bad failed: truncated"):
        check_estimate(1, [GRADED, SlideResult("bad", "failed", "truncated")])


def test_failed_trial_writes_no_submission(run_checks, tmp_path):
    with pytest.raises(KitError, match="trial on training slides failed"):
        run_checks(["--weights", "absent"])
    assert not (tmp_path / "out.csv").exists()


def test_visible_run_needs_overwrite_for_user_file(run_checks, tmp_path, monkeypatch):
    monkeypatch.setattr(visible_run, "grade_trial_slides", lambda *_: {})
    placeholders = "image_id,isup_grade\na,2\nb,2\nc,2\n"
    (tmp_path / "out.csv").write_text(placeholders)  # as release 0.1.0 wrote it
    run_checks()
    (tmp_path / "out.csv").write_text(placeholders.replace("a,2", "a,5"))
    with pytest.raises(OutputExistsError):
        run_checks()
    run_checks(overwrite=True)
    assert read_submission(tmp_path / "out.csv") == [("a", 2), ("b", 2), ("c", 2)]


def test_visible_run_verifies_only_published_pnd(run_checks, minimal_bundle, tmp_path, monkeypatch):
    def fail_verification(*_):
        raise KitError("the scores differ")

    monkeypatch.setattr(visible_run, "grade_trial_slides", lambda *_: {})
    monkeypatch.setattr(visible_run, "check_published_scores", fail_verification)
    bundle = open_bundle(minimal_bundle)
    with pytest.raises(KitError, match="the scores differ"):
        run_checks(
            bundle=replace(bundle, manifest=bundle.manifest.model_copy(update={"name": "pnd"}))
        )
    assert not (tmp_path / "out.csv").exists()
    run_checks(bundle=bundle)
