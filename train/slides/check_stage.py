"""The stage `check`: reads the label table, and finds, opens and hashes every slide."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from panda_kit.errors import FailureKind, KitError
from panda_kit.slides import DiscoveryFailure, find_slides_by_id
from panda_kit.tables import LabelTable, read_labels
from train.engine.fingerprints import compute_digest, fingerprint_file
from train.engine.records import StageRecord
from train.engine.run_directory import Run
from train.slides.cohort import Cohort, LabelledSlide, log_findings
from train.slides.reader_pool import ReaderPool, ReadFailure
from train.slides.reader_tasks import compute_image_hash
from train.specs import DataSpec

CHECK_STAGE = "check"
DEFAULT_SLIDE_DIRECTORY = "train_images"
FINGERPRINT_THREAD_COUNT = 16  # On a network file system, these threads mostly wait.


class CheckResult(NamedTuple):
    """One slide's entry in the stage's record, which stores it as a list. One field is empty."""

    image_hash: str
    failure_reason: str


def check_slides(
    spec: DataSpec, finest_mpp: float, data_directory: Path, run: Run, reader_pool: ReaderPool
) -> Cohort:
    """Return the cohort of the slides that can be opened.

    Args:
        spec: The recipe's `data` table.
        finest_mpp: The smallest pixel size, in µm/px, at which slides must be readable.
        data_directory: The directory that the paths in `spec` are relative to.
        run: The run directory.
        reader_pool: Opens the slides.
    """
    cohort = run.process_group.run_on_main_process(lambda: _find_cohort(spec, data_directory, run))
    log_findings(run, cohort.contradictions)

    def check_slide(slide: LabelledSlide) -> CheckResult:
        if slide.reference.failure:
            return CheckResult("", slide.reference.failure.reason)
        outcome = reader_pool.try_read(compute_image_hash, slide.reference, finest_mpp)
        if isinstance(outcome, ReadFailure):
            return CheckResult("", outcome.reason)
        return CheckResult(outcome, "")

    def check_cohort() -> dict[str, CheckResult]:
        pairs = run.map_slides(CHECK_STAGE, check_slide, cohort.slides, reader_pool.capacity)
        return {slide.image_id: result for slide, result in pairs}

    inputs = [[slide.key for slide in cohort.slides], finest_mpp]
    with run.discard_stage_on_error(CHECK_STAGE):
        entries = run.run_cached_stage(CHECK_STAGE, inputs, check_cohort, main_process_only=True)
        results = {image_id: CheckResult(*entry) for image_id, entry in entries.items()}
        slides = [
            replace(slide, image_hash=results[slide.image_id].image_hash) for slide in cohort.slides
        ]
        reasons = {
            image_id: result.failure_reason
            for image_id, result in results.items()
            if result.failure_reason
        }
        return replace(cohort, slides=slides).exclude_slides(reasons, run)


def read_training_labels(path: Path, run: Run) -> LabelTable:
    """Read the label table, and check that it may replace the run's finished bundle."""
    if not path.is_file():
        raise KitError(f"{path}: no such label table; name one with --set data.labels=FILE")
    table = read_labels(path)
    run.check_labels({label.image_id: label.isup_grade for label in table.labels})
    return table


def _find_cohort(spec: DataSpec, data_directory: Path, run: Run) -> Cohort:
    labels_path = data_directory / spec.labels
    table = read_training_labels(labels_path, run)
    labels = sorted(table.labels, key=lambda label: label.image_id)
    slide_directory = _get_slide_directory(spec, data_directory)
    references = find_slides_by_id(slide_directory, [label.image_id for label in labels])
    slides = []
    for label, reference in zip(labels, references, strict=True):
        mpp = label.microns_per_pixel or spec.microns_per_pixel
        reference = replace(reference, microns_per_pixel=mpp, mpp_policy=spec.mpp_policy)
        slides.append(LabelledSlide(label, reference))
    pairs = run.map_slides("find", _assign_key, slides, FINGERPRINT_THREAD_COUNT)
    slides = [keyed_slide for _, keyed_slide in pairs]
    _check_known_slides(slides, run)
    return Cohort(labels_path, slides, spec.tolerance, table.contradictions)


def _get_slide_directory(spec: DataSpec, data_directory: Path) -> Path:
    directory = data_directory / (spec.slides or DEFAULT_SLIDE_DIRECTORY)
    if directory.is_dir():
        return directory
    if spec.slides:
        raise KitError(f"{directory}: no such directory, which data.slides names")
    return data_directory


def _assign_key(slide: LabelledSlide) -> LabelledSlide:
    reference = slide.reference
    fingerprints = []
    if not reference.failure:
        try:
            paths = [path for path in reference.list_files() if path.is_file()]
            fingerprints = [fingerprint_file(path) for path in paths]
        except OSError as error:
            failure = DiscoveryFailure(FailureKind.UNREADABLE, error.strerror or str(error))
            reference = replace(reference, failure=failure)
    key_parts = [slide.image_id, fingerprints, reference.microns_per_pixel]
    if reference.mpp_policy != "check":  # The keys of the default policy predate the option.
        key_parts.append(reference.mpp_policy)
    return replace(slide, reference=reference, key=compute_digest(*key_parts))


def _check_known_slides(slides: list[LabelledSlide], run: Run) -> None:
    """Raise `KitError` for a missing slide that an earlier check of this run could open."""
    record = run.read_stage_record(CHECK_STAGE, StageRecord)
    previous_entries = (record and record.result) or {}
    for slide in slides:
        entry = previous_entries.get(slide.image_id)
        if slide.reference.failure and entry and CheckResult(*entry).image_hash:
            raise slide.create_unreadable_error(slide.reference.failure.reason)
