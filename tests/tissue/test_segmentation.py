"""Tissue segmentation, tested on a real biopsy wherever its colours matter."""

import cv2
import numpy as np
import pytest
import skimage.data

from panda_kit.errors import NoTissueError, SlideError
from panda_kit.slides import open_slide
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP
from panda_kit.tiling import DarkestSelectorSpec, TilingSpec, tile_slide
from panda_kit.tissue.segmentation import segment_tissue
from testing.slide_files import write_tiff
from testing.slide_variants import (
    BACKGROUND_TINTS,
    JPEG_OPTIONS,
    PEN_COLOURS,
    apply_ink,
    pad_image,
    read_level1_pixels,
    tint_image,
)

WINNER_TILING = TilingSpec(
    microns_per_pixel=PANDA_LEVEL1_MPP, tile_size=256, select=DarkestSelectorSpec(count=36)
)
# How much red, green and blue each stain absorbs (Ruifrok and Johnston, 2001).
HAEMATOXYLIN = (0.65, 0.70, 0.29)
EOSIN = (0.07, 0.99, 0.11)
DAB = (0.27, 0.57, 0.78)
INKS = [
    *PEN_COLOURS.values(),
    (0, 0, 0),
    (0, 0, 255),
    (70, 50, 170),
    (120, 150, 220),
    (220, 40, 90),
]
# Model-labelled points, as fractions of the width and height: on tissue, and off it.
THUMBNAILS = {
    "black-red-green-pen": ([(0.42, 0.35), (0.78, 0.5)], [(0.53, 0.67), (0.1, 0.85), (0.98, 0.55)]),
    "green-pen-loop": ([(0.5, 0.38)], [(0.13, 0.3), (0.5, 0.01), (0.19, 0.55), (0.9, 0.8)]),
    "red-pen-streaks": ([(0.5, 0.5)], [(0.1, 0.7), (0.135, 0.4), (0.95, 0.1)]),
    "blue-pen-beside-tissue": ([(0.5, 0.45)], [(0.92, 0.49), (0.89, 0.8)]),
    "green-pen-over-tissue": ([(0.15, 0.3), (0.8, 0.5)], [(0.5, 0.15), (0.3, 0.75)]),
    "black-pen-no-tissue": ([], [(0.5, 0.5), (0.1, 0.1)]),
    "coverslip-edge": ([(0.45, 0.45)], [(0.095, 0.25), (0.85, 0.1)]),
    "faint-tissue": ([(0.27, 0.52), (0.45, 0.55)], [(0.1, 0.1)]),
}


@pytest.fixture(scope="module")
def biopsy(real_slides):
    return read_level1_pixels(real_slides[0], None)


@pytest.fixture(scope="module")
def tile_pixels(tmp_path_factory):
    path = tmp_path_factory.mktemp("tissue") / "slide.tiff"

    def write_and_tile(pixels, **options):
        return tile_slide(
            write_tiff(path, pixels, **options), {"t": WINNER_TILING}, with_cores=False
        )

    return write_and_tile


@pytest.fixture(scope="module")
def clean_slide(tile_pixels, biopsy):
    return tile_pixels(biopsy)


def sum_darkness(slide):
    return (255 - slide.tiles["t"][0].pixels).sum(dtype=float)


def assert_only_tissue(result, clean_slide):
    """Neither the area nor the winner's darkest tiles have gained or lost anything."""
    assert result.tissue_mm2 == pytest.approx(clean_slide.tissue_mm2, rel=0.03)
    assert sum_darkness(result) == pytest.approx(sum_darkness(clean_slide), rel=0.05)


def restain_image(pixels, nuclei, stroma):
    density = -np.log((pixels + 1.0) / 256)
    amounts = np.maximum(density @ np.linalg.inv([HAEMATOXYLIN, EOSIN, DAB]), 0)[..., :2]
    return (255 * np.exp(-amounts @ [nuclei, stroma])).astype(np.uint8)


def fade_image(pixels, strength):
    return 255 - cv2.convertScaleAbs(255 - pixels, alpha=strength)


@pytest.mark.parametrize("colour", INKS)
def test_segmentation_removes_pen_beside_tissue(tile_pixels, biopsy, clean_slide, colour):
    pixels = cv2.line(pad_image(biopsy, 255), (900, 50), (850, 2200), colour, 80)
    result = tile_pixels(pixels, **JPEG_OPTIONS)
    assert_only_tissue(result, clean_slide)
    assert result.quality.flags == ()


@pytest.mark.parametrize("colour", PEN_COLOURS.values())
def test_segmentation_removes_only_tissue_under_pen(tile_pixels, biopsy, clean_slide, colour):
    ink_mask = cv2.line(np.zeros(biopsy.shape[:2], np.uint8), (0, 1300), (512, 1350), 255, 100)
    result = tile_pixels(apply_ink(biopsy, ink_mask, colour))
    assert 0.8 < result.tissue_mm2 / clean_slide.tissue_mm2 < 0.95
    assert 0.8 < sum_darkness(result) / sum_darkness(clean_slide) < 0.95


@pytest.mark.parametrize("colour", [*BACKGROUND_TINTS.values(), (180, 180, 180), (250, 240, 200)])
def test_segmentation_removes_tinted_background(tile_pixels, biopsy, clean_slide, colour):
    assert_only_tissue(
        tile_pixels(pad_image(tint_image(biopsy, colour, noise=3), 255)), clean_slide
    )


@pytest.mark.parametrize(
    "colour", [BACKGROUND_TINTS["pink"], (200, 200, 200), (0, 0, 0), (12, 10, 14)]
)
def test_segmentation_removes_padding_of_any_shape(tile_pixels, biopsy, clean_slide, colour):
    pixels = pad_image(biopsy, 255)
    pixels[:250, :700] = pixels[:, 750:] = colour
    assert_only_tissue(tile_pixels(pixels, **JPEG_OPTIONS), clean_slide)


@pytest.mark.parametrize("background", [(255, 255, 255), *BACKGROUND_TINTS.values()])
def test_segmentation_keeps_faint_stain(tile_pixels, biopsy, clean_slide, background):
    result = tile_pixels(tint_image(fade_image(biopsy, 0.3), background))
    assert result.tissue_mm2 == pytest.approx(clean_slide.tissue_mm2, rel=0.15)


@pytest.mark.parametrize(
    "stains", [[(1.1, 1.2, 0.5), (0, 0.6, 0.1)], [HAEMATOXYLIN, (0.1, 1, 0.6)]]
)
def test_segmentation_keeps_bluer_or_redder_stain(tile_pixels, biopsy, clean_slide, stains):
    assert tile_pixels(restain_image(biopsy, *stains)).tissue_mm2 == pytest.approx(
        clean_slide.tissue_mm2, rel=0.05
    )


@pytest.mark.parametrize("pen", [None, *PEN_COLOURS.values()])
@pytest.mark.parametrize("background", [(255, 255, 255), (240, 240, 240), BACKGROUND_TINTS["pink"]])
def test_tile_slide_finds_no_tissue_on_blank_slide(tile_pixels, background, pen):
    pixels = np.full((700, 900, 3), 255, np.uint8)
    if pen:
        cv2.circle(pixels, (450, 350), 200, pen, 90)
    with pytest.raises(NoTissueError):
        tile_pixels(tint_image(pixels, background, noise=5), **JPEG_OPTIONS)


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (lambda rgb: restain_image(rgb, HAEMATOXYLIN, DAB), "not H&E"),
        (lambda rgb: restain_image(rgb, (0.1, 0.9, 0.7), (0.9, 0.5, 0.1)), "another stain"),
        (lambda rgb: skimage.data.immunohistochemistry(), "immunohistochemistry"),
        (lambda rgb: rgb[..., [1, 1, 1]], "a greyscale image"),
        (lambda rgb: (255 - rgb[..., [1, 0, 1]]) * np.uint8([1, 0, 1]), "fluorescence"),
        (lambda rgb: (rgb < 200) * np.uint8([3, 0, 0]), "label mask"),
    ],
)
def test_tile_slide_rejects_other_stains(tile_pixels, biopsy, transform, reason):
    with pytest.raises(SlideError, match=reason):
        tile_pixels(transform(biopsy))


def test_tile_slide_rejects_panda_label_masks(shared):
    for path in sorted((shared / "data/panda/train_label_masks").iterdir())[:3]:
        with pytest.raises(SlideError, match="label mask"):
            tile_slide(path, {"t": WINNER_TILING})


def segment_thumbnail(shared, name):
    slide = open_slide(shared / f"formats/thumbnails/{name}.png", 16)
    return slide, segment_tissue(slide.read_level(0))


@pytest.mark.parametrize("name", THUMBNAILS)
def test_segmentation_matches_labelled_points_on_real_thumbnails(shared, name):
    slide, tissue = segment_thumbnail(shared, name)
    tissue_fractions, other_fractions = (
        [
            tissue.compute_tissue_fraction(int(x * slide.width) - 2, int(y * slide.height) - 2, 5)
            for x, y in points
        ]
        for points in THUMBNAILS[name]
    )
    assert not tissue.non_he_reason
    assert min(tissue_fractions) > 0.7 if tissue_fractions else tissue.area_mm2 == 0
    assert not any(other_fractions)


def test_segmentation_detects_real_immunostain(shared):
    assert (
        "immunohistochemistry" in segment_thumbnail(shared, "coverslip-edge-ihc")[1].non_he_reason
    )
