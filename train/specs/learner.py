"""Specs that all kinds of recipe share."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Literal, Self

from pydantic import Field, JsonValue, PositiveFloat, model_validator

from panda_kit.models.spec import LinearHeadSpec, NetworkSpec
from panda_kit.models.tta import View
from panda_kit.specs import Spec
from train.specs.fit import FitSpec, UnitInterval

TransformTable = dict[str, JsonValue]  # `name` of an albumentations class, and its arguments


class AugmentationSpec(Spec, digest_tag="Augment"):
    """Training-time augmentation: a recipe's `augment` table.

    Attributes:
        stain: Strength of the random variation in stain intensity and hue.
        tile: Transforms applied to each tile.
        together: Apply the same random parameters to all tiles of a slide.
        mosaic: Transforms applied to the assembled mosaic.
        shuffle: Probability of permuting the tiles of a mosaic.
        mixup: Probability of blending a slide with another.
        mixup_alpha: Parameter of the beta distribution of the blending fraction.
    """

    stain: UnitInterval = 0.0
    tile: tuple[TransformTable, ...] = ()
    together: bool = False
    mosaic: tuple[TransformTable, ...] = ()
    shuffle: UnitInterval = 0.0
    mixup: UnitInterval = 0.0
    mixup_alpha: PositiveFloat = 1.0


class LearnerSpec(Spec, digest_tag="Learner"):
    """A network and its training procedure.

    Attributes:
        encoder: The name of the encoder preset that `network` was completed from.
        pretrained: True for timm's weights, False for random ones, or a timm or hub name.
        views: The test-time augmentation (TTA) views and their weights.
    """

    network: NetworkSpec
    encoder: str | None = None
    pretrained: bool | str = True
    views: dict[View, PositiveFloat] = Field(default={"identity": 1.0}, min_length=1)
    augment: AugmentationSpec = AugmentationSpec()
    fit: FitSpec

    @model_validator(mode="after")
    def _validate_backbone(self) -> Self:
        if not self.network.backbone:
            raise ValueError("network.backbone or encoder is required")
        return self

    @model_validator(mode="after")
    def _validate_head(self) -> Self:
        head = self.network.head
        for loss in self.fit.losses:
            if head.kind not in loss.head_kinds:
                raise ValueError(
                    f"network.head.kind must be {' or '.join(loss.head_kinds)} "
                    f'for the loss "{loss.kind}", got "{head.kind}"'
                )
        auxiliary_count = head.auxiliary if isinstance(head, LinearHeadSpec) else 0
        if auxiliary_count != self.fit.task_output_count:
            raise ValueError(
                f"network.head.auxiliary must be {self.fit.task_output_count}, "
                f"the output count of fit.tasks, got {auxiliary_count}"
            )
        return self

    @model_validator(mode="after")
    def _validate_mosaic_options(self) -> Self:
        mosaic_options = {
            "augment.mosaic": self.augment.mosaic,
            "augment.shuffle": self.augment.shuffle,
            "views.shuffled": "shuffled" in self.views,
        }
        if self.network.input.layout == "bag":
            reject_options(mosaic_options, 'network.input.layout is "bag"')
        return self

    @model_validator(mode="after")
    def _validate_clustering(self) -> Self:
        if bool(self.network.clustered) != bool(self.fit.clustering):
            raise ValueError(
                f"network.clustered ({self.network.clustered}) and fit.clustering "
                f"({self.fit.clustering}) must be set together"
            )
        if self.fit.clustering:
            reject_options({"fit.consistency": self.fit.consistency}, "fit.clustering is set")
        return self


class BaseRecipe(Spec, digest_tag="BaseRecipe"):
    """The keys that every recipe has. `name` and `licence` are copied to the bundle."""

    format: Literal[1] = 1
    name: str = Field(min_length=1)
    licence: str = Field(min_length=1)
    seed: int = Field(default=0, ge=0)

    @property
    @abstractmethod
    def learners(self) -> dict[str, LearnerSpec]:
        """The networks that the recipe defines, by name."""


def reject_options(values_by_key: Mapping[str, object], condition: str) -> None:
    """Raise ValueError for the first option that is set, since `condition` rules it out."""
    for key, value in values_by_key.items():
        if value:
            got = f", got {value}" if isinstance(value, int | float | str) else ""
            raise ValueError(f"{key} must not be set when {condition}{got}")
