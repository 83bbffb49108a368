"""Quality control: which tissue is usable, and whether a grade from it can be trusted."""

from panda_kit.quality.assessment import assess_quality
from panda_kit.quality.result import Quality, QualityFlag
from panda_kit.quality.window_grid import QUALITY_MICRONS_PER_PIXEL

__all__ = ["QUALITY_MICRONS_PER_PIXEL", "Quality", "QualityFlag", "assess_quality"]
