"""Specs of a tiling: the tiles' size, which tiles are selected, and their postprocessing."""

import math
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from panda_kit.specs import Spec

MAX_TILE_COUNT = 4096
MIN_TILE_SIZE_PX = 16
MAX_TILE_SIZE_PX = 4096

Count = Annotated[int, Field(gt=0, le=MAX_TILE_COUNT)]
Overlap = Annotated[float, Field(ge=0, le=0.9)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class DarkestSelectorSpec(Spec, digest_tag="Darkest"):
    """The `count` tiles with the lowest pixel sum, darkest first, padded with white tiles."""

    kind: Literal["darkest"] = "darkest"
    count: Count

    def describe_tiles(self, size: int) -> str:
        """Return a phrase for the selected tiles, whose side is `size` px."""
        return f"the {self.count} darkest tiles of {size} px"


class TissueSelectorSpec(Spec, digest_tag="WithTissue"):
    """Every tile with a tissue fraction of at least `share`, darkest first."""

    kind: Literal["tissue"] = "tissue"
    share: float = Field(default=0.1, gt=0, le=1)

    def describe_tiles(self, size: int) -> str:
        """Return a phrase for the selected tiles, whose side is `size` px."""
        return f"all tissue tiles of {size} px"


class CoverageSelectorSpec(Spec, digest_tag="Placed"):
    """Rows or columns of tiles, each shifted to cover the tissue with few tiles, darkest first."""

    kind: Literal["placed"] = "placed"
    count: Count

    def describe_tiles(self, size: int) -> str:
        """Return a phrase for the selected tiles, whose side is `size` px."""
        return f"{self.count} tiles of {size} px placed to cover the tissue"


class SkeletonSelectorSpec(Spec, digest_tag="Skeleton"):
    """Tiles along the tissue's skeleton. If there are too many, components get them by length."""

    kind: Literal["skeleton"] = "skeleton"
    count: Count
    overlap: Overlap = 0.0

    def describe_tiles(self, size: int) -> str:
        """Return a phrase for the selected tiles, whose side is `size` px."""
        return f"{self.count} tiles of {size} px along the skeleton"


class MidlineSelectorSpec(Spec, digest_tag="Midline"):
    """Tiles on perpendiculars to each component's midline, the highest blue ratio first."""

    kind: Literal["midline"] = "midline"
    count: Count
    overlap: Overlap = 0.25

    def describe_tiles(self, size: int) -> str:
        """Return a phrase for the selected tiles, whose side is `size` px."""
        return f"the {self.count} bluest midline tiles of {size} px"


class AdaptiveSizeSelectorSpec(Spec, digest_tag="Fitted"):
    """The `count` darkest tiles, sized so that together they cover `factor` times the tissue."""

    kind: Literal["fitted"] = "fitted"
    count: Count
    factor: float = Field(default=2.0, ge=0.1, le=10)

    def describe_tiles(self, size: int) -> str:
        """Return a phrase for the selected tiles, whose side is `size` px."""
        return f"{self.count} tiles fitted to the tissue and resized to {size} px"


class MultiscaleSelectorSpec(Spec, digest_tag="Tiers"):
    """For each [count, multiple], the darkest tiles of `multiple` times the size that remain.

    They are split into pieces of the tile size. Arranged in rows, these form a mosaic of whole
    tiles.
    """

    kind: Literal["tiers"] = "tiers"
    tiers: tuple[tuple[Count, Count], ...] = Field(min_length=1)

    @property
    def count(self) -> int:
        """The number of pieces in the mosaic."""
        return sum(count * multiple**2 for count, multiple in self.tiers)

    @model_validator(mode="after")
    def _validate_mosaic(self) -> Self:
        column_count = math.isqrt(self.count)
        if self.count > MAX_TILE_COUNT:
            raise ValueError(f"tiers must make at most {MAX_TILE_COUNT} pieces, got {self.count}")
        if column_count**2 != self.count:
            raise ValueError(f"tiers make {self.count} pieces, which do not fill a square")
        for count, multiple in self.tiers:
            if column_count % multiple or count * multiple % column_count:
                raise ValueError(
                    f"tier [{count}, {multiple}] does not fill rows {column_count} pieces wide"
                )
        return self

    def describe_tiles(self, size: int) -> str:
        """Return a phrase for the selected tiles, whose side is `size` px."""
        tiers = ", ".join(f"{count} of {multiple * size} px" for count, multiple in self.tiers)
        return f"the darkest tiles in tiers ({tiers})"


class DropPenSpec(Spec, digest_tag="DropPen"):
    """Drops tiles that absorb less than `least_ratio` times as much green as red, but never all."""

    kind: Literal["drop_pen"] = "drop_pen"
    least_ratio: float = Field(default=1.2, gt=0)


class CropForegroundSpec(Spec, digest_tag="CropForeground"):
    """Crops each tile to its tissue and resizes it back."""

    kind: Literal["crop_foreground"] = "crop_foreground"


class ContrastSpec(Spec, digest_tag="Contrast"):
    """Stretches two standard deviations either side of the mean to 8 bits; white stays white."""

    kind: Literal["contrast"] = "contrast"


SelectorSpec = (
    DarkestSelectorSpec
    | TissueSelectorSpec
    | CoverageSelectorSpec
    | SkeletonSelectorSpec
    | MidlineSelectorSpec
    | AdaptiveSizeSelectorSpec
    | MultiscaleSelectorSpec
)
PostprocessingSpec = DropPenSpec | CropForegroundSpec | ContrastSpec


def _expand_step_name(step: object) -> object:
    """Accept a step's `kind` alone in place of its table."""
    return {"kind": step} if isinstance(step, str) else step


_PostprocessingStep = Annotated[
    PostprocessingSpec, Field(discriminator="kind"), BeforeValidator(_expand_step_name)
]


class GridTransform(NamedTuple):
    """One grid's entries of `TilingSpec.shifts`, `angles` and `zooms`."""

    shift: tuple[float, float]
    angle: float
    zoom: float


class TilingSpec(Spec, digest_tag="TilingSpec"):
    """How a slide is tiled.

    There is one grid for each entry of the longest of `shifts`, `angles` and `zooms`. The shorter
    lists repeat.

    Attributes:
        microns_per_pixel: The tiles' pixel size.
        tile_size: The side of a tile, in pixels.
        select: Which tiles are kept.
        shifts: Fractions of a tile, up and to the left: one number for both axes, or [x, y].
        angles: Degrees by which the slide is rotated anticlockwise before tiles are selected.
        zooms: Factors on the side of the square that a tile covers on the slide.
        finish: Postprocessing steps, in order.
    """

    microns_per_pixel: float = Field(gt=0)
    tile_size: int = Field(ge=MIN_TILE_SIZE_PX, le=MAX_TILE_SIZE_PX)
    select: Annotated[SelectorSpec, Field(discriminator="kind")]
    shifts: tuple[Fraction | tuple[Fraction, Fraction], ...] = Field(default=(0.0,), min_length=1)
    angles: tuple[float, ...] = Field(default=(0.0,), min_length=1)
    zooms: tuple[Annotated[float, Field(ge=0.25, le=4)], ...] = Field(default=(1.0,), min_length=1)
    finish: tuple[_PostprocessingStep, ...] = ()

    @property
    def grid_count(self) -> int:
        """The number of grids."""
        return max(len(self.shifts), len(self.angles), len(self.zooms))

    @property
    def tile_count(self) -> int:
        """The number of tiles in each grid, or 0 if it depends on the slide."""
        return 0 if isinstance(self.select, TissueSelectorSpec) else self.select.count

    @property
    def summary(self) -> str:
        """A phrase that describes the tiles of one grid."""
        return f"{self.select.describe_tiles(self.tile_size)} at {self.microns_per_pixel:g} µm/px"

    def get_grid_transform(self, index: int) -> GridTransform:
        """Return the shift, angle and zoom of the grid at `index`."""
        shift = self.shifts[index % len(self.shifts)]
        return GridTransform(
            shift if isinstance(shift, tuple) else (shift, shift),
            self.angles[index % len(self.angles)] % 360,
            self.zooms[index % len(self.zooms)],
        )
