"""The interface of the optional outputs that are written slide by slide."""

from collections.abc import Sequence
from typing import Protocol

from panda_kit.grading.results import SlideResult
from panda_kit.inference.attribution import SlideAttribution
from panda_kit.slides import SlideRef


class SlideWriter(Protocol):
    """The report or the prediction tables. It is pickled, as `write_slide` runs in a reader."""

    def check_writable(self, slides: Sequence[SlideRef]) -> None:
        """Raise `KitError` if the outputs of the cohort or of these slides cannot be written."""

    def has_slide(self, slide: SlideRef, result: SlideResult) -> bool:
        """Return whether the slide's output exists and matches `result`."""

    def write_slide(
        self, slide: SlideRef, result: SlideResult, attribution: SlideAttribution
    ) -> None:
        """Write the output of a slide that is graded or `low_quality`."""

    def write_cohort(self, slides: Sequence[SlideRef], results: Sequence[SlideResult]) -> None:
        """Write the output that covers all slides. This is repeated as the run proceeds."""
