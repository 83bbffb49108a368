"""Core detection. Drawn shapes are at 8 µm/px, which is enough for their geometry."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from panda_kit.errors import SlideError
from panda_kit.slides import open_array
from panda_kit.tiling import (
    DarkestSelectorSpec,
    TilingSpec,
    TissueSelectorSpec,
    extraction,
    tile_slide,
)
from panda_kit.tissue.cores import CoreMap, find_cores
from panda_kit.tissue.segmentation import segment_tissue
from testing import core_slides
from testing.degradations import MICRONS_PER_PIXEL, apply_defocus
from testing.slide_files import render_core
from testing.slide_variants import find_real_biopsies, read_level1_pixels

DRAWING_MICRONS_PER_PIXEL = 8
PIXELS_PER_MM = 1000 / DRAWING_MICRONS_PER_PIXEL
PURPLE = (170, 90, 160)
HALF_WIDTH_MM = 0.3


def find_image_cores(pixels, microns_per_pixel):
    image = open_array(pixels, microns_per_pixel).read_level(0)
    return find_cores(segment_tissue(image), microns_per_pixel)


def find_drawn_cores(*paths):
    """Draw a flat-ended band along each path, whose points are x + iy in millimetres."""
    pixels = np.full((1500, 1500, 3), 255, np.uint8)
    for path in paths:
        normals = HALF_WIDTH_MM * 1j * np.exp(1j * np.angle(np.gradient(path)))
        outline = np.concatenate([path + normals, (path - normals)[::-1]]) * PIXELS_PER_MM
        cv2.fillPoly(pixels, [np.column_stack([outline.real, outline.imag]).astype(int)], PURPLE)
    return find_image_cores(pixels, DRAWING_MICRONS_PER_PIXEL)


def get_lengths(core_map):
    return [core.length_mm for core in core_map.cores]


@settings(max_examples=15)
@given(st.floats(1.5, 5), st.integers(30, 300), st.integers(0, 359))
def test_core_length_follows_arc(radius_mm, arc_degrees, start_degrees):
    angles = np.radians(start_degrees + np.linspace(0, arc_degrees, 100))
    core_map = find_drawn_cores(6 + 6j + radius_mm * np.exp(1j * angles))
    expected_mm = radius_mm * np.radians(arc_degrees)
    assert get_lengths(core_map) == [pytest.approx(expected_mm, rel=0.06, abs=0.2)]


@pytest.mark.parametrize(
    ("paths", "expected_lengths"),
    [
        ([[1 + 1j, 4 + 1j], [4.8 + 1j, 9.8 + 1j]], [8]),
        ([[1 + 1j, 4 + 1j], [5.05 + 1j, 10.05 + 1j]], [3, 5]),
        ([[1 + 1j, 2 + 1j], [2.5 + 1j, 3.5 + 1j], [4 + 1j, 5 + 1j], [5.5 + 1j, 6.5 + 1j]], [4]),
        ([[1 + 1j, 9 + 1j], [1 + 1.9j, 7 + 1.9j]], [8, 6]),
        ([[1 + 1j, 9 + 1j], [5 + 1.6j, 5 + 6.6j]], [8, 5]),
        ([[1 + 1j, 9 + 1j], [5 + 6j, 5.2 + 6j]], [8]),
    ],
    ids=["fragments", "1 mm apart", "short fragments", "side by side", "T shape", "debris"],
)
def test_find_cores_groups_fragments(paths, expected_lengths):
    core_map = find_drawn_cores(*map(np.array, paths))
    assert get_lengths(core_map) == pytest.approx(expected_lengths, rel=0.03)


def test_core_map_locates_points_without_counting_gaps():
    paths = [[1 + 1j, 4 + 1j], [4.6 + 1j, 9 + 1j], [1 + 5j, 1 + 9j], [8 + 2.8j, 8.2 + 2.8j]]
    core_map = find_drawn_cores(*map(np.array, paths))
    points = np.array([2 + 1j, 6 + 1.4j, 1 + 8j, 8.1 + 2.8j, 6 + 6j, -50j]) * PIXELS_PER_MM
    indices, positions_mm = core_map.locate_points(points.real, points.imag)
    assert indices.tolist() == [0, 0, 1, 0, -1, -1]
    assert positions_mm[:4] == pytest.approx([1, 4.4, 3, 6.5], abs=0.12)

    core = core_map.cores[0]
    assert np.array(core.box) / PIXELS_PER_MM == pytest.approx([1, 0.7, 8, 0.6], abs=0.04)
    assert core.area_mm2 == pytest.approx(7.4 * 0.6, rel=0.06)
    outline_area = sum(cv2.contourArea(outline.astype(np.float32)) for outline in core.outlines)
    assert outline_area / PIXELS_PER_MM**2 == pytest.approx(core.area_mm2, rel=0.03)
    ends = np.array([line[[0, -1]] for line in core.centre_lines]) / PIXELS_PER_MM
    assert ends == pytest.approx(np.array([[[1, 1], [4, 1]], [[4.6, 1], [9, 1]]]), abs=0.06)


def test_empty_core_map_locates_nothing():
    assert CoreMap().locate_points([1.0], [1.0])[0].tolist() == [-1]


@settings(max_examples=10)
@given(st.integers(0, 1000), st.floats(0.01, 0.6))
def test_find_cores_assigns_all_tissue_of_random_shapes(seed, tissue_fraction):
    field = cv2.GaussianBlur(np.random.default_rng(seed).random((250, 250)), (0, 0), 2 + seed % 9)
    is_tissue = field < np.quantile(field, tissue_fraction)
    pixels = np.where(is_tissue[..., None], PURPLE, 255).astype(np.uint8)
    tissue = segment_tissue(open_array(pixels, 16).read_level(0))
    core_map = find_cores(tissue, 16)
    labels = core_map.labels.values
    assert np.array_equal(tissue.resample_mask(core_map.labels, 16) > 0, tissue.mask > 0)
    for core in core_map.cores:
        positions_mm = core_map.positions_mm.values[labels == core.index + 1]
        assert 0 <= positions_mm.min() <= positions_mm.max() <= core.length_mm


def test_find_cores_measures_real_cores_and_groups_serial_sections(shared):
    biopsies = list(find_real_biopsies(shared / "data").values())
    first, second = (core_slides.straighten_core(read_level1_pixels(*biopsies[i])) for i in (1, 3))
    rng = np.random.default_rng(0)
    cores = [first, second, core_slides.simulate_serial_section(second, rng)]
    images = [
        core_slides.bend_core(core_slides.break_core(core, rng, 2), bend, rotation)
        for core, bend, rotation in zip(cores, [40, -60, 20], [10, 170, 0], strict=True)
    ]
    pixels, _ = core_slides.assemble_slide(images, gap_mm=1)
    core_map = find_image_cores(pixels, MICRONS_PER_PIXEL)
    assert get_lengths(core_map) == pytest.approx([core.length_mm for core in cores], rel=0.1)
    assert [core.section_group for core in core_map.cores] == [0, 1, 1]


def tile_cores(*images, select=None):
    gap = np.full((512, 1024, 3), 255, np.uint8)
    pixels = np.vstack([part for image in images for part in (image, gap)])
    spec = TilingSpec(
        microns_per_pixel=MICRONS_PER_PIXEL, tile_size=128, select=select or TissueSelectorSpec()
    )
    return tile_slide(open_array(pixels, MICRONS_PER_PIXEL), {"main": spec}, per_core=True)


def test_per_core_tiles_equal_those_of_core_alone():
    images = [render_core(), np.ascontiguousarray(render_core()[::-1])]
    slide = tile_cores(*images)
    for index, image in enumerate(images):
        [expected] = tile_cores(image).get_core_slide(0).tiles["main"]
        [tiles] = slide.get_core_slide(index).tiles["main"]
        assert len(tiles) == pytest.approx(len(expected), abs=1)
        assert (255 - tiles.pixels).sum() == pytest.approx((255 - expected.pixels).sum(), rel=0.02)
        assert ((tiles.boxes[:, 1] + 64) // 1024 == index).all()


def test_blurred_core_has_own_quality():
    slide = tile_cores(render_core(), apply_defocus(render_core(), 8))
    assert slide.quality.get_rejection_reason(isup_grade=0)
    assert slide.get_core_slide(0).quality.flags == ()
    assert slide.get_core_slide(1) is None
    assert not slide.get_core_quality(1).is_gradable


def test_per_core_tiles_count_towards_size_limit(monkeypatch):
    monkeypatch.setattr(extraction, "MAX_TILE_BYTES", 6 * 128 * 128 * 3)
    with pytest.raises(SlideError, match="8 tiles"):
        tile_cores(render_core(), render_core(), select=DarkestSelectorSpec(count=4))
