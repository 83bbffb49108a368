"""Embedded ICC profiles are converted to sRGB in every format that can hold one."""

import io

import glymur
import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms

from panda_kit.slides import open_slide
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP
from testing import format_files, scanner_files
from testing.slide_files import (
    compute_mean_difference,
    get_rejection_reason,
    read_level0,
    render_core,
    to_array,
    write_ome,
    write_tiff,
    zoom_image,
)

PIXELS = render_core()[128:384, 384:640]
SRGB_PROFILE = imagecodecs.cms_profile("srgb")
WIDE_GAMUT_PROFILE = imagecodecs.cms_profile("adobergb")


def write_with_pillow(path, pixels, profile):
    Image.fromarray(pixels).save(path, icc_profile=profile, quality=100, subsampling=0)
    return path


def write_jp2(path, pixels, profile):
    """Replace the colour box of a JP2 file with one that holds the profile."""
    plain = glymur.Jp2k(format_files.write_jpeg2000(path.with_stem("plain"), pixels))
    data = plain.path.read_bytes()
    header_box = plain.box[2]
    old_box = header_box.box[1]
    new_box = (11 + len(profile)).to_bytes(4) + b"colr" + b"\2\0\0" + profile
    header_length = header_box.length - old_box.length + len(new_box)
    path.write_bytes(
        data[: header_box.offset]
        + header_length.to_bytes(4)
        + data[header_box.offset + 4 : old_box.offset]
        + new_box
        + data[old_box.offset + old_box.length :]
    )
    return path


WRITERS = {
    "a.tiff": lambda path, pixels, profile: write_tiff(path, pixels, iccprofile=profile),
    "a.ome.tiff": lambda path, pixels, profile: write_ome(path, pixels, iccprofile=profile),
    "a.svs": lambda path, pixels, profile: scanner_files.write_aperio(
        path, pixels, (1,), iccprofile=profile, compression=33005
    ),
    "a.dcm": lambda path, pixels, profile: format_files.write_dicom(
        path, pixels, icc_profile=profile
    ),
    "a.png": write_with_pillow,
    "a.jpg": write_with_pillow,
    "a.jp2": write_jp2,
}


@pytest.fixture(scope="module")
def wide_gamut_pixels():
    profiles = io.BytesIO(SRGB_PROFILE), io.BytesIO(WIDE_GAMUT_PROFILE)
    pixels = np.asarray(ImageCms.profileToProfile(Image.fromarray(PIXELS), *profiles))
    assert compute_mean_difference(pixels, PIXELS) > 4
    return pixels


@pytest.mark.parametrize("name", WRITERS)
def test_read_level_converts_profile_to_srgb(tmp_path, wide_gamut_pixels, name):
    path = WRITERS[name](tmp_path / name, wide_gamut_pixels, WIDE_GAMUT_PROFILE)
    assert compute_mean_difference(read_level0(path, PANDA_LEVEL1_MPP), PIXELS) < 1


def test_profile_of_level0_applies_to_reduced_levels(tmp_path, wide_gamut_pixels):
    path = tmp_path / "a.svs"
    scanner_files.write_aperio(path, wide_gamut_pixels, iccprofile=WIDE_GAMUT_PROFILE)
    level1 = to_array(open_slide(path).read_level(1))
    assert compute_mean_difference(level1, zoom_image(PIXELS, 1 / 4)) < 1


@pytest.mark.parametrize("profile", [SRGB_PROFILE, imagecodecs.cms_profile("gray", gamma=2.2)])
def test_srgb_or_greyscale_profile_leaves_pixels_unchanged(tmp_path, profile):
    path = write_tiff(tmp_path / "a.tiff", PIXELS, iccprofile=profile)
    assert np.array_equal(read_level0(path), PIXELS)


def test_read_level_rejects_invalid_profile(tmp_path):
    path = write_tiff(tmp_path / "a.tiff", PIXELS, iccprofile=WIDE_GAMUT_PROFILE[:100])
    assert "ICC profile is invalid" in get_rejection_reason(path)
