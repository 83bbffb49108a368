"""The keys of a recipe whose `kind` is "patches"."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from panda_kit.models.spec import NetworkSpec
from panda_kit.specs import Spec
from panda_kit.tiling import TilingSpec
from train.specs import BaseRecipe, LearnerSpec, UnitInterval

SourceName = Annotated[str, AfterValidator(str.casefold)]
MemberName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")]
FIRST_MEMBER_NAME = "tiles"


class PatchDataSpec(Spec, digest_tag="PatchData"):
    """The training data and its cross-validation.

    Attributes:
        labels: The table of patches, relative to the data directory.
        addresses: A table of URLs and checksums from which missing patches are downloaded: the
            name of a shipped table, or a path.
        regions: A table of uniformly labelled slides or large images, which are cut into patches.
        region_addresses: As `addresses`, for `regions`.
        folds: The number of cross-validation folds.
        left_out: Sources that are held out whole. They are assigned to the folds in turn.
        serial_sections: Groups of slides that must share a fold.
        credit: Markdown for the model card, on the data's origin and licences.
    """

    labels: str = "labels.csv"
    addresses: str | None = None
    regions: str | None = None
    region_addresses: str | None = None
    folds: int = Field(default=3, ge=2)
    left_out: tuple[SourceName, ...] = ()
    serial_sections: tuple[tuple[str, ...], ...] = ()
    credit: str = ""

    @model_validator(mode="after")
    def _validate_regions(self) -> Self:
        if self.region_addresses and not self.regions:
            raise ValueError(
                f"regions must name a table when region_addresses is set ({self.region_addresses})"
            )
        return self


class TileModelSpec(LearnerSpec, digest_tag="TileModel"):
    """One tile classifier and its training.

    Attributes:
        class_shares: The relative sampling frequencies of benign and patterns 3, 4 and 5.
        recolour: The probability that a patch gets the colour statistics of a random slide.
        edge: The probability that part of a tile is replaced by background.
        fragment: The probability that a patch is cropped to less than a tile. If it is above 0,
            every patch smaller than a tile is padded with background or mirrored, at random.
        rgb_jpeg: The probability of JPEG compression in RGB, as PANDA's slides have.
        doubt: For each source with coarse masks, how far a benign prediction satisfies a cancer
            label, from 0 to 1.
        final_epochs: The number of epochs on all patches, from the mean of the folds' weights.
    """

    class_shares: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat] = (1, 1, 1, 1)
    recolour: UnitInterval = 0.0
    edge: UnitInterval = 0.0
    fragment: UnitInterval = 0.0
    rgb_jpeg: UnitInterval = 0.0
    doubt: dict[SourceName, UnitInterval] = Field(default_factory=dict)
    final_epochs: PositiveInt

    @model_validator(mode="after")
    def _validate_tile_classifier(self) -> Self:
        _validate_choice("network.head.kind", self.network.head.kind, "patterns")
        _validate_choice("network.input.layout", self.network.input.layout, "bag")
        if self.augment.mixup:
            raise ValueError(f"augment.mixup must be 0 for patches, got {self.augment.mixup}")
        if self.fit.keep_best > self.final_epochs:
            raise ValueError(
                f"fit.keep_best ({self.fit.keep_best}) must not exceed final_epochs "
                f"({self.final_epochs})"
            )
        return self


class PatchRecipe(BaseRecipe, digest_tag="PatchRecipe"):
    """Train tile classifiers on labelled patches, and grade slides by the ISUP rule.

    Attributes:
        data: The patches and their folds.
        tiling: How the bundle tiles a slide. It also sets the patches' pixel size and crop size.
        tiles: The first member of the ensemble.
        members: Further members, by name.
        rule: The network from tile logits to a slide's bins, with the values that are not fitted.
        weights_dtype: The type in which the bundle stores the weights.
    """

    kind: Literal["patches"]
    data: PatchDataSpec = PatchDataSpec()
    tiling: TilingSpec
    tiles: TileModelSpec
    members: dict[MemberName, TileModelSpec] = Field(default_factory=dict)
    rule: NetworkSpec
    weights_dtype: Literal["float32", "float16"] = "float32"

    @property
    def tile_models(self) -> dict[str, TileModelSpec]:
        """All members of the ensemble, by name."""
        return {FIRST_MEMBER_NAME: self.tiles, **self.members}

    @property
    def learners(self) -> dict[str, LearnerSpec]:
        """The networks that the recipe trains, by name."""
        return dict(self.tile_models)

    @model_validator(mode="after")
    def _validate_ensemble(self) -> Self:
        _validate_choice("rule.bag_pooling.kind", self.rule.bag_pooling.kind, "pattern_counts")
        _validate_choice("rule.head.kind", self.rule.head.kind, "isup_rule")
        if FIRST_MEMBER_NAME in self.members:
            raise ValueError(f"members.{FIRST_MEMBER_NAME}: the first member already has this name")
        return self


def _validate_choice(key: str, value: str, expected: str) -> None:
    if value != expected:
        raise ValueError(f'{key} must be "{expected}" in a patch recipe, got "{value}"')
