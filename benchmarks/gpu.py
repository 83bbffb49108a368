"""The fused GPU path against the eager one: bytes moved, time, memory and error.

Without a GPU it counts the bytes, and measures the error of one view of each real biopsy on the
CPU, which takes a few minutes. With one it takes about three minutes, mostly in `torch.compile`.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks.runs import DATA, print_table
from panda_kit.bundle.pnd_import import B0, B1
from panda_kit.inference.devices import get_device_name, select_devices
from panda_kit.inference.runtimes.fused.folding import fold_encoder
from panda_kit.inference.runtimes.fused.selection import (
    CompiledEncoder,
    build_probe_batch,
    compile_architecture,
    time_image,
)
from panda_kit.inference.runtimes.torch_runtime import BackboneReplica, GpuLimits
from panda_kit.models.encoder import build_encoder
from panda_kit.models.pooling import AveragePooling
from panda_kit.models.tta import VIEWS
from testing.memory_traffic import count_pass_bytes
from testing.real_checkpoint import load_real_network, read_real_mosaics

MOSAIC_SIDE_PX = 1536
ROUND_COUNT = 7
ARCHITECTURES = {"B0": B0.network, "B1": B1.network}
Row = tuple[str, str]


def measure_bytes() -> Iterator[Row]:
    for name, spec in ARCHITECTURES.items():
        encoder: Any = build_encoder(spec).eval()
        encoder.to("meta", memory_format=torch.channels_last)
        folded = fold_encoder(encoder, MOSAIC_SIDE_PX)
        fused_bytes = count_pass_bytes(folded, MOSAIC_SIDE_PX)
        encoder.backbone.half()
        encoder.backbone.conv_stem.register_forward_pre_hook(lambda _, inputs: inputs[0].half())
        eager_bytes = count_pass_bytes(encoder, MOSAIC_SIDE_PX)
        summary = f"{eager_bytes / 1e9:.2f} / {fused_bytes / 1e9:.2f}"
        yield f"{name}: GB a pass, eager / fused", summary


def measure_speed(name: str, device: torch.device) -> Iterator[Row]:
    """The paths take turns, and each reports its median."""
    encoder = build_encoder(ARCHITECTURES[name]).eval()
    replica = BackboneReplica(encoder, AveragePooling(), device, True, MOSAIC_SIDE_PX**2)
    pixels = build_probe_batch(MOSAIC_SIDE_PX, replica.batch_size, device)
    folded = fold_encoder(replica.encoder, MOSAIC_SIDE_PX)
    paths: dict[str, Any] = {
        "eager": lambda batch: replica.encode_batch(batch, use_fp16=True),
        "fused": folded,
        "fused and compiled": CompiledEncoder(folded, compile_architecture(folded), len(pixels)),
    }
    costs = {}
    for path_name, encode in paths.items():
        torch.cuda.reset_peak_memory_stats()
        start_time = time.perf_counter()
        time_image(encode, pixels)
        memory_gb = torch.cuda.max_memory_allocated() / 1e9
        costs[path_name] = f"{memory_gb:.1f} GB; first use {time.perf_counter() - start_time:.0f} s"
    rounds = [[time_image(encode, pixels) for encode in paths.values()] for _ in range(ROUND_COUNT)]
    medians = [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]
    for path_name, seconds in zip(paths, medians, strict=True):
        timing = f"{seconds * 1e3:.2f} ms a pass, **{medians[0] / seconds:.2f}×**"
        yield f"{name}, {path_name}", f"{timing}; {costs[path_name]}"


def measure_error(device: torch.device, with_compilation: bool) -> Iterator[Row]:
    network = load_real_network(DATA)
    mosaics = list(read_real_mosaics(DATA).values())
    is_gpu = device.type == "cuda"
    views = VIEWS if is_gpu else VIEWS[:1]
    arguments = network.encoder, AveragePooling(), device
    replica = BackboneReplica(*arguments, use_fp16=True, pixels_per_image=MOSAIC_SIDE_PX**2)

    def compute_scores(replica: BackboneReplica) -> Tensor:
        scores = []
        for mosaic in mosaics:
            features = replica.embed_images([(mosaic, view) for view in views])
            scores.append(network.readout(features).mean(0).sigmoid().sum())
        return torch.stack(scores)

    fp32_replica = copy.copy(replica)
    fp32_replica.use_fp16 = False
    expected = compute_scores(fp32_replica)
    folded = fold_encoder(replica.encoder, MOSAIC_SIDE_PX)
    paths: dict[str, Any] = {"eager": None, "fused": folded} if is_gpu else {"fused": folded}
    if with_compilation:
        compiled_function = compile_architecture(folded)
        paths["fused and compiled"] = CompiledEncoder(folded, compiled_function, len(views))
    for path_name, fused_encoder in paths.items():
        replica.fused_encoder = fused_encoder
        errors = (compute_scores(replica) - expected).abs()
        summary = f"largest {errors.max():.4f}, mean {errors.mean():.4f}"
        yield f"real checkpoint, {path_name}: error against fp32", summary


@torch.inference_mode()
def measure_parts(parts: list[str]) -> list[Row]:
    device = select_devices("auto")[0]
    gpus = [device] if device.type == "cuda" else []
    rows = [("device", f"{get_device_name(device)}, torch {torch.__version__}")]
    with GpuLimits(gpus):
        if "bytes" in parts:
            rows += measure_bytes()
        for name in ARCHITECTURES:
            if gpus and name in parts:
                rows += measure_speed(name, device)
        if "error" in parts:
            rows += measure_error(device, with_compilation=bool(gpus))
    return rows


if __name__ == "__main__":
    all_parts = ["bytes", *ARCHITECTURES, "error"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=all_parts, default=all_parts, help="what to measure"
    )
    print_table(measure_parts(parser.parse_args().parts))
