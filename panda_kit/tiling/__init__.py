"""From a slide to its tiles and their positions."""

from panda_kit.tiling.spec import (
    AdaptiveSizeSelectorSpec,
    ContrastSpec,
    CoverageSelectorSpec,
    CropForegroundSpec,
    DarkestSelectorSpec,
    DropPenSpec,
    MidlineSelectorSpec,
    MultiscaleSelectorSpec,
    SkeletonSelectorSpec,
    TilingSpec,
    TissueSelectorSpec,
)
from panda_kit.tiling.tiler import TiledSlide, tile_slide
from panda_kit.tiling.tiles import Layout, Tiles, arrange_tiles

__all__ = [
    "AdaptiveSizeSelectorSpec",
    "ContrastSpec",
    "CoverageSelectorSpec",
    "CropForegroundSpec",
    "DarkestSelectorSpec",
    "DropPenSpec",
    "Layout",
    "MidlineSelectorSpec",
    "MultiscaleSelectorSpec",
    "SkeletonSelectorSpec",
    "TiledSlide",
    "Tiles",
    "TilingSpec",
    "TissueSelectorSpec",
    "arrange_tiles",
    "tile_slide",
]
