import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from panda_kit.errors import SlideError
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP
from panda_kit.tiling import (
    DarkestSelectorSpec,
    TilingSpec,
    TissueSelectorSpec,
    arrange_tiles,
    extraction,
    tile_slide,
)
from testing import winner_reference
from testing.slide_files import (
    compute_mean_difference,
    render_core,
    repeat_pixels,
    write_tiff,
    zoom_image,
)
from testing.slide_variants import find_real_biopsies, pad_image, read_level1_pixels

MARGINS = st.tuples(*[st.integers(0, 300)] * 2)


def make_spec(size, select, mpp=PANDA_LEVEL1_MPP):
    return TilingSpec(microns_per_pixel=mpp, tile_size=size, select=select, shifts=(0, 0.5))


def extract_grids(slide_path, spec, mpp=None):
    return tile_slide(slide_path, {"t": spec}, mpp, with_cores=False).tiles["t"]


@pytest.fixture(scope="module")
def slide_path(tmp_path_factory):
    return tmp_path_factory.mktemp("tiler") / "slide.tiff"


@pytest.mark.parametrize("index", range(6))
def test_tile_slide_keeps_winners_tiles_on_clean_biopsy(shared, index):
    slide_path, mpp = list(find_real_biopsies(shared / "data").values())[index]
    pixels = (
        read_level1_pixels(slide_path, mpp) if mpp else winner_reference.read_level1(slide_path)
    )
    tilings = {
        size: make_spec(size, DarkestSelectorSpec(count=count))
        for size, count in [(256, 36), (192, 64)]
    }
    for size, grids in tile_slide(slide_path, tilings, mpp).tiles.items():
        for is_shifted, tiles in enumerate(grids):
            assert np.array_equal(
                tiles.pixels, winner_reference.extract_tiles(pixels, size, len(tiles), is_shifted)
            )


@given(MARGINS, st.integers(400, 1024), st.integers(8, 128), st.integers(1, 40))
def test_darkest_selector_matches_winner_at_any_size(slide_path, margin, width, half_size, count):
    pixels = pad_image(render_core()[:, :width], 255, *margin)
    grids = extract_grids(
        write_tiff(slide_path, pixels), make_spec(2 * half_size, DarkestSelectorSpec(count=count))
    )
    for is_shifted, tiles in enumerate(grids):
        assert np.array_equal(
            tiles.pixels, winner_reference.extract_tiles(pixels, 2 * half_size, count, is_shifted)
        )


@given(MARGINS, st.integers(32, 200), st.sampled_from([0, 255]))
def test_margins_shift_boxes_without_changing_tiles(slide_path, margin, size, colour):
    spec = make_spec(size, TissueSelectorSpec())
    expected = extract_grids(write_tiff(slide_path, render_core()), spec)
    grids = extract_grids(write_tiff(slide_path, pad_image(render_core(), colour, *margin)), spec)
    for tiles, expected_tiles in zip(grids, expected, strict=True):
        assert np.array_equal(tiles.pixels, expected_tiles.pixels)
        assert np.array_equal(tiles.boxes, expected_tiles.boxes + np.array([*margin[::-1], 0, 0]))


@pytest.mark.parametrize("select", [DarkestSelectorSpec(count=9), TissueSelectorSpec()])
@pytest.mark.parametrize(
    ("zoom", "mpp"), [(1, PANDA_LEVEL1_MPP), (4, PANDA_LEVEL1_MPP), (1, 2.5), (2, 2.9), (4, 0.7)]
)
def test_boxes_locate_tiles_in_level0(slide_path, select, zoom, mpp):
    level0 = repeat_pixels(render_core()[100:400, 300:700], zoom)
    padded = np.pad(level0, [(1000, 1000), (1000, 1000), (0, 0)], constant_values=255)
    for tiles in extract_grids(
        write_tiff(slide_path, level0, PANDA_LEVEL1_MPP / zoom), make_spec(64, select, mpp)
    ):
        for tile, (x, y, width, height) in zip(tiles.pixels, tiles.boxes, strict=True):
            assert width == height == pytest.approx(64 * mpp * zoom / PANDA_LEVEL1_MPP, rel=0.01)
            region = padded[1000 + y :, 1000 + x :][:height, :width]
            assert compute_mean_difference(tile, zoom_image(region, 64 / width)) < 2


@given(st.integers(24, 300))
def test_tissue_selector_covers_tissue_without_overlap(slide_path, size):
    for tiles in extract_grids(
        write_tiff(slide_path, render_core()), make_spec(size, TissueSelectorSpec(share=0.01))
    ):
        assert len({(x % size, y % size) for x, y, _, _ in tiles.boxes}) == 1
        assert len(np.unique(tiles.boxes, axis=0)) == len(tiles)
        assert (255 - tiles.pixels).sum() > 0.98 * (255 - render_core()).sum()


def test_small_fragment_gets_tile_and_padding_has_no_box(slide_path):
    write_tiff(slide_path, pad_image(render_core()[200:300, 450:550], 255))
    spec = make_spec(1024, TissueSelectorSpec(share=0.5))
    assert [len(tiles) for tiles in extract_grids(slide_path, spec)] == [1, 1]
    tiles, _ = extract_grids(slide_path, make_spec(256, DarkestSelectorSpec(count=9)))
    assert tiles.boxes[0].any()
    assert not tiles.boxes[4:].any()
    assert (tiles.pixels[4:] == 255).all()


def test_tile_slide_rejects_too_many_tiles(slide_path, monkeypatch):
    monkeypatch.setattr(extraction, "MAX_TILE_BYTES", 1000)
    with pytest.raises(SlideError, match="too large"):
        extract_grids(write_tiff(slide_path, render_core()), make_spec(64, TissueSelectorSpec()))


@pytest.mark.parametrize("select", [DarkestSelectorSpec(count=400), TissueSelectorSpec()])
def test_large_overlapping_grids_are_pickled_as_one_image(slide_path, monkeypatch, select):
    write_tiff(slide_path, render_core())
    spec = make_spec(64, select).model_copy(update={"shifts": (0, 0.2, 0.4, 0.6, 0.8)})
    expected = extract_grids(slide_path, spec)
    monkeypatch.setattr(extraction, "MIN_DEFERRED_BYTES", 0)
    deferred = extract_grids(slide_path, spec)
    assert np.array_equal(deferred[0].pixels, expected[0].pixels)
    payload = pickle.dumps(deferred)
    assert len(payload) < 1.05 * render_core().nbytes < len(pickle.dumps(expected)) / 2
    for tiles, expected_tiles in zip(pickle.loads(payload), expected, strict=True):
        assert np.array_equal(tiles.pixels, expected_tiles.pixels)
        assert np.array_equal(tiles.boxes, expected_tiles.boxes)


def test_arrange_tiles_fills_rows_or_columns():
    pixels = np.arange(9, dtype=np.uint8).repeat(12).reshape(9, 2, 2, 3)
    rows, columns = (
        arrange_tiles(pixels, layout)[0, ::2, ::2, 0] for layout in ("rows", "columns")
    )
    for row, column in itertools.product(range(3), repeat=2):
        assert rows[row, column] == columns[column, row] == 3 * row + column
