"""Compare one fp32 pass over a mosaic with the CPU's peak rates, and bound further savings.

This takes about two minutes. The variants are interleaved, so that other load slows them equally.
"""

import copy
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.runs import measure_seconds, print_table, write_mixed_cohort
from panda_kit.bundle.pnd_import import B0, TILINGS
from panda_kit.execution.resources import get_cpu_count
from panda_kit.inference.runtimes.openvino_export import compile_graphs, convert_encoder
from panda_kit.inference.runtimes.openvino_runtime import RequestChain
from panda_kit.models.encoder import Encoder
from panda_kit.tiling import tile_slide

MOSAIC_SIDE_PX = 1536
TILE_SIDE_PX = 256
ROUND_COUNT = 9
MATRIX_SIDE = 4096
COPY_BYTES = 2**28
FLOAT_BYTES = 4


def prepare_passes(encoder: Encoder, side_px: int, stream_count: int) -> Callable[[], None]:
    """Return a function that processes as many pixels as one mosaic for each CPU core."""
    image = np.zeros((side_px, side_px, 3), np.uint8)
    graphs = convert_encoder(copy.deepcopy(encoder), side_px, "f32")
    models = compile_graphs(graphs, stream_count)
    chains = [RequestChain(models) for _ in range(stream_count)]
    image_count = get_cpu_count() * MOSAIC_SIDE_PX**2 // side_px**2

    def run_stream(chain: RequestChain) -> None:
        for _ in range(image_count // stream_count):
            chain.infer_image(image, "identity")

    def run_passes() -> None:
        with ThreadPoolExecutor(stream_count) as executor:
            list(executor.map(run_stream, chains))

    return run_passes


def count_operations(encoder: Encoder) -> tuple[float, float]:
    """Return a pass's multiply-adds, and the bytes that its convolutions read and write."""
    totals = np.zeros(2)

    def count_layer(layer: Any, inputs: Any, outputs: torch.Tensor) -> None:
        if outputs.shape[-1] > 1:  # a gate's 1 × 1 map does not grow with the image
            totals[0] += outputs.numel() * layer.weight[0].numel()
            totals[1] += FLOAT_BYTES * (inputs[0].numel() + outputs.numel())

    hooked_encoder = copy.deepcopy(encoder)
    for layer in hooked_encoder.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_hook(count_layer)
    hooked_encoder(torch.zeros(1, TILE_SIDE_PX, TILE_SIDE_PX, 3))
    return tuple(totals * (MOSAIC_SIDE_PX / TILE_SIDE_PX) ** 2)


def replace_silu_with_relu(encoder: Encoder) -> Encoder:
    encoder = copy.deepcopy(encoder)
    for name, layer in list(encoder.named_modules()):
        if isinstance(layer, nn.SiLU):
            encoder.set_submodule(name, nn.ReLU())
    return encoder


def measure_blank_fraction(directory: Path) -> float:
    """Return the fraction of the winner's tiles that are white, over a synthetic cohort."""
    fractions = []
    for path in write_mixed_cohort(directory, 60, seed=2).iterdir():
        for grids in tile_slide(path, TILINGS).tiles.values():
            fractions += [(grid.pixels.min(axis=(1, 2, 3)) == 255).mean() for grid in grids]
    return float(np.mean(fractions))


@torch.no_grad()
def main() -> None:
    assert B0.network.backbone
    cpu_count = get_cpu_count()
    encoder = Encoder(B0.network.input, B0.network.backbone).eval()
    matrix = torch.randn(MATRIX_SIDE, MATRIX_SIDE)
    buffers = torch.ones(2, COPY_BYTES // FLOAT_BYTES)
    variants = {
        "a stream for each core": prepare_passes(encoder, MOSAIC_SIDE_PX, cpu_count),
        "activations that cost nothing (ReLU for SiLU)": prepare_passes(
            replace_silu_with_relu(encoder), MOSAIC_SIDE_PX, 1
        ),
        "no traffic beyond the caches (256 px at a time)": prepare_passes(
            encoder, TILE_SIDE_PX, cpu_count
        ),
    }
    workloads = {
        "baseline": prepare_passes(encoder, MOSAIC_SIDE_PX, 1),
        "multiply": lambda: matrix @ matrix,
        "copy": lambda: buffers[0].copy_(buffers[1]),
        **variants,
    }
    timings: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(ROUND_COUNT):
        for name, workload in workloads.items():
            timings[name].append(measure_seconds(workload))
    seconds = {name: statistics.median(values) for name, values in timings.items()}

    pass_seconds = seconds["baseline"] / cpu_count
    rows = {"a pass of EfficientNet-B0 over a mosaic": f"{pass_seconds * 1e3:.0f} ms"}
    multiply_add_count, byte_count = count_operations(encoder)
    for unit, amount, rate in [
        ("multiply-adds", multiply_add_count, MATRIX_SIDE**3 / seconds["multiply"]),
        ("bytes", byte_count, 2 * COPY_BYTES / seconds["copy"]),
    ]:
        name = f"its {amount / 1e9:.1f} G {unit}, at the CPU's {rate / 1e9:.0f} G a second"
        rows[name] = f"{amount / rate * 1e3:.0f} ms"
    for name in variants:
        rows[name] = f"{seconds[name] / seconds['baseline'] - 1:+.0%}"
    blank_fraction = measure_blank_fraction(Path("runs/winner/mixed"))
    rows["no work on blank tiles, at best"] = f"{-blank_fraction:+.0%}"
    print_table(rows)


if __name__ == "__main__":
    main()
