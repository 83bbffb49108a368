"""Selectors decide which squares of an image become tiles. They work in that image's pixels."""

from collections.abc import Sequence

from panda_kit.tiling.selectors.coverage import select_covering_squares
from panda_kit.tiling.selectors.grid import (
    Shift,
    Square,
    select_darkest_squares,
    select_tissue_squares,
)
from panda_kit.tiling.selectors.midline import select_midline_squares
from panda_kit.tiling.selectors.multiscale import select_multiscale_squares
from panda_kit.tiling.selectors.skeleton import select_skeleton_squares
from panda_kit.tiling.spec import (
    AdaptiveSizeSelectorSpec,
    CoverageSelectorSpec,
    DarkestSelectorSpec,
    MidlineSelectorSpec,
    MultiscaleSelectorSpec,
    SelectorSpec,
    SkeletonSelectorSpec,
    TissueSelectorSpec,
)
from panda_kit.tissue.segmentation import Tissue


def select_squares(
    tissue: Tissue, spec: SelectorSpec, side_length: int, shift: Shift
) -> Sequence[Square | None]:
    """Return at least one square of `side_length` px. None reserves an index for a padding tile."""
    match spec:
        case MultiscaleSelectorSpec():
            return select_multiscale_squares(tissue.image, spec.tiers, side_length, shift)
        case DarkestSelectorSpec() | AdaptiveSizeSelectorSpec():
            squares = select_darkest_squares(tissue.image, side_length, shift)[: spec.count]
        case TissueSelectorSpec():
            squares = select_tissue_squares(tissue, spec.share, side_length, shift)
        case CoverageSelectorSpec():
            squares = select_covering_squares(tissue, side_length, shift)[: spec.count]
        case SkeletonSelectorSpec():
            squares = select_skeleton_squares(tissue, spec.count, spec.overlap, side_length, shift)
        case MidlineSelectorSpec():
            squares = select_midline_squares(tissue, spec.overlap, side_length, shift)[: spec.count]
    # Very small fragments have no skeleton to follow.
    return squares or select_darkest_squares(tissue.image, side_length, shift)[:1]
