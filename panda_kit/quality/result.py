"""The result of quality control, and the rule that withholds a grade."""

import math
from dataclasses import dataclass
from enum import StrEnum

from panda_kit.tissue.slide_mask import EMPTY_MASK, SlideMask

MIN_USABLE_FRACTION_FOR_BENIGN = 0.9  # cancer could lie in the remainder
MIN_USABLE_FRACTION_FOR_CANCER = 0.3  # less does not represent the slide's Gleason patterns


class QualityFlag(StrEnum):
    """A reason for which tissue is unusable. The values appear in tables and in JSON."""

    BLUR = "blur"
    FADED_STAIN = "faded_stain"
    ABNORMAL_COLOUR = "abnormal_colour"
    COMPRESSION = "compression"
    NOISE = "noise"
    PIXEL_SIZE = "pixel_size"
    NOT_HISTOLOGY = "not_histology"

    @property
    def description(self) -> str:
        """What is wrong with the tissue, as a noun phrase."""
        return _DESCRIPTIONS[self]

    @property
    def remedy(self) -> str:
        """What the user can do about it, as an imperative phrase."""
        return _REMEDIES[self]


_DESCRIPTIONS = {
    QualityFlag.BLUR: "defocus or motion blur",
    QualityFlag.FADED_STAIN: "faded stain",
    QualityFlag.ABNORMAL_COLOUR: "colours that H&E does not have",
    QualityFlag.COMPRESSION: "heavy lossy compression",
    QualityFlag.NOISE: "strong sensor noise",
    QualityFlag.PIXEL_SIZE: "structures too small for the stated pixel size",
    QualityFlag.NOT_HISTOLOGY: "content without nuclei, such as ink, blood or noise",
}
_REMEDIES = {
    QualityFlag.BLUR: "rescan the slide in focus, or correct its pixel size if that is too large",
    QualityFlag.FADED_STAIN: "restain and rescan the slide",
    QualityFlag.ABNORMAL_COLOUR: "clean off any ink, or export the slide again as RGB",
    QualityFlag.COMPRESSION: "export the slide again at JPEG quality 70 or more",
    QualityFlag.NOISE: "rescan the slide with more light or less gain",
    QualityFlag.PIXEL_SIZE: "give the true pixel size with --mpp and --mpp-policy override",
    QualityFlag.NOT_HISTOLOGY: "check that the file is a focused scan of an H&E section",
}


@dataclass(frozen=True)
class Quality:
    """How much of a slide's tissue can be graded.

    Attributes:
        usable_tissue_fraction: The fraction of the tissue's area that is usable, from 0 to 1.
        flags: Why the remainder is unusable, the largest area first. Empty for a clean slide.
        unusable: A boolean mask of the unusable regions.
    """

    usable_tissue_fraction: float = 1.0
    flags: tuple[QualityFlag, ...] = ()
    unusable: SlideMask = EMPTY_MASK

    @property
    def is_gradable(self) -> bool:
        """Whether enough tissue is usable for any grade to be reported."""
        return self.usable_tissue_fraction >= MIN_USABLE_FRACTION_FOR_CANCER

    def get_rejection_reason(self, isup_grade: int | None) -> str | None:
        """Return why a grade must be withheld and what to do, or None if it can be reported.

        Args:
            isup_grade: The model's grade for the usable tissue. With None, a reason is returned
                only if every grade would be withheld.
        """
        if not self.is_gradable:
            requirement = f"a grade needs {MIN_USABLE_FRACTION_FOR_CANCER:.0%}"
        elif isup_grade == 0 and self.usable_tissue_fraction < MIN_USABLE_FRACTION_FOR_BENIGN:
            requirement = f"a benign result needs {MIN_USABLE_FRACTION_FOR_BENIGN:.0%}"
        else:
            return None
        usable = format_fraction(self.usable_tissue_fraction)
        descriptions = " and ".join(flag.description for flag in self.flags)
        return (
            f"{descriptions}: {usable} of the tissue is usable, and {requirement}; "
            f"{self.flags[0].remedy} (--quality-control off grades it anyway)"
        )


def format_fraction(fraction: float) -> str:
    """Return a percentage that is rounded down, so that it never appears to reach a limit."""
    return f"{math.floor(100 * fraction)}%"
