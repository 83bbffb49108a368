"""Time every command from the shell's prompt to its end, and the Python API.

The default cohorts take about an hour on two cores.
"""

import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.runs import (
    DATA,
    Row,
    measure_seconds,
    print_table,
    run_kernel,
    write_slide_at_quantile,
)
from panda_kit import Grader

KIT = ("-m", "panda_kit")
SMALL_SLIDE = DATA / "panda/train_images/006f6aa35a78965c92fffd1fbd53a058.tiff"


def time_python(*arguments: object) -> float:
    command = [sys.executable, *map(str, arguments)]
    return measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def link_cohort(directory: Path, slide_count: int) -> Path:
    """Repeat the small real slide under `slide_count` names."""
    directory.mkdir()
    for index in range(slide_count):
        (directory / f"{index}.tiff").symlink_to(SMALL_SLIDE.resolve())
    return directory


def time_fixed_commands(directory: Path) -> Iterator[Row]:
    evaluation = (DATA / "scores/pnd-out-of-fold.csv", "--truth", DATA / "panda/train.csv")
    commands = {
        "`--help`": (*KIT, "--help"),
        "`evaluate`, 10,616 slides with AUCs and two centres": (*KIT, "evaluate", *evaluation),
        "`weights list`": (*KIT, "weights", "list"),
        "`weights show`": (*KIT, "weights", "show"),
        "`doctor`": (*KIT, "doctor"),
        "`demo`": (*KIT, "demo", "--output", directory / "demo"),
        "`panda-train yaaggs --plan`": ("-m", "train", "yaaggs", "--plan"),
        "`import torch`": ("-c", "import torch"),
        "`Grader()`, with its imports": ("-c", "from panda_kit import Grader; Grader()"),
    }
    for name, command in commands.items():
        yield name, f"{time_python(*command):.2f} s"


def print_times_by_input(sources: dict[str, Path], grader: Grader, directory: Path) -> None:
    def time_grade(source: Path, *options: object) -> float:
        return run_kernel(directory / "out.csv", "--input", source, *options).seconds

    def time_api(source: Path) -> float:
        method = grader.grade if source.is_file() else grader.grade_many
        return measure_seconds(lambda: method(source))

    interfaces: dict[str, Callable[[Path], float]] = {
        "`inspect`": lambda source: time_python(*KIT, "inspect", source),
        "`grade`": time_grade,
        "`grade --save-predictions`": lambda source: time_grade(source, "--save-predictions"),
        "`grade --report`": lambda source: time_grade(source, "--report", directory / source.stem),
        "`Grader.grade` or `grade_many`, loaded": time_api,
    }
    print(f"| with the starter | {' | '.join(sources)} |")
    print("|" + " --- |" * (len(sources) + 1))
    for name, time_source in interfaces.items():
        cells = [f"{time_source(source):.1f} s" for source in sources.values()]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--cohort-sizes", type=int, nargs="*", default=[100, 1000], metavar="N")
    arguments = parser.parse_args()
    grader = Grader()
    grader.grade(SMALL_SLIDE)  # fills the cache of compiled models
    with tempfile.TemporaryDirectory() as temporary_name:
        directory = Path(temporary_name)
        print_table(time_fixed_commands(directory))
        sources = {
            "small": SMALL_SLIDE,
            "median": write_slide_at_quantile(0.5, directory / "median.tiff"),
        }
        for size in arguments.cohort_sizes:
            sources[f"{size:,} small"] = link_cohort(directory / f"cohort-{size}", size)
        print()
        print_times_by_input(sources, grader, directory)


if __name__ == "__main__":
    main()
