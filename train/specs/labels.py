"""Specs of label cleaning and pseudo-labelling."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat

from panda_kit.bundle.steps import Name
from panda_kit.specs import Spec
from train.specs.fit import ValuePerGrade


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _add_default_kind(rule: Any) -> Any:
    return {"kind": "gap"} | rule if isinstance(rule, dict) else rule


ModelNames = Annotated[tuple[Name, ...], Field(min_length=1), BeforeValidator(_wrap_in_list)]
CentreNames = Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(_wrap_in_list)]


class ErrorThresholdSpec(Spec, digest_tag="Gap"):
    """Keeps the slides whose out-of-fold score is close to their grade.

    Attributes:
        by: Earlier models, whose out-of-fold scores are averaged.
        gap: Maximum absolute error: one number, or one for each ISUP grade.
        centres: The `gap` of each named centre.
    """

    kind: Literal["gap"] = "gap"
    by: ModelNames
    gap: PositiveFloat | ValuePerGrade
    centres: dict[str, PositiveFloat | ValuePerGrade] = Field(default_factory=dict)


class LargestErrorsSpec(Spec, digest_tag="Worst"):
    """Excludes the fraction `share` of each grade with the largest out-of-fold squared error."""

    kind: Literal["worst"] = "worst"
    by: ModelNames
    share: float = Field(default=0.1, gt=0, lt=1)


class MaskAgreementSpec(Spec, digest_tag="AgainstMasks"):
    """Excludes the slides whose mask and label disagree on the presence of cancer."""

    kind: Literal["masks"] = "masks"
    keep_unmasked: bool = True


CleaningRule = Annotated[
    ErrorThresholdSpec | LargestErrorsSpec | MaskAgreementSpec,
    Field(discriminator="kind"),
    BeforeValidator(_add_default_kind),
]
CleaningRules = Annotated[tuple[CleaningRule, ...], BeforeValidator(_wrap_in_list)]


class RelabelSpec(Spec, digest_tag="Relabel"):
    """Replaces each grade by a weighted mean of the label and earlier models' scores.

    Attributes:
        by: Earlier models, each of whose out-of-fold scores has weight 1.
        own: Weight of the original label.
        centres: The `own` of each named centre.
    """

    by: ModelNames
    own: PositiveFloat = 1.0
    centres: dict[str, PositiveFloat] = Field(default_factory=dict)
