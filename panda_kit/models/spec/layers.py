"""The specs of the layers between the backbone and the head."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from panda_kit.specs import Spec


class DenseSpec(Spec, digest_tag="Dense"):
    """A linear layer, an activation, optional layer normalisation and dropout.

    Attributes:
        width: The number of output features.
        activation: The activation function.
        norm: Whether to apply layer normalisation, which also works on a batch of one slide.
        dropout: The dropout probability.
    """

    kind: Literal["dense"] = "dense"
    width: PositiveInt
    activation: Literal["relu", "mish", "none"] = "relu"
    norm: bool = False
    dropout: float = Field(default=0.0, ge=0, lt=1)


class SelfAttentionSpec(Spec, digest_tag="SelfAttention"):
    """A transformer encoder layer over a slide's tiles.

    Attributes:
        heads: The number of attention heads.
        hidden: The width of the feed-forward block.
        dropout: The dropout probability.
    """

    kind: Literal["self_attention"] = "self_attention"
    heads: PositiveInt = 8
    hidden: PositiveInt = 2048
    dropout: float = Field(default=0.1, ge=0, lt=1)


class ExciteSpec(Spec, digest_tag="Excite"):
    """A squeeze-and-excite gate whose weights are shared by all tiles of a slide.

    Attributes:
        reduction: The ratio of the input width to the hidden width.
    """

    kind: Literal["excite"] = "excite"
    reduction: PositiveInt = 16


class RecurrentSpec(Spec, digest_tag="Recurrent"):
    """A GRU with `width` hidden units, over the tiles in their order."""

    kind: Literal["gru"] = "gru"
    width: PositiveInt


LayerSpec = Annotated[
    DenseSpec | SelfAttentionSpec | ExciteSpec | RecurrentSpec, Field(discriminator="kind")
]


class SpatialMapSpec(Spec, digest_tag="Map"):
    """Convolutions over a map with each tile's features at its coordinates, and zeros elsewhere.

    Tissue that extends past the map continues on further maps, so none is cropped.

    Attributes:
        size: The side length of a map, in tiles.
        pointwise: The widths of the 1 × 1 convolutions.
        stages: The block count and the width of each residual stage. Each stage after the first
            halves the map's side length.
        shift: The maximum random shift in training, in tiles. Training also flips and transposes.
    """

    size: int = Field(default=64, ge=4, le=256)
    pointwise: tuple[PositiveInt, ...] = Field(min_length=1)
    stages: tuple[tuple[PositiveInt, PositiveInt], ...] = Field(min_length=1)
    shift: NonNegativeInt = 0

    @property
    def width(self) -> int:
        """The number of output features."""
        _, last_stage_width = self.stages[-1]
        return last_stage_width
