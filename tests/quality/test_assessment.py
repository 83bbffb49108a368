"""Quality control, tested on a real biopsy, since its thresholds describe real tissue."""

import pickle
from functools import partial

import cv2
import numpy as np
import pytest

from panda_kit.errors import FailureKind, SlideError
from panda_kit.quality import Quality, QualityFlag
from panda_kit.slides import open_array
from panda_kit.tiling import DarkestSelectorSpec, TilingSpec, TissueSelectorSpec, tile_slide
from testing import degradations
from testing.degradations import MICRONS_PER_PIXEL, blend_by_area
from testing.slide_files import render_core, repeat_pixels
from testing.slide_variants import PEN_COLOURS, add_pen_marks, read_level1_pixels, tint_image

DARKEST = DarkestSelectorSpec(count=16)
TILING = TilingSpec(microns_per_pixel=MICRONS_PER_PIXEL, tile_size=128, select=DARKEST)
defocus = partial(degradations.apply_defocus, sigma_microns=8)


@pytest.fixture(scope="module")
def biopsy(real_slides):
    return read_level1_pixels(real_slides[0], None)


def tile_pixels(pixels, spec=TILING, microns_per_pixel=MICRONS_PER_PIXEL, **options):
    slide = open_array(pixels, microns_per_pixel)
    return tile_slide(slide, {"main": spec}, with_cores=False, **options)


def apply_noisy_defocus(pixels):
    return degradations.add_noise(degradations.apply_defocus(pixels, 4), 4)


@pytest.mark.parametrize(
    ("degrade", "arguments", "expected_flag"),
    [
        (degradations.apply_defocus, [2], "blur"),
        (degradations.apply_defocus, [4], "blur"),
        (degradations.apply_defocus, [8], "blur"),
        (apply_noisy_defocus, [], "blur"),
        (degradations.apply_motion_blur, [10, 0], "blur"),
        (degradations.apply_motion_blur, [16, 56], "blur"),
        (degradations.apply_motion_blur, [60, 100], "blur"),
        (degradations.scale_density, [0.35], "faded_stain"),
        (degradations.scale_density, [0.15], "faded_stain"),
        (degradations.compress_jpeg, [30], "compression"),
        (degradations.compress_jpeg, [10], "compression"),
        (degradations.add_noise, [15], "noise"),
        (degradations.misstate_pixel_size, [0.25], "pixel_size"),
        (degradations.misstate_pixel_size, [4], "blur"),
        (degradations.swap_red_and_blue, [], "abnormal_colour"),
        (degradations.decode_as_ycbcr, [], "abnormal_colour"),
    ],
)
def test_quality_withholds_degraded_biopsy(biopsy, degrade, arguments, expected_flag):
    quality = tile_pixels(degrade(biopsy[900:], *arguments)).quality
    assert quality.flags[0] == expected_flag
    assert quality.flags[0].remedy in quality.get_rejection_reason(isup_grade=4)


@pytest.mark.parametrize(
    "render",
    [
        partial(degradations.render_purple_noise, 0.3, 3),
        partial(degradations.render_purple_noise, 0.8, 1),
        partial(degradations.render_purple_noise, 3, 1),
        degradations.render_blood,
        partial(degradations.render_blood, (255, 255, 255), (200, 40, 80)),
        degradations.render_pen_stroke,
    ],
)
def test_quality_withholds_content_that_is_not_histology(render):
    assert not tile_pixels(render()).quality.is_gradable


@pytest.mark.parametrize(
    "transform",
    [
        partial(degradations.apply_defocus, sigma_microns=1),
        partial(degradations.scale_density, factor=0.7),
        partial(degradations.scale_density, factor=1.5),
        partial(degradations.compress_jpeg, quality=70),
        partial(degradations.add_noise, sigma_levels=4),
        partial(degradations.rotate_hue, degrees=-30),
        partial(tint_image, colour=(244, 226, 236)),
        partial(add_pen_marks, colour=PEN_COLOURS["green"]),
    ],
)
def test_quality_accepts_ordinary_variation(biopsy, transform):
    quality = tile_pixels(transform(biopsy)).quality
    assert (quality.usable_tissue_fraction, quality.flags) == (1, ())


def test_quality_accepts_every_real_region(shared):
    for path in sorted((shared / "data/regions").glob("*/*")):
        microns_per_pixel = 0.48 if path.parent.name == "peso" else 1.0
        slide = tile_slide(path, {"main": TILING}, microns_per_pixel, with_cores=False)
        assert slide.quality.flags == (), path


def test_quality_ignores_pink_background_of_small_image(biopsy):
    pixels = np.pad(biopsy[1300:1390, 150:240], [(0, 60), (0, 60), (0, 0)], constant_values=255)
    assert tile_pixels(tint_image(pixels, (236, 226, 234))).quality.flags == ()


@pytest.mark.parametrize(
    ("degrade", "expected_flag"),
    [
        (defocus, "blur"),
        (partial(degradations.scale_density, factor=0.08), "faded_stain"),  # too pale to segment
        (partial(degradations.rotate_hue, degrees=150), "abnormal_colour"),  # segmented as ink
    ],
)
def test_quality_keeps_cancer_and_withholds_benign_in_partly_degraded_biopsy(
    biopsy, degrade, expected_flag
):
    quality = tile_pixels(blend_by_area(biopsy, degrade(biopsy), 0.4)).quality
    assert quality.flags == (expected_flag,)
    assert quality.usable_tissue_fraction == pytest.approx(0.6, abs=0.13)
    assert quality.get_rejection_reason(isup_grade=1) is None
    assert "a benign result needs 90%" in quality.get_rejection_reason(isup_grade=0)


@pytest.mark.parametrize("select", [DARKEST, TissueSelectorSpec()])
@pytest.mark.parametrize(
    ("zoom", "tiling_mpp"), [(1, MICRONS_PER_PIXEL), (1, 4 * MICRONS_PER_PIXEL), (2, 0.97)]
)
def test_tile_slide_erases_unusable_region_at_any_pixel_size(biopsy, select, zoom, tiling_mpp):
    pixels = biopsy.copy()
    pixels[:800] = defocus(biopsy)[:800]
    pixels = repeat_pixels(pixels, zoom)
    spec = TilingSpec(microns_per_pixel=tiling_mpp, tile_size=32, select=select)
    slide = tile_pixels(pixels, spec, MICRONS_PER_PIXEL / zoom, with_attribution=True)

    [tiles] = slide.tiles["main"]
    bottoms = tiles.boxes[tiles.is_real, 1] + tiles.boxes[tiles.is_real, 3]
    assert bottoms.min() > 780 * zoom
    thumbnail = slide.report_thumbnail
    rows = thumbnail.top + thumbnail.mask_pixel_size * np.arange(len(thumbnail.tissue_mask))
    is_unusable = thumbnail.unusable_mask
    assert is_unusable[rows < 750 * zoom][thumbnail.tissue_mask[rows < 750 * zoom]].all()
    assert not is_unusable[rows > 950 * zoom].any()


def test_tile_slide_keeps_tiles_and_reports_flags_without_quality_control(biopsy):
    pixels = blend_by_area(biopsy, defocus(biopsy), 0.4)
    spec = TILING.model_copy(update={"select": DarkestSelectorSpec(count=80)})
    checked = tile_pixels(pixels, spec)
    unchecked = tile_pixels(pixels, spec, quality_control=False)
    assert unchecked.quality.flags == checked.quality.flags == ("blur",)
    assert unchecked.tissue_mm2 == checked.tissue_mm2
    total = (255 - pixels).sum()
    assert (255 - unchecked.tiles["main"][0].pixels).sum() == total
    assert (255 - checked.tiles["main"][0].pixels).sum() < 0.7 * total


def test_tile_slide_flags_other_stain_if_not_required_to_be_he(biopsy):
    pixels = blend_by_area(biopsy, degradations.rotate_hue(biopsy, 30), 0.7)
    with pytest.raises(SlideError) as error:
        tile_pixels(pixels)
    assert error.value.kind == FailureKind.NOT_H_AND_E
    slide = tile_pixels(pixels, quality_control=False, require_he=False)
    assert slide.tiles["main"][0].is_real.any()
    assert (slide.quality.flags, slide.quality.is_gradable) == (("abnormal_colour",), False)


def test_quality_is_not_assessed_on_coarser_slide():
    spec = TILING.model_copy(update={"microns_per_pixel": 8})
    pixels = cv2.GaussianBlur(render_core(), (0, 0), 3)
    assert tile_pixels(pixels, spec, microns_per_pixel=8).quality.flags == ()


@pytest.mark.parametrize(
    ("fraction", "isup_grade", "expected"),
    [
        (0.9, 0, None),
        (0.899, 0, "89% of the tissue is usable, and a benign result needs 90%"),
        (0.3, 5, None),
        (0.3, None, None),
        (0.25, 5, "25% of the tissue is usable, and a grade needs 30%"),
        (0.25, None, "a grade needs 30%"),
    ],
)
def test_get_rejection_reason_applies_limits(fraction, isup_grade, expected):
    quality = pickle.loads(pickle.dumps(Quality(fraction, (QualityFlag.BLUR,))))
    reason = quality.get_rejection_reason(isup_grade)
    assert reason is None if expected is None else expected in reason


def test_quality_flags_have_distinct_descriptions_and_remedies():
    assert len({flag.description for flag in QualityFlag}) == len(QualityFlag)
    assert len({flag.remedy for flag in QualityFlag}) == len(QualityFlag)
