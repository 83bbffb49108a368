"""The pixel size that a file states, the user's value, and the choice of a level."""

import numpy as np
import pytest
from PIL import Image

from panda_kit.errors import FailureKind, SlideError
from panda_kit.slides import open_slide
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP
from testing import format_files
from testing.slide_files import (
    APERIO_HEADER,
    compute_mean_difference,
    get_rejection_reason,
    render_core,
    repeat_pixels,
    to_array,
    write_ome,
    write_tiff,
    zoom_image,
)

PIXELS = render_core()[200:264, 400:464]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "slide.tiff"


def make_tags(x_resolution, unit, y_resolution=None):
    return {"resolution": (x_resolution, y_resolution or x_resolution), "resolutionunit": unit}


@pytest.mark.parametrize(
    "options",
    [
        make_tags(101_600, "inch"),
        make_tags(40_000, "centimeter"),
        make_tags(4_000, "millimeter"),
        {
            "description": f"{APERIO_HEADER}64x64|AppMag = 40|MPP = 0.2500|Left = 1",
            **make_tags(72, "inch"),
        },
        {"description": f"{APERIO_HEADER}64x64|MPP = 0,25"},
        {"description": f"{APERIO_HEADER}64x64|Title = ".encode() + b"\x8f\x99|MPP = 0.25"},
        {"description": "ImageJ=1.54\nunit=micron\n", **make_tags(4, "none")},
    ],
)
def test_open_slide_reads_pixel_size_from_tags(path, options):
    assert open_slide(write_tiff(path, PIXELS, None, **options)).microns_per_pixel == 0.25


@pytest.mark.parametrize(
    ("size", "unit"),
    [(0.25, "µm"), (250, "nm"), (2.5e-4, "mm"), (2.5e-5, "cm"), (2.5e-7, "m"), (2500, "Å")],
)
def test_open_slide_converts_ome_units(path, size, unit):
    slide = open_slide(write_ome(path, PIXELS, size, unit))
    assert slide.microns_per_pixel == pytest.approx(0.25)
    assert slide.pixel_size.origin == "the OME XML"


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(make_tags(dpi, "inch") for dpi in (1, 25.4, 72, 96, 150, 300, 600, 1200)),
        make_tags(20_000, "none"),
        make_tags(2e6, "centimeter"),
        make_tags(20_000, "centimeter", y_resolution=1_000),
        {"description": f"{APERIO_HEADER}64x64|AppMag = 20"},
        {"description": f"{APERIO_HEADER}64x64|MPP = 0"},
    ],
)
def test_open_slide_never_guesses_missing_or_implausible_pixel_size(path, options):
    write_tiff(path, PIXELS, None, **options)
    assert "--mpp" in get_rejection_reason(path)
    assert open_slide(path, 0.5).microns_per_pixel == 0.5


def test_open_slide_ignores_ome_unit_without_length(path):
    assert "--mpp" in get_rejection_reason(write_ome(path, PIXELS, 1, "pixel"))


def test_open_slide_ignores_zarr_scale_without_unit(tmp_path):
    path = format_files.write_ome_zarr(tmp_path / "a.zarr", [PIXELS], mpp=1)
    attributes = path / ".zattrs"
    attributes.write_text(attributes.read_text().replace('"micrometer"', "null"))
    assert "--mpp" in get_rejection_reason(path)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_open_slide_ignores_printer_dpi(tmp_path, name):
    Image.fromarray(PIXELS).save(tmp_path / name, dpi=(300, 300))
    assert "--mpp" in get_rejection_reason(tmp_path / name)


def test_check_policy_accepts_rounding_and_rejects_contradiction(path):
    write_tiff(path, PIXELS, 0.486)
    assert open_slide(path, 0.5).microns_per_pixel == pytest.approx(0.486, rel=1e-5)
    with pytest.raises(SlideError, match=r"0\.25 contradicts the 0\.486 .*--mpp-policy") as raised:
        open_slide(path, 0.25)
    assert raised.value.kind == FailureKind.PIXEL_SIZE


@pytest.mark.parametrize(
    ("policy", "stated_mpp", "requested_mpp", "expected_mpp"),
    [
        ("fallback", 0.5, 2, 0.5),
        ("fallback", None, 2, 2),
        ("override", 0.5, 2, 2),
        ("override", 0.5, 0.51, 0.51),
        ("override", None, 2, 2),
        ("override", 0.5, None, 0.5),
    ],
)
def test_mpp_policy_chooses_pixel_size(path, policy, stated_mpp, requested_mpp, expected_mpp):
    slide = open_slide(write_tiff(path, PIXELS, stated_mpp), requested_mpp, policy)
    assert slide.microns_per_pixel == expected_mpp


@pytest.mark.parametrize("requested_mpp", [0, -1, 1e-3, np.nan, np.inf])
def test_open_slide_rejects_impossible_mpp(path, requested_mpp):
    reason = get_rejection_reason(write_tiff(path, PIXELS, None), requested_mpp)
    assert "--mpp must be finite and at least 0.05" in reason


def test_select_level_rejects_coarse_slide(path):
    reason = get_rejection_reason(write_tiff(path, PIXELS, 2.5))
    assert "too coarse: it has 2.5 µm/px" in reason
    assert "--mpp-policy override" in reason


@pytest.mark.parametrize("downsamples", [(1,), (1, 2, 4, 8, 16), (1, 4, 16), (1, 32)])
def test_read_image_is_independent_of_pyramid(path, downsamples):
    pixels = render_core()[128:384, 256:512]
    write_tiff(path, repeat_pixels(pixels, 8), PANDA_LEVEL1_MPP / 8, downsamples)
    image = open_slide(path).read_image(PANDA_LEVEL1_MPP)
    assert image.microns_per_pixel == pytest.approx(PANDA_LEVEL1_MPP, rel=1e-5)
    assert np.array_equal(to_array(image), pixels)


def test_level_keeps_whole_downsample_despite_rounded_size(path):
    pixels = zoom_image(render_core(), 4)[:2047, :4093]
    slide = open_slide(write_tiff(path, pixels, PANDA_LEVEL1_MPP / 4, (1, 4), compression="zstd"))
    assert slide.width / slide.levels[1].width != 4
    assert slide.levels[1].downsample == 4
    assert slide.select_level(PANDA_LEVEL1_MPP) == (1, 1)


@pytest.mark.parametrize("zoom", [1.25, 1.5, 3])
def test_read_image_resamples_other_pixel_sizes(path, zoom):
    write_tiff(path, zoom_image(render_core(), zoom), PANDA_LEVEL1_MPP / zoom)
    image = open_slide(path).read_image(PANDA_LEVEL1_MPP)
    assert image.microns_per_pixel == PANDA_LEVEL1_MPP
    assert compute_mean_difference(to_array(image), render_core()) < 3
