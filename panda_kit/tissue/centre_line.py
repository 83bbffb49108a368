"""The centre line of an elongated shape. Points are complex, x + iy, in millimetres.

Geodesic distances from the shape's two ends order its points, even around bends. The centroids of
successive slices are the line's vertices. This needs neither SciPy nor scikit-image, whose import
would cost each reader process more than most slides do.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from panda_kit.tissue.morphology import dilate_mask

MIN_GRID_STEP_MM = 0.08
MAX_NODE_COUNT = 4000  # of the grid; larger tissue gets a coarser one
BRIDGE_WIDTH_MM = 0.8  # a thin bridge at a corner would tilt the slices beside it
MIN_SLICE_LENGTH_MM = 0.4
SLICE_LENGTH_PER_WIDTH = 0.75  # shorter slices would follow the outline's bumps
MIN_SLICE_COUNT = 4  # a shape with fewer is measured along its principal axis
SMOOTHING_KERNEL = (1, 2, 1)


def trace_centre_line(
    points: np.ndarray, bridges: Sequence[tuple[complex, complex]], area_mm2: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return a shape's centre line, from tip to tip, and where on it each point lies.

    Args:
        points: The shape's pixel centres, shape (n,).
        bridges: Segments that connect its separate fragments.
        area_mm2: Its area.

    Returns:
        The line's vertices, and for each point the distance along the line to its projection.
    """
    step_mm = max(MIN_GRID_STEP_MM, math.sqrt(area_mm2 / MAX_NODE_COUNT))
    grid, grid_indices = _rasterise_shape(points, bridges, step_mm)
    nodes, node_of_point = np.unique(grid_indices, return_inverse=True)
    node_points = _average_by_index(points, node_of_point)

    start = nodes[_compute_geodesic_steps(grid, nodes[0])[nodes].argmax()]
    from_start = _compute_geodesic_steps(grid, start)[nodes]
    from_end = _compute_geodesic_steps(grid, nodes[from_start.argmax()])[nodes]
    offsets_mm = (from_start - from_end) * step_mm / 2
    offsets_mm -= offsets_mm.min()

    length_mm = offsets_mm.max() + step_mm
    slice_length_mm = max(MIN_SLICE_LENGTH_MM, SLICE_LENGTH_PER_WIDTH * area_mm2 / length_mm)
    slice_count = round(length_mm / slice_length_mm)
    slices = (offsets_mm / length_mm * slice_count).astype(int)
    _, slice_of_node = np.unique(slices, return_inverse=True)
    slice_of_point = slice_of_node[node_of_point]
    vertices = _average_by_index(points, slice_of_point)
    if len(vertices) < MIN_SLICE_COUNT:
        vertices = _find_principal_axis(points)
    else:
        vertices = _smooth_line(vertices, np.bincount(slice_of_point))
    if (vertices[-1] - vertices[0]).real + (vertices[-1] - vertices[0]).imag < 0:
        vertices = vertices[::-1]  # start at the upper left end

    distances = compute_path_distances(vertices)
    directions = np.exp(1j * np.angle(np.diff(vertices)))
    segments = _find_nearest_segments(node_points, vertices, directions)[node_of_point]
    along_segment = ((points - vertices[segments]) / directions[segments]).real
    positions = distances[segments] + along_segment
    vertices[0] += directions[0] * min(positions.min(), 0)
    vertices[-1] += directions[-1] * max(positions.max() - distances[-1], 0)
    return vertices, positions - min(positions.min(), 0)


def compute_path_distances(path: np.ndarray) -> np.ndarray:
    """Return the distance along a path from its start to each vertex."""
    return np.cumsum(np.abs(np.diff(path, prepend=path[0])))


def _rasterise_shape(
    points: np.ndarray, bridges: Sequence[tuple[complex, complex]], step_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return a connected mask with an empty border, and each point's flat index in it."""
    border = 3  # grid steps
    origin = complex(points.real.min(), points.imag.min()) - border * step_mm * (1 + 1j)
    scaled = (points - origin) / step_mm
    rows = scaled.imag.astype(np.intp)
    columns = scaled.real.astype(np.intp)
    grid = np.zeros((rows.max() + border + 1, columns.max() + border + 1), np.uint8)
    grid[rows, columns] = 1
    for bridge in bridges:
        start, end = (np.array(bridge) - origin) / step_mm
        start_xy = (int(start.real), int(start.imag))
        end_xy = (int(end.real), int(end.imag))
        cv2.line(grid, start_xy, end_xy, (1,), math.ceil(BRIDGE_WIDTH_MM / step_mm))
    grid = dilate_mask(grid, 1)  # closes tears
    return np.pad(grid[1:-1, 1:-1], 1), rows * grid.shape[1] + columns


def _compute_geodesic_steps(grid: np.ndarray, start: int) -> np.ndarray:
    """Return each flat index's distance from `start` within the mask, by breadth-first search.

    Alternating four and eight neighbours approximates Euclidean distance.
    """
    width = grid.shape[1]
    straight = np.array([-width, -1, 1, width])
    all_moves = np.concatenate([straight, [-width - 1, -width + 1, width - 1, width + 1]])
    is_open = grid.ravel() > 0
    is_open[start] = False
    steps = np.zeros(grid.size, int)
    frontier = np.array([start])
    step_count = 0
    while len(frontier):
        step_count += 1
        moves = all_moves if step_count % 2 else straight
        neighbours = (frontier[:, None] + moves).ravel()
        frontier = np.unique(neighbours[is_open[neighbours]])
        is_open[frontier] = False
        steps[frontier] = step_count
    return steps


def _average_by_index(points: np.ndarray, indices: np.ndarray) -> np.ndarray:
    sums = np.bincount(indices, points.real) + 1j * np.bincount(indices, points.imag)
    return sums / np.bincount(indices)


def _find_principal_axis(points: np.ndarray) -> np.ndarray:
    """Return the ends of the segment along which the points vary most."""
    centroid = points.mean()
    direction = np.exp(0.5j * np.angle(np.mean((points - centroid) ** 2)))
    offsets = ((points - centroid) / direction).real
    return centroid + direction * np.array([offsets.min(), offsets.max()])


def _smooth_line(vertices: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Drop the end slices, which lean towards a corner of the tip, and smooth the remainder."""
    vertices = vertices[1:-1].copy()
    areas = areas[1:-1]
    sums = np.convolve(vertices * areas, SMOOTHING_KERNEL)[2:-2]
    vertices[1:-1] = sums / np.convolve(areas, SMOOTHING_KERNEL)[2:-2]
    return vertices


def _find_nearest_segments(
    points: np.ndarray, vertices: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    relative = (points[:, None] - vertices[:-1]) / directions
    projections = np.clip(relative.real, 0, np.abs(np.diff(vertices)))
    return np.abs(relative - projections).argmin(axis=1)
