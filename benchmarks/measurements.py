"""Measurements against Radboud's real masks, and core scores against the same cores alone."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import tifffile

from benchmarks.runs import DATA, print_table
from panda_kit import Grader
from panda_kit.inference.aggregation import SlidePrediction, aggregate_logits
from panda_kit.inference.attribution import RegionLogits
from panda_kit.measurements import SlideMeasurements, measure_slide
from panda_kit.measurements.extent import SEGMENT_LENGTH_MM, count_tumour_segments
from panda_kit.measurements.gleason import CANCER_PATTERNS, convert_patterns_to_grade
from panda_kit.slides import Slide, open_array
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP
from panda_kit.tiling import TiledSlide, tile_slide
from panda_kit.tissue.cores import CoreMap
from testing.slide_variants import find_real_biopsies, read_level1_pixels

# The reference counts a segment as tumour if this fraction of its tissue is cancer in the mask.
MIN_REFERENCE_FRACTION = 0.01
# The oracle tile model predicts cancer where this fraction of a tile's tissue is cancer.
MIN_ORACLE_FRACTION = 0.1
STAIN_COLOUR = 215, 140, 185
MIN_CORE_GAP_PX = 600  # 1.2 mm


class Reference(NamedTuple):
    isup_grade: int
    tumour_length_mm: float
    pattern_percents: np.ndarray


def read_level1_mask(path: Path) -> np.ndarray:
    return tifffile.imread(path, level=1)[..., 0]


def measure_mask(mask: np.ndarray, core_map: CoreMap) -> Reference:
    """Measure a level-1 mask along the centre lines of a slide whose level 0 matches it."""
    rows, columns = np.nonzero(mask)
    labels = mask[rows, columns]
    pattern_counts = np.bincount(labels, minlength=6)[CANCER_PATTERNS]
    if not pattern_counts.any():
        return Reference(0, 0.0, np.zeros(3))
    core_indices, positions_mm = core_map.locate_points(columns, rows)
    lengths_by_group: dict[int, float] = {}
    for core in core_map.cores:
        is_core = core_indices == core.index
        segments = (positions_mm[is_core] / SEGMENT_LENGTH_MM).astype(int)
        cancer_counts = np.bincount(segments, labels[is_core] >= CANCER_PATTERNS[0])
        is_tumour = cancer_counts / np.bincount(segments).clip(min=1) >= MIN_REFERENCE_FRACTION
        length_mm = count_tumour_segments(is_tumour, SEGMENT_LENGTH_MM) * SEGMENT_LENGTH_MM
        longest_mm = max(lengths_by_group.get(core.section_group, 0), length_mm)
        lengths_by_group[core.section_group] = min(longest_mm, core.length_mm)
    return Reference(
        convert_patterns_to_grade(pattern_counts),
        sum(lengths_by_group.values()),
        100 * pattern_counts / pattern_counts.sum(),
    )


def measure_pixels(
    grader: Grader, slide: Slide
) -> tuple[SlidePrediction, SlideMeasurements, CoreMap]:
    manifest = grader.bundle.manifest
    tiled_slide = tile_slide(slide, manifest.tilings)
    attribution = grader.predict(slide.path, tiled_slide, with_attribution=True)
    prediction = aggregate_logits(manifest, attribution.logits)
    measurements = measure_slide(
        manifest, prediction, attribution.regions, tiled_slide, attribution.core_predictions
    )
    return prediction, measurements, tiled_slide.cores


def compute_oracle_regions(mask: np.ndarray, regions: Sequence[RegionLogits]) -> list[RegionLogits]:
    """Replace each tile's logits with those that its part of the mask implies."""
    oracle_regions = []
    for region in regions:
        logits = []
        for x, y, width, height in region.boxes.astype(int).tolist():
            labels = mask[max(y, 0) : y + height, max(x, 0) : x + width]
            counts = np.bincount(labels.ravel(), minlength=6)
            pattern_counts = counts[CANCER_PATTERNS]
            is_cancer = pattern_counts.sum() > MIN_ORACLE_FRACTION * counts[1:].sum()
            logits.append([-20 if is_cancer else 30, *np.log(pattern_counts + 1e-3)])
        oracle_regions.append(replace(region, logits=np.array(logits)))
    return oracle_regions


def tile_mask(grader: Grader, mask: np.ndarray) -> TiledSlide:
    """Tile an image that has uniformly stained tissue wherever the mask has any."""
    grain = np.random.default_rng(0).normal(1, 0.25, (*mask.shape, 1)).astype(np.float32)
    absorption = np.subtract(255, STAIN_COLOUR, dtype=np.float32) * grain * (mask > 0)[..., None]
    slide = open_array((255 - absorption).clip(0, 255).astype(np.uint8), PANDA_LEVEL1_MPP)
    return tile_slide(slide, grader.bundle.manifest.tilings, quality_control=False)


def format_comparison(reference: Reference, grade: int, measured: SlideMeasurements) -> str:
    _, pattern4_percent, pattern5_percent = reference.pattern_percents
    core_length_mm = sum(core.core_length_mm for core in measured.cores)
    return (
        f"ISUP {reference.isup_grade} / {grade}; "
        f"tumour {reference.tumour_length_mm:.1f} / {measured.tumour_length_mm:.1f} mm "
        f"of {core_length_mm:.1f}; "
        f"pattern 4 {pattern4_percent:.0f} / {measured.pattern4_percent or 0}%; "
        f"pattern 5 {pattern5_percent:.0f} / {measured.pattern5_percent or 0}%"
    )


def compare_with_masks(grader: Grader) -> Iterator[tuple[str, str]]:
    """Yield mask / measured, from the real pixels where the slide is here, and from the oracle."""
    manifest = grader.bundle.manifest
    for mask_path in sorted(DATA.glob("panda/train_label_masks/*")):
        mask = read_level1_mask(mask_path)
        image_id = mask_path.stem.removesuffix("_mask")
        for path in DATA.glob(f"**/{image_id}.tiff"):
            slide = open_array(read_level1_pixels(path, None), PANDA_LEVEL1_MPP)
            prediction, measurements, core_map = measure_pixels(grader, slide)
            reference = measure_mask(mask, core_map)
            comparison = format_comparison(reference, prediction.isup_grade, measurements)
            yield f"{image_id[:8]}, the bundle", comparison

        tiled_slide = tile_mask(grader, mask)
        reference = measure_mask(mask, tiled_slide.cores)
        step = next(step for step in manifest.steps if step.network.head.kind == "patterns")
        grids = tiled_slide.tiles[step.tiling or next(iter(manifest.tilings))]
        regions = [RegionLogits(step.name, grid.boxes, np.empty(0), 1.0) for grid in grids]
        prediction = SlidePrediction(reference.isup_grade, reference.isup_grade, None, 0, 0)
        oracle_regions = compute_oracle_regions(mask, regions)
        measurements = measure_slide(
            manifest, prediction, oracle_regions, tiled_slide, quality_control=False
        )
        comparison = format_comparison(reference, reference.isup_grade, measurements)
        yield f"{image_id[:8]}, the oracle", comparison


def crop_to_tissue(pixels: np.ndarray) -> np.ndarray:
    """Return the tissue's bounding box, with its longer side vertical."""
    x, y, width, height = cv2.boundingRect((pixels[..., 1] < 200).astype(np.uint8))
    cropped = pixels[y : y + height, x : x + width]
    return cropped if height >= width else np.rot90(cropped)


def assemble_slide(
    images: Sequence[np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return one slide with the images at random offsets, and each image's left edge."""
    gaps = rng.integers(MIN_CORE_GAP_PX, 2 * MIN_CORE_GAP_PX, len(images))
    rights = np.cumsum(gaps + [image.shape[1] for image in images])
    lefts = rights - [image.shape[1] for image in images]
    height = max(len(image) for image in images) + MIN_CORE_GAP_PX
    pixels = np.full((height, rights[-1] + MIN_CORE_GAP_PX, 3), 255, np.uint8)
    for image, left, right in zip(images, lefts, rights, strict=True):
        top = rng.integers(MIN_CORE_GAP_PX)
        pixels[top : top + len(image), left:right] = image
    return pixels, lefts


def compare_core_scores(grader: Grader, slide_count: int) -> Iterator[tuple[str, str]]:
    """Assemble slides of three real one-core biopsies, and compare each score with its own."""
    biopsies = []
    for path, mpp in find_real_biopsies(DATA).values():
        image = np.ascontiguousarray(crop_to_tissue(read_level1_pixels(path, mpp)))
        padded = np.pad(image, ((100, 100), (100, 100), (0, 0)), constant_values=255)
        prediction, measurements, _ = measure_pixels(grader, open_array(padded, PANDA_LEVEL1_MPP))
        if len(measurements.cores) == 1:
            biopsies.append((image, prediction))

    rng = np.random.default_rng(0)
    errors = []
    is_same_grade = []
    for _ in range(slide_count):
        selected = [biopsies[index] for index in rng.choice(len(biopsies), 3, replace=False)]
        pixels, lefts = assemble_slide([image for image, _ in selected], rng)
        _, measurements, _ = measure_pixels(grader, open_array(pixels, PANDA_LEVEL1_MPP))
        for core in measurements.cores:
            _, expected = selected[np.searchsorted(lefts, core.x + core.width / 2) - 1]
            errors.append(np.inf if core.score is None else abs(core.score - expected.score))
            is_same_grade.append(core.isup_grade == expected.isup_grade)
    yield "biopsies / assembled slides / cores", f"{len(biopsies)} / {slide_count} / {len(errors)}"
    yield "score difference, median / largest", f"{np.median(errors):.2f} / {max(errors):.2f}"
    yield "cores within 0.3", f"{sum(error <= 0.3 for error in errors)}"
    yield "cores with the same grade", f"{sum(is_same_grade)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, help="a tile model's bundle (default: the starter)")
    parser.add_argument("--slide-count", type=int, default=6, help="assembled slides to grade")
    arguments = parser.parse_args()
    grader = Grader(arguments.weights)
    print_table(compare_with_masks(grader))
    print_table(compare_core_scores(grader, arguments.slide_count))
