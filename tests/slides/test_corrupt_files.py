"""A corrupt file is rejected, or gives the right pixels."""

import os
import struct
import threading
import zlib

import cv2
import numpy as np
import openslide
import pytest
import tifffile
from pydicom import uid

from panda_kit.errors import FailureKind, SlideError
from panda_kit.slides import open_slide
from panda_kit.slides.backends import jpeg, tiff_segments
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP, SyntheticSlide
from testing import format_files
from testing.slide_files import (
    find_largest_tile,
    get_rejection_reason,
    overwrite_bytes,
    overwrite_tags,
    read_level0,
    render_core,
    to_array,
    write_ome,
    write_raster,
    write_tiff,
)

PIXELS = render_core()[160:352, 320:640]
PYRAMID = {"tile": (64, 64), "downsamples": (1, 4)}
WRITERS = {
    "panda.tiff": lambda path: SyntheticSlide(3, 0, 600, 520, 500).write(path, with_level0=False),
    "ycbcr.tiff": lambda path: write_tiff(path, PIXELS, compression="jpeg", **PYRAMID),
    "zlib.tiff": lambda path: write_tiff(path, PIXELS, compression="zlib", **PYRAMID),
    "strips.tiff": lambda path: write_tiff(path, PIXELS, tile=None, rowsperstrip=50),
    "lzw.tiff": lambda path: write_tiff(path, PIXELS, tile=None, compression="lzw"),
    "ome.tiff": lambda path: write_ome(path, PIXELS, compression="zlib", tile=(64, 64)),
    "a.png": lambda path: write_raster(path, PIXELS),
    "a.jpg": lambda path: write_raster(path, PIXELS),
}
TIFF_NAMES = [name for name in WRITERS if name.endswith(".tiff")]
FUZZ_ROUND_COUNT = 200


@pytest.fixture
def path(tmp_path, name):
    return WRITERS[name](tmp_path / name)


@pytest.fixture(params=["simplejpeg", "OpenCV"])
def each_jpeg_decoder(request, monkeypatch):
    if request.param == "OpenCV":
        monkeypatch.setattr(jpeg, "simplejpeg", None)


def read_or_none(path):
    try:
        return to_array(open_slide(path, PANDA_LEVEL1_MPP).read_level(0))
    except SlideError:
        return None


@pytest.mark.parametrize("name", WRITERS)
def test_open_slide_rejects_file_truncated_anywhere(path):
    size = path.stat().st_size
    for kept_fraction in 0.99, *np.linspace(0.95, 0, 20):
        os.truncate(path, int(size * kept_fraction))
        assert "corrupt" in get_rejection_reason(path, PANDA_LEVEL1_MPP)


def test_open_slide_rejects_real_slide_truncated_at_99_percent(real_slides, tmp_path):
    data = real_slides[0].read_bytes()
    path = tmp_path / "truncated.tiff"
    path.write_bytes(data[: len(data) * 99 // 100])
    assert "corrupt" in get_rejection_reason(path)


@pytest.mark.usefixtures("each_jpeg_decoder")
@pytest.mark.parametrize("name", ["panda.tiff", "ycbcr.tiff", "zlib.tiff"])
@pytest.mark.parametrize("span", [(0, 1), (0, 0.1), (0.4, 0.9), (0.5, 1)])
def test_read_image_rejects_corrupt_tile(path, span, capfd):
    offset, byte_count = find_largest_tile(path)
    start, end = (int(fraction * byte_count) for fraction in span)
    length = end - start
    for data in bytes(length), b"\xff" * length, np.random.default_rng(0).bytes(length):
        assert "corrupt" in get_rejection_reason(overwrite_bytes(path, offset + start, data))
    assert capfd.readouterr().err == ""


@pytest.mark.usefixtures("each_jpeg_decoder")
@pytest.mark.parametrize("name", ["panda.tiff", "ycbcr.tiff"])
def test_read_image_rejects_flipped_bits_that_openslide_detects(path):
    """JPEG has no checksum, so neither reader detects them all."""
    offset, byte_count = find_largest_tile(path)
    original = path.read_bytes()
    detected_count = 0
    positions = range(offset + byte_count // 2, offset + byte_count - 2)
    for position in np.random.default_rng(0).permutation(positions):
        if detected_count == 3:
            break
        path.write_bytes(original)
        overwrite_bytes(path, position, bytes([original[position] ^ 16]))
        try:
            with openslide.OpenSlide(path) as slide:
                slide.read_region((0, 0), 0, slide.dimensions)
        except openslide.OpenSlideError:
            detected_count += 1
            assert "corrupt" in get_rejection_reason(path)
    assert detected_count == 3


@pytest.mark.parametrize("name", ["panda.tiff"])
def test_read_image_ignores_corrupt_jpeg_in_another_thread(path, monkeypatch, capfd):
    stream = bytearray(cv2.imencode(".jpg", PIXELS)[1])
    stream[-2000:-2] = b""
    decode_tile = jpeg.decode_tile

    def decode_beside_corrupt_stream(*arguments):
        thread = threading.Thread(target=cv2.imdecode, args=(np.frombuffer(stream, np.uint8), 1))
        thread.start()
        thread.join()
        return decode_tile(*arguments)

    expected = read_level0(path)
    monkeypatch.setattr(jpeg, "decode_tile", decode_beside_corrupt_stream)
    assert np.array_equal(read_level0(path), expected)
    assert "Corrupt JPEG data" in capfd.readouterr().err


@pytest.mark.parametrize("name", TIFF_NAMES)
def test_read_level_never_returns_wrong_pixels_for_fuzzed_header(path):
    """Change one byte of the file's header, or of a tag's code, type, count or value.

    Another width or height that needs as many tiles is valid, so only the overlap is compared.
    Another resolution is valid too, and resamples the image.
    """
    original = path.read_bytes()
    expected = read_level0(path)
    rng = np.random.default_rng(1)
    with tifffile.TiffFile(path) as tiff:
        tag_offsets = [
            tag.offset
            for page in tiff.pages
            for tag in page.tags
            if tag.name not in ("XResolution", "YResolution")
        ]
        tag_bytes = [offset + index for offset in tag_offsets for index in range(tiff.tiff.tagsize)]
    rejected_count = 0
    for position in rng.choice([*range(8), *tag_bytes], FUZZ_ROUND_COUNT):
        path.write_bytes(original)
        flipped = original[position] ^ (1 << rng.integers(8))
        value = rng.choice([0, 1, 255, flipped, rng.integers(256)])
        pixels = read_or_none(overwrite_bytes(path, position, struct.pack("B", value)))
        if pixels is None:
            rejected_count += 1
            continue
        height, width, _ = np.minimum(pixels.shape, expected.shape)
        is_equal = np.array_equal(pixels[:height, :width], expected[:height, :width])
        assert is_equal, (position, value)
    assert 0 < rejected_count < FUZZ_ROUND_COUNT


@pytest.mark.parametrize("name", ["strips.tiff", "lzw.tiff"])
@pytest.mark.parametrize("width", [319, 321])
def test_open_slide_rejects_wrong_strip_width(path, width):
    assert "corrupt" in get_rejection_reason(overwrite_tags(path, ImageWidth=width))


@pytest.mark.parametrize("name", ["zlib.tiff"])
def test_open_slide_rejects_page_loop(path):
    with tifffile.TiffFile(path) as tiff:
        first_page_pointer = struct.pack("<I", tiff.pages.first.offset)
        last_pointer_offset = tiff.pages.next_page_offset
    assert get_rejection_reason(overwrite_bytes(path, last_pointer_offset, first_page_pointer))


@pytest.mark.parametrize("name", ["zlib.tiff"])
@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"ImageWidth": 4_000_000_000}, "too large"),
        ({"ImageWidth": 300_000, "ImageLength": 300_000}, "the limit is 60 gigapixels"),
        ({"ImageWidth": 100_000, "ImageLength": 100_000}, "corrupt"),
        ({"ImageLength": 0}, "corrupt"),
        ({"TileWidth": 1 << 30}, "corrupt"),
    ],
)
def test_open_slide_rejects_implausible_sizes(path, tags, reason):
    assert reason in get_rejection_reason(overwrite_tags(path, **tags))


@pytest.mark.parametrize("data", [b"", b"<html>Not found</html>", b"II*\0"])
@pytest.mark.parametrize("suffix", ["tiff", "svs", "ndpi", "dcm", "png", "czi", "jp2", "mrxs"])
def test_open_slide_rejects_other_content(tmp_path, suffix, data):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(data)
    assert "corrupt" in get_rejection_reason(path)


def test_open_slide_rejects_missing_file_and_directory(tmp_path):
    assert "No such file" in get_rejection_reason(tmp_path / "a.tiff")
    assert get_rejection_reason(tmp_path) == "not a file"


@pytest.mark.parametrize("tile", [(64, 64), None])
def test_read_image_rejects_segment_that_decompresses_short(tmp_path, tile):
    path = write_tiff(tmp_path / "a.tiff", PIXELS, compression="zlib", tile=tile, rowsperstrip=50)
    with tifffile.TiffFile(path) as tiff:
        second_offset = tiff.pages[0].dataoffsets[1]
    overwrite_bytes(path, second_offset, zlib.compress(bytes(3000)))
    assert "corrupt" in get_rejection_reason(path)


def test_read_image_rejects_corrupt_dicom_frame(tmp_path):
    path = format_files.write_dicom(tmp_path / "a.dcm", PIXELS, syntax=uid.JPEGBaseline8Bit)
    level_path = tmp_path / "a-0.dcm"
    overwrite_bytes(level_path, level_path.stat().st_size // 2, bytes(2000))
    assert "corrupt" in get_rejection_reason(path)


@pytest.mark.parametrize(
    ("part", "reason"), [("0/1.0.1", "the chunk at x=256, y=0"), ("1/.zarray", "level 1")]
)
def test_read_image_rejects_incomplete_zarr_copy(tmp_path, part, reason):
    path = format_files.write_ome_zarr(tmp_path / "a.zarr", [render_core()], axes="cyx")
    (path / part).unlink()
    assert reason in get_rejection_reason(path)


@pytest.mark.parametrize("name", ["zlib.tiff"])
def test_read_image_names_type_of_error_without_message(path, monkeypatch):
    def raise_without_message(*_):
        raise RuntimeError

    monkeypatch.setattr(tiff_segments.SegmentGrid, "decode_group", raise_without_message)
    with pytest.raises(SlideError) as raised:
        read_level0(path)
    assert raised.value.reason == "corrupt: RuntimeError"
    assert raised.value.kind == FailureKind.UNREADABLE


@pytest.mark.parametrize("name", ["zlib.tiff"])
@pytest.mark.parametrize("error_type", [TypeError, AttributeError, NameError, KeyError])
def test_read_image_propagates_programming_error(path, monkeypatch, error_type):
    def raise_error(*_):
        raise error_type

    monkeypatch.setattr(tiff_segments.SegmentGrid, "decode_group", raise_error)
    with pytest.raises(error_type):
        read_level0(path)
