"""The time of `kaggle stage` beside another checkout's, and of `features` beside `grade`.

The two sides of each ratio run one after the other, on the same input.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
REAL_SLIDE_PATTERNS = ("panda/train_images/*.tiff", "slides/*.tiff")


def time_command(checkout: Path, *arguments: object) -> float:
    """Return the wall-clock seconds of one `panda-kit` command, run from `checkout`."""
    command = [sys.executable, "-P", "-m", "panda_kit", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    start_time = time.monotonic()
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - start_time


def measure_stage(work_directory: Path, weights: Path, baseline_checkout: Path) -> None:
    """Print the time of `kaggle stage`, smoke test included, in both checkouts."""
    arguments = ["kaggle", "stage", "--user", "benchmark", "--weights", weights, "--output"]
    baseline_seconds = time_command(baseline_checkout, *arguments, work_directory / "baseline")
    seconds = time_command(REPOSITORY_ROOT, *arguments, work_directory / "staged")
    print(
        f"kaggle stage: {seconds:.1f} s; baseline {baseline_seconds:.1f} s; "
        f"ratio {seconds / baseline_seconds:.2f}"
    )


def measure_features(work_directory: Path, weights: Path, slide_count: int) -> None:
    """Print the time of `features` and `grade` on real biopsies, repeated to `slide_count`."""
    data_directory = REPOSITORY_ROOT.parent / "shared/data"
    sources = [path for pattern in REAL_SLIDE_PATTERNS for path in data_directory.glob(pattern)]
    slide_directory = work_directory / f"slides{slide_count}"
    slide_directory.mkdir()
    for index, source in enumerate(islice(cycle(sorted(sources)), slide_count)):
        (slide_directory / f"{index}.tiff").symlink_to(source)
    arguments = ["--input", slide_directory, "--weights", weights, "--output"]
    output = work_directory / f"output{slide_count}"
    grade_seconds = time_command(REPOSITORY_ROOT, "grade", *arguments, output / "grades.csv")
    seconds = time_command(REPOSITORY_ROOT, "features", *arguments, output / "features")
    print(
        f"features on {slide_count} slides: {seconds:.1f} s; grade {grade_seconds:.1f} s; "
        f"ratio {seconds / grade_seconds:.2f}"
    )


def main() -> None:
    """Parse the arguments and run the measurements that they select."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--weights",
        type=Path,
        default=REPOSITORY_ROOT / "weights/starter",
        help="the bundle's directory (default: the starter)",
    )
    parser.add_argument(
        "--baseline", type=Path, metavar="DIR", help="time kaggle stage against this checkout"
    )
    parser.add_argument(
        "--slide-counts",
        type=int,
        nargs="*",
        default=[1, 1000],
        metavar="N",
        help="the cohort sizes on which features is timed (default: 1 1000)",
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        if arguments.baseline:
            measure_stage(Path(work_directory), arguments.weights, arguments.baseline.resolve())
        for slide_count in arguments.slide_counts:
            measure_features(Path(work_directory), arguments.weights, slide_count)


if __name__ == "__main__":
    main()
