"""The slides whose label shows one Gleason pattern alone."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from panda_kit.errors import SlideError
from panda_kit.slides import MppPolicy, SlideRef, find_slides
from panda_kit.tables import Label, read_labels

T = TypeVar("T")

BENIGN_PATTERN = 0
# For labels without a Gleason score. ISUP 4 is nearly always 4+4.
PATTERN_BY_GRADE = {0: BENIGN_PATTERN, 1: 3, 4: 4}


class SinglePatternSlides:
    """The labelled slides of a directory by pattern, in a seeded random order.

    Args:
        directory: Holds the slides. A labelled slide that is not there is ignored.
        truth_path: The table of labels.
        microns_per_pixel: The slides' pixel size, as for `--mpp`.
        seed: Seeds the order.
        mpp_policy: How `microns_per_pixel` relates to the files' own, as for `--mpp-policy`.

    Attributes:
        failures: A message for each slide that could not be processed so far.
    """

    def __init__(
        self,
        directory: Path,
        truth_path: Path,
        microns_per_pixel: float | None,
        seed: int,
        mpp_policy: MppPolicy = "check",
    ) -> None:
        self.truth_path = truth_path
        self.failures: list[str] = []
        labels = read_labels(truth_path).labels
        self._patterns = {label.image_id: _get_single_pattern(label) for label in labels}
        slides = find_slides(directory, truth_path, microns_per_pixel, mpp_policy)
        slides = [slide for slide in slides if slide.path.exists()]
        order = np.random.default_rng(seed).permutation(len(slides))
        self._slides = [slides[index] for index in order]

    def map_slides(self, pattern: int, function: Callable[[SlideRef], T]) -> Iterator[T]:
        """Yield the result of `function` for each slide of a pattern, and record failures."""
        for slide in self._slides:
            if self._patterns[slide.image_id] != pattern:
                continue
            try:
                slide.raise_for_failure()
                yield function(slide)
            except SlideError as error:
                self.failures.append(str(error))


def _get_single_pattern(label: Label) -> int | None:
    if label.gleason:
        primary, secondary = label.gleason
        return primary if primary == secondary else None
    return PATTERN_BY_GRADE.get(label.isup_grade)
