"""The tissue's connected components and their skeletons, which two tile selectors follow.

Points are complex, x + iy, in the pixels of the tissue's image.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from panda_kit.tissue.morphology import dilate_mask, fill_holes
from panda_kit.tissue.segmentation import Tissue

# Lengths are in mask pixels. Smoothing closes tears and removes bumps that would grow branches.
DILATION_RADIUS_PX = 3
SMOOTHING_SIGMA_PX = 4
MAX_HOLE_AREA_PX = 1000  # about 0.25 mm²; a larger hole makes a ring
MAX_THINNING_DEPTH_PX = 24  # each pixel of depth takes a pass, so thicker shapes are downsampled
RAY_STEP_PX = 0.5
NEIGHBOUR_DISTANCE_PX = 1.5  # includes diagonal neighbours


@dataclass(frozen=True)
class Component:
    """One connected piece of smoothed tissue.

    Attributes:
        corner: The upper left corner of its two masks.
        downsample: The side of one mask pixel, in image pixels.
        smoothed_mask: Its smoothed shape, slightly larger than the tissue, with an empty border.
        tissue_mask: The tissue within that shape.
        trunk: The skeleton's longest path, from end to end.
        branches: The skeleton's other points, the nearest to the trunk first.
        length: The length of the whole skeleton, in image pixels.
    """

    corner: complex
    downsample: int
    smoothed_mask: np.ndarray
    tissue_mask: np.ndarray
    trunk: np.ndarray
    branches: np.ndarray
    length: float

    def measure_extent(self, start: complex, direction: complex) -> float:
        """Return how far tissue extends from `start` along a unit `direction`, in image pixels."""
        row_count, column_count = self.tissue_mask.shape
        steps = np.arange(0, math.hypot(row_count, column_count), RAY_STEP_PX)
        ray = (start - self.corner) / self.downsample + steps * direction
        rows = np.clip(ray.imag, 0, row_count - 1).astype(int)
        columns = np.clip(ray.real, 0, column_count - 1).astype(int)
        exit_index = self.smoothed_mask[rows, columns].argmin()
        is_tissue = self.tissue_mask[rows, columns][:exit_index] > 0
        return float(steps[:exit_index][is_tissue].max(initial=0)) * self.downsample


def find_components(tissue: Tissue) -> list[Component]:
    """Return the tissue's components, the one with the longest skeleton first."""
    thumbnail = tissue.thumbnail
    components = []
    for x, y, smoothed_mask in _iter_smoothed_components(tissue.mask):
        corner = complex(thumbnail.left, thumbnail.top) + complex(x, y) * thumbnail.downsample
        row_count, column_count = smoothed_mask.shape
        skeleton, skeleton_downsample = _compute_skeleton(smoothed_mask)
        trunk, branches, length = _trace_skeleton(skeleton)
        scale = skeleton_downsample * thumbnail.downsample
        component = Component(
            corner=corner,
            downsample=thumbnail.downsample,
            smoothed_mask=smoothed_mask,
            tissue_mask=tissue.mask[y : y + row_count, x : x + column_count] & smoothed_mask,
            trunk=corner + trunk * scale,
            branches=corner + branches * scale,
            length=length * scale,
        )
        components.append(component)
    return sorted(components, key=lambda component: -component.length)


def select_spaced_points(points: np.ndarray, min_distance: float) -> list[int]:
    """Return the indices of the points at least `min_distance` from every earlier selected one."""
    from scipy.spatial import KDTree

    coordinates = np.column_stack([points.real, points.imag])
    tree = KDTree(coordinates)
    is_available = np.ones(len(points), bool)
    selected = []
    for index, point in enumerate(coordinates):
        if is_available[index]:
            selected.append(index)
            is_available[tree.query_ball_point(point, min_distance - 1e-6)] = False
    return selected


def _iter_smoothed_components(mask: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield x, y and the mask of each component, with an empty border of one pixel."""
    solid = fill_holes(dilate_mask(mask, DILATION_RADIUS_PX), MAX_HOLE_AREA_PX)
    is_inside = cv2.GaussianBlur(solid, (0, 0), SMOOTHING_SIGMA_PX) > 127
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(is_inside.view(np.uint8))
    for label, (x, y, width, height, _) in enumerate(boxes.tolist()[1:], 1):
        is_component = labels[y - 1 : y + height + 1, x - 1 : x + width + 1] == label
        yield x - 1, y - 1, is_component * np.uint8(255)


def _compute_skeleton(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Return a mask's skeleton, and the factor by which it is downsampled."""
    from skimage.morphology import skeletonize

    depth = cv2.distanceTransform(mask, cv2.DIST_L2, 3).max()
    downsample = math.ceil(depth / MAX_THINNING_DEPTH_PX)
    start = downsample // 2
    return skeletonize(mask[start::downsample, start::downsample] > 0), downsample


def _trace_skeleton(skeleton: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return trunk, branches and length. Loops are cut, so a ring's trunk is the whole ring."""
    from scipy.sparse.csgraph import dijkstra, minimum_spanning_tree
    from scipy.spatial import KDTree

    pixels = np.argwhere(skeleton)
    search_tree = KDTree(pixels)
    edges = search_tree.sparse_distance_matrix(
        search_tree, NEIGHBOUR_DISTANCE_PX, output_type="coo_matrix"
    )
    graph = minimum_spanning_tree(edges)

    def find_farthest_node(start: int) -> tuple[int, np.ndarray]:
        distances, predecessors = dijkstra(
            graph, directed=False, indices=start, return_predecessors=True
        )
        return int(np.nan_to_num(distances, posinf=-1).argmax()), predecessors

    start, _ = find_farthest_node(0)
    end, predecessors = find_farthest_node(start)
    trunk = [end]
    while predecessors[trunk[-1]] >= 0:
        trunk.append(predecessors[trunk[-1]])
    distances_to_trunk = dijkstra(graph, directed=False, indices=trunk, min_only=True)
    branches = np.argsort(distances_to_trunk, kind="stable")[len(trunk) :]
    points = (pixels + 0.5) @ [1j, 1]
    return points[trunk], points[branches], float(graph.sum()) + 1
