"""Conversion of masks to polygons."""

from typing import Any

import numpy as np
from contourpy import contour_generator

from panda_kit.measurements.extent import locate_core
from panda_kit.measurements.heatmap import MaskGrid
from panda_kit.tissue.cores import Core, CoreMap

Polygon = list[np.ndarray]  # closed rings of shape (n, 2): the exterior, and then any holes


def trace_polygons(mask: np.ndarray, grid: MaskGrid) -> list[Polygon]:
    """Return the mask's polygons in level-0 pixels.

    Their edges run between the centres of mask pixels, so no ring touches itself.
    """
    generator = contour_generator(z=np.pad(mask, 1), fill_type="OuterOffset")
    contours: Any = generator.filled(0.5, 2)
    origin = np.array([grid.left, grid.top])
    polygons = []
    for points, ring_offsets in zip(*contours, strict=True):
        rings = [_drop_collinear_points(ring) for ring in np.split(points, ring_offsets[1:-1])]
        # The padding moves each index up by one, and a pixel's centre is at its index plus 0.5.
        polygons.append([origin + (ring - 0.5) * grid.pixel_size for ring in rings])
    return polygons


def trace_core(core_map: CoreMap, core: Core) -> list[Polygon]:
    """Return the polygons of a core's tissue."""
    slices, grid = locate_core(core_map, core)
    return trace_polygons(core_map.labels.values[slices] == core.index + 1, grid)


def _drop_collinear_points(ring: np.ndarray) -> np.ndarray:
    edges = np.diff(ring, axis=0)
    is_corner = (edges[1:] != edges[:-1]).any(axis=1)
    return ring[np.concatenate([[True], is_corner, [True]])]
