"""The slides that a run trains on, and those that it excludes."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from panda_kit.errors import KitError
from panda_kit.slides import SlideRef
from panda_kit.tables import Label
from train.engine import layout
from train.engine.run_directory import Run

logger = logging.getLogger(__name__)

TEST_FOLD = -1
UNUSED_FOLD = -2  # of a slide that shares a patient or group with a test slide
MAX_LOGGED_FINDINGS = 20  # of one kind; check.csv lists all


@dataclass(frozen=True)
class LabelledSlide:
    """A slide with its label and its position in the split.

    Attributes:
        key: The digest of its id, content and pixel size. It names the slide's cache files.
        image_hash: Perceptual hashes of its thumbnail, in hexadecimal.
        group: The index of its group of related slides.
        fold: Its fold index, `TEST_FOLD` or `UNUSED_FOLD`.
    """

    label: Label
    reference: SlideRef
    key: str = ""
    image_hash: str = ""
    group: int = 0
    fold: int = 0

    @property
    def image_id(self) -> str:
        """The slide's id in the label table."""
        return self.label.image_id

    def create_unreadable_error(self, reason: str) -> KitError:
        """Return the error for a slide that has become unreadable during a run.

        Excluding it would change the folds, and so invalidate all training so far.
        """
        return KitError(
            f"{self.reference.path}: {reason}, but this run has read it before; restore it and "
            "run again, or remove its row from the label table to restart the training"
        )


@dataclass(frozen=True)
class Cohort:
    """The usable slides, and the findings that `check.csv` reports.

    Attributes:
        slides: Sorted by id.
        tolerance: Maximum fraction of the slides that may be excluded.
        contradictions: A message for each row whose Gleason score and ISUP grade disagree.
        excluded: The reason for each excluded slide, by id.
        low_quality: The reason for each kept slide that failed quality control, by id.
    """

    labels_path: Path
    slides: Sequence[LabelledSlide]
    tolerance: float
    contradictions: Sequence[str] = ()
    excluded: Mapping[str, str] = field(default_factory=dict)
    low_quality: Mapping[str, str] = field(default_factory=dict)

    @property
    def cross_validation_slides(self) -> list[LabelledSlide]:
        """The slides that belong to a fold."""
        return [slide for slide in self.slides if slide.fold >= 0]

    @property
    def test_slides(self) -> list[LabelledSlide]:
        """The slides of the test set."""
        return [slide for slide in self.slides if slide.fold == TEST_FOLD]

    def exclude_slides(self, reasons: Mapping[str, str], run: Run) -> "Cohort":
        """Return the cohort without the slides in `reasons`, and report them.

        Raises:
            KitError: More than `tolerance` of the slides are now excluded.
        """
        slides = [slide for slide in self.slides if slide.image_id not in reasons]
        cohort = replace(self, slides=slides, excluded={**self.excluded, **reasons})
        log_findings(run, [f"excluded: {image_id}: {text}" for image_id, text in reasons.items()])
        cohort.write_findings(run)
        excluded_count = len(cohort.excluded)
        total_count = len(slides) + excluded_count
        if not slides or excluded_count > math.ceil(self.tolerance * total_count):
            raise KitError(
                f"{self.labels_path}: {excluded_count:,} of its {total_count:,} slides cannot be "
                f"used, as {run.output_directory / layout.CHECK_FILE} shows; fix them, remove "
                f"their rows, or raise data.tolerance from {self.tolerance:g}"
            )
        return cohort

    def write_findings(self, run: Run) -> None:
        """Write `check.csv`."""
        rows = [("left out", image_id, reason) for image_id, reason in self.excluded.items()]
        rows += [("contradiction", "", message) for message in self.contradictions]
        rows += [("low quality", image_id, reason) for image_id, reason in self.low_quality.items()]
        header = ["finding", "image_id", "cause"]
        run.process_group.run_on_main_process(
            lambda: run.write_table(layout.CHECK_FILE, header, rows)
        )


def log_findings(run: Run, findings: Sequence[str]) -> None:
    """Log the first `MAX_LOGGED_FINDINGS` findings, and the number of the others."""
    for finding in findings[:MAX_LOGGED_FINDINGS]:
        logger.warning("  %s", finding)
    omitted_count = len(findings) - MAX_LOGGED_FINDINGS
    if omitted_count > 0:
        path = run.output_directory / layout.CHECK_FILE
        logger.warning("  and %s more, in %s", f"{omitted_count:,}", path)
