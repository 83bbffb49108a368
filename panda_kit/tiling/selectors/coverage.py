"""Selection of rows or columns of squares, each shifted to cover its tissue with the fewest."""

import itertools
import math
from collections.abc import Iterator

import cv2
import numpy as np

from panda_kit.tiling.selectors.grid import Shift, Square, sort_by_darkness
from panda_kit.tissue.segmentation import Tissue

PHASE_COUNT = 8  # offsets at which the first row is tried
MIN_PHASE_STEP_PX = 4
MAX_UNCOVERED_FRACTION = 1 / 16  # of a tile; so little at the end of a run does not get a tile


def select_covering_squares(tissue: Tissue, side_length: int, shift: Shift) -> list[Square]:
    """Return squares that cover the tissue without overlap, darkest first.

    The best placement is found first, and `shift` then moves it.
    """
    downsample = tissue.thumbnail.downsample
    x, y, width, height = cv2.boundingRect(tissue.mask)
    mask = tissue.mask[y : y + height, x : x + width]
    masks = {False: mask, True: np.ascontiguousarray(mask.T)}  # columns are the transpose's rows

    def count_squares(placement: tuple[bool, int]) -> int:
        is_transposed, phase = placement
        return len(_cover_rows(masks[is_transposed], downsample, side_length, 0, phase))

    phases = range(0, side_length, max(side_length // PHASE_COUNT, MIN_PHASE_STEP_PX))
    is_transposed, phase = min(itertools.product(masks, phases), key=count_squares)

    shift_x, shift_y = (round(fraction * side_length) for fraction in shift)
    if is_transposed:
        transposed = _cover_rows(masks[True], downsample, side_length, shift_y, phase + shift_x)
        corners = [(across, along) for along, across in transposed]
    else:
        corners = _cover_rows(mask, downsample, side_length, shift_x, phase + shift_y)
    left = tissue.thumbnail.left + x * downsample
    top = tissue.thumbnail.top + y * downsample
    squares = [Square(left + x, top + y, side_length) for x, y in corners]
    return sort_by_darkness(tissue.image, squares)


def _cover_rows(
    mask: np.ndarray, downsample: int, side_length: int, left_shift: int, up_shift: int
) -> list[tuple[int, int]]:
    """Return x and y of squares in rows, in image pixels from the mask's corner."""
    corners = []
    for y in range(-(up_shift % side_length), len(mask) * downsample, side_length):
        band = mask[max(y // downsample, 0) : math.ceil((y + side_length) / downsample)]
        edges = np.flatnonzero(np.diff(band.any(axis=0), prepend=False, append=False))
        spans = (edges.reshape(-1, 2) * downsample).tolist()
        next_free_x = -2 * side_length
        for start, end in _merge_spans(spans, side_length):
            uncovered = min(int(MAX_UNCOVERED_FRACTION * side_length), (end - start) // 4)
            start += uncovered
            end -= uncovered
            slack = (start - end) % side_length
            for x in range(max(start - slack // 2 - left_shift, next_free_x), end, side_length):
                corners.append((x, y))
                next_free_x = x + side_length
    return corners


def _merge_spans(spans: list[list[int]], side_length: int) -> Iterator[tuple[int, int]]:
    """Merge spans of tissue wherever the squares that cover one reach into the next."""
    if not spans:
        return
    start, end = spans[0]
    for next_start, next_end in spans[1:]:
        if next_start >= end + (start - end) % side_length:
            yield start, end
            start = next_start
        end = next_end
    yield start, end
