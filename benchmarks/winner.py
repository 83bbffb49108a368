"""The kit against the winner's procedure: speed, scores, start-up and memory.

About 30 minutes on two cores, or one minute with `--passes-only`. On a GPU, which both sides then
use, give `--copies 500 --rounds 2`. The two sides take turns, with the same allocator settings.
"""

import argparse
import os
import re
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import timm

from benchmarks import winner_worker
from benchmarks.runs import (
    DATA,
    KernelRun,
    Row,
    compare_dry_run,
    print_table,
    run_kernel,
    write_slide_at_quantile,
)
from panda_kit.bundle.pnd_import import import_pnd_checkpoints
from panda_kit.execution.worker import Worker
from testing.fake_checkpoints import write_fake_checkpoints

WINNER_TIMEOUT_SECONDS = 3600


def build_fake_bundle(work_directory: Path) -> Path:
    """Write the fake checkpoints and their bundle, unless they exist, and return the bundle."""
    bundle_directory = work_directory / "bundle"
    if not bundle_directory.exists():
        imagenet = timm.create_model("efficientnet_b0.ra_in1k", pretrained=True)
        checkpoint_directory = work_directory / "checkpoints"
        write_fake_checkpoints(checkpoint_directory, sampled_tile_count=9, imagenet=imagenet)
        import_pnd_checkpoints(checkpoint_directory, bundle_directory)
    return bundle_directory


def list_real_slides() -> list[Path]:
    return sorted((DATA / "panda/train_images").glob("*.tiff"))


def link_cohort(directory: Path, copy_count: int) -> Path:
    """Link each real slide `copy_count` times, as `ID-0`, `ID-1` and so on."""
    directory.mkdir()
    for path in list_real_slides():
        for index in range(copy_count):
            (directory / f"{path.stem}-{index}.tiff").symlink_to(path)
    return directory


def run_kit(work_directory: Path, source: Path, *options: object) -> KernelRun:
    weights = work_directory / "bundle"
    output = work_directory / "out.csv"
    return run_kernel(output, "--input", source, "--weights", weights, "--overwrite", *options)


def compare_passes(directory: Path, worker: Worker, round_count: int) -> Iterator[Row]:
    """A pass's time does not depend on the weights, so these are fitted only roughly."""
    checkpoint_directory = directory / "checkpoints"
    write_fake_checkpoints(checkpoint_directory, downsample_factor=8, slide_count=6)
    bundle = import_pnd_checkpoints(checkpoint_directory, directory / "bundle")
    runtime, winner_seconds, kit_seconds = worker.call(
        winner_worker.time_passes, checkpoint_directory, bundle.directory, round_count
    )
    yield "runtime", runtime
    yield "winner, a slide's 216 passes", f"{winner_seconds:.3g} s"
    yield "kit, a slide's 128 passes", format_speed(kit_seconds, winner_seconds)


def compare_runs(
    work_directory: Path, cohort: Path, worker: Worker, round_count: int
) -> Iterator[Row]:
    checkpoint_directory = work_directory / "checkpoints"
    path = list_real_slides()[0]
    winner_durations = []
    runs = []
    for _ in range(round_count):
        expected_score, seconds = worker.call(winner_worker.time_winner, checkpoint_directory, path)
        winner_durations.append(seconds)
        runs.append(run_kit(work_directory, cohort))
    winner_seconds = statistics.median(winner_durations)
    slide_count = len(runs[0].details)
    yield "runtime", re.findall(r"(?:torch|OpenVINO) \w+ on [^;,).]+", runs[0].text)[0]
    yield "winner, a slide", f"{winner_seconds:.3g} s"
    for index, run in enumerate(runs, 1):
        label = f"kit, a slide (of {slide_count}, start-up included), run {index}"
        yield label, format_speed(run.seconds / slide_count, winner_seconds)
    error = abs(runs[-1].details.score[f"{path.stem}-0"] - expected_score)
    yield "difference from the winner's score", f"{error:.6f}"
    yield "peak memory", f"{runs[-1].peak_gb:.2f} GB"


def measure_overheads(work_directory: Path, cohort: Path) -> Iterator[Row]:
    empty_slide = work_directory / "empty.tiff"
    empty_slide.touch()  # it is rejected at once, so a run on it is start-up alone
    first_run = run_kit(work_directory, empty_slide)
    later_run = run_kit(work_directory, empty_slide)
    yield "start-up, first / later", f"{first_run.seconds:.1f} s / {later_run.seconds:.1f} s"
    largest_run = run_kit(
        work_directory, write_slide_at_quantile(1, work_directory / "largest.tiff")
    )
    yield "largest slide", f"{largest_run.seconds:.1f} s in {largest_run.peak_gb:.2f} GB"
    plain_run = run_kit(work_directory, cohort)
    projection, _ = compare_dry_run(
        plain_run, "--input", cohort, "--weights", work_directory / "bundle"
    )
    yield "--dry-run projects", projection
    report_run = run_kit(work_directory, cohort, "--report", cohort.with_name("report"))
    yield "--report adds", f"{report_run.seconds / plain_run.seconds - 1:+.1%}"


def format_speed(kit_seconds: float, winner_seconds: float) -> str:
    return f"{kit_seconds:.3g} s, **{winner_seconds / kit_seconds:.1f}×**"


def measure_winner(arguments: argparse.Namespace) -> Iterator[Row]:
    with (
        closing(Worker("winner", WINNER_TIMEOUT_SECONDS)) as worker,
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        if arguments.passes_only:
            yield from compare_passes(Path(temporary_directory), worker, arguments.rounds)
            return
        build_fake_bundle(arguments.work)
        os.environ["XDG_CACHE_HOME"] = temporary_directory  # so that the first start-up compiles
        cohort = link_cohort(Path(temporary_directory) / "slides", arguments.copies)
        if not arguments.skip_overheads:
            yield from measure_overheads(arguments.work, cohort)
        yield from compare_runs(arguments.work, cohort, worker, arguments.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work", type=Path, default=Path("runs/winner"), help="where the fake weights are kept"
    )
    parser.add_argument("--copies", type=int, default=1, help="copies of each real slide to grade")
    parser.add_argument("--rounds", type=int, default=3, help="how many turns each side takes")
    parser.add_argument(
        "--passes-only", action="store_true", help="time single passes instead of whole runs"
    )
    parser.add_argument(
        "--skip-overheads", action="store_true", help="omit start-up, --dry-run and --report"
    )
    print_table(measure_winner(parser.parse_args()))
