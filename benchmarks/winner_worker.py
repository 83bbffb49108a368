"""The parts of `benchmarks.winner` that run in a worker process.

There the winner's procedure has the same allocator settings as the kit's own workers.
"""

import statistics
import time
from functools import cache
from pathlib import Path

import numpy as np
import torch

from panda_kit.bundle import open_bundle
from panda_kit.inference.devices import select_devices
from panda_kit.inference.options import GradingOptions
from panda_kit.inference.runtimes import create_runtime
from panda_kit.models.pooling import AveragePooling
from testing.winner_reference import WinnerEnsemble, to_network_input

MOSAIC_SIDE_PX = 1536
# For each architecture: a step of the bundle, the winner's group, and each side's passes a slide.
ARCHITECTURES = [("b0-fold0", 0, 144, 80), ("b1-fold1", 2, 72, 48)]


@cache
def load_winner(checkpoint_directory: Path) -> WinnerEnsemble:
    winner = WinnerEnsemble(checkpoint_directory, device=select_devices("auto")[0])
    with torch.no_grad():  # the first pass of each architecture sets up its kernels
        for models, _ in winner.groups[1:3]:
            models[0](torch.zeros(1, 3, MOSAIC_SIDE_PX, MOSAIC_SIDE_PX, device=winner.device))
    return winner


def time_winner(checkpoint_directory: Path, slide_path: Path) -> tuple[float, float]:
    """Return the winner's score of a slide, and the seconds that it took once loaded."""
    winner = load_winner(checkpoint_directory)
    start_time = time.monotonic()
    score = winner.score_slide(slide_path)
    return float(score), time.monotonic() - start_time


@torch.no_grad()
def time_passes(
    checkpoint_directory: Path, bundle_directory: Path, round_count: int
) -> tuple[str, float, float]:
    """Time single passes in turns, and return the runtime and both sides' seconds a slide."""
    winner = load_winner(checkpoint_directory)
    bundle = open_bundle(bundle_directory)
    runtime = create_runtime(GradingOptions())
    mosaic = np.random.default_rng(0).integers(0, 256, (MOSAIC_SIDE_PX,) * 2 + (3,), np.uint8)
    inputs = to_network_input(mosaic).to(winner.device)
    winner_total = 0.0
    kit_total = 0.0
    for step_name, group_index, winner_pass_count, kit_pass_count in ARCHITECTURES:
        step = bundle.manifest.get_step(step_name)
        embed_images = runtime.load_backbone(bundle, step, AveragePooling())
        models, _ = winner.groups[group_index]
        images = [(mosaic, view) for view in list(step.views)[:4]]
        winner_seconds = []
        kit_seconds = []
        for _ in range(round_count):
            start_time = time.monotonic()
            models[0](inputs).cpu()
            middle_time = time.monotonic()
            embed_images(images, 0)
            winner_seconds.append(middle_time - start_time)
            kit_seconds.append((time.monotonic() - middle_time) / len(images))
        winner_total += winner_pass_count * statistics.median(winner_seconds)
        kit_total += kit_pass_count * statistics.median(kit_seconds)
    return runtime.description, winner_total, kit_total
