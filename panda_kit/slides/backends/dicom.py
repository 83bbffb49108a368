"""DICOM whole-slide images, read with wsidicom."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from panda_kit.errors import summarise_error
from panda_kit.slides import colour
from panda_kit.slides.backends import jpeg
from panda_kit.slides.backends.base import (
    Backend,
    Blocks,
    Boxes,
    Level,
    check_image_size,
    check_segment_size,
)
from panda_kit.slides.backends.decoding import iter_regions
from panda_kit.slides.backends.dicom_series import (
    INSTALL_COMMAND,
    check_pixel_data_end,
    is_dicom_file,
    read_header,
)
from panda_kit.slides.backends.openslide import OpenSlideBackend
from panda_kit.slides.backends.scenes import NO_SCENE_REASON, Scene, select_scenes
from panda_kit.slides.errors import (
    CorruptFileError,
    MissingLibraryError,
    UnreadableFileError,
    import_library,
)
from panda_kit.slides.pixel_size import make_pixel_size
from panda_kit.slides.sparse_image import WHITE

logger = logging.getLogger(__name__)

JPEG_BASELINE_UID = "1.2.840.10008.1.2.4.50"
TILE_CACHE_PIXELS = 4 << 20  # blank tiles repeat, so each is decoded once


class _UnsupportedSeriesError(UnreadableFileError):
    """wsidicom cannot open some of a series' levels."""

    def __str__(self) -> str:
        return (
            f"wsidicom cannot read this DICOM series ({self.args[0]}). It needs complete headers "
            "and 8-bit interleaved colour: convert it with `bioformats2raw INPUT OUTPUT.ome.zarr`"
        )


def open_dicom_scenes(path: Path) -> list[Scene]:
    """Return the scenes of the series to which a file belongs."""
    try:
        return _open_with_wsidicom(path)
    except (MissingLibraryError, _UnsupportedSeriesError) as error:
        # OpenSlide reads fewer transfer syntaxes, but accepts incomplete headers.
        logger.debug("%s: trying OpenSlide (%s)", path, error)
        try:
            return [[OpenSlideBackend(path)]]
        except UnreadableFileError:
            raise error from None


def _open_with_wsidicom(path: Path) -> list[Scene]:
    paths_by_uid = _find_level_files(path)
    for level_path in paths_by_uid.values():
        check_pixel_data_end(level_path)
    wsidicom = import_library("wsidicom", INSTALL_COMMAND)
    try:
        slide = wsidicom.WsiDicom.open(list(paths_by_uid.values()))
    except MemoryError:
        raise
    except Exception as error:  # wsidicom's exception types have no common base class
        raise _UnsupportedSeriesError(summarise_error(error)) from error
    with slide:
        opened_uids = {
            dataset.instance_uid
            for pyramid in slide.pyramids
            for level in pyramid.levels
            for dataset in level.datasets
        }
        # wsidicom skips the files that it cannot open, and one could be a whole scene.
        skipped_names = [file.name for uid, file in paths_by_uid.items() if uid not in opened_uids]
        if skipped_names:
            raise _UnsupportedSeriesError(f"it skipped {skipped_names[0]}")
        return select_scenes(
            [
                [DicomBackend(pyramid, z, paths_by_uid) for z in pyramid.base_level.focal_planes]
                for pyramid in slide.pyramids
            ]
        )


def _find_level_files(path: Path) -> dict[str, Path]:
    """Return the level files of a file's series in its directory, by instance UID."""
    header = read_header(path)
    if header is None:
        raise CorruptFileError("its DICOM header cannot be parsed")
    if not header.is_whole_slide:
        raise UnreadableFileError(
            f"not a slide: its DICOM class is {header.class_name}. "
            "Give a whole-slide image, or export it as TIFF"
        )
    paths_by_uid: dict[str, Path] = {}
    for sibling in sorted(path.parent.iterdir()):
        other = read_header(sibling) if sibling.is_file() and is_dicom_file(sibling) else None
        if other and other.is_level and other.series_uid == header.series_uid:
            paths_by_uid.setdefault(other.instance_uid, sibling)
    if not paths_by_uid:
        raise UnreadableFileError(NO_SCENE_REASON)
    return paths_by_uid


class DicomBackend(Backend):
    """One focal plane of a wsidicom pyramid."""

    format = "DICOM"

    def __init__(self, pyramid: Any, z: float, paths_by_uid: dict[str, Path]) -> None:
        self._z = z
        base = pyramid.base_level
        check_image_size(base.size.width, base.size.height)
        instance = base.get_instance(z)
        colour.check_channels(instance.image_data.samples_per_pixel, instance.image_data.dtype)
        levels = [level for level in pyramid.levels if z in level.focal_planes]
        self.levels = [
            Level(level.size.width, level.size.height, 2**level.level) for level in levels
        ]
        self._level_paths = [
            [paths_by_uid[dataset.instance_uid] for dataset in level.datasets] for level in levels
        ]
        self.pixel_size = make_pixel_size(base.mpp.width, base.mpp.height, "the DICOM metadata")
        optical_paths = instance.dataset.as_dataset().get("OpticalPathSequence") or [{}]
        self.icc_profile = optical_paths[0].get("ICCProfile")

    def iter_blocks(self, level: int, downsample: int, boxes: Boxes) -> Blocks:
        """Yield the regions of a level, composed of its frames."""
        with self._open_frames(level) as frames, jpeg.detect_corrupt_data():
            tile_width, tile_height = frames.tile_size.to_tuple()
            check_segment_size(tile_width, tile_height)

            @functools.lru_cache(TILE_CACHE_PIXELS // (tile_width * tile_height))
            def decode_rgb(data: bytes) -> np.ndarray:
                return _decode_frame(frames, data)

            def read_region(x: int, y: int, width: int, height: int) -> np.ndarray:
                columns = range(x // tile_width, math.ceil((x + width) / tile_width))
                rows = range(y // tile_height, math.ceil((y + height) / tile_height))
                shape = len(rows) * tile_height, len(columns) * tile_width, 3
                pixels = np.full(shape, WHITE, np.uint8)
                for row, band in zip(rows, np.vsplit(pixels, len(rows)), strict=True):
                    for column, tile in zip(columns, np.hsplit(band, len(columns)), strict=True):
                        tile[:] = decode_rgb(self._read_frame(frames, column, row))
                return pixels[y % tile_height :, x % tile_width :][:height, :width]

            tile_size = tile_width, tile_height
            yield from iter_regions(
                read_region, self.levels[level], downsample, boxes, tile_size=tile_size
            )

    @contextlib.contextmanager
    def _open_frames(self, level: int) -> Iterator[Any]:
        """Yield the wsidicom `ImageData` that holds this plane of a level."""
        wsidicom = import_library("wsidicom", INSTALL_COMMAND)
        with wsidicom.WsiDicom.open(self._level_paths[level]) as slide:
            yield slide.pyramids[0].base_level.get_instance(self._z).image_data

    def _read_frame(self, frames: Any, column: int, row: int) -> bytes:
        from wsidicom.geometry import Point

        return frames.get_encoded_tile(Point(column, row), self._z, frames.default_path)


def _decode_frame(frames: Any, data: bytes) -> np.ndarray:
    """Decode a frame to uint8 RGB of shape (height, width, 3)."""
    if frames.transfer_syntax != JPEG_BASELINE_UID:
        return frames.decoder.decode(data)
    # wsidicom's JPEG decoders return invented pixels for corrupt data.
    is_tagged_rgb = frames.photometric_interpretation == "RGB"
    return jpeg.decode_tile(data, None, is_tagged_rgb, frames.tile_size.area)
