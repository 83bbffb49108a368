"""The specs of poolings, which reduce many rows of features to one."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from panda_kit.specs import Spec


class BasePoolingSpec(Spec, digest_tag="Pooling"):
    """The base of all poolings."""

    def get_output_width(self, feature_count: int) -> int:
        """Return the width of the output for items that are `feature_count` wide."""
        return feature_count


class AverageSpec(BasePoolingSpec, digest_tag="Average"):
    """Each feature's mean."""

    kind: Literal["average"] = "average"


class MaximumSpec(BasePoolingSpec, digest_tag="Maximum"):
    """Each feature's maximum."""

    kind: Literal["maximum"] = "maximum"


class GeMSpec(BasePoolingSpec, digest_tag="GeM"):
    """The generalised mean. `exponent` is the initial value of its learned exponent."""

    kind: Literal["gem"] = "gem"
    exponent: PositiveFloat = 3.0


class AttentionSpec(BasePoolingSpec, digest_tag="Attention"):
    """A mean weighted by gated attention with `hidden` units (Ilse et al. 2018)."""

    kind: Literal["attention"] = "attention"
    hidden: int = Field(default=128, gt=0)


class AverageAndMaximumSpec(BasePoolingSpec, digest_tag="AverageAndMaximum"):
    """The features' means, concatenated with their maxima."""

    kind: Literal["average_and_maximum"] = "average_and_maximum"

    def get_output_width(self, feature_count: int) -> int:
        """Return twice the input width."""
        return 2 * feature_count


class ConcatTilesSpec(BasePoolingSpec, digest_tag="ConcatTiles"):
    """A bag pooling that continues `average_and_maximum` as if all tiles were one image."""

    kind: Literal["concat_tiles"] = "concat_tiles"


class NetVLADSpec(BasePoolingSpec, digest_tag="NetVLAD"):
    """The summed residuals from each of `clusters` learned centres (Arandjelović et al. 2016)."""

    kind: Literal["netvlad"] = "netvlad"
    clusters: PositiveInt = 6

    def get_output_width(self, feature_count: int) -> int:
        """Return the input width times the number of clusters."""
        return self.clusters * feature_count


class LastSpec(BasePoolingSpec, digest_tag="Last"):
    """The last item, which is the final state of a preceding recurrent layer."""

    kind: Literal["last"] = "last"


class ClassTokenPoolingSpec(BasePoolingSpec, digest_tag="ClassTokenPooling"):
    """The base of poolings for which the encoder outputs a transformer's class token."""


class ClassTokenSpec(ClassTokenPoolingSpec, digest_tag="ClassToken"):
    """A vision transformer's class token."""

    kind: Literal["class_token"] = "class_token"


class ClassTokenAndAverageSpec(ClassTokenPoolingSpec, digest_tag="ClassTokenAndAverage"):
    """The class token, concatenated with the mean of the patch tokens. Registers are excluded."""

    kind: Literal["class_token_and_average"] = "class_token_and_average"

    def get_output_width(self, feature_count: int) -> int:
        """Return twice the input width."""
        return 2 * feature_count


class PatternCountsSpec(BasePoolingSpec, digest_tag="PatternCounts"):
    """Soft counts of the benign and the pattern 3, 4 and 5 tiles, from the tiles' pattern logits.

    Attributes:
        confidence: The cancer probability at which a tile counts as half a cancer tile.
        sharpness: The factor on the log odds. Above 1, it keeps many low cancer probabilities from
            adding up to a tumour. A low value keeps the counts stable between scans.
        offsets: Added to the logits of patterns 3, 4 and 5. They do not change the cancer count.
    """

    kind: Literal["pattern_counts"] = "pattern_counts"
    confidence: float = Field(default=0.5, gt=0, lt=1)
    sharpness: PositiveFloat = 2.0
    offsets: tuple[float, float, float] = (0.0, 0.0, 0.0)


PoolingSpec = Annotated[
    AverageSpec
    | MaximumSpec
    | GeMSpec
    | AttentionSpec
    | AverageAndMaximumSpec
    | ConcatTilesSpec
    | NetVLADSpec
    | LastSpec
    | ClassTokenSpec
    | ClassTokenAndAverageSpec
    | PatternCountsSpec,
    Field(discriminator="kind"),
]
