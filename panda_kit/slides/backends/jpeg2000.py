"""JPEG 2000 files, read with Glymur. The wavelet resolutions are the levels."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from panda_kit.slides import colour
from panda_kit.slides.backends.base import Backend, Blocks, Boxes, Level, check_image_size
from panda_kit.slides.backends.decoding import iter_regions
from panda_kit.slides.backends.raster import ArrayBackend, decode_with_opencv
from panda_kit.slides.errors import CorruptFileError, MissingLibraryError, import_library
from panda_kit.slides.pixel_size import parse_resolution, select_credible

INSTALL_COMMAND = "pip install glymur"
OPENJPEG_INSTALL_COMMAND = "apt install libopenjp2-7, or brew install openjpeg"
MIN_OPENJPEG_VERSION = [2, 5]  # earlier versions decode a truncated file without an error
MAX_PIXELS_WITHOUT_OPENJPEG = 80 * 10**6  # decoding a whole file takes about 20 bytes a pixel
SYCC_COLOUR_SPACE = 18
END_OF_CODESTREAM = b"\xff\xd9"
MAX_PADDING_BYTES = 64  # of zeros after the codestream
WAVELET_OVERSHOOT = 1.25  # a reduced level can exceed the brightest stored value by this factor
BIT_DEPTH_SAMPLE_SIDE = 2048  # px of the coarsest level, read to find how many bits are used


class Jpeg2000Backend(Backend):
    """A JP2 file or a raw codestream.

    Glymur decodes regions with the system's OpenJPEG library. Without that library, OpenCV
    decodes a small file whole.
    """

    format = "JPEG 2000"

    def __init__(self, path: Path) -> None:
        glymur = import_library("glymur", INSTALL_COMMAND)
        self._path = path
        self._open_file = functools.partial(glymur.Jp2kr, path)
        file = self._open_file()
        boxes = {box.box_id: box for box in reversed(list(_iter_boxes(file.box)))}
        _check_codestream_end(path, boxes.get("jp2c"))
        markers = {segment.marker_id: segment for segment in file.codestream.segment}
        if "SIZ" not in markers or "COD" not in markers:
            raise CorruptFileError("its codestream has no header")
        header = markers["SIZ"]
        self._origin = header.xosiz, header.yosiz
        width = header.xsiz - header.xosiz
        height = header.ysiz - header.yosiz
        check_image_size(width, height)
        channel_count = 3 if "pclr" in boxes or header.Csiz == 4 else header.Csiz
        colour.check_channels(channel_count, np.dtype(file.dtype))
        self._declared_bit_count = header.bitdepth[0]
        self._is_ycbcr = getattr(boxes.get("colr"), "colorspace", None) == SYCC_COLOUR_SPACE
        if getattr(boxes.get("colr"), "icc_profile", None):
            self.icc_profile = bytes(boxes["colr"].icc_profile)
        self.pixel_size = select_credible(
            *(
                parse_resolution(
                    getattr(boxes.get(box_id), "horizontal_resolution", 0),
                    getattr(boxes.get(box_id), "vertical_resolution", 0),
                    "m",
                )
                for box_id in ("resc", "resd")
            )
        )
        version = [int(number) for number in glymur.version.openjpeg_version.split(".")]
        self._has_openjpeg = version >= MIN_OPENJPEG_VERSION
        if not self._has_openjpeg and width * height > MAX_PIXELS_WITHOUT_OPENJPEG:
            raise MissingLibraryError(
                f"a JPEG 2000 file of more than {MAX_PIXELS_WITHOUT_OPENJPEG // 10**6} megapixels "
                f"needs OpenJPEG 2.5: {OPENJPEG_INSTALL_COMMAND}"
            )
        level_count = markers["COD"].num_res + 1 if self._has_openjpeg else 1
        self.levels = [
            Level(width >> index, height >> index, 2**index)
            for index in range(level_count)
            if min(width, height) >> index
        ]

    def iter_blocks(self, level: int, downsample: int, boxes: Boxes) -> Blocks:
        """Yield the regions of one wavelet resolution."""
        if not self._has_openjpeg:
            yield from self._decoded_file.iter_blocks(level, downsample, boxes)
            return
        bit_count = self._bit_count

        def read_region(x: int, y: int, width: int, height: int) -> np.ndarray:
            samples = self._read_samples(level, x, y, width, height)
            pixels = colour.convert_to_uint8(samples, bit_count)
            if self._is_ycbcr:
                return colour.convert_ycbcr_to_rgb(pixels)
            return colour.composite_on_white(pixels) if pixels.shape[2] == 4 else pixels

        yield from iter_regions(read_region, self.levels[level], downsample, boxes)

    def _read_samples(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        left = self._origin[0] + (x << level)
        top = self._origin[1] + (y << level)
        area = top, left, top + (height << level), left + (width << level)
        # A Glymur object holds the parameters of one read, so threads cannot share it.
        samples = self._open_file().read_bands(rlevel=level, area=area)
        if isinstance(samples, list):  # the chroma channels are subsampled
            return cv2.merge([cv2.resize(channel, (width, height)) for channel in samples])
        return samples

    @functools.cached_property
    def _bit_count(self) -> int:
        if self._declared_bit_count != 16:
            return max(self._declared_bit_count, 8)
        size = self.levels[-1]
        width = min(size.width, BIT_DEPTH_SAMPLE_SIDE)
        height = min(size.height, BIT_DEPTH_SAMPLE_SIDE)
        samples = self._read_samples(len(self.levels) - 1, 0, 0, width, height)
        return colour.count_used_bits([samples[..., :3] / WAVELET_OVERSHOOT])

    @functools.cached_property
    def _decoded_file(self) -> ArrayBackend:
        return ArrayBackend(decode_with_opencv(self._path, self.format))


def _iter_boxes(boxes: Iterable[Any]) -> Iterator[Any]:
    for box in boxes:
        yield box
        yield from _iter_boxes(getattr(box, "box", ()))


def _check_codestream_end(path: Path, codestream_box: Any) -> None:
    """Reject a truncated file, whose remaining packets would decode as a blurred image."""
    end = codestream_box.offset + codestream_box.length if codestream_box else path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(end - MAX_PADDING_BYTES, 0))
        tail = file.read(min(end, MAX_PADDING_BYTES))
    if not tail.rstrip(b"\0").endswith(END_OF_CODESTREAM):
        raise CorruptFileError("the file is truncated")
