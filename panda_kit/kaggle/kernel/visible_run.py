"""The run that follows a push. It has no test slides, so it checks everything on training slides.

Unlike the hidden run, it fails at the first problem, while the user can still read its log.
"""

import logging
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from panda_kit.bundle import Bundle, open_bundle
from panda_kit.bundle.pnd_import import PUBLISHED_NAME
from panda_kit.errors import KitError
from panda_kit.execution.time_budget import subtract_safety_margin
from panda_kit.grading.dry_run import RunEstimate, estimate_run
from panda_kit.grading.summary import describe_estimate
from panda_kit.inference.options import GradingOptions
from panda_kit.inference.pass_plan import build_pass_plan, find_backbone_passes
from panda_kit.kaggle.kernel import reference_scores
from panda_kit.kaggle.kernel.competition import (
    PLACEHOLDER_GRADE,
    TEST_SLIDE_COUNT,
    read_test_ids,
)
from panda_kit.kaggle.kernel.grading_attempt import GradingAttempt
from panda_kit.kaggle.kernel.records import VERSION_FILE, DatasetVersion
from panda_kit.kaggle.kernel.submission import check_table_path, write_submission
from panda_kit.outputs import check_output, write_output
from panda_kit.slides import SlideRef

logger = logging.getLogger(__name__)

TRIAL_SLIDE_COUNT = 6  # graded exactly as the hidden run grades
SIZE_SAMPLE_COUNT = 300  # training slides whose sizes stand for the test set's
UNLIMITED_BUDGET_SECONDS = 365 * 86400.0  # no run needs this long, so it is not estimated


def run_visible_checks(
    competition: Path,
    slides: Sequence[SlideRef],
    bundle: Bundle,
    options: GradingOptions,
    *,
    arguments: Sequence[str],
    output_path: Path,
    budget_seconds: float,
    worker_count: int | None = None,
    overwrite: bool = False,
) -> None:
    """Check the bundle's speed and scores, and then write a submission that Kaggle accepts.

    Args:
        competition: The competition's directory.
        slides: Its training slides.
        bundle: The weights that the hidden run will use.
        options: The options that it will use.
        arguments: The same, as arguments of `panda-kit grade`.
        output_path: The submission. `kit.json` is written beside it.
        budget_seconds: The hidden run's time limit.
        worker_count: The number of reader processes, or None for the default.
        overwrite: Whether to replace files that the kit did not write.

    Raises:
        KitError: A check failed, so the hidden run would not grade every slide correctly.
    """
    test_ids = read_test_ids(competition)
    check_table_path(output_path, output_path, test_ids, overwrite)
    version_path = bundle.directory / VERSION_FILE
    if version_path.is_file():
        check_output(output_path.with_name(VERSION_FILE), overwrite, _is_version_record)
    if budget_seconds < UNLIMITED_BUDGET_SECONDS:
        check_estimate(slides[:SIZE_SAMPLE_COUNT], bundle, options, worker_count, budget_seconds)
    grades = grade_trial_slides(competition, slides[:TRIAL_SLIDE_COUNT], arguments, budget_seconds)
    if bundle.manifest.name == PUBLISHED_NAME:
        check_published_scores(competition, bundle, options)
    write_submission(output_path, test_ids, grades)
    if version_path.is_file():  # tells `kaggle push` which version of the dataset ran
        with write_output(output_path.with_name(VERSION_FILE), overwrite=True) as temporary_path:
            shutil.copyfile(version_path, temporary_path)
    logger.info(
        "Wrote %s. Until it is submitted, test slides get the placeholder %d.",
        output_path,
        PLACEHOLDER_GRADE,
    )


def check_estimate(
    slides: Sequence[SlideRef],
    bundle: Bundle,
    options: GradingOptions,
    worker_count: int | None,
    budget_seconds: float,
) -> None:
    """Log a dry run for the test set's size, and fail unless every slide would get a grade."""
    estimate = estimate_run(
        slides, bundle, options, worker_count=worker_count, slide_count=TEST_SLIDE_COUNT
    )
    logger.info("%s", describe_estimate(estimate, bundle, budget_seconds))
    for result in estimate.sample:
        if result.status == "failed":
            raise KitError(f"the training slide {result.image_id} failed: {result.reason}")
    usable_seconds = subtract_safety_margin(budget_seconds)
    if _estimate_min_seconds(estimate, bundle) > usable_seconds:
        raise KitError(
            f"with {estimate.runtime}, not every test slide would get a grade in time; "
            "turn on the kernel's GPU, or push a smaller bundle"
        )
    if estimate.seconds > usable_seconds:
        logger.info("The hidden run will grade every slide, with fewer passes where it is certain.")


def grade_trial_slides(
    competition: Path, slides: Sequence[SlideRef], arguments: Sequence[str], budget_seconds: float
) -> dict[str, int]:
    """Grade training slides in one attempt, with no retry, and return the grades by id."""
    image_ids = [slide.image_id for slide in slides]
    with tempfile.TemporaryDirectory() as work_directory:
        attempt = GradingAttempt(
            competition / "train_images", image_ids, arguments, Path(work_directory)
        )
        *_, results = attempt.iter_results(subtract_safety_margin(budget_seconds))
    grades = {}
    for result in results:
        if result.isup_grade is None:
            logger.info("%s: %s", result.image_id, result.details["reason"])
        else:
            logger.info("%s: %d", result.image_id, result.isup_grade)
            grades[result.image_id] = result.isup_grade
    if not grades or not all(result.is_graded or result.is_final for result in results):
        raise KitError("the trial on training slides failed; the reason is above")
    return grades


def check_published_scores(competition: Path, bundle: Bundle, options: GradingOptions) -> None:
    """Log how the scores compare with team PND's, and fail if one is beyond the tolerance."""
    slides = reference_scores.find_reference_slides(competition)
    if not slides:
        logger.warning("No slide with a published score is attached, so pnd is not verified.")
        return
    # The stored bundle has every view, whatever --tta says. With the test set's size, a GPU
    # runtime takes the same path as in the hidden run.
    options = replace(options, expected_slide_count=TEST_SLIDE_COUNT)
    comparisons = reference_scores.compare_scores(open_bundle(bundle.directory), slides, options)
    logger.info("%s", reference_scores.format_comparisons(comparisons))
    mismatch = reference_scores.find_mismatch(comparisons)
    if mismatch:
        raise KitError(mismatch)


def _estimate_min_seconds(estimate: RunEstimate, bundle: Bundle) -> float:
    """Estimate the time to give every slide the fewest passes that yield a grade."""
    plan = build_pass_plan(bundle.manifest)
    min_pass_count = len(find_backbone_passes(bundle.manifest, plan.passes[: plan.stages[0]]))
    pass_count = max(min_pass_count, *(result.pass_count for result in estimate.sample))
    return estimate.seconds * min_pass_count / pass_count


def _is_version_record(path: Path) -> bool:
    try:
        return DatasetVersion.read_file(path) is not None
    except KitError:
        return False
