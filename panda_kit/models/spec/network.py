"""The spec of a whole network, from its input to its head."""

from typing import Literal, Self

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt, field_validator, model_validator

from panda_kit.models.spec.heads import DetectorHeadSpec, HeadSpec, OrdinalSpec
from panda_kit.models.spec.layers import DenseSpec, LayerSpec, SpatialMapSpec
from panda_kit.models.spec.pooling import (
    AttentionSpec,
    AverageAndMaximumSpec,
    AverageSpec,
    ClassTokenPoolingSpec,
    ConcatTilesSpec,
    MaximumSpec,
    PoolingSpec,
)
from panda_kit.specs import Spec
from panda_kit.tiling.tiles import Layout

# The options of timm.create_model that start with these load weights from a hub or a file.
WEIGHT_LOADING_OPTION_PREFIXES = ("pretrained", "checkpoint_path")


class InputSpec(Spec, digest_tag="InputSpec"):
    """How tiles become the backbone's input: `(x / 255 - mean) / std`.

    Attributes:
        layout: Whether the backbone gets each tile separately, or one mosaic of all tiles.
        tile_size: The side length in pixels to which each tile is resized first, if any.
        channels: The channel order that the backbone expects.
        invert: Whether `x` is first replaced by `255 - x`.
        mean: Each channel's mean, on a scale from 0 to 1.
        std: Each channel's standard deviation, on the same scale.
        standardise: Whether each channel of each image is then normalised by its own mean and
            standard deviation, which removes most of the stain variation between laboratories.
    """

    layout: Layout = "bag"
    tile_size: int | None = Field(default=None, ge=8, le=4096)
    channels: Literal["rgb", "bgr"] = "rgb"
    invert: bool = False
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1.0, 1.0, 1.0)
    standardise: bool = False


class BackboneSpec(Spec, digest_tag="BackboneSpec"):
    """A timm architecture.

    Attributes:
        name: The architecture's name in timm. A hub URL is rejected, so that bundles load offline.
        options: Keyword arguments of `timm.create_model`. `mlp_layer` may be "SwiGLUPacked".
        standard_weights: Whether convolutions use weight standardisation (Qiao et al. 2019).
    """

    name: str = Field(pattern=r"^[\w.-]+$")
    options: dict[str, JsonValue] = Field(default_factory=dict)
    standard_weights: bool = False

    @field_validator("options")
    @classmethod
    def _validate_options(cls, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for key in options:
            if key.startswith(WEIGHT_LOADING_OPTION_PREFIXES):
                raise ValueError(f"{key} is not allowed: it loads weights from outside the bundle")
        return options


class NetworkSpec(Spec, digest_tag="NetworkSpec"):
    """A network's components, in the order in which they run.

    Attributes:
        input: The preprocessing of the tiles.
        backbone: The backbone. Without one, the network's input is other networks' outputs.
        pooling: The pooling over the positions of one image.
        map: Convolutions over the tiles' features, arranged by their coordinates.
        tile_layers: Layers on (tiles, features).
        bag_pooling: The pooling over the images of one slide.
        slide_layers: Layers on the pooled features.
        head: The layer that gives the logits.
        clustered: For CLAM's instance-level loss, the number of tiles with the highest attention,
            and with the lowest, that training classifies separately.
    """

    input: InputSpec = Field(default_factory=InputSpec)
    backbone: BackboneSpec | None = None
    pooling: PoolingSpec = Field(default_factory=AverageSpec)
    map: SpatialMapSpec | None = None
    tile_layers: tuple[LayerSpec, ...] = ()
    bag_pooling: PoolingSpec = Field(default_factory=AverageSpec)
    slide_layers: tuple[DenseSpec, ...] = ()
    head: HeadSpec = Field(default_factory=OrdinalSpec)
    clustered: PositiveInt | None = None

    @model_validator(mode="after")
    def _validate_poolings(self) -> Self:
        has_mean_and_max = isinstance(self.pooling, AverageAndMaximumSpec) or not self.backbone
        if isinstance(self.bag_pooling, ConcatTilesSpec) and not has_mean_and_max:
            raise ValueError(
                'pooling.kind must be "average_and_maximum" when bag_pooling.kind is '
                f'"concat_tiles", got "{self.pooling.kind}"'
            )
        if self.clustered and not isinstance(self.bag_pooling, AttentionSpec):
            raise ValueError(
                'bag_pooling.kind must be "attention" when clustered is set, '
                f'got "{self.bag_pooling.kind}"'
            )
        if isinstance(self.bag_pooling, ClassTokenPoolingSpec):
            raise ValueError(
                f'bag_pooling.kind must not be "{self.bag_pooling.kind}": a bag of tiles has no '
                "class token; set pooling.kind instead"
            )
        # A mosaic's heatmap pools each region's patch tokens, and a region has no class token.
        if isinstance(self.pooling, ClassTokenPoolingSpec) and self.input.layout != "bag":
            raise ValueError(
                f'input.layout must be "bag" when pooling.kind is "{self.pooling.kind}", '
                f'got "{self.input.layout}"'
            )
        return self

    @model_validator(mode="after")
    def _validate_detector(self) -> Self:
        """Check that a detector's logits are the maxima of independent tile logits."""
        if not isinstance(self.head, DetectorHeadSpec):
            return self
        condition = f'when head.kind is "{self.head.kind}"'
        if self.input.layout != "bag":
            raise ValueError(f'input.layout must be "bag" {condition}, got "{self.input.layout}"')
        for index, layer in enumerate(self.tile_layers):
            if not isinstance(layer, DenseSpec):
                raise ValueError(
                    f'tile_layers.{index}.kind must be "dense" {condition}, got "{layer.kind}"'
                )
        width = self.head.output_count
        if self.tile_layers[-1:] != (DenseSpec(width=width, activation="none"),):
            raise ValueError(
                f'tile_layers must end with {{kind = "dense", width = {width}, '
                f'activation = "none"}} {condition}'
            )
        if not isinstance(self.bag_pooling, MaximumSpec):
            raise ValueError(
                f'bag_pooling.kind must be "maximum" {condition}, got "{self.bag_pooling.kind}"'
            )
        if self.map:
            raise ValueError(f"map must not be set {condition}")
        if self.slide_layers:
            raise ValueError(
                f"slide_layers must be empty {condition}, got {len(self.slide_layers)} layers"
            )
        return self
