"""The stage `quality`: reports the slides that fail quality control."""

from dataclasses import replace

from train.engine.run_directory import Run
from train.slides.cohort import Cohort, LabelledSlide, log_findings
from train.slides.reader_pool import ReaderPool, ReadFailure
from train.slides.reader_tasks import describe_quality_problem
from train.specs import DataSpec

QUALITY_STAGE = "quality"


def check_quality(cohort: Cohort, spec: DataSpec, run: Run, reader_pool: ReaderPool) -> Cohort:
    """Return the cohort with its low-quality slides listed, or excluded if `spec` asks for that."""

    def assess_slide(slide: LabelledSlide) -> str | ReadFailure | None:
        return reader_pool.try_read(describe_quality_problem, slide.reference)

    def assess_cohort() -> dict[str, str]:
        pairs = run.map_slides(QUALITY_STAGE, assess_slide, cohort.slides, reader_pool.capacity)
        # The stage `tiles` reports the slides that cannot be read.
        return {slide.image_id: outcome for slide, outcome in pairs if isinstance(outcome, str)}

    inputs = [slide.key for slide in cohort.slides]
    problems = run.run_cached_stage(QUALITY_STAGE, inputs, assess_cohort, main_process_only=True)
    if spec.low_quality == "exclude":
        return cohort.exclude_slides(problems, run)
    log_findings(run, [f"low quality, kept: {key}: {text}" for key, text in problems.items()])
    cohort = replace(cohort, low_quality=problems)
    cohort.write_findings(run)
    return cohort
