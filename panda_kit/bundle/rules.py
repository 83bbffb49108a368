"""Rules that combine the ensemble members' predictions into one ISUP grade."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, field_validator

from panda_kit.isup import ROUNDING_THRESHOLDS
from panda_kit.specs import Spec

Thresholds = tuple[float, float, float, float, float]
CombineMethod = Literal["mean", "vote"]


class ThresholdRule(Spec, digest_tag="Cut"):
    """Base of the rules that convert a continuous score into a grade.

    Attributes:
        thresholds: The scores at which grades 1 to 5 begin, in ascending order.
    """

    thresholds: Thresholds = ROUNDING_THRESHOLDS

    @field_validator("thresholds")
    @classmethod
    def _validate_thresholds(cls, thresholds: Thresholds) -> Thresholds:
        if list(thresholds) != sorted(thresholds):
            raise ValueError(f"thresholds must be in ascending order, got {list(thresholds)}")
        return thresholds


class MeanRule(ThresholdRule, digest_tag="Mean"):
    """Threshold the weighted mean of the members' scores."""

    kind: Literal["mean"] = "mean"


class VoteRule(ThresholdRule, digest_tag="Vote"):
    """Take the most frequent grade.

    Attributes:
        among: Whether each member or each pass has one vote.
        split: If the most frequent grade has at most this fraction of the votes, the thresholded
            mean score is used instead.
    """

    kind: Literal["vote"] = "vote"
    among: Literal["members", "passes"] = "members"
    split: float = Field(default=0.0, ge=0, lt=1)


class HighestBinRule(Spec, digest_tag="HighestBin"):
    """Take the highest grade whose mean ordinal bin probability exceeds 0.5."""

    kind: Literal["highest_bin"] = "highest_bin"


class ArgmaxRule(Spec, digest_tag="Likeliest"):
    """Take the grade with the highest mean probability."""

    kind: Literal["likeliest"] = "likeliest"


Rule = Annotated[MeanRule | VoteRule | HighestBinRule | ArgmaxRule, Field(discriminator="kind")]


class BundleMember(Spec, digest_tag="Seat"):
    """One source bundle of a blend.

    Attributes:
        steps: The names of its steps in the blend, each `NUMBER.ORIGINAL_NAME`.
        rule: Its own rule.
        ratio: Its weight in the blend's mean, relative to the other bundles' ratios.
        name: The source bundle's name.
        training_data: The source bundle's description of its training data.
    """

    steps: tuple[str, ...]
    rule: Rule
    ratio: PositiveFloat = 1.0
    name: str = ""
    training_data: str = ""


class MultiBundleRule(ThresholdRule, digest_tag="Panel"):
    """Combine several bundles, each of which first applies its own rule.

    Attributes:
        by: `mean` thresholds the ratio-weighted mean of the bundles' scores, after mapping each
            score linearly so that its bundle's thresholds fall on 0.5, 1.5 and so on. `vote`
            takes the most frequent of the bundles' grades.
        seats: The bundles.
    """

    kind: Literal["panel"] = "panel"
    by: CombineMethod
    seats: tuple[BundleMember, ...]
