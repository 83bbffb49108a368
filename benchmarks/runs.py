"""What benchmarks share: running `kernel.py` as a user does, synthetic slides and tables."""

import math
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from panda_kit.bundle import Manifest
from panda_kit.bundle.steps import build_step
from panda_kit.execution.resources import MemoryMonitor
from panda_kit.execution.time_budget import parse_duration
from panda_kit.grading.results import get_sidecar_path
from panda_kit.slides.synthetic import SyntheticSlide
from train.recipe import load_recipe
from train.slides.members import collect_dependencies, plan_steps
from train.specs import SlideRecipe

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT.parent / "shared/data"
CORE_LENGTH_FRACTION = 0.8  # of the diagonal; gives a median slide about 45 tiles of 256 px
Row = tuple[str, object]


@dataclass(frozen=True)
class KernelRun:
    seconds: float
    peak_gb: float  # of all its processes together
    status: int
    text: str
    details: pd.DataFrame


def run_kernel(output: Path, *arguments: object) -> KernelRun:
    """Grade without resuming from an earlier run."""
    details_path = get_sidecar_path(output, "details.csv")
    for path in details_path, get_sidecar_path(output, "journal.jsonl"):
        path.unlink(missing_ok=True)
    command = _build_kernel_command("--output", output, *arguments)
    start_time = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        with MemoryMonitor(process.pid) as memory:
            text, _ = process.communicate()
        seconds = time.monotonic() - start_time
    if process.returncode > 1:
        raise SystemExit(f"kernel.py ended with status {process.returncode}")
    details = pd.DataFrame()
    if details_path.exists():
        details = pd.read_csv(details_path, index_col="image_id")
    return KernelRun(seconds, memory.peak_bytes / 1e9, process.returncode, text, details)


def compare_dry_run(real_run: KernelRun, *arguments: object) -> tuple[str, str]:
    """Return a dry run's projection beside the real run's time, and the dry run's output."""
    command = _build_kernel_command("--dry-run", *arguments)
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
    [projected_seconds] = map(parse_duration, re.findall(r"Projected time for .*?: (.*?) of", text))
    error = projected_seconds / real_run.seconds - 1
    return f"{projected_seconds:.0f} s for {real_run.seconds:.0f} s: {error:+.1%}", text


def print_table(rows: Mapping[str, object] | Iterable[Row]) -> None:
    print("| measure | result |", "| --- | --- |", sep="\n")
    for measure, result in rows.items() if isinstance(rows, Mapping) else rows:
        print(f"| {measure} | {result} |", flush=True)


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.monotonic()
    function()
    return time.monotonic() - start_time


def read_panda_sizes() -> pd.DataFrame:
    """Return the size of level 1 of every PANDA training slide, smallest first."""
    sizes = pd.read_csv(DATA / "level1-sizes.csv")
    return sizes.assign(pixels=sizes.width * sizes.height).sort_values("pixels")


def create_synthetic_slide(width: int, height: int, seed: int) -> SyntheticSlide:
    core_length = round(CORE_LENGTH_FRACTION * math.hypot(width, height))
    return SyntheticSlide(seed % 6, seed, width, height, core_length)


def write_slide_at_quantile(quantile: float, path: Path, seed: int = 3) -> Path:
    """Write a synthetic slide at this quantile of PANDA's sizes, unless `path` exists."""
    if not path.exists():
        sizes = read_panda_sizes()
        size = sizes.iloc[round(quantile * (len(sizes) - 1))]
        path.parent.mkdir(parents=True, exist_ok=True)
        create_synthetic_slide(int(size.width), int(size.height), seed).write(path)
    return path


def write_mixed_cohort(
    directory: Path, slide_count: int, seed: int, with_level0: bool = False
) -> Path:
    """Write synthetic slides with sizes drawn from PANDA's, and keep those that exist."""
    directory.mkdir(parents=True, exist_ok=True)
    sizes = read_panda_sizes().sample(slide_count, random_state=seed)
    for index, size in enumerate(sizes.itertuples()):
        path = directory / f"g{index:04}.tiff"
        if not path.exists():
            slide = create_synthetic_slide(size.width, size.height, 1000 * seed + index)
            slide.write(path, with_level0)
    return directory


def build_untrained_manifest(recipe_name: str) -> Manifest:
    """Return the manifest that a recipe's bundle will have."""
    recipe = load_recipe(recipe_name, download=False)
    assert isinstance(recipe, SlideRecipe)
    planned_steps = plan_steps(recipe)
    member_names = [name for name, step in planned_steps.items() if step.weight]
    steps = tuple(map(build_step, collect_dependencies(member_names, planned_steps)))
    tilings = {step.tiling: recipe.tilings[step.tiling] for step in steps if step.tiling}
    return Manifest(name=recipe_name, licence="", training_data="", tilings=tilings, steps=steps)


def _build_kernel_command(*arguments: object) -> list[str]:
    return [sys.executable, str(ROOT / "kernel.py"), *map(str, arguments)]
