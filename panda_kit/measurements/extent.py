"""The extent of the tumour along one core."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from panda_kit.measurements.heatmap import (
    CANCER_CHANNEL,
    CANCER_THRESHOLD,
    PATTERN_CHANNELS,
    MaskGrid,
    RegionValues,
    rasterise_regions,
)
from panda_kit.tissue.cores import Core, CoreMap

SEGMENT_LENGTH_MM = 0.1
# A segment of a core has tumour if at least this fraction of its examined tissue is cancer.
MIN_CANCER_FRACTION = 0.1
# A benign gap between two foci counts as tumour up to this length.
MAX_GAP_MM = 1.0


@dataclass(frozen=True)
class TumourExtent:
    """The tumour in a core, on the assumption that the core has one.

    Attributes:
        has_focus: Whether any segment has tumour. If not, the other attributes describe the
            segment with the highest cancer probability.
        length_mm: Length along the centre line, with short gaps.
        pattern_areas_mm2: Shape (3,), for patterns 3, 4 and 5. The sum is positive.
    """

    has_focus: bool
    length_mm: float
    pattern_areas_mm2: np.ndarray


def measure_extent(
    core_map: CoreMap, core: Core, regions: Sequence[RegionValues]
) -> TumourExtent | None:
    """Project pattern regions onto the core's centre line. Return None if none covers it."""
    slices, core_grid = locate_core(core_map, core)
    is_core = core_map.labels.values[slices] == core.index + 1
    values, is_covered = rasterise_regions(regions, core_grid, is_core.shape)
    is_examined = is_core & is_covered
    if not is_examined.any():
        return None
    values = values[is_examined]

    segment_count = max(1, round(core.length_mm / SEGMENT_LENGTH_MM))
    segment_length_mm = core.length_mm / segment_count
    positions_mm = core_map.positions_mm.values[slices][is_examined]
    segment_indices = (positions_mm / segment_length_mm).astype(int).clip(0, segment_count - 1)
    is_cancer = values[:, CANCER_CHANNEL] >= CANCER_THRESHOLD
    pixel_counts = np.bincount(segment_indices).clip(min=1)
    is_tumour = np.bincount(segment_indices, is_cancer) / pixel_counts >= MIN_CANCER_FRACTION

    has_focus = bool(is_tumour.any())
    if has_focus:
        length_mm = count_tumour_segments(is_tumour, segment_length_mm) * segment_length_mm
    else:
        is_cancer = segment_indices == segment_indices[values[:, CANCER_CHANNEL].argmax()]
        length_mm = segment_length_mm
    pattern_sums = values[is_cancer, PATTERN_CHANNELS].sum(axis=0, dtype=float)
    pixel_area_mm2 = core.area_mm2 / is_core.sum()
    pattern_areas_mm2 = pixel_area_mm2 * pattern_sums.clip(min=np.finfo(np.float32).tiny)
    return TumourExtent(has_focus, float(length_mm), pattern_areas_mm2)


def locate_core(core_map: CoreMap, core: Core) -> tuple[tuple[slice, slice], MaskGrid]:
    """Return the rows and columns of the core's box in the map's masks, and that part's grid."""
    labels = core_map.labels
    rows, columns = MaskGrid(labels.left, labels.top, labels.pixel_size).get_box_slices(core.box)
    core_grid = MaskGrid(
        left=labels.left + columns.start * labels.pixel_size,
        top=labels.top + rows.start * labels.pixel_size,
        pixel_size=labels.pixel_size,
    )
    return (rows, columns), core_grid


def count_tumour_segments(is_tumour: np.ndarray, segment_length_mm: float) -> int:
    """Count the tumour segments of a core, and those in gaps of at most `MAX_GAP_MM`."""
    gap_sizes = np.diff(np.flatnonzero(is_tumour)) - 1
    is_short = gap_sizes <= round(MAX_GAP_MM / segment_length_mm)
    return int(is_tumour.sum() + gap_sizes[is_short].sum())
