"""Measure core counts, lengths and serial sections on slides assembled from real biopsies.

    python -m benchmarks.cores [--slide-count 60] [--seed 0]

Each biopsy is straightened, which gives its reference length. Cores are then broken, bent, rotated
and placed 1 mm apart. Serial sections are simulated, since no real pair is available.
"""

import argparse
import itertools
from collections import Counter
from pathlib import Path

import cv2
import numpy as np

from benchmarks.quality import DATA_DIRECTORY, load_biopsies
from panda_kit.slides import open_array
from panda_kit.tissue.cores import CoreMap, find_cores
from panda_kit.tissue.segmentation import segment_tissue
from testing import core_slides
from testing.core_slides import MICRONS_PER_PIXEL, StraightCore

GAP_MM = 1.0
MAX_BEND_DEGREES = 100
MAX_BREAK_COUNT = 3
SERIAL_SECTION_PROBABILITY = 0.3
LENGTH_TOLERANCE = 0.1
MASK_DOWNSAMPLE = 8
JOINING_KERNEL = np.ones((41, 41), np.uint8)  # joins pieces up to about 0.6 mm apart


def load_cores(data_directory: Path) -> list[StraightCore]:
    """Return each real biopsy straightened, without any detached second piece of tissue."""
    cores = []
    for pixels in load_biopsies(data_directory).values():
        mask = core_slides.find_tissue_pixels(pixels)[::MASK_DOWNSAMPLE, ::MASK_DOWNSAMPLE]
        _, labels, statistics, _ = cv2.connectedComponentsWithStats(
            cv2.dilate(mask, JOINING_KERNEL)
        )
        is_main = (labels == 1 + statistics[1:, cv2.CC_STAT_AREA].argmax()).view(np.uint8)
        is_main = cv2.resize(is_main, pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST)
        cores.append(core_slides.straighten_core(np.where(is_main[..., None], pixels, 255)))
    return cores


def find_slide_cores(pixels: np.ndarray) -> CoreMap:
    """Segment an image and group its tissue, as `tile_slide` does."""
    image = open_array(pixels, MICRONS_PER_PIXEL).read_level(0)
    return find_cores(segment_tissue(image), MICRONS_PER_PIXEL)


def run_trial(
    sources: list[StraightCore], rng: np.random.Generator, counts: Counter[str]
) -> list[float]:
    """Assemble one slide, add to `counts`, and return the relative error of each length."""
    source_indices = rng.choice(len(sources), rng.integers(2, 7), replace=False)
    cores = [sources[index] for index in source_indices]
    for index in range(1, len(cores)):
        if rng.random() < SERIAL_SECTION_PROBABILITY:
            source_indices[index] = source_indices[index - 1]
            cores[index] = core_slides.simulate_serial_section(sources[source_indices[index]], rng)

    images = []
    for core in cores:
        broken = core_slides.break_core(core, rng, rng.integers(MAX_BREAK_COUNT + 1))
        bend_degrees = rng.uniform(5, MAX_BEND_DEGREES) * rng.choice([-1, 1])
        images.append(core_slides.bend_core(broken, bend_degrees, rng.uniform(0, 360)))
    pixels, tops = core_slides.assemble_slide(images, GAP_MM)
    core_map = find_slide_cores(pixels)

    counts["slides"] += 1
    if len(core_map.cores) != len(cores):
        return []
    counts["right counts"] += 1
    matches = []
    for top, image in zip(tops, images, strict=True):
        rows, columns = np.nonzero(core_slides.find_tissue_pixels(image)[::16, ::16])
        labels = core_map.labels.sample(16 * columns, top + 16 * rows)
        matches.append(core_map.cores[np.bincount(labels)[1:].argmax()])
    for first, second in itertools.combinations(range(len(cores)), 2):
        kind = "serial" if source_indices[first] == source_indices[second] else "unrelated"
        counts[f"{kind} pairs"] += 1
        is_grouped = matches[first].section_group == matches[second].section_group
        counts[f"{kind} pairs grouped"] += is_grouped
    return [
        match.length_mm / core.length_mm - 1 for match, core in zip(matches, cores, strict=True)
    ]


def main() -> None:
    """Print the results as a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slide-count", type=int, default=60, help="number of slides to assemble")
    parser.add_argument("--seed", type=int, default=0, help="seed of the random layouts")
    arguments = parser.parse_args()
    sources = load_cores(DATA_DIRECTORY)
    rng = np.random.default_rng(arguments.seed)
    counts: Counter[str] = Counter()
    trials = [run_trial(sources, rng, counts) for _ in range(arguments.slide_count)]
    errors = np.abs(np.concatenate(trials))

    print("| measurement | result |\n| --- | --- |")
    print(f"| Slides with the right count | {counts['right counts']} of {counts['slides']} |")
    print(f"| Lengths within 10% | {np.sum(errors <= LENGTH_TOLERANCE)} of {len(errors)} |")
    print(f"| Length error, median and largest | {np.median(errors):.1%}, {errors.max():.1%} |")
    for kind in "serial", "unrelated":
        grouped_count = counts[f"{kind} pairs grouped"]
        print(f"| Pairs grouped, {kind} | {grouped_count} of {counts[f'{kind} pairs']} |")


if __name__ == "__main__":
    main()
