"""The bundled weights: `python -m benchmarks.starter [speed|biopsies|invariance] [--weights DIR]`

speed       The time to grade a synthetic slide of PANDA's median size.
biopsies    The grades of real biopsies that the weights were not trained on.
invariance  How far rotation, flipping, resampling and repetition move those biopsies' scores.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from benchmarks.runs import DATA, create_synthetic_slide, read_panda_sizes
from panda_kit import Grader
from panda_kit.slides import open_slide
from panda_kit.tiling import tile_slide

TIMED_SLIDE_COUNT = 5
LEVEL_1_MPP = 1.94
RESAMPLED_MPP = 1.5
LABEL_TABLES = ("panda/train.csv", "biopsies/labels.csv")
# No training run and no choice of a recipe may use these.
VALIDATION_PATTERNS = ("panda/train_images/*.tiff", "biopsies/*.png")


def list_validation_biopsies() -> list[Path]:
    return sorted(path for pattern in VALIDATION_PATTERNS for path in DATA.glob(pattern))


def get_microns_per_pixel(path: Path) -> float | None:
    return LEVEL_1_MPP if path.suffix == ".png" else None


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print_row(*["---"] * len(names))


def write_median_slides(directory: Path) -> list[Path]:
    sizes = read_panda_sizes()
    start = (len(sizes) - TIMED_SLIDE_COUNT) // 2
    paths = []
    for seed, size in enumerate(sizes.iloc[start : start + TIMED_SLIDE_COUNT].itertuples()):
        slide = create_synthetic_slide(size.width, size.height, seed)
        paths.append(slide.write(directory / f"{seed}.tiff", with_level0=False))
    return paths


def measure_speed(weights: Path | None) -> None:
    """Time the reading, tiling and grading of one slide at a time, with the bundle loaded."""
    graders = {
        "": Grader(weights),
        ", `--fast`": Grader(weights, fast=True),
        ", `--runtime torch`": Grader(weights, runtime="torch"),
    }
    tilings = graders[""].bundle.manifest.tilings
    with tempfile.TemporaryDirectory() as directory:
        paths = write_median_slides(Path(directory))
        area_mm2 = statistics.median(tile_slide(path, tilings).tissue_mm2 for path in paths)
        print_header("runtime", f"a median slide ({area_mm2:.1f} mm² of tissue)")
        for options, grader in graders.items():
            seconds = statistics.median(grader.grade(path).seconds for path in paths)
            print_row(grader.runtime.description + options, f"{seconds:.2f} s")


def grade_biopsies(weights: Path | None) -> None:
    grader = Grader(weights)
    labels = pd.concat(pd.read_csv(DATA / name) for name in LABEL_TABLES).groupby("image_id").last()
    print_header("biopsy", "centre", "reference", "grade", "score", "cancer probability")
    for path in list_validation_biopsies():
        grade = grader.grade(path, get_microns_per_pixel(path))
        label = labels.loc[path.stem]
        print_row(
            path.stem[:8],
            label.data_provider,
            label.isup_grade,
            grade.isup_grade,
            f"{grade.score:.2f}",
            f"{grade.cancer_probability:.2f}",
        )


def measure_invariance(weights: Path | None) -> None:
    """Print each biopsy's score, and its change under each transformation."""
    grader = Grader(weights, quality_control=False)
    zoom = LEVEL_1_MPP / RESAMPLED_MPP
    transforms: dict[str, tuple[Callable[[np.ndarray], np.ndarray], float]] = {
        "rotated by 90°": (np.rot90, LEVEL_1_MPP),
        "mirrored": (np.fliplr, LEVEL_1_MPP),
        f"resampled to {RESAMPLED_MPP} µm/px": (
            lambda image: cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC),
            RESAMPLED_MPP,
        ),
        "repeated 3 times": (lambda image: np.tile(image, (1, 3, 1)), LEVEL_1_MPP),
    }
    print_header("biopsy", "score", *transforms)
    for path in list_validation_biopsies():
        sparse_image = open_slide(path, get_microns_per_pixel(path)).read_image(LEVEL_1_MPP)
        image = sparse_image.crop(0, 0, sparse_image.width, sparse_image.height)
        score = grader.grade(image, LEVEL_1_MPP).score
        changes = [
            grader.grade(np.ascontiguousarray(transform(image)), microns_per_pixel).score - score
            for transform, microns_per_pixel in transforms.values()
        ]
        print_row(path.stem[:8], f"{score:.2f}", *(f"{change:+.2f}" for change in changes))


BENCHMARKS = {"speed": measure_speed, "biopsies": grade_biopsies, "invariance": measure_invariance}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", nargs="?", default="speed", choices=BENCHMARKS)
    parser.add_argument("--weights", type=Path, help="a bundle's directory (default: the starter)")
    arguments = parser.parse_args()
    BENCHMARKS[arguments.benchmark](arguments.weights)
