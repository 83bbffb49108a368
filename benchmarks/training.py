"""Training speed and memory, compared with a plain version of the winner's pipeline.

    python -m benchmarks.training [cache] [epoch] [loader] [memory] [foundation] [gpu]

The slides are synthetic, with PANDA's sizes. Times are CPU time on one core, unless a row says
that they are wall-clock times.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
import tifffile
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, Dataset

from benchmarks.runs import ROOT, measure_seconds, write_mixed_cohort
from panda_kit.analyses.feature_files import SlideFeatures, write_feature_file
from panda_kit.execution.prefetch import map_in_threads
from panda_kit.execution.resources import MemoryMonitor, get_cpu_count
from panda_kit.isup import encode_ordinal_bins
from panda_kit.slides import SlideRef
from panda_kit.tables import Label, write_table
from testing import winner_reference
from train.engine.augmentation import compose_transforms
from train.engine.backbones import create_network
from train.engine.batches import collate_examples
from train.engine.distributed import ProcessGroup, join_process_group
from train.engine.fingerprints import fingerprint_file
from train.engine.interruptible_budget import InterruptibleBudget
from train.engine.run_directory import Run
from train.engine.trainer import Trainer, TrainingJob, get_autocast_dtype
from train.recipe import load_recipe
from train.slides.caches.tiles import TileCache
from train.slides.cohort import LabelledSlide
from train.slides.datasets import SlideDataset, TileSource
from train.slides.metrics import create_metric_function
from train.slides.reader_pool import ReaderPool
from train.slides.reader_tasks import (
    compute_image_hash,
    describe_quality_problem,
    extract_encoded_tiles,
)
from train.specs import ModelSpec

SLIDE_COUNT = 16
LOADED_SLIDE_COUNT = 96
CPU_EPOCH_SLIDE_COUNT = 4
CPU_BATCH_SIZE = 2  # the smallest for which both sides compute batch statistics
GPU_EPOCH_SLIDE_COUNT = 360
FEATURE_SHAPE = (110, 384)  # DINOv2-S on 5.2 mm² of tissue, in the recipe's tiles
FEATURE_SLIDE_COUNTS = (1_000, 10_000)
CPU = torch.device("cpu")
Timer = Callable[[Callable[[], object]], float]

# Like `panda`, but with a network so small that any growth in memory comes from the slides.
MEMORY_RECIPE = """
name = "memory"
licence = "CC0-1.0"
folds = { count = 4, similarity = false }
tilings.tissue = { microns_per_pixel = 1.94, tile_size = 192, select.kind = "tissue" }

[models.small]
tiling = "tissue"
folds = [0]
most_tiles = 8
pretrained = false
network.backbone.name = "test_resnet"
fit = { epochs = 1, batch_size = 4, learning_rate = 1e-3 }
"""


class Row(NamedTuple):
    measurement: str
    plain: str = ""
    kit: str = ""
    ratio: str = ""


class TrainingBenchmark:
    """Each method `measure_NAME` is the part NAME."""

    def __init__(self, work_directory: Path) -> None:
        self.work_directory = work_directory
        self.pnd = load_recipe("pnd")
        self.panda = load_recipe("panda")

    @cached_property
    def paths(self) -> list[Path]:
        return sorted(
            write_mixed_cohort(self.work_directory / "slides", SLIDE_COUNT, seed=0).iterdir()
        )

    @cached_property
    def slides(self) -> list[LabelledSlide]:
        return [
            LabelledSlide(Label(path.stem, index % 6), SlideRef(path.stem, path), key=path.stem)
            for index, path in enumerate(self.paths)
        ]

    @cached_property
    def tile_cache(self) -> TileCache:
        directory = self.work_directory
        run = Run(directory, directory / "cache", ProcessGroup(CPU), InterruptibleBudget())
        with ReaderPool(get_cpu_count()) as reader_pool:
            tile_cache = TileCache(run, reader_pool, self.pnd.tilings | self.panda.tilings, "jpeg")
            tile_cache.fill_missing(self.slides)
        return tile_cache

    def measure_cache(self) -> Iterator[Row]:
        """All that the stages check, quality and tiles do for a slide."""

        def cache_with_kit(reference: SlideRef) -> None:
            fingerprint_file(reference.path)
            compute_image_hash(reference, 1.94)
            describe_quality_problem(reference)
            for content in extract_encoded_tiles(reference, self.pnd.tilings, "jpeg"):
                (self.work_directory / "kit.npz").write_bytes(content)

        def cache_plainly(reference: SlideRef) -> None:
            write_plain_tiles(reference.path, self.work_directory)
            write_plain_mosaic(reference.path, self.work_directory)

        def time_per_slide(cache_slide: Callable[[SlideRef], None]) -> float:
            cache_slide(self.slides[0].reference)  # warm-up, for the imports
            calls = [partial(cache_slide, slide.reference) for slide in self.slides]
            return sum(map(measure_cpu_time, calls)) / SLIDE_COUNT

        times = time_per_slide(cache_plainly), time_per_slide(cache_with_kit)
        yield compare_times("tile cache for `pnd`, s per slide", *times)

    def measure_epoch(self) -> Iterator[Row]:
        """The winner's B0 on whole mosaics, after a warm-up step."""
        group = ProcessGroup(CPU)
        return self._compare_epochs(group, CPU_EPOCH_SLIDE_COUNT, CPU_BATCH_SIZE, measure_cpu_time)

    def measure_gpu(self) -> Iterator[Row]:
        """The same at the recipe's batch size, in wall-clock time. Both sides load on all cores."""
        batch_size = self.pnd.models["b0"].fit.batch_size
        with join_process_group("cuda") as group:
            yield from self._compare_epochs(
                group, GPU_EPOCH_SLIDE_COUNT, batch_size, measure_seconds
            )

    def measure_loader(self) -> Iterator[Row]:
        """From the cache to a batch, with the recipe's augmentation."""
        models = {f"`pnd` {name}": model for name, model in self.pnd.models.items()}
        models["`panda` b0"] = self.panda.models["b0"]
        cpu_count = get_cpu_count()
        for name, model in models.items():
            dataset = self._create_dataset(model, SLIDE_COUNT)
            cpu_rate = LOADED_SLIDE_COUNT / measure_cpu_time(partial(load_examples, dataset, 1))
            wall_rate = LOADED_SLIDE_COUNT / measure_seconds(
                partial(load_examples, dataset, cpu_count)
            )
            yield Row(f"loader, {name}, slides/s on one core", kit=f"{cpu_rate:.1f}")
            yield Row(f"loader, {name}, slides/s on {cpu_count} cores", kit=f"{wall_rate:.1f}")

    def measure_memory(self) -> Iterator[Row]:
        """The peak memory of a whole run, for two cohort sizes."""
        recipe_path = self.work_directory / "memory.toml"
        recipe_path.write_text(MEMORY_RECIPE, encoding="utf-8")
        for slide_count in (2 * SLIDE_COUNT, 20 * SLIDE_COUNT):
            directory = link_cohort(self.paths, self.work_directory / "memory", slide_count)
            peak = f"{run_training(directory, str(recipe_path)) / 1e9:.2f}"
            yield Row(f"peak memory of a run on {slide_count} slides, GB", kit=peak)

    def measure_foundation(self) -> Iterator[Row]:
        """One epoch of `foundation` on random features in HDF5 files, in wall-clock time."""
        rng = np.random.default_rng(0)
        paths = [self.work_directory / f"{index}.h5" for index in range(SLIDE_COUNT)]
        for path in paths:
            features = rng.standard_normal(FEATURE_SHAPE, np.float32)
            write_feature_file(path, SlideFeatures(features, np.zeros((len(features), 2), int)))
        model_overrides = ["folds=[]", "fit.epochs=1", "pretrained=false"]
        options = [f"--set=models.mil.{override}" for override in model_overrides]
        for slide_count in FEATURE_SLIDE_COUNTS:
            directory = link_cohort(paths, self.work_directory / "foundation", slide_count)
            peak_bytes = run_training(directory, "foundation", "--set=data.features=.", *options)
            seconds = pd.read_csv(directory / "run/metrics.csv").seconds[0]
            summary = f"{seconds:.1f} s; peak memory {peak_bytes / 1e9:.2f} GB"
            yield Row(f"`foundation` epoch on {slide_count:,} slides", kit=summary)

    def _create_dataset(self, model: ModelSpec, slide_count: int) -> SlideDataset:
        slides = [self.slides[index % SLIDE_COUNT] for index in range(slide_count)]
        return SlideDataset(slides, TileSource(self.tile_cache, model), model)

    def _compare_epochs(
        self, group: ProcessGroup, slide_count: int, batch_size: int, timer: Timer
    ) -> Iterator[Row]:
        model = self.pnd.models["b0"]
        plain_network = winner_reference.B0().to(group.device)
        paths = [write_plain_mosaic(path, self.work_directory) for path in self.paths[:slide_count]]

        def time_plain_epoch(length: int) -> float:
            worker_count = group.thread_count if group.device.type == "cuda" else 0
            dataset = PlainMosaicDataset(paths, length, model)
            loader = DataLoader(dataset, batch_size, num_workers=worker_count)
            with torch.backends.cudnn.flags(enabled=True):  # torch's defaults
                return timer(lambda: train_plain_epoch(plain_network, loader, group.device))

        def time_kit_epoch(length: int, precision: str) -> float:
            changes = {"epochs": 1, "batch_size": batch_size, "precision": precision}
            network = create_network(model.network, pretrained=False, seed=0)
            spec = model.fit.model_copy(update=changes)
            trainer = Trainer(network, spec, group, InterruptibleBudget())
            job = TrainingJob(
                name="b0",
                key="",
                seed=0,
                checkpoint_path=self.work_directory / f"{precision}-{length}.pt",
                training_set=self._create_dataset(model, length),
                validation_set=self._create_dataset(model, 0),
                compute_metrics=create_metric_function(model, self.pnd.combine),
                report_epoch=lambda history: None,
            )
            return timer(lambda: trainer.fit(job))

        time_plain_epoch(batch_size)
        plain_seconds = time_plain_epoch(slide_count) / slide_count
        for precision in ("mixed", "fp32") if get_autocast_dtype(group.device) else ("fp32",):
            time_kit_epoch(batch_size, precision)
            kit_seconds = time_kit_epoch(slide_count, precision) / slide_count
            yield compare_times(f"B0 epoch, {precision}, s per slide", plain_seconds, kit_seconds)


class PlainMosaicDataset(Dataset):
    def __init__(self, paths: list[Path], length: int, model: ModelSpec) -> None:
        self.paths = paths
        self.length = length
        self.transform = compose_transforms(model.augment.mosaic)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, np.ndarray]:
        mosaic = np.load(self.paths[index % len(self.paths)])["arr_0"]
        inputs = winner_reference.to_network_input(self.transform(image=mosaic)["image"])
        return inputs[0], encode_ordinal_bins([index % 6])[0]


def read_level1(path: Path) -> np.ndarray:
    return tifffile.imread(path, key=0)  # These files omit level 0, which neither side reads.


def write_plain_tiles(path: Path, directory: Path) -> None:
    """For the B1s, the winner reads the slide once per grid, and saves each tile as a PNG."""
    with zipfile.ZipFile(directory / "plain.zip", "w") as archive:
        for is_shifted in (False, True):
            tiles = winner_reference.extract_tiles(read_level1(path), 192, 64, is_shifted)
            for index, tile in enumerate(tiles):
                content = cv2.imencode(".png", tile)[1].tobytes()
                archive.writestr(f"{is_shifted}_{index}.png", content)


def write_plain_mosaic(path: Path, directory: Path) -> Path:
    """For the B0s, the winner saves one grid as a compressed mosaic."""
    tiles = winner_reference.extract_tiles(read_level1(path), 256, 36, False)
    mosaic = np.vstack([np.hstack(tiles[start : start + 6]) for start in range(0, 36, 6)])
    mosaic_path = directory / f"{path.stem}.npz"
    np.savez_compressed(mosaic_path, mosaic)
    return mosaic_path


def train_plain_epoch(network: torch.nn.Module, loader: DataLoader, device: torch.device) -> None:
    optimiser = torch.optim.Adam(network.parameters(), 3e-4)
    for inputs, targets in loader:
        optimiser.zero_grad()
        loss = binary_cross_entropy_with_logits(network(inputs.to(device)), targets.to(device))
        loss.backward()
        optimiser.step()
        loss.item()


def load_examples(dataset: SlideDataset, thread_count: int) -> None:
    examples = map_in_threads(
        lambda index: dataset.get_example(index % SLIDE_COUNT, np.random.default_rng(index)),
        range(LOADED_SLIDE_COUNT),
        thread_count,
    )
    for example in examples:
        collate_examples([example], CPU)


def link_cohort(paths: list[Path], parent_directory: Path, slide_count: int) -> Path:
    """Create a data directory of `slide_count` hard links to `paths`, with a label table."""
    directory = parent_directory / str(slide_count)
    directory.mkdir(parents=True)
    for index in range(slide_count):
        path = paths[index % len(paths)]
        os.link(path, directory / f"{index}{path.suffix}")
    rows = [(index, index % 6) for index in range(slide_count)]
    write_table(directory / "train.csv", ["image_id", "isup_grade"], rows)
    return directory


def run_training(data_directory: Path, *arguments: str) -> float:
    """Train into `data_directory/run` in a subprocess, and return its peak memory in bytes."""
    options = [f"--data={data_directory}", f"--output={data_directory / 'run'}"]
    command = [sys.executable, "-m", "train", *arguments, *options]
    with subprocess.Popen(command, cwd=ROOT) as process, MemoryMonitor(process.pid) as monitor:
        if process.wait():
            raise SystemExit(process.returncode)
    return monitor.peak_bytes


def measure_cpu_time(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def compare_times(measurement: str, plain_seconds: float, kit_seconds: float) -> Row:
    ratio = f"{plain_seconds / kit_seconds:.1f}×"
    return Row(measurement, f"{plain_seconds:.3g}", f"{kit_seconds:.3g}", ratio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_parts = ["cache", "epoch", "loader", "memory", "foundation"]
    parser.add_argument("parts", nargs="*", default=default_parts, help="default: all but gpu")
    parts = parser.parse_args().parts
    torch.set_num_threads(1)
    print("| measurement | plain | panda-kit | ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as directory:
        benchmark = TrainingBenchmark(Path(directory))
        for part in parts:
            for row in getattr(benchmark, f"measure_{part}")():
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
