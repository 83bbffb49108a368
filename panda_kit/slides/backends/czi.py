"""Zeiss CZI files, read with pylibCZIrw."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np

from panda_kit.slides import colour
from panda_kit.slides.backends.base import Backend, Blocks, Boxes, Level, check_image_size
from panda_kit.slides.backends.decoding import iter_regions, mark_touched_cells
from panda_kit.slides.backends.scenes import Scene
from panda_kit.slides.errors import CorruptFileError, UnreadableFileError, import_library
from panda_kit.slides.pixel_size import PixelSize, make_pixel_size

INSTALL_COMMAND = "pip install pylibCZIrw"
COLOUR_PIXEL_TYPES = {"Bgr24": 8, "Bgr48": 16}  # and their bits per sample
SUBBLOCK_CACHE_BYTES = 128 << 20
COVERAGE_CELL_SIZE = 1024  # level-0 px
BIT_DEPTH_SUBBLOCK_COUNT = 16  # sampled to find how many of 16 bits are used
WHITE_BACKGROUND = (1.0, 1.0, 1.0)

Coordinate = tuple[tuple[str, int], ...]  # the index in each dimension, such as ("Z", 3)
BoxesByDownsample = dict[int, list[tuple[int, int, int, int]]]  # the subblocks of one plane


def open_czi_scenes(path: Path) -> list[Scene]:
    """Return the brightfield scenes of a CZI file, placed relative to their bounding box."""
    subblocks: dict[Coordinate, BoxesByDownsample] = {}
    pixel_types: dict[Coordinate, str] = {}

    def add_subblock(_index: int, subblock: Any) -> bool:
        coordinate = tuple(sorted(subblock.coordinate.to_dict().items()))
        box = subblock.logicalRect
        stored_side = max(subblock.physicalSize.w, subblock.physicalSize.h, 1)
        downsample = round(max(box.w, box.h) / stored_side)
        boxes = subblocks.setdefault(coordinate, {}).setdefault(downsample, [])
        boxes.append((box.x, box.y, box.w, box.h))
        pixel_types[coordinate] = subblock.pixelType.name
        return True

    with _open_reader(path) as reader:
        reader.enumerate_subblocks(add_subblock)
        pixel_size = _parse_pixel_size(reader.raw_metadata)
        canvas = reader.total_bounding_rectangle_no_pyramid
    if not subblocks:
        raise CorruptFileError("it holds no image data")
    scenes: dict[int | None, list[Backend]] = {}
    for coordinate, boxes_by_downsample in sorted(subblocks.items()):
        if pixel_types[coordinate] in COLOUR_PIXEL_TYPES and 1 in boxes_by_downsample:
            plane = CziBackend(path, dict(coordinate), pixel_types[coordinate], boxes_by_downsample)
            plane.pixel_size = pixel_size
            plane.position = plane.left - canvas.x, plane.top - canvas.y
            scenes.setdefault(dict(coordinate).get("S"), []).append(plane)
    if not scenes:
        stored_types = " and ".join(sorted(set(pixel_types.values())))
        raise UnreadableFileError(
            f"not RGB brightfield: its channels are {stored_types}, as fluorescence has"
        )
    return list(scenes.values())


class CziBackend(Backend):
    """One focal plane of one scene."""

    format = "CZI"

    def __init__(
        self,
        path: Path,
        coordinate: dict[str, int],
        pixel_type: str,
        boxes_by_downsample: BoxesByDownsample,
    ) -> None:
        self._path = path
        self._plane = {axis: index for axis, index in coordinate.items() if axis != "S"}
        self._scene_index = coordinate.get("S")
        self._pixel_type = pixel_type
        boxes = np.array(boxes_by_downsample[1])
        self.left, self.top = boxes[:, :2].min(axis=0).tolist()
        origin = [self.left, self.top, 0, 0]
        self._boxes = boxes - origin
        width, height = (self._boxes[:, :2] + self._boxes[:, 2:]).max(axis=0).tolist()
        check_image_size(width, height)
        self.levels = [
            Level(max(width // downsample, 1), max(height // downsample, 1), downsample)
            for downsample, layer_boxes in sorted(boxes_by_downsample.items())
            if downsample >= 1 and self._is_layer_complete(np.array(layer_boxes) - origin)
        ]

    def iter_blocks(self, level: int, downsample: int, boxes: Boxes) -> Blocks:
        """Yield the regions of a stored pyramid layer that touch a subblock."""
        size = self.levels[level]
        factor = int(size.downsample)

        def read_region(x: int, y: int, width: int, height: int) -> np.ndarray:
            # libCZI rounds the size of its result down, so one more pixel is requested.
            box = x * factor, y * factor, (width + 1) * factor, (height + 1) * factor
            samples = self._read_samples(reader, box, factor, background_pixel=WHITE_BACKGROUND)
            pixels = colour.convert_to_uint8(samples[:height, :width], bit_count)
            return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)

        with _open_reader(self._path) as reader:
            bit_count = self._count_used_bits(reader)
            yield from iter_regions(read_region, size, downsample, boxes, scanned_boxes=self._boxes)

    def _read_samples(
        self, reader: Any, box: tuple[int, int, int, int], factor: int, **options: Any
    ) -> np.ndarray:
        x, y, width, height = box
        return reader.read(
            roi=(self.left + x, self.top + y, width, height),
            plane=self._plane,
            scene=self._scene_index,
            zoom=1 / factor,
            pixel_type=self._pixel_type,
            **options,
        )

    def _count_used_bits(self, reader: Any) -> int:
        if COLOUR_PIXEL_TYPES[self._pixel_type] == 8:
            return 8
        step = max(len(self._boxes) // BIT_DEPTH_SUBBLOCK_COUNT, 1)
        sampled_boxes = self._boxes[::step].copy()
        sampled_boxes[:, 2:] = sampled_boxes[:, 2:].clip(max=COVERAGE_CELL_SIZE)
        return colour.count_used_bits(
            self._read_samples(reader, box, 1) for box in sampled_boxes.tolist()
        )

    def _is_layer_complete(self, layer_boxes: np.ndarray) -> bool:
        """Return whether a pyramid layer covers the centre of every level-0 subblock."""
        columns, rows = ((self._boxes[:, :2] + self._boxes[:, 2:] // 2) // COVERAGE_CELL_SIZE).T
        cell_size = COVERAGE_CELL_SIZE, COVERAGE_CELL_SIZE
        is_covered = mark_touched_cells(layer_boxes, cell_size, (rows.max() + 1, columns.max() + 1))
        return bool(is_covered[rows, columns].all())


@contextmanager
def _open_reader(path: Path) -> Iterator[Any]:
    czi = import_library("pylibCZIrw.czi", INSTALL_COMMAND)
    cache_options = czi.CacheOptions(max_memory_usage=SUBBLOCK_CACHE_BYTES)
    # Scanners mask the parts of a pyramid subblock that were not scanned.
    reader_options = czi.ReaderOptions(enable_mask_awareness=True)
    with czi.open_czi(
        str(path), cache_options=cache_options, reader_options=reader_options
    ) as reader:
        yield reader


def _parse_pixel_size(xml: str) -> PixelSize:
    root = ElementTree.fromstring(xml)

    def get_microns(axis: str) -> float:
        metres = root.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value")
        return float(metres or 0) * 1e6

    return make_pixel_size(get_microns("X"), get_microns("Y"), "the CZI metadata")
