"""The same tissue gets the same tiles and the same score, however it is delivered."""

import numpy as np
import pytest

from panda_kit import Grader
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP
from panda_kit.tiling import DarkestSelectorSpec, TilingSpec, TissueSelectorSpec, tile_slide
from testing.slide_files import read_level0, write_tiff, zoom_image
from testing.slide_variants import (
    JPEG_OPTIONS,
    LOSSLESS_VARIANTS,
    MARGIN_VARIANTS,
    VARIANTS,
    read_level1_pixels,
    write_variant,
)

SELECTORS = {"tissue": TissueSelectorSpec(), "darkest": DarkestSelectorSpec(count=36)}
TILINGS = {
    name: TilingSpec(
        microns_per_pixel=PANDA_LEVEL1_MPP, tile_size=128, select=selector, shifts=(0, 0.5)
    )
    for name, selector in SELECTORS.items()
}
MAX_SCORE_CHANGE = 0.25


@pytest.fixture(scope="module", params=[0, 1])
def original(request, real_slides):
    return real_slides[request.param]


@pytest.fixture(scope="module")
def variants(original, tmp_path_factory):
    pixels = read_level1_pixels(original, None)
    return {
        name: write_variant(name, pixels, tmp_path_factory.mktemp("variant")) for name in VARIANTS
    }


@pytest.fixture(scope="module")
def starter():
    return Grader(runtime="torch")


def compute_score_changes(grader, original, files):
    score = grader.grade(original).score
    return {name: abs(grader.grade(*file).score - score) for name, file in files.items()}


def test_tile_slide_gives_same_tiles_for_same_pixels(original, variants):
    expected = tile_slide(original, TILINGS)
    for name, (path, mpp) in variants.items():
        actual = tile_slide(path, TILINGS, mpp)
        assert actual.tissue_mm2 == pytest.approx(expected.tissue_mm2, rel=0.03), name
        unchanged_tilings = list(TILINGS) if name in LOSSLESS_VARIANTS else []
        if name in MARGIN_VARIANTS:  # margins move the darkest tiles' grid, which is centred
            unchanged_tilings = ["tissue"]
        for tiling in unchanged_tilings:
            grids = zip(actual.tiles[tiling], expected.tiles[tiling], strict=True)
            for actual_tiles, expected_tiles in grids:
                assert np.array_equal(actual_tiles.pixels, expected_tiles.pixels), name


def test_starter_score_is_stable_across_variants(starter, original, variants):
    changes = compute_score_changes(starter, original, variants)
    exact_names = LOSSLESS_VARIANTS | MARGIN_VARIANTS
    assert {name: changes[name] for name in exact_names if changes[name]} == {}
    assert {name: change for name, change in changes.items() if change > MAX_SCORE_CHANGE} == {}


def test_starter_score_is_stable_across_level0_rescans(starter, original, tmp_path):
    pixels = read_level0(original)
    mpp = PANDA_LEVEL1_MPP / 4
    finer_pixels = zoom_image(pixels, mpp / 0.35)
    files = {
        "flat": (write_tiff(tmp_path / "a.tiff", pixels, mpp),),
        "halves": (write_tiff(tmp_path / "b.tiff", pixels, mpp, (1, 2, 4, 8), **JPEG_OPTIONS),),
        "finer": (write_tiff(tmp_path / "c.tiff", finer_pixels, 0.35, **JPEG_OPTIONS),),
    }
    changes = compute_score_changes(starter, original, files)
    assert max(changes.values()) <= MAX_SCORE_CHANGE, changes


def test_winner_bundle_score_is_stable_across_variants(winner_bundle, original, variants):
    names = "16 bits", "black frame", "green pen", "pink background"
    files = {name: variants[name] for name in names}
    changes = compute_score_changes(Grader(winner_bundle, runtime="torch"), original, files)
    assert changes["16 bits"] == changes["black frame"] == 0
    assert max(changes.values()) <= MAX_SCORE_CHANGE, changes
