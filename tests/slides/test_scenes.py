"""Files with several scenes or focal planes, and images that are not stored upright."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from pydicom import uid

from panda_kit.slides import open_slide
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP as MPP
from panda_kit.slides.synthetic import SyntheticSlide
from testing import format_files, scanner_files
from testing.slide_files import (
    APERIO_HEADER,
    compute_mean_difference,
    get_rejection_reason,
    get_resolution_tags,
    read_level0,
    render_core,
    render_label,
    repeat_pixels,
    to_array,
    write_tiff,
    zoom_image,
)

FIRST = render_core()
SECOND = to_array(SyntheticSlide(5, 1, 1024, 512, 800).render_image())
SECOND_X = 1024 + round(1000 / MPP)
TILED = {"tile": (256, 256), "photometric": "rgb"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "slide.tiff"


def write_pages(path, images, is_ome=False):
    """Write (pixels, mpp) pairs as plain pages, or as the images of an OME-TIFF."""
    with tifffile.TiffWriter(path, ome=is_ome) as tiff:
        for pixels, mpp in images:
            if is_ome:
                sizes = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
                tiff.write(pixels, metadata=sizes, **TILED)
            else:
                tiff.write(pixels, metadata=None, **get_resolution_tags(mpp), **TILED)
    return path


def assert_side_by_side(pixels, first, second):
    assert pixels.shape[1] == SECOND_X + second.shape[1]
    assert np.array_equal(pixels[: len(first), : first.shape[1]], first)
    assert np.array_equal(pixels[: len(second), SECOND_X:], second)


@pytest.mark.parametrize("is_ome", [False, True])
@pytest.mark.parametrize(
    "second",
    [SECOND, SECOND[100:400, 200:900], SECOND[128:384, 256:768], SECOND[200:260, 400:500]],
    ids=["same size", "other shape", "a level's shape", "fragment"],
)
def test_open_slide_reads_every_scene(path, second, is_ome):
    write_pages(path, [(FIRST, MPP), (second, MPP)], is_ome)
    assert_side_by_side(read_level0(path), FIRST, second)


@pytest.mark.parametrize("second_mpp", [MPP * 1.0001, MPP / 2])
def test_open_slide_brings_scenes_to_one_pixel_size(path, second_mpp):
    second = SECOND[100:400, 200:900]
    stored = repeat_pixels(second, round(MPP / second_mpp))
    write_pages(path, [(FIRST, MPP), (stored, second_mpp)], is_ome=True)
    assert_side_by_side(read_level0(path), FIRST, second)


@pytest.mark.parametrize("is_ome", [False, True])
@pytest.mark.parametrize("first_mpp", [MPP, None])
def test_scene_without_pixel_size_needs_mpp(path, is_ome, first_mpp):
    second = SECOND[100:400, 200:900]
    write_pages(path, [(FIRST, first_mpp), (second, None)], is_ome)
    assert "of 2: give it with --mpp" in get_rejection_reason(path)
    assert_side_by_side(read_level0(path, MPP), FIRST, second)


@pytest.mark.parametrize("is_ome", [False, True])
@pytest.mark.parametrize(
    "other",
    [
        (render_label()[:150, :150], None),
        (render_label()[:200], 15),
        (zoom_image(render_label(), 3)[:700], 15),
        (zoom_image(FIRST, 1 / 3), MPP),
    ],
    ids=["label", "macro", "large macro", "thumbnail with a stale pixel size"],
)
def test_open_slide_ignores_unnamed_associated_image(path, other, is_ome):
    write_pages(path, [other, (FIRST, MPP)], is_ome)
    assert np.array_equal(read_level0(path), FIRST)


@pytest.mark.parametrize("is_ome", [False, True])
@pytest.mark.parametrize("level_mpps", [(None, None), (MPP, MPP), (2 * MPP, 4 * MPP)])
def test_open_slide_recognises_unflagged_levels(path, is_ome, level_mpps):
    levels = zoom_image(FIRST, 1 / 2), zoom_image(FIRST, 1 / 4)
    slide = open_slide(
        write_pages(path, [(FIRST, MPP), *zip(levels, level_mpps, strict=True)], is_ome)
    )
    assert [(level.width, level.downsample) for level in slide.levels] == [
        (1024, 1),
        (512, 2),
        (256, 4),
    ]


@pytest.mark.parametrize("second", [SECOND, SECOND[100:400, 200:900]])
def test_open_slide_reads_second_scene_of_aperio_file(path, second):
    description = f"{APERIO_HEADER}|MPP = {MPP}"
    write_tiff(path, FIRST, None, description=description)
    write_tiff(path, second, None, description=description, writer={"append": True})
    assert_side_by_side(read_level0(path), FIRST, second)


def test_open_slide_keeps_each_scene_with_its_levels(path):
    write_tiff(path, FIRST, downsamples=(1, 2))
    write_tiff(path, SECOND, downsamples=(1, 2), writer={"append": True})
    level1 = to_array(open_slide(path).read_level(1))
    assert np.array_equal(level1[:, :512], zoom_image(FIRST, 1 / 2))
    assert np.array_equal(level1[:, SECOND_X // 2 :], zoom_image(SECOND, 1 / 2))


def test_open_slide_reads_every_dicom_pyramid_of_series(tmp_path):
    series_uid = uid.generate_uid()
    second = SECOND[100:400, 200:900]
    path = format_files.write_dicom_instance(tmp_path / "a.dcm", [FIRST], series_uid, MPP)
    format_files.write_dicom_instance(tmp_path / "b.dcm", [second], series_uid, MPP, origin_mm=10)
    assert_side_by_side(read_level0(path), FIRST, second)


def test_overlapping_scene_boxes_keep_all_tissue(tmp_path):
    scenes = {(0, 0): [FIRST], (0, 450): [SECOND]}
    pixels = read_level0(format_files.write_czi(tmp_path / "a.czi", scenes))
    assert np.array_equal(pixels[450:512], np.minimum(FIRST[450:], SECOND[:62]))


def test_unscanned_area_is_white_and_not_stored(tmp_path):
    slide = open_slide(scanner_files.write_leica(tmp_path / "a.scn", FIRST, 10_000, 5_000))
    image = slide.read_image(MPP)
    assert slide.bounds_origin == (10_000, 5_000)
    assert np.array_equal(slide.viewer_transform @ [10_000, 5_000, 1], [0, 0])
    assert np.array_equal(image.crop(10_000, 5_000, 1024, 512), FIRST)
    assert len(image.blocks) <= 6


@pytest.mark.parametrize("sharp_index", range(3))
@pytest.mark.parametrize("sigma", [0.7, 8])
def test_open_slide_selects_sharpest_plane(path, sharp_index, sigma):
    planes = [(cv2.GaussianBlur(FIRST, (0, 0), sigma), MPP)] * 3
    planes[sharp_index] = FIRST, MPP
    assert np.array_equal(read_level0(write_pages(path, planes)), FIRST)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow_and_maps_back_to_stored_pixels(path, orientation):
    stored = FIRST[:500, 200:900]
    image = Image.fromarray(stored)
    image.getexif()[274] = orientation
    expected = np.asarray(ImageOps.exif_transpose(image))
    slide = open_slide(write_tiff(path, stored, extratags=[(274, "H", 1, orientation)]))
    assert np.array_equal(to_array(slide.read_level(0)), expected)
    assert np.array_equal(slide.read_region(200, 230, 60, 50, MPP), expected[230:280, 200:260])
    x, y = (slide.viewer_transform @ [240.5, 260.5, 1]).astype(int)
    assert np.array_equal(stored[y, x], expected[260, 240])


@pytest.mark.parametrize(("x_zoom", "y_zoom"), [(1.5, 1), (1, 1.1)])
def test_non_square_pixels_are_resampled(path, x_zoom, y_zoom):
    stored = cv2.resize(FIRST, None, fx=x_zoom, fy=y_zoom, interpolation=cv2.INTER_CUBIC)
    resolution = 1e4 * x_zoom / MPP, 1e4 * y_zoom / MPP
    write_tiff(path, stored, None, resolution=resolution, resolutionunit="centimeter")
    slide = open_slide(path)
    assert slide.microns_per_pixel == pytest.approx(MPP)
    assert compute_mean_difference(to_array(slide.read_level(0)), FIRST) < 3
    assert slide.viewer_transform @ [100, 100, 1] == pytest.approx([100 * x_zoom, 100 * y_zoom])
