"""How the grade probabilities change as a 3+3 slide is replaced, in steps, by a 4+4 slide."""

import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import tifffile

from panda_kit.analyses.single_pattern import SinglePatternSlides
from panda_kit.analyses.slide_heatmap import predict_heatmap
from panda_kit.errors import KitError
from panda_kit.inference.member_predictions import compute_member_predictions, compute_weighted_mean
from panda_kit.inference.predictor import Predictor
from panda_kit.isup import GRADES, compute_grade_probabilities
from panda_kit.models.spec import BinnedHeadSpec
from panda_kit.plots import write_plot
from panda_kit.slides import SlideRef, SparseImage
from panda_kit.tiling import tile_slide
from panda_kit.tissue.segmentation import Tissue, segment_tissue

PATTERN_4_PERCENTAGES = (0, 20, 40, 60, 80, 100)  # of the 4+4 slide's tissue in the splice
CANDIDATES_PER_PAIR = 3  # slides of each pattern that are measured for each requested pair
MAX_REPORTED_FAILURES = 5
TIFF_TILE_SIZE_PX = 512
MICRONS_PER_CENTIMETRE = 1e4


class Candidate(NamedTuple):
    """A single-pattern slide, and the area of that pattern in mm²."""

    slide: SlideRef
    cancer_area_mm2: float


def grade_spliced_slides(
    slides: SinglePatternSlides, predictor: Predictor, pair_count: int
) -> np.ndarray:
    """Grade each pair of a 3+3 and a 4+4 slide, spliced at each of `PATTERN_4_PERCENTAGES`.

    As in the paper, a pair has similar amounts of its two patterns. Slide labels do not give
    those amounts, so they are the cancer areas in the bundle's heatmap.

    Returns:
        Probabilities of shape (pairs, percentages, grades), for at most `pair_count` pairs.
    """
    manifest = predictor.bundle.manifest
    if not any(isinstance(step.network.head, BinnedHeadSpec) for step in manifest.members):
        raise KitError(
            f"{predictor.bundle.directory}: predicts scores, and splice needs grade probabilities"
        )

    def measure_candidates(pattern: int) -> list[Candidate]:
        candidates = slides.map_slides(pattern, partial(_measure_candidate, predictor))
        return list(islice(candidates, CANDIDATES_PER_PAIR * pair_count))

    pairs = match_pairs(measure_candidates(3), measure_candidates(4))[:pair_count]
    if not pairs:
        reasons = "".join(f"\n{failure}" for failure in slides.failures[:MAX_REPORTED_FAILURES])
        raise KitError(
            f"{slides.truth_path}: there is no readable pair of a 3+3 and a 4+4 slide{reasons}"
        )
    return np.array([_grade_pair(predictor, *pair) for pair in pairs])


def match_pairs(
    pattern_3_candidates: Sequence[Candidate], pattern_4_candidates: Sequence[Candidate]
) -> list[tuple[SlideRef, SlideRef]]:
    """Return pairs that share no slide, those with the most similar cancer areas first."""

    def compute_area_ratio(pair: tuple[Candidate, Candidate]) -> float:
        smaller, larger = sorted(candidate.cancer_area_mm2 for candidate in pair)
        return smaller / larger if larger else 0.0

    pairs = []
    used_ids: set[str] = set()
    all_pairs = product(pattern_3_candidates, pattern_4_candidates)
    for first, second in sorted(all_pairs, key=compute_area_ratio, reverse=True):
        image_ids = {first.slide.image_id, second.slide.image_id}
        if used_ids.isdisjoint(image_ids):
            used_ids |= image_ids
            pairs.append((first.slide, second.slide))
    return pairs


def crop_tissue_interval(
    tissue: Tissue, start_fraction: float, end_fraction: float
) -> SparseImage | None:
    """Crop the tissue, along its longer side, between two fractions of its area.

    Returns None if the interval is empty.
    """
    x, y, width, height = cv2.boundingRect(tissue.mask)
    long_axis = int(height > width)  # 0 is x, 1 is y
    cumulative_area = np.count_nonzero(tissue.mask, axis=long_axis).cumsum()
    total_area = cumulative_area[-1]
    first_index = int(np.searchsorted(cumulative_area, start_fraction * total_area, "right"))
    last_index = int(np.searchsorted(cumulative_area, end_fraction * total_area))
    if first_index > last_index or start_fraction == end_fraction:
        return None
    # In thumbnail pixels, with a border of one across the tissue.
    start = np.array([x - 1, y - 1])
    end = np.array([x + width + 1, y + height + 1])
    start[long_axis] = first_index
    end[long_axis] = last_index + 1
    thumbnail = tissue.thumbnail
    origin = np.array([thumbnail.left, thumbnail.top])
    image_size = (tissue.image.width, tissue.image.height)
    left, top = np.maximum(origin + start * thumbnail.downsample, 0).tolist()
    right, bottom = np.minimum(origin + end * thumbnail.downsample, image_size).tolist()
    return tissue.image.get_window(left, top, right - left, bottom - top)


def write_spliced_slide(path: Path, parts: Sequence[SparseImage | None]) -> None:
    """Write images side by side as a lossless, sparse TIFF, at the first one's pixel size."""
    images = [part for part in parts if part]
    microns_per_pixel = images[0].microns_per_pixel
    images = [
        image if image.microns_per_pixel == microns_per_pixel else image.resample(microns_per_pixel)
        for image in images
    ]
    size = TIFF_TILE_SIZE_PX
    columns = [(image, left) for image in images for left in range(0, image.width, size)]
    row_tops = range(0, max(image.height for image in images), size)

    def read_tile(image: SparseImage, left: int, top: int) -> np.ndarray | None:
        is_first = image is images[0] and left == top == 0  # tifffile takes the dtype from it
        if is_first or image.sum_darkness(left, top, size, size):
            return image.crop(left, top, size, size)
        return None

    tifffile.imwrite(
        path,
        (read_tile(image, left, top) for top in row_tops for image, left in columns),
        shape=(len(row_tops) * size, len(columns) * size, 3),
        dtype=np.uint8,
        tile=(size, size),
        photometric="rgb",
        resolution=(MICRONS_PER_CENTIMETRE / microns_per_pixel,) * 2,
        resolutionunit="centimeter",
    )


def plot_probabilities(
    path: Path, probabilities: np.ndarray, title: str, overwrite: bool = False
) -> None:
    """Plot the result of `grade_spliced_slides`: the probabilities and the expected grade."""
    with write_plot(path, 10, 4.2, overwrite=overwrite) as figure:
        figure.suptitle(title)
        probability_axes, expectation_axes = figure.subplots(1, 2)
        for grade in GRADES:
            mean = probabilities[..., grade].mean(0)
            deviation = probabilities[..., grade].std(0)
            label = f"ISUP {grade}" if grade else "benign"
            probability_axes.plot(PATTERN_4_PERCENTAGES, mean, "o-", label=label)
            probability_axes.fill_between(
                PATTERN_4_PERCENTAGES, mean - deviation, mean + deviation, alpha=0.12
            )
        expected_grades = probabilities @ GRADES
        expectation_axes.plot(PATTERN_4_PERCENTAGES, expected_grades.T, color="silver")
        expectation_axes.plot(PATTERN_4_PERCENTAGES, expected_grades.mean(0), "ko-")
        probability_axes.set(ylabel="probability, mean and standard deviation", ylim=(0, 1))
        expectation_axes.set(ylabel="expected grade, each pair and mean", ylim=(0, 5))
        figure.supxlabel("percent of the 4+4 slide", fontsize="medium")
        figure.legend(loc="outside left center")


def _measure_candidate(predictor: Predictor, slide: SlideRef) -> Candidate:
    _, heatmap = predict_heatmap(predictor, slide)
    cancer_mask = heatmap.examined_mask & (heatmap.predict_classes(heatmap.values) > 0)
    return Candidate(slide, heatmap.compute_area_mm2(cancer_mask))


def _grade_pair(
    predictor: Predictor, pattern_3_slide: SlideRef, pattern_4_slide: SlideRef
) -> list[np.ndarray]:
    manifest = predictor.bundle.manifest
    microns_per_pixel = min(tiling.microns_per_pixel for tiling in manifest.tilings.values())
    pattern_3_tissue = segment_tissue(pattern_3_slide.open().read_image(microns_per_pixel))
    pattern_4_tissue = segment_tissue(pattern_4_slide.open().read_image(microns_per_pixel))
    probabilities = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "spliced.tiff")
        for percentage in PATTERN_4_PERCENTAGES:
            boundary = 1 - percentage / 100
            parts = [
                crop_tissue_interval(pattern_3_tissue, 0, boundary),
                crop_tissue_interval(pattern_4_tissue, boundary, 1),
            ]
            write_spliced_slide(path, parts)
            tiled_slide = tile_slide(path, manifest.tilings, with_cores=False)
            logits = predictor.predict(path, tiled_slide).logits
            bins = compute_weighted_mean(compute_member_predictions(manifest, logits), "bins")
            probabilities.append(compute_grade_probabilities(bins))
    return probabilities
