"""Selection of squares on perpendiculars to the tissue's midline. Points are x + iy."""

import math
from collections.abc import Iterator

import numpy as np

from panda_kit.tiling.blue_ratio import compute_blue_ratio
from panda_kit.tiling.selectors.grid import Shift, Square
from panda_kit.tissue.centre_line import compute_path_distances
from panda_kit.tissue.components import Component, find_components, select_spaced_points
from panda_kit.tissue.segmentation import Tissue

DIRECTION_SPAN_MASK_PX = 12  # either way along the midline, over which its direction is measured
MIN_SAMPLES_PER_SIDE = 64  # pixels of a square that give its blue ratio


def select_midline_squares(
    tissue: Tissue, overlap: float, side_length: int, shift: Shift
) -> list[Square]:
    """Return squares by descending blue ratio.

    The shift's x moves them along the midline, and its y across it.
    """
    step = side_length * (1 - overlap)
    stride = max(side_length // MIN_SAMPLES_PER_SIDE, 1)
    centres = [
        centre
        for component in find_components(tissue)
        for centre in _iter_centres(component, side_length, step, shift)
    ]
    ratios = {}
    for index in select_spaced_points(np.array(centres), step / 2):  # perpendiculars meet in bends
        square = Square.from_centre(centres[index], side_length)
        if tissue.image.sum_darkness(*square.box):
            samples = tissue.image.crop(*square.box)[::stride, ::stride]
            ratios[square] = compute_blue_ratio(samples).mean()
    return sorted(ratios, key=ratios.__getitem__, reverse=True)


def _iter_centres(
    component: Component, side_length: int, step: float, shift: Shift
) -> Iterator[complex]:
    span = DIRECTION_SPAN_MASK_PX * component.downsample
    midline = _extend_trunk(component, span)
    length = compute_path_distances(midline)[-1]
    for distance in _cover_interval(0, length, side_length, step, shift[0]):
        point, tangent = _interpolate_path(midline, distance, span)
        normal = tangent * 1j
        start = -component.measure_extent(point, -normal)
        end = component.measure_extent(point, normal)
        yield from point + normal * _cover_interval(start, end, side_length, step, shift[1])


def _extend_trunk(component: Component, span: float) -> np.ndarray:
    """Extend the trunk straight to both tips, since a skeleton ends half a width before them."""
    trunk = component.trunk
    first, first_tangent = _interpolate_path(trunk, 0, span)
    last, last_tangent = _interpolate_path(trunk, compute_path_distances(trunk)[-1], span)
    start = first - first_tangent * component.measure_extent(first, -first_tangent)
    end = last + last_tangent * component.measure_extent(last, last_tangent)
    return np.array([start, *trunk, end])


def _interpolate_path(path: np.ndarray, distance: float, span: float) -> tuple[complex, complex]:
    """Return the point at `distance` along a path, and the unit tangent over `span` either way."""
    distances = distance + np.array([-span, 0, span])
    behind, point, ahead = np.interp(distances, compute_path_distances(path), path)
    return point, np.exp(1j * np.angle(ahead - behind))


def _cover_interval(
    start: float, end: float, side_length: int, step: float, shift: float
) -> np.ndarray:
    """Return the centres of the fewest tiles that cover an interval; a shift needs one more."""
    tile_count = max(math.ceil((end - start - side_length) / step), 0) + 1
    extra_count = 1 if shift > 0 else 0
    offsets = np.arange(tile_count + extra_count) - (tile_count - 1) / 2 - shift
    return (start + end) / 2 + step * offsets
