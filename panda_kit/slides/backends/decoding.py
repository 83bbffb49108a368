"""Decoding a level region by region in a thread pool."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import cv2
import numpy as np

from panda_kit.execution.resources import get_cpu_count
from panda_kit.slides.backends.base import Blocks, Boxes, Level, check_segment_size
from panda_kit.slides.sparse_image import WHITE, Block

MAX_THREAD_COUNT = 8
MAX_PENDING_PIXELS = 32 << 20  # submitted for decoding and not yet assembled
REGION_SIZE = 2048  # px a side; tiles on a region's border may be decoded twice
PARTIAL_REGION_SIZE = 512  # the same, when only some boxes are read

Job = tuple[int, int, Future[np.ndarray | None]]
RegionReader = Callable[[int, int, int, int], np.ndarray]  # x, y, width, height to uint8 RGB


def iter_regions(
    read_region: RegionReader,
    level: Level,
    downsample: int,
    boxes: Boxes,
    *,
    scanned_boxes: Boxes = None,
    tile_size: tuple[int, int] = (1, 1),
) -> Blocks:
    """Yield a level's blocks, for a library that reads arbitrary regions.

    Args:
        read_region: Reads a box in the level's pixels. It is called from several threads.
        level: The level that `read_region` reads.
        downsample: The power of two by which to reduce the level.
        boxes: The level-0 boxes that are requested.
        scanned_boxes: The level-0 boxes outside which the file holds no pixels.
        tile_size: The width and height of the stored tiles, to which regions are aligned.
    """
    min_side = REGION_SIZE if boxes is None else PARTIAL_REGION_SIZE
    width, height = (_get_region_side(side, downsample, min_side) for side in tile_size)
    region_size = min(width, level.width), min(height, level.height)
    check_segment_size(*region_size)
    grid_shape = math.ceil(level.height / height), math.ceil(level.width / width)
    cell_size = width * level.downsample, height * level.downsample
    is_needed = mark_touched_cells(boxes, cell_size, grid_shape)
    is_needed &= mark_touched_cells(scanned_boxes, cell_size, grid_shape)

    def read_block(x: int, y: int) -> np.ndarray | None:
        pixels = read_region(x, y, min(width, level.width - x), min(height, level.height - y))
        return downsample_block(pixels, downsample)

    with open_thread_pool() as pool:
        corners = (np.argwhere(is_needed) * (height, width)).tolist()
        jobs = (
            (x // downsample, y // downsample, pool.submit(read_block, x, y)) for y, x in corners
        )
        yield from collect_blocks(jobs, MAX_PENDING_PIXELS // math.prod(region_size))


def mark_touched_cells(
    boxes: Boxes, cell_size: tuple[float, float], grid_shape: tuple[int, int]
) -> np.ndarray:
    """Return a boolean grid of shape (rows, columns) of the cells that a box touches.

    Args:
        boxes: Rows of x, y, width and height. None touches every cell.
        cell_size: A cell's width and height, in the units of `boxes`.
        grid_shape: The row count and column count.
    """
    if boxes is None:
        return np.ones(grid_shape, bool)
    starts = np.floor(boxes[:, :2] / cell_size)
    ends = np.ceil((boxes[:, :2] + boxes[:, 2:]) / cell_size)
    is_touched = np.zeros(grid_shape, bool)
    for left, top, right, bottom in np.hstack([starts, ends]).clip(0).astype(int).tolist():
        is_touched[top:bottom, left:right] = True
    return is_touched


def downsample_block(pixels: np.ndarray, downsample: int) -> np.ndarray | None:
    """Return the mean of each whole square of `downsample` px, or None if all are white."""
    height = pixels.shape[0] // downsample
    width = pixels.shape[1] // downsample
    if not (height and width) or pixels.min() == WHITE:
        return None
    if downsample == 1:
        return np.ascontiguousarray(pixels)
    whole_squares = pixels[: height * downsample, : width * downsample]
    return cv2.resize(whole_squares, (width, height), interpolation=cv2.INTER_AREA)


@contextmanager
def open_thread_pool() -> Iterator[ThreadPoolExecutor]:
    """Yield a pool for decoding, whose queued jobs are cancelled on exit."""
    pool = ThreadPoolExecutor(min(get_cpu_count(), MAX_THREAD_COUNT))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def collect_blocks(jobs: Iterable[Job], max_pending_count: int) -> Iterator[Block]:
    """Yield the jobs' blocks in order, submitting at most `max_pending_count` jobs ahead."""
    pending: deque[Job] = deque()

    def drain_jobs(remaining_count: int) -> Iterator[Block]:
        while len(pending) > remaining_count:
            x, y, future = pending.popleft()
            pixels = future.result()
            if pixels is not None:
                yield x, y, pixels

    for job in jobs:
        pending.append(job)
        yield from drain_jobs(max_pending_count)
    yield from drain_jobs(0)


def _get_region_side(tile_side: int, downsample: int, min_side: int) -> int:
    """Return a multiple of `downsample` that covers whole tiles, or nearly whole ones."""
    unit = math.lcm(tile_side, downsample)
    if unit > 2 * max(tile_side, min_side):
        unit = math.ceil(tile_side / downsample) * downsample
    return unit * max(min_side // unit, 1)
