"""Measurements of rectangular cores whose tiles have known patterns."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from panda_kit.bundle import BackboneStep, Manifest, ReadoutStep, StepInput
from panda_kit.inference.aggregation import SlidePrediction
from panda_kit.inference.attribution import RegionLogits
from panda_kit.measurements import measure_slide
from panda_kit.measurements.heatmap import CANCER_CHANNEL, PATTERN_CHANNELS, compute_region_values
from panda_kit.models.pooling import build_pooling
from panda_kit.models.spec import (
    PATTERNS,
    IsupRuleSpec,
    NetworkSpec,
    PatternCountsSpec,
    PatternsSpec,
)
from panda_kit.quality import Quality, QualityFlag
from panda_kit.tiling import TiledSlide, TilingSpec, TissueSelectorSpec
from panda_kit.tissue.cores import Core, CoreMap
from panda_kit.tissue.slide_mask import SlideMask
from testing.minimal_bundle import make_network_spec

# A level-0 pixel is 1 µm. Each core is 10 mm by 0.5 mm, and each tile is 0.5 mm square.
MASK_PIXEL_SIZE = 20
TILE_SIZE = 500
TILE_COUNT = 20
CORE_PITCH = 2000

POOLING = PatternCountsSpec(confidence=0.9, sharpness=2, offsets=(0, 0.2, 0.1))
MANIFEST = Manifest(
    name="patterns",
    licence="",
    training_data="",
    tilings={"t": TilingSpec(microns_per_pixel=1.94, tile_size=64, select=TissueSelectorSpec())},
    steps=[
        BackboneStep(
            name="tiles", network=make_network_spec(head=PatternsSpec()), tiling="t", weight=0
        ),
        ReadoutStep(
            name="slide",
            network=NetworkSpec(bag_pooling=POOLING, head=IsupRuleSpec()),
            inputs=[StepInput(step="tiles", output="tile_logits")],
        ),
    ],
)


def make_prediction(grade):
    return SlidePrediction(grade, float(grade), 0.9, 0.5, 0)


def make_slide(core_count, section_groups=None):
    shape = core_count * CORE_PITCH // MASK_PIXEL_SIZE, TILE_COUNT * TILE_SIZE // MASK_PIXEL_SIZE
    labels = np.zeros(shape, np.uint8)
    cores = []
    for index, section_group in enumerate(section_groups or range(core_count)):
        top = index * CORE_PITCH
        labels[top // MASK_PIXEL_SIZE : (top + TILE_SIZE) // MASK_PIXEL_SIZE] = index + 1
        box = 0, top, TILE_COUNT * TILE_SIZE, TILE_SIZE
        cores.append(Core(index, box, (), (), 10.0, 5.0, section_group))
    positions_mm = np.broadcast_to((np.arange(shape[1]) + 0.5) * MASK_PIXEL_SIZE / 1000, shape)
    masks = [SlideMask(values, 0, 0, MASK_PIXEL_SIZE) for values in (labels, positions_mm)]
    return TiledSlide({}, 5.0 * core_count, cores=CoreMap(tuple(cores), *masks))


def make_regions(core_patterns):
    """Each core is a string with one digit for each tile: 0 for benign, or its pattern."""
    boxes = []
    class_indices = []
    for core_index, patterns in enumerate(core_patterns):
        for tile_index, pattern in enumerate(patterns.ljust(TILE_COUNT, "0")):
            boxes.append([tile_index * TILE_SIZE, core_index * CORE_PITCH, TILE_SIZE, TILE_SIZE])
            class_indices.append(PATTERNS.index(int(pattern)))
    logits = 10 * np.eye(len(PATTERNS), dtype=np.float32)[class_indices]
    return [RegionLogits("tiles", np.array(boxes), logits, 1.0)]


def measure_patterns(grade, core_patterns, core_grades=None, slide=None, **options):
    core_predictions = core_grades and [make_prediction(core_grade) for core_grade in core_grades]
    slide = slide or make_slide(len(core_patterns))
    regions = make_regions(core_patterns)
    prediction = make_prediction(grade)
    return measure_slide(MANIFEST, prediction, regions, slide, core_predictions, **options)


def test_measure_slide_reports_worse_core_beside_milder_ones():
    slide = measure_patterns(2, ["4444", "33333344", "3334", ""], [4, 2, 2, 0])
    rows = [
        (core.gleason_score, core.pattern4_percent, core.tumour_length_mm, core.tumour_percent)
        for core in slide.cores
    ]
    assert rows == [("4+4", 100, 2, 20), ("3+4", 25, 4, 40), ("3+4", 25, 2, 20), (None, None, 0, 0)]
    assert (slide.gleason_score, slide.pattern4_percent, slide.pattern5_percent) == ("3+4", 44, 0)
    assert (slide.tumour_length_mm, slide.tumour_percent) == (8, 20)
    assert (slide.core_count, slide.positive_core_count) == (4, 3)
    assert slide.highest_core_isup_grade == 4


@pytest.mark.parametrize(("patterns", "expected_mm"), [("33003", 2.5), ("330003", 1.5)])
def test_tumour_length_includes_gaps_of_up_to_one_millimetre(patterns, expected_mm):
    assert measure_patterns(1, [patterns]).tumour_length_mm == expected_mm


def test_benign_slide_has_no_tumour_despite_cancer_tiles():
    slide = measure_patterns(0, ["0440"])
    for record in slide, *slide.cores:
        assert (record.gleason_score, record.pattern4_percent) == (None, None)
        assert (record.tumour_length_mm, record.tumour_percent) == (0, 0)


@pytest.mark.parametrize("core_grades", [None, [0, 0]])
def test_cancer_slide_has_tumour_despite_benign_tiles(core_grades):
    slide = measure_patterns(3, ["", ""], core_grades)
    assert (slide.gleason_score, slide.tumour_length_mm) == ("4+3", 0.1)
    assert slide.positive_core_count == 1


def test_serial_sections_count_once_with_longest_tumour():
    slide = measure_patterns(1, ["33", "3333", "3"], [1, 1, 1], make_slide(3, [0, 0, 2]))
    assert [core.serial_section_of for core in slide.cores] == [None, 0, None]
    assert (slide.core_count, slide.tumour_length_mm, slide.tumour_percent) == (2, 2.5, 12.5)


def test_cores_without_grades_are_measured_from_their_patterns():
    slide = measure_patterns(3, ["4444", "3334", ""])
    assert [core.isup_grade for core in slide.cores] == [None, None, None]
    assert [core.gleason_score for core in slide.cores] == ["4+4", "3+4", None]
    assert (slide.highest_core_isup_grade, slide.positive_core_count) == (None, 2)


def test_tumour_measurements_are_empty_without_pattern_regions():
    slide = measure_slide(MANIFEST, make_prediction(3), [], make_slide(2))
    assert (slide.core_count, slide.positive_core_count) == (2, None)
    for record in slide, *slide.cores:
        assert (record.gleason_score, record.tumour_length_mm) == (None, None)


@pytest.mark.parametrize(("quality_control", "expected"), [(True, None), (False, 0)])
def test_unusable_core_is_not_reported_as_benign(quality_control, expected):
    slide = make_slide(2)
    unusable = replace(slide.cores.labels, values=slide.cores.labels.values == 2)
    slide = replace(slide, quality=Quality(0.5, (next(iter(QualityFlag)),), unusable))
    cores = measure_patterns(4, ["4444", ""], [4, 0], slide, quality_control=quality_control).cores
    assert [core.isup_grade for core in cores] == [4, expected]
    assert [core.tumour_length_mm for core in cores] == [2, expected]


def test_heatmap_values_sum_to_pattern_counts_of_grade():
    logits = np.random.default_rng(0).normal(0, 3, (50, 4)).astype(np.float32)
    regions = [RegionLogits("tiles", np.ones((50, 4)), logits, 1.0)]
    [(_, values, _)] = compute_region_values(MANIFEST, regions)
    counts = build_pooling(POOLING, 4)(torch.from_numpy(logits)).numpy()
    np.testing.assert_allclose(values[:, PATTERN_CHANNELS].sum(0), counts[1:], rtol=1e-4)
    np.testing.assert_allclose(values[:, CANCER_CHANNEL].sum(), 50 - counts[0], rtol=1e-4)
