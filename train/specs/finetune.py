"""The spec of a recipe that fine-tunes an existing bundle."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from train.specs.data import CohortRecipe
from train.specs.fit import FitSpec
from train.specs.learner import AugmentationSpec, LearnerSpec, reject_options


class FinetuneRecipe(CohortRecipe, digest_tag="FinetuneRecipe"):
    """A recipe of the kind `finetune`. The tilings, networks and TTA views are the bundle's.

    Attributes:
        licence: The new bundle's licence. If empty, it is the initial bundle's.
        init_from: The directory or name of the initial bundle.
        most_tiles: Larger bags are randomly subsampled to this size in training.
        fit: Unless it sets `loss`, each member is trained with the usual loss of its head.
        fit_thresholds: Fit the five grade thresholds to the out-of-fold scores.
    """

    kind: Literal["finetune"]
    licence: str = ""
    init_from: str | None = None
    most_tiles: PositiveInt | None = None
    augment: AugmentationSpec = AugmentationSpec()
    fit: FitSpec
    fit_thresholds: bool = False

    @property
    def learners(self) -> dict[str, LearnerSpec]:
        """Nothing, since the networks are defined by the bundle."""
        return {}

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        # The final networks train on all slides, so no held-out fold can select their epoch.
        unsupported = {
            "fit.keep_best": self.fit.keep_best,
            "fit.patience": self.fit.patience,
            "data.features": self.data.features,
        }
        reject_options(unsupported, 'kind is "finetune"')
        return self
