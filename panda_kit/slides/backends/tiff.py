"""The pixels of one pyramid in a TIFF file. Equal tiles are decoded once."""

import contextlib
import functools
import math
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path

import cv2
import numpy as np

from panda_kit.slides.assembly import assemble_image
from panda_kit.slides.backends import jpeg
from panda_kit.slides.backends.base import (
    DOWNSAMPLE_TOLERANCE,
    Backend,
    Blocks,
    Box,
    Boxes,
    Level,
    check_segment_size,
    resample_image,
)
from panda_kit.slides.backends.decoding import (
    MAX_PENDING_PIXELS,
    collect_blocks,
    downsample_block,
    mark_touched_cells,
    open_thread_pool,
)
from panda_kit.slides.backends.tiff_segments import ChannelPages, Group, SampleFormat, SegmentGrid
from panda_kit.slides.pixel_size import PixelSize

MAX_PENDING_GROUP_COUNT = 4096
APERIO = "Aperio"


class TiffBackend(Backend):
    """A pyramid of TIFF pages. It must be constructed while the file is open."""

    def __init__(
        self,
        path: Path,
        format_name: str,
        pages_by_level: Mapping[Level, ChannelPages],
        pixel_size: PixelSize,
    ) -> None:
        self.format = format_name
        self.levels = list(pages_by_level)
        self.pixel_size = pixel_size
        self._path = path
        self._grids = [SegmentGrid(pages) for pages in pages_by_level.values()]
        self._sample_formats: dict[tuple[int, ...], SampleFormat] = {}
        tags = self._grids[0].page.tags
        icc_profile = tags.valueof("InterColorProfile")
        self.icc_profile = icc_profile if isinstance(icc_profile, bytes) else None
        orientation = tags.valueof("Orientation", 1)
        self.orientation = int(orientation) if orientation in range(1, 9) else 1
        if format_name == APERIO:
            self._discard_tiles_above_missing_tiles()

    def compute_stored_box(self) -> Box | None:
        """Return the bounding box of level 0's stored tiles, as OpenSlide reports it."""
        grid = self._grids[0]
        if not grid.page.is_tiled or not grid.is_stored.any():
            return None
        column, row, column_count, row_count = cv2.boundingRect(grid.is_stored.astype(np.uint8))
        x = column * grid.width
        y = row * grid.height
        width = min(column_count * grid.width, self.levels[0].width - x)
        height = min(row_count * grid.height, self.levels[0].height - y)
        return x, y, width, height

    def iter_blocks(self, level: int, downsample: int, boxes: Boxes) -> Blocks:
        """Yield the stored tiles, and then the missing ones that a finer level can supply."""
        yield from self._iter_stored_blocks(level, downsample, boxes)
        yield from self._iter_rebuilt_blocks(level, downsample, boxes)

    def _iter_stored_blocks(self, level: int, downsample: int, boxes: Boxes) -> Blocks:
        grid = self._grids[level]
        group_shape = grid.get_group_shape(downsample)
        height = group_shape[0] * grid.height
        width = group_shape[1] * grid.width
        check_segment_size(width, height)
        max_pending_count = min(MAX_PENDING_PIXELS // (width * height), MAX_PENDING_GROUP_COUNT)
        level_downsample = self.levels[level].downsample
        is_requested = mark_touched_cells(
            boxes,
            (width * level_downsample, height * level_downsample),
            (
                math.ceil(grid.row_count / group_shape[0]),
                math.ceil(grid.column_count / group_shape[1]),
            ),
        )
        jpeg_check = jpeg.detect_corrupt_data() if grid.is_8_bit_jpeg else contextlib.nullcontext()

        with self._path.open("rb", 0) as file, jpeg_check, open_thread_pool() as pool:
            sample_format = self._get_sample_format(level, file.fileno())

            def decode_group(group: Group, line_count: int) -> np.ndarray | None:
                pixels = grid.decode_group(group, line_count, sample_format)
                return downsample_block(pixels, downsample)

            @functools.lru_cache(max_pending_count)
            def submit_group(group: Group, line_count: int) -> Future[np.ndarray | None]:
                return pool.submit(decode_group, group, line_count)

            jobs = (
                (
                    column * grid.width // downsample,
                    row * grid.height // downsample,
                    submit_group(
                        grid.read_group(file.fileno(), row, column, group_shape),
                        grid.count_lines(row, group_shape[0]),
                    ),
                )
                for row, column in (np.argwhere(is_requested) * group_shape).tolist()
            )
            yield from collect_blocks(jobs, max_pending_count)

    def _iter_rebuilt_blocks(self, level: int, downsample: int, boxes: Boxes) -> Blocks:
        """Yield the tiles without bytes from a finer level. Aperio's encoder omits some."""
        grid = self._grids[level]
        if level == 0 or grid.is_stored.all():
            return
        cell_size = self._get_cell_size(level)
        is_rebuilt = np.zeros_like(grid.is_stored)
        for finer in range(level):
            is_rebuilt |= self._project_cells(self._grids[finer].is_stored, finer, level)
        is_rebuilt &= ~grid.is_stored & mark_touched_cells(boxes, cell_size, is_rebuilt.shape)
        if not is_rebuilt.any():
            return
        tile_boxes = self._get_cell_boxes(is_rebuilt, level)
        total_downsample = self.levels[level].downsample * downsample
        finer_level = self.levels[level - 1]
        ratio = total_downsample * (1 + DOWNSAMPLE_TOLERANCE) / finer_level.downsample
        finer_downsample = 2 ** max(int(math.log2(ratio)), 0)
        finer_image = assemble_image(
            self.iter_blocks(level - 1, finer_downsample, tile_boxes),
            finer_level.width // finer_downsample,
            finer_level.height // finer_downsample,
            finer_level.downsample * finer_downsample,
        )
        finer_image = resample_image(finer_image, total_downsample)
        for x, y, width, height in np.rint(tile_boxes / total_downsample).astype(int).tolist():
            yield x, y, finer_image.crop(x, y, width, height)

    def _discard_tiles_above_missing_tiles(self) -> None:
        """Mark as missing the tiles that Aperio's encoder derived from a missing tile.

        They can be corrupt, so OpenSlide rebuilds them too.
        """
        for level in range(1, len(self.levels)):
            is_missing = ~self._grids[level - 1].is_stored
            if is_missing.any():
                self._grids[level].spans[:, self._project_cells(is_missing, level - 1, level)] = 0

    def _get_sample_format(self, level: int, file: int) -> SampleFormat:
        """Return a level's sample format, detected on the coarsest level in the same encoding."""

        def get_storage(grid: SegmentGrid) -> tuple[int, ...]:
            page = grid.page
            return page.compression, page.photometric, page.planarconfig, page.bitspersample

        storage = get_storage(self._grids[level])
        if storage not in self._sample_formats:
            candidates = [grid for grid in self._grids[level:] if get_storage(grid) == storage]
            stored = [grid for grid in candidates if grid.is_stored.any()]
            self._sample_formats[storage] = (stored or candidates)[-1].detect_sample_format(file)
        return self._sample_formats[storage]

    def _get_cell_size(self, level: int) -> tuple[float, float]:
        """Return the width and height of a level's segments in level-0 pixels."""
        downsample = self.levels[level].downsample
        return self._grids[level].width * downsample, self._grids[level].height * downsample

    def _get_cell_boxes(self, is_selected: np.ndarray, level: int) -> np.ndarray:
        """Return the level-0 boxes of a level's selected segments."""
        cell_size = self._get_cell_size(level)
        corners = np.argwhere(is_selected)[:, ::-1] * cell_size
        return np.hstack([corners, np.broadcast_to(cell_size, corners.shape)])

    def _project_cells(self, is_selected: np.ndarray, source: int, target: int) -> np.ndarray:
        """Return the segments of level `target` that touch selected ones of level `source`."""
        boxes = self._get_cell_boxes(is_selected, source)
        grid_shape = self._grids[target].row_count, self._grids[target].column_count
        return mark_touched_cells(boxes, self._get_cell_size(target), grid_shape)
