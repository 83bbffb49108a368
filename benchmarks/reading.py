"""The time from a PANDA slide to its tiles, against OpenSlide and tifffile. About 2 minutes.

With --scores, it measures instead how far each variant of a real slide changes its score.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import openslide

from benchmarks.runs import DATA, write_slide_at_quantile
from panda_kit import Grader
from panda_kit.slides import open_slide
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP
from panda_kit.tiling import DarkestSelectorSpec, TilingSpec, tile_slide
from testing import slide_variants
from testing.winner_reference import extract_tiles, read_level1

Grids = dict[tuple[int, int], tuple[float, ...]]  # the shifts for each tile size and count
ONE_GRID: Grids = {(256, 36): (0,)}
FOUR_GRIDS: Grids = {(256, 36): (0, 0.5), (192, 64): (0, 0.5)}  # all that the winner uses
MAX_RUN_COUNT = 9


def read_with_openslide(path: Path) -> np.ndarray:
    """Read level 1 with OpenSlide."""
    with openslide.OpenSlide(path) as slide:
        return np.asarray(slide.read_region((0, 0), 1, slide.level_dimensions[1]).convert("RGB"))


def tile_with_reference(read: Callable[[Path], np.ndarray], path: Path, grids: Grids) -> None:
    """Read a file once, and extract every grid with the winner's tiler."""
    pixels = read(path)
    for (tile_size, tile_count), shifts in grids.items():
        for shift in shifts:
            extract_tiles(pixels, tile_size, tile_count, bool(shift))


def tile_with_kit(path: Path, grids: Grids, mpp: float | None = None) -> None:
    """Extract the same grids as grading does, with tissue detection and quality control."""
    tilings = {
        str(tile_size): TilingSpec(
            microns_per_pixel=PANDA_LEVEL1_MPP,
            tile_size=tile_size,
            select=DarkestSelectorSpec(count=tile_count),
            shifts=shifts,
        )
        for (tile_size, tile_count), shifts in grids.items()
    }
    tile_slide(path, tilings, mpp, with_cores=False)


def measure_seconds(
    clock: Callable[[], float], work: Callable[[], object], time_limit_seconds: float = 1
) -> float:
    """Return the shortest of up to MAX_RUN_COUNT runs that start within the time limit."""
    min_seconds = math.inf
    deadline = time.monotonic() + time_limit_seconds
    for _ in range(MAX_RUN_COUNT):
        start = clock()
        work()
        min_seconds = min(min_seconds, clock() - start)
        if time.monotonic() > deadline:
            break
    return min_seconds


def print_header(*columns: str) -> None:
    """Print the header of a Markdown table."""
    print(f"\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")


def print_row(*cells: str) -> None:
    """Print a row of a Markdown table."""
    print(f"| {' | '.join(cells)} |", flush=True)


def iter_panda_slides(directory: Path, percentiles: list[int]) -> Iterator[tuple[str, Path]]:
    """Yield the real slides, and synthetic ones at percentiles of PANDA's sizes."""
    for path in sorted((DATA / "panda/train_images").iterdir()):
        yield f"real, {path.stem[:6]}", path
    for percentile in percentiles:
        path = write_slide_at_quantile(percentile / 100, directory / f"{percentile}.tiff", seed=1)
        yield f"{percentile}th percentile", path


def benchmark_speed(directory: Path, percentiles: list[int], clock: Callable[[], float]) -> None:
    """Print the kit's time for each slide, and how many times longer each reference takes."""
    tilers = (
        tile_with_kit,
        partial(tile_with_reference, read_with_openslide),
        partial(tile_with_reference, read_level1),
    )
    print_header(
        "PANDA slide; one grid / four", "level 1", "panda-kit, ms", "× OpenSlide", "× tifffile"
    )
    for name, path in iter_panda_slides(directory, percentiles):
        kit_seconds, *reference_seconds = (
            np.array(
                [measure_seconds(clock, partial(tile, path, g)) for g in (ONE_GRID, FOUR_GRIDS)]
            )
            for tile in tilers
        )
        level = open_slide(path).levels[1]
        print_row(
            name,
            f"{level.width * level.height / 1e6:.0f} MP",
            " / ".join(f"{seconds * 1000:.0f}" for seconds in kit_seconds),
            *(
                " / ".join(f"{r:.1f}" for r in seconds / kit_seconds)
                for seconds in reference_seconds
            ),
        )


def benchmark_scores(directory: Path, weights: Path | None) -> None:
    """Print the mean and maximum change in the real biopsies' scores for each variant."""
    grader = Grader(weights)
    changes: dict[str, list[float]] = {name: [] for name in slide_variants.VARIANTS}
    for path, mpp in slide_variants.find_real_biopsies(DATA).values():
        pixels = slide_variants.read_level1_pixels(path, mpp)
        score = grader.grade(path, mpp).score
        for name, variant_changes in changes.items():
            variant = slide_variants.write_variant(name, pixels, directory)
            variant_changes.append(abs(grader.grade(*variant).score - score))
    print_header("variant of six real biopsies", "mean change", "maximum change")
    for name, variant_changes in changes.items():
        print_row(name, f"{np.mean(variant_changes):.3f}", f"{max(variant_changes):.3f}")


def main() -> None:
    """Run the benchmark that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="keep the generated slides in this directory")
    parser.add_argument("--cpu", action="store_true", help="measure CPU time, not wall time")
    parser.add_argument(
        "--percentiles",
        type=int,
        nargs="*",
        default=[10, 30, 50, 70, 90, 100],
        help="the percentiles of PANDA's slide sizes at which to generate slides",
    )
    parser.add_argument("--scores", action="store_true", help="measure score changes, not speed")
    parser.add_argument("--weights", type=Path, help="the bundle for --scores")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.work or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        if arguments.scores:
            benchmark_scores(directory, arguments.weights)
        else:
            clock = time.process_time if arguments.cpu else time.perf_counter
            benchmark_speed(directory, arguments.percentiles, clock)


if __name__ == "__main__":
    main()
