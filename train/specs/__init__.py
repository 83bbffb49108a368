"""The typed contents of a recipe. Nothing here imports torch."""

from train.specs.data import CohortRecipe, DataSpec, FoldsSpec
from train.specs.fit import BinLossSpec, FitSpec, PatternLossSpec, UnitInterval
from train.specs.labels import ErrorThresholdSpec
from train.specs.learner import AugmentationSpec, BaseRecipe, LearnerSpec, TransformTable
from train.specs.slides import ModelSpec, SlideRecipe, StackSpec

__all__ = [
    "AugmentationSpec",
    "BaseRecipe",
    "BinLossSpec",
    "CohortRecipe",
    "DataSpec",
    "ErrorThresholdSpec",
    "FitSpec",
    "FoldsSpec",
    "LearnerSpec",
    "ModelSpec",
    "PatternLossSpec",
    "SlideRecipe",
    "StackSpec",
    "TransformTable",
    "UnitInterval",
]
