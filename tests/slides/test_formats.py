"""Optional libraries, and the variants of a format that are rejected."""

import sys

import glymur
import numpy as np
import pytest
import zarr
from PIL import Image
from pydicom import uid

from panda_kit.errors import FailureKind, SlideError
from panda_kit.slides import list_formats, open_slide
from panda_kit.slides.backends import decoding, jpeg2000
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP
from testing import format_files, huge_files, scanner_files
from testing.slide_files import (
    compute_mean_difference,
    get_rejection_reason,
    read_level0,
    render_core,
    to_array,
)

PIXELS = render_core()[128:384, 384:640]
WRITERS_BY_LIBRARY = {
    "openslide": ("a.tiff", scanner_files.write_philips),
    "pylibCZIrw.czi": ("a.czi", lambda path, p: format_files.write_czi(path, {(0, 0): [p]})),
    "zarr": ("a.zarr", lambda path, p: format_files.write_ome_zarr(path, [p])),
    "glymur": ("a.jp2", format_files.write_jpeg2000),
    "wsidicom": (
        "a.dcm",
        lambda path, p: format_files.write_dicom(path, p, syntax=uid.JPEGLSLossless),
    ),
}


def test_list_formats_reports_all_available():
    assert all(support.is_available for support in list_formats())


@pytest.mark.parametrize("module_name", WRITERS_BY_LIBRARY)
def test_missing_library_gives_install_command(tmp_path, monkeypatch, module_name):
    name, write = WRITERS_BY_LIBRARY[module_name]
    path = write(tmp_path / name, PIXELS)
    monkeypatch.setitem(sys.modules, module_name, None)
    (missing,) = (support for support in list_formats() if not support.is_available)
    assert module_name.partition(".")[0] in missing.install_command
    with pytest.raises(SlideError) as raised:
        read_level0(path, PANDA_LEVEL1_MPP)
    assert raised.value.reason.endswith(missing.install_command)
    assert raised.value.kind == FailureKind.MISSING_LIBRARY


def test_dicom_is_read_with_openslide_without_wsidicom(tmp_path, monkeypatch):
    path = format_files.write_dicom(tmp_path / "a.dcm", PIXELS)
    monkeypatch.setitem(sys.modules, "wsidicom", None)
    assert np.array_equal(read_level0(path), PIXELS)


def test_dicom_with_16_bit_colour_gives_remedy(tmp_path):
    path = format_files.write_dicom(tmp_path / "a.dcm", PIXELS * np.uint16(16))
    assert "bioformats2raw" in get_rejection_reason(path)


def test_small_jpeg2000_is_read_without_openjpeg(tmp_path, monkeypatch):
    path = format_files.write_jpeg2000(tmp_path / "a.jp2", PIXELS)
    monkeypatch.setattr(glymur.version, "openjpeg_version", "0.0.0")
    assert np.array_equal(read_level0(path, PANDA_LEVEL1_MPP), PIXELS)
    monkeypatch.setattr(jpeg2000, "MAX_PIXELS_WITHOUT_OPENJPEG", 1000)
    assert "apt install libopenjp2-7" in get_rejection_reason(path, PANDA_LEVEL1_MPP)


def test_greyscale_files_are_rejected(tmp_path):
    grey = PIXELS[..., 1:2]
    paths = [
        format_files.write_czi(tmp_path / "a.czi", {(0, 0): [grey]}),
        format_files.write_jpeg2000(tmp_path / "a.jp2", grey),
        format_files.write_ome_zarr(tmp_path / "a.zarr", [np.dstack([grey] * 4)]),
    ]
    for path in paths:
        assert get_rejection_reason(path, PANDA_LEVEL1_MPP).startswith("not RGB")


def test_zarr_without_ome_metadata_is_rejected(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=PIXELS)
    with pytest.raises(SlideError, match="no multiscales metadata"):
        open_slide(tmp_path / "a.zarr")


@pytest.mark.parametrize("factor", [2, 3])
def test_czi_pyramid_layer_is_read_instead_of_level0(tmp_path, factor):
    layer = render_core()[:300, 400:700]
    level0 = np.zeros((300 * factor, 300 * factor, 3), np.uint8)
    subblocks = [(-900, 60, 1, level0), (-900, 60, factor, layer)]
    slide = open_slide(huge_files.write_czi_pyramid(tmp_path / "a.czi", subblocks, 2 / factor))
    assert [level.downsample for level in slide.levels] == [1, factor]
    assert compute_mean_difference(to_array(slide.read_image(2)), layer) == 0


def test_incomplete_czi_pyramid_layer_is_ignored(tmp_path):
    subblocks = [(0, 0, 1, PIXELS), (4096, 0, 1, PIXELS), (0, 0, 2, PIXELS[::2, ::2])]
    slide = open_slide(huge_files.write_czi_pyramid(tmp_path / "a.czi", subblocks, 1))
    assert len(slide.levels) == 1


def test_sparse_dicom_frames_are_read_at_their_positions(tmp_path):
    pixels = np.pad(render_core(), [(300, 41), (600, 7), (0, 0)], constant_values=255)
    path = format_files.write_sparse_dicom(tmp_path / "a.dcm", pixels)
    assert np.array_equal(read_level0(path), pixels)


def test_jpeg2000_regions_have_no_seams_at_odd_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "REGION_SIZE", 32)
    path = format_files.write_jpeg2000(tmp_path / "a.jp2", PIXELS[:131, :203])
    slide = open_slide(path, 1)
    for level in 0, 2:
        expected = glymur.Jp2kr(path)[:: 2**level, :: 2**level][: 131 >> level, : 203 >> level]
        assert np.array_equal(to_array(slide.read_level(level)), expected)


def test_jpeg_with_invalid_exif_is_read(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", exif=b"Exif\0\0not a TIFF header", quality=95)
    assert compute_mean_difference(read_level0(tmp_path / "a.jpg", 2), PIXELS) < 5
