import functools
import math

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from panda_kit.errors import KitError
from panda_kit.inspection import inspector
from panda_kit.inspection.preview import TILE_COLOUR
from panda_kit.quality import Quality
from panda_kit.slides import SlideRef
from panda_kit.specs import parse_spec
from panda_kit.tiling import Tiles, TilingSpec, arrange_tiles, tile_slide
from panda_kit.tiling.blue_ratio import compute_blue_ratio
from panda_kit.tiling.postprocessing import postprocess_tiles
from panda_kit.tiling.selectors.skeleton import apportion_tiles
from testing.slide_files import compute_mean_difference, write_tiff

WIDTH = 900
HEIGHT = 640
PINK = (225, 150, 195)
PURPLE = (130, 75, 160)
GREEN = (60, 170, 90)
SHAPES = {
    "speck": lambda mask: cv2.circle(mask, (300, 200), 50, 1, -1),
    "fragments": lambda mask: [cv2.circle(mask, (90 * n, 60 * n), 22, 1, -1) for n in range(1, 9)],
    "blob": lambda mask: cv2.circle(mask, (450, 320), 280, 1, -1),
    "ring": lambda mask: cv2.circle(mask, (450, 320), 260, 1, 50),
    "bar": lambda mask: cv2.rectangle(mask, (100, 300, 640, 56), 1, -1),
    "edge": lambda mask: cv2.rectangle(mask, (0, 0, WIDTH, 90), 1, -1),
    "fork": lambda mask: [
        cv2.line(mask, (80, 150), (820, 150), 1, 50),
        cv2.line(mask, (450, 150), (450, 400), 1, 50),
    ],
    "cores": lambda mask: [
        cv2.line(mask, (60, 80), (840, 200), 1, 50),
        cv2.line(mask, (100, 560), (330, 400), 1, 50),
    ],
}
SELECTOR_KEYS = {
    "darkest": {"count": 9},
    "tissue": {},
    "placed": {"count": 9},
    "skeleton": {"count": 9},
    "midline": {"count": 9},
    "fitted": {"count": 9},
    "tiers": {"tiers": [[2, 2], [8, 1]]},
}


@functools.cache
def render_shape(shape):
    """Pink and purple patches in a shape, on white."""
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    SHAPES[shape](mask)
    patches = np.random.default_rng(0).random((HEIGHT // 20, WIDTH // 20))
    mix = cv2.resize(patches, (WIDTH, HEIGHT))[..., None]
    return np.where(mask[..., None], mix * PINK + (1 - mix) * PURPLE, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def get_slide_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("selectors")

    @functools.cache
    def write_slide(shape, mpp=2):
        return write_tiff(directory / f"{shape}-{mpp}.tiff", render_shape(shape), mpp)

    return write_slide


def make_spec(kind, size=64, mpp=2, keys=None, **overrides):
    select = {"kind": kind} | SELECTOR_KEYS[kind] | (keys or {})
    spec = {"microns_per_pixel": mpp, "tile_size": size, "select": select}
    return parse_spec(TilingSpec, spec | overrides, "recipe")


def extract_grids(path, spec):
    return tile_slide(path, {"t": spec}, quality_control=False, with_cores=False).tiles["t"]


def crop_rotated_box(pixels, box, angle, size):
    """Return a box's pixels, with the slide rotated anticlockwise about the box's centre."""
    x, y, width, height = (float(number) for number in box)
    matrix = cv2.getRotationMatrix2D((x + width / 2 - 0.5, y + height / 2 - 0.5), angle, 1)
    matrix[:, 2] -= x, y
    region = cv2.warpAffine(pixels, matrix, (round(width), round(height)), borderValue=(255,) * 3)
    return cv2.resize(region, (size, size), interpolation=cv2.INTER_AREA)


def assert_tiles_match_boxes(tiles, pixels, tolerance=4):
    for tile, box in zip(tiles.pixels[tiles.is_real], tiles.boxes[tiles.is_real], strict=True):
        assert (
            compute_mean_difference(tile, crop_rotated_box(pixels, box, tiles.angle, len(tile)))
            < tolerance
        )
    assert (tiles.pixels[~tiles.is_real] == 255).all()
    assert not tiles.boxes[~tiles.is_real].any()


def compute_centres(tiles):
    boxes = tiles.boxes[tiles.is_real]
    return boxes[:, :2] + boxes[:, 2:] / 2


def count_coverage(tiles, shape):
    """For each pixel of tissue, how many upright tiles it is in."""
    counts = np.zeros((HEIGHT, WIDTH), int)
    for x, y, width, height in tiles.boxes:
        counts[max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)] += 1
    return counts[render_shape(shape)[..., 1] < 255]


def make_uniform_tiles(*colours, angle=0.0):
    """A row of 16 px tiles of one colour each. None is a padding tile."""
    pixels = [np.full((16, 16, 3), colour or 255, np.uint8) for colour in colours]
    boxes = [(64 * n, 0, 64, 64) if colour else (0,) * 4 for n, colour in enumerate(colours)]
    return Tiles(np.array(pixels), np.array(boxes), angle)


@pytest.mark.parametrize("kind", SELECTOR_KEYS)
def test_selector_tiles_match_their_boxes(get_slide_path, kind):
    spec = make_spec(kind, shifts=[0, [0.5, 0.2]], angles=[0, 72, -160], zooms=[1, 1.3, 0.8])
    grids = extract_grids(get_slide_path("cores"), spec)
    assert [tiles.angle for tiles in grids] == [0, 72, 200]
    for tiles, repeated in zip(grids, extract_grids(get_slide_path("cores"), spec), strict=True):
        assert_tiles_match_boxes(tiles, render_shape("cores"))
        assert np.array_equal(tiles.pixels, repeated.pixels)


@pytest.mark.parametrize("kind", SELECTOR_KEYS)
@settings(max_examples=8)
@given(
    shape=st.sampled_from(list(SHAPES)),
    size=st.sampled_from([16, 33, 128, 400]),
    mpp=st.sampled_from([2, 3, 8]),
    shift=st.sampled_from([0, 0.5, [0.9, 0.1]]),
    angle=st.sampled_from([0, 45, 90, 301]),
    zoom=st.sampled_from([1, 0.5, 2]),
    finish=st.sampled_from([[], ["drop_pen", "crop_foreground", "contrast"]]),
)
def test_selector_returns_tile_for_any_shape(
    get_slide_path, kind, shape, size, mpp, shift, angle, zoom, finish
):
    spec = make_spec(kind, size, mpp, shifts=[shift], angles=[angle], zooms=[zoom], finish=finish)
    [tiles] = extract_grids(get_slide_path(shape), spec)
    assert tiles.pixels.shape == (spec.tile_count or tiles.is_real.sum(), size, size, 3)
    assert tiles.pixels[tiles.is_real].min() < 255


@pytest.mark.parametrize("kind", SELECTOR_KEYS)
def test_selector_finds_fragments_with_smallest_tiles(get_slide_path, kind):
    [tiles] = extract_grids(get_slide_path("fragments", 1.1), make_spec(kind, 16, 1, zooms=[0.25]))
    assert tiles.pixels[tiles.is_real].min() < 200


@pytest.mark.parametrize("kind", ["skeleton", "midline"])
def test_selector_falls_back_to_darkest_tile_without_skeleton(get_slide_path, kind, monkeypatch):
    monkeypatch.setattr("panda_kit.tissue.components.SMOOTHING_SIGMA_PX", 40)
    [tiles] = extract_grids(get_slide_path("speck"), make_spec(kind))
    [darkest] = extract_grids(get_slide_path("speck"), make_spec("darkest", keys={"count": 1}))
    assert np.array_equal(tiles.pixels[tiles.is_real], darkest.pixels)


@pytest.mark.parametrize("kind", SELECTOR_KEYS)
def test_selector_shift_changes_tiles(get_slide_path, kind):
    first, shifted = extract_grids(get_slide_path("cores"), make_spec(kind, shifts=[0, 0.25]))
    assert not np.array_equal(compute_centres(first), compute_centres(shifted))


def test_grid_transforms_repeat_shorter_lists(get_slide_path):
    spec = make_spec("darkest", shifts=[0, [0.25, 0], [0, 0.5]], zooms=[1, 1, 1, 2])
    first, left, up, zoomed = extract_grids(get_slide_path("blob"), spec)
    assert spec.grid_count == 4
    assert ((first.boxes - left.boxes) % 64 == (16, 0, 0, 0)).all()
    assert ((first.boxes - up.boxes) % 64 == (0, 32, 0, 0)).all()
    assert (zoomed.boxes[:, 2:] == 128).all()


def test_rotation_by_right_angle_matches_rotated_file(get_slide_path, tmp_path):
    [tiles] = extract_grids(get_slide_path("cores"), make_spec("darkest", angles=[90]))
    rotated = write_tiff(tmp_path / "rotated.tiff", np.rot90(render_shape("cores")), 2)
    assert np.array_equal(tiles.pixels, extract_grids(rotated, make_spec("darkest"))[0].pixels)


def test_rotation_preserves_all_tissue(get_slide_path):
    [tiles] = extract_grids(
        get_slide_path("edge"), make_spec("darkest", keys={"count": 99}, angles=[33])
    )
    assert (255 - tiles.pixels).sum() / (255 - render_shape("edge")).sum() == pytest.approx(
        1, 0.001
    )


def test_coverage_selector_uses_minimum_count_for_bar(get_slide_path):
    [tiles] = extract_grids(get_slide_path("bar"), make_spec("placed", keys={"count": 40}))
    assert tiles.is_real.sum() == 10
    assert count_coverage(tiles, "bar").mean() > 0.99


@pytest.mark.parametrize("shape", ["cores", "ring", "fork"])
def test_coverage_selector_needs_fewer_tiles_than_grid(get_slide_path, shape):
    grids = extract_grids(
        get_slide_path(shape), make_spec("placed", keys={"count": 200}, shifts=[0, 0.5])
    )
    for counts in (count_coverage(tiles, shape) for tiles in grids):
        assert counts.max() == 1
        assert counts.mean() > 0.98
    [grid] = extract_grids(get_slide_path(shape), make_spec("darkest", keys={"count": 200}))
    assert grids[0].is_real.sum() < grid.is_real.sum()


@pytest.mark.parametrize("kind", ["skeleton", "midline"])
@pytest.mark.parametrize("overlap", [0, 0.5])
def test_shape_selectors_follow_bar_centre_line(get_slide_path, kind, overlap):
    [tiles] = extract_grids(
        get_slide_path("bar"), make_spec(kind, 80, keys={"count": 40, "overlap": overlap})
    )
    x, y = compute_centres(tiles).T
    assert y == pytest.approx(328, abs=12)
    assert np.diff(np.sort(x)) == pytest.approx(80 * (1 - overlap), abs=4)
    assert count_coverage(tiles, "bar").clip(max=1).mean() > 0.9


@pytest.mark.parametrize("kind", ["skeleton", "midline"])
def test_shape_selectors_cover_ring(get_slide_path, kind):
    [tiles] = extract_grids(get_slide_path("ring"), make_spec(kind, 80, keys={"count": 60}))
    assert np.hypot(*(compute_centres(tiles) - (450, 320)).T) == pytest.approx(260, abs=20)
    assert count_coverage(tiles, "ring").clip(max=1).mean() > 0.9


def test_skeleton_follows_branches_unlike_midline(get_slide_path):
    [skeleton] = extract_grids(get_slide_path("fork"), make_spec("skeleton", keys={"count": 40}))
    assert compute_centres(skeleton)[:, 1].max() > 340
    [midline] = extract_grids(get_slide_path("fork"), make_spec("midline", keys={"count": 40}))
    x, y = compute_centres(midline).T
    assert np.ptp(x) > 700
    assert (y > 230).sum() <= 5  # one perpendicular may run down the branch


def test_skeleton_selector_apportions_tiles_by_length(get_slide_path):
    assert apportion_tiles(6, [200, 100, 1], [9, 9, 1]) == [4, 2, 0]
    assert apportion_tiles(6, [200, 100, 1], [2, 3, 1]) == [2, 3, 1]
    [tiles] = extract_grids(get_slide_path("cores"), make_spec("skeleton", 32, keys={"count": 8}))
    x, y = compute_centres(tiles).T
    assert (y < 300).sum() == 6
    assert np.diff(np.sort(x[y < 300])) == pytest.approx(130, abs=35)


def test_midline_selector_covers_blob_in_blue_ratio_order(get_slide_path):
    [tiles] = extract_grids(get_slide_path("blob"), make_spec("midline", keys={"count": 200}))
    assert count_coverage(tiles, "blob").clip(max=1).mean() > 0.99
    assert (np.diff(compute_blue_ratio(tiles.pixels[tiles.is_real]).mean(axis=(1, 2))) <= 0).all()
    assert compute_blue_ratio(np.array([49, 50, 156], np.uint8)) == pytest.approx(156)


def test_adaptive_size_follows_tissue_area(get_slide_path):
    grids = extract_grids(
        get_slide_path("blob"), make_spec("fitted", keys={"count": 16, "factor": 2}, zooms=[1, 0.5])
    )
    side_length = math.sqrt(math.pi * 280**2 * 2 / 16)
    assert [tiles.boxes[0, 2] for tiles in grids] == pytest.approx(
        [side_length, side_length / 2], rel=0.03
    )


def test_multiscale_selector_builds_mosaic_of_whole_tiles(get_slide_path):
    spec = make_spec("tiers", 16, keys={"tiers": [[24, 4], [16, 3], [12, 2]]})
    [pieces] = extract_grids(get_slide_path("blob"), spec)
    [largest] = extract_grids(get_slide_path("blob"), make_spec("darkest", keys={"count": 24}))
    [mosaic] = arrange_tiles(pieces.pixels, "rows")
    assert (spec.tile_count, mosaic.shape) == (576, (384, 384, 3))
    assert np.array_equal(mosaic[:256], np.vstack([*map(np.hstack, np.split(largest.pixels, 4))]))
    assert count_coverage(pieces, "blob").max() == 1
    mosaic_offsets = np.indices((24, 24))[::-1].transpose(1, 2, 0) * 16
    translations = pieces.boxes[:, :2].reshape(24, 24, 2) - mosaic_offsets
    for top, multiple in (16, 3), (19, 3), (22, 2):
        for left in range(0, 24, multiple):
            tile = np.s_[top : top + multiple, left : left + multiple]
            assert (
                len(np.unique(translations[tile][pieces.is_real.reshape(24, 24)[tile]], axis=0))
                == 1
            )


@pytest.mark.parametrize(
    ("tiers", "message"), [([[3, 2]], "do not fill a square"), ([[1, 2], [12, 1]], "rows 4 pieces")]
)
def test_multiscale_spec_rejects_incomplete_mosaic(tiers, message):
    with pytest.raises(KitError, match=message):
        make_spec("tiers", keys={"tiers": tiers})


def test_tiling_spec_summary_describes_tiles():
    spec = make_spec("darkest", 256, 1.94, {"count": 36})
    assert (spec.tile_count, spec.summary) == (36, "the 36 darkest tiles of 256 px at 1.94 µm/px")
    assert make_spec("tissue").tile_count == 0


def test_drop_pen_never_drops_every_tile():
    def drop_pen(kind, *colours):
        spec = make_spec(kind, keys={"count": 3} if kind == "darkest" else {}, finish=["drop_pen"])
        return [
            tuple(tile[0, 0])
            for tile in postprocess_tiles(make_uniform_tiles(*colours), spec).pixels
        ]

    assert drop_pen("tissue", GREEN, PINK, PURPLE) == [PINK, PURPLE]
    assert drop_pen("darkest", GREEN, PINK, None) == [PINK, (255,) * 3, (255,) * 3]
    assert drop_pen("tiers", GREEN, PINK) == [(255,) * 3, PINK]  # the mosaic keeps its order
    assert drop_pen("darkest", GREEN, GREEN, None) == [GREEN, GREEN, (255,) * 3]


def test_crop_foreground_crops_tile_to_tissue(get_slide_path):
    spec = make_spec("skeleton", 256, angles=[0, 30], finish=["crop_foreground"])
    upright, rotated = extract_grids(get_slide_path("bar"), spec)
    assert (upright.boxes[upright.is_real, 1::2] == (300, 56)).all()
    assert upright.pixels[upright.is_real, ..., 1].max() < 255
    assert_tiles_match_boxes(upright, render_shape("bar"))
    assert_tiles_match_boxes(rotated, render_shape("bar"))


@pytest.mark.parametrize(
    ("greys", "expected"),
    [((100, 140), (64, 191)), ((200, 210), (64, 191)), ((155, 255), (127, 255))],
)
def test_contrast_stretches_four_deviations_and_keeps_white(greys, expected):
    spec = make_spec("darkest", keys={"count": 3}, finish=["contrast"])
    assert postprocess_tiles(make_uniform_tiles(*greys, None), spec).pixels[
        :, 0, 0, 0
    ].tolist() == [
        *expected,
        255,
    ]


def test_select_top_k_skips_padding_and_pads_to_count():
    tiles = make_uniform_tiles(10, None, 30, angle=72)
    scores = np.array([-5, 9, 0.1])
    assert tiles.select_top_k(scores, 1).pixels[:, 0, 0, 0].tolist() == [30]
    top_tiles = tiles.select_top_k(scores, 4)
    assert top_tiles.pixels[:, 0, 0, 0].tolist() == [30, 10, 255, 255]
    assert top_tiles.boxes.tolist() == [[128, 0, 64, 64], [0, 0, 64, 64], [0] * 4, [0] * 4]
    assert top_tiles.angle == 72


def test_zoom_windows_centre_on_bluest_regions():
    tiles = make_uniform_tiles(PINK, None)
    tiles.pixels[0, 4:8, 8:12] = PURPLE
    tiles.pixels[0, 12:, :2] = PURPLE
    windows = tiles.extract_zoom_windows(2, 8)
    assert windows.boxes.tolist() == [[24, 8, 32, 32], [0, 32, 32, 32], [0] * 4, [0] * 4]
    assert np.array_equal(windows.pixels[0], tiles.pixels[0, 2:10, 6:14])
    assert tiles.extract_zoom_windows(5, 16).is_real.tolist() == [True] * 4 + [False] * 6


def test_windows_of_rotated_tiles_match_their_boxes(get_slide_path):
    [tiles] = extract_grids(get_slide_path("speck"), make_spec("darkest", 96, angles=[125]))
    assert not tiles.is_real.all()
    assert_tiles_match_boxes(tiles.extract_zoom_windows(2, 48), render_shape("speck"))
    pixels = tiles.pixels.reshape(-1, 2, 48, 2, 48, 3).swapaxes(2, 3).reshape(-1, 48, 48, 3)
    assert_tiles_match_boxes(
        Tiles(pixels, tiles.compute_quadrant_boxes(), tiles.angle), render_shape("speck")
    )


@pytest.mark.parametrize("kind", SELECTOR_KEYS)
def test_inspect_slide_supports_every_selector(get_slide_path, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(
        inspector, "assess_quality", lambda *_: Quality()
    )  # a drawing has no nuclei
    spec = make_spec(kind, angles=[20])
    preview_path = tmp_path / "preview.png"
    inspection = inspector.inspect_slide(
        SlideRef("cores", get_slide_path("cores")), spec, preview_path
    )
    assert inspection.tiles == extract_grids(get_slide_path("cores"), spec)[0].is_real.sum()
    assert (cv2.imread(str(preview_path))[..., ::-1] == TILE_COLOUR).all(axis=2).any()
