"""Selection of squares that are centred on the tissue's skeleton."""

from collections import Counter

import numpy as np

from panda_kit.tiling.selectors.grid import Shift, Square, sort_by_darkness
from panda_kit.tissue.centre_line import compute_path_distances
from panda_kit.tissue.components import Component, find_components, select_spaced_points
from panda_kit.tissue.segmentation import Tissue


def select_skeleton_squares(
    tissue: Tissue, max_count: int, overlap: float, side_length: int, shift: Shift
) -> list[Square]:
    """Return at most `max_count` squares, darkest first.

    Their centres are at least `1 - overlap` sides apart. The shift's x moves them along the trunk.
    """
    components = find_components(tissue)
    if not components:
        return []
    step = side_length * (1 - overlap)
    paths = [_list_skeleton_points(component, shift[0] * step) for component in components]
    points = np.concatenate(paths)
    component_indices = np.repeat(range(len(components)), [len(path) for path in paths])

    candidates: list[list[Square]] = [[] for _ in components]
    for index in select_spaced_points(points, step):
        square = Square.from_centre(points[index], side_length)
        if tissue.image.sum_darkness(*square.box):
            candidates[component_indices[index]].append(square)

    lengths = [component.length for component in components]
    counts = apportion_tiles(max_count, lengths, [len(squares) for squares in candidates])
    evenly_spaced = [
        squares[(2 * index + 1) * len(squares) // (2 * count)]
        for squares, count in zip(candidates, counts, strict=True)
        for index in range(count)
    ]
    return sort_by_darkness(tissue.image, evenly_spaced)


def apportion_tiles(tile_count: int, lengths: list[float], max_counts: list[int]) -> list[int]:
    """Divide `tile_count` in proportion to `lengths`, by Sainte-Laguë, up to `max_counts`."""
    quotients = sorted(
        ((2 * assigned_count + 1) / length, index)
        for index, length in enumerate(lengths)
        for assigned_count in range(max_counts[index])
    )
    counts = Counter(index for _, index in quotients[:tile_count])
    return [counts[index] for index in range(len(lengths))]


def _list_skeleton_points(component: Component, start_distance: float) -> np.ndarray:
    """Return the trunk from `start_distance` pixels on, then the branches."""
    start = int(np.searchsorted(compute_path_distances(component.trunk), start_distance))
    start = min(start, len(component.trunk) - 1)
    return np.concatenate([component.trunk[start:], component.branches])
