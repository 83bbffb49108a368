"""Strict JPEG decoding with libjpeg-turbo, which gives the same pixels as OpenSlide.

Given corrupt data, libjpeg invents pixels and only issues a warning. simplejpeg raises that
warning as an exception. Kaggle's image lacks simplejpeg, so OpenCV decodes there. It prints the
warning to the process's standard error, from which `detect_corrupt_data` reads it.
"""

import os
import re
import struct
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import cv2
import numpy as np

from panda_kit.slides.errors import CorruptFileError

try:
    import simplejpeg
except ImportError:
    simplejpeg = None

START_OF_IMAGE = b"\xff\xd8"
END_OF_IMAGE = b"\xff\xd9"
ADOBE_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
START_OF_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA)
MAX_TRAILING_BYTES = 64  # after the end marker, not counting zeros
HARMLESS_WARNING = re.compile("unknown JFIF revision|Unknown Adobe color|Invalid SOS parameters")
CORRUPT_DATA_WARNING = re.compile(rb"(Corrupt JPEG data|Premature end of JPEG)[^\n]*\n?")

_stderr_lock = threading.Lock()
os.register_at_fork(  # a child must inherit neither the held lock nor the redirection
    before=_stderr_lock.acquire,
    after_in_parent=_stderr_lock.release,
    after_in_child=_stderr_lock.release,
)


class _FrameHeader(NamedTuple):
    width: int
    height: int
    channel_count: int
    is_subsampled: bool  # only YCbCr is


def decode_tile(
    data: bytes, tables: bytes | None, is_tagged_rgb: bool, max_pixel_count: int
) -> np.ndarray:
    """Decode a tile or strip to shape (height, width, 1 or 3), within `detect_corrupt_data`.

    Args:
        data: The JPEG stream.
        tables: The quantisation and Huffman tables that the tiles share, as a JPEG stream.
        is_tagged_rgb: Whether the container says that the stream holds RGB, not YCbCr.
        max_pixel_count: The largest size that the stream may declare.
    """
    header = _parse_frame_header(data)
    if header.width * header.height > max_pixel_count:
        raise CorruptFileError(f"a JPEG tile declares {header.width} × {header.height} px")
    if END_OF_IMAGE not in data[-MAX_TRAILING_BYTES:] + data.rstrip(b"\0")[-2:]:
        raise CorruptFileError("a JPEG tile is truncated")
    # A stream's own JFIF or Adobe marker overrules this one. Without any, libjpeg assumes YCbCr.
    colour_marker = ADOBE_RGB_MARKER if is_tagged_rgb and not header.is_subsampled else b""
    table_segments = (tables or b"").rstrip(b"\0")[2:-2]
    stream = b"".join((START_OF_IMAGE, colour_marker, table_segments, memoryview(data)[2:]))
    return decode_stream(stream, is_greyscale=header.channel_count == 1)


def decode_stream(stream: bytes, is_greyscale: bool = False) -> np.ndarray:
    """Decode a complete stream to shape (height, width, 1 or 3), within `detect_corrupt_data`."""
    if simplejpeg is None:
        return _decode_with_opencv(stream)
    colour_space = "gray" if is_greyscale else "rgb"
    try:
        return simplejpeg.decode_jpeg(stream, colour_space, strict=True)
    except ValueError as error:
        if not HARMLESS_WARNING.search(str(error)):
            raise CorruptFileError(str(error)) from None
    return simplejpeg.decode_jpeg(stream, colour_space, strict=False)


@contextmanager
def detect_corrupt_data() -> Iterator[None]:
    """Raise CorruptFileError if OpenCV's libjpeg warns. With simplejpeg, do nothing."""
    if simplejpeg is not None:
        yield
        return
    with _stderr_lock, tempfile.TemporaryFile() as capture_file:
        original_stderr = os.dup(2)
        os.dup2(capture_file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original_stderr, 2)
            os.close(original_stderr)
            capture_file.seek(0)
            captured = capture_file.read()
            os.write(2, CORRUPT_DATA_WARNING.sub(b"", captured))
    warning = CORRUPT_DATA_WARNING.search(captured)
    if warning:
        raise CorruptFileError(warning[0].decode(errors="replace").strip())


def _decode_with_opencv(stream: bytes) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(stream, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise CorruptFileError("its JPEG data cannot be decoded")
    if pixels.ndim == 2:
        return pixels[..., None]
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels)


def _parse_frame_header(data: bytes) -> _FrameHeader:
    offset = len(START_OF_IMAGE)
    while data.startswith(START_OF_IMAGE) and offset + 10 < len(data) and data[offset] == 0xFF:
        fields = struct.unpack_from(">BHBHHB", data, offset + 1)
        marker, length, _precision, height, width, channel_count = fields
        if marker in START_OF_FRAME_MARKERS:
            sampling_factors = data[offset + 11 : offset + 10 + 3 * channel_count : 3]
            return _FrameHeader(width, height, channel_count, len(set(sampling_factors)) > 1)
        offset += 1 if marker == 0xFF else 2 + length
    raise CorruptFileError("a tile is not JPEG data")
