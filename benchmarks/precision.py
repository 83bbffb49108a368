"""How far bf16 and int8 move a real checkpoint's scores on the CPU. About ten minutes.

Each real biopsy's mosaic runs in eight views. The corrected score also runs the first view in
fp32, and subtracts that view's error from the mean logits. bf16 is emulated by rounding the weights
as the kit does and the activations after each layer, so it runs on any CPU, and is not timed. int8
is NNCF's post-training quantisation, calibrated on these same mosaics: `pip install nncf`.
"""

import argparse
import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.runs import DATA, print_table
from panda_kit.inference.runtimes.bf16_quantisation import round_to_bf16
from panda_kit.inference.runtimes.openvino_export import (
    CALIBRATION_SIDE_PX,
    compile_graphs,
    convert_encoder,
)
from panda_kit.inference.runtimes.openvino_runtime import RequestChain
from panda_kit.models.tta import VIEWS, View, apply_view
from testing.real_checkpoint import load_real_network, read_real_mosaics

MOSAIC_SIDE_PX = 1536
TOLERANCE = 0.03
EncodeFunction = Callable[[np.ndarray, View], Tensor]


def build_fp32_encoder(encoder: Any) -> EncodeFunction:
    graphs = convert_encoder(copy.deepcopy(encoder), MOSAIC_SIDE_PX, "f32")
    return RequestChain(compile_graphs(graphs, stream_count=1)).infer_image


def build_int8_encoder(encoder: Any, mosaics: list[np.ndarray]) -> EncodeFunction:
    import nncf

    graph = convert_encoder(copy.deepcopy(encoder), MOSAIC_SIDE_PX, "f32")["f32"]
    dataset = nncf.Dataset([mosaic[None] for mosaic in mosaics])
    preset = nncf.QuantizationPreset.MIXED
    quantised = nncf.quantize(graph, dataset, preset=preset, subset_size=len(mosaics))
    return RequestChain(compile_graphs({"f32": quantised}, stream_count=1)).infer_image


def build_emulated_bf16_encoder(encoder: Any) -> EncodeFunction:
    """As in the OpenVINO runtime, the stem and the first block stay in fp32."""
    encoder = copy.deepcopy(encoder)
    round_to_bf16(encoder, CALIBRATION_SIDE_PX)
    backbone = encoder.backbone
    blocks = [block for stage in backbone.blocks[1:] for block in stage]
    norms = [layer for block in blocks for layer in (block.bn1, block.bn2)]
    gates = [block.se for block in blocks]
    for layer in [backbone.blocks[0], *blocks, *norms, *gates, backbone.bn2]:
        layer.register_forward_hook(round_output)
    return lambda mosaic, view: encoder(torch.from_numpy(apply_view(mosaic, view))[None])


def round_output(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output.copy_(output.bfloat16())


@torch.no_grad()
def measure_precisions(slide_count: int, precisions: list[str]) -> Iterator[tuple[str, str]]:
    network = load_real_network(DATA)
    mosaics = list(read_real_mosaics(DATA).values())[:slide_count]
    encoders = {"fp32": build_fp32_encoder(network.encoder)}
    if "int8" in precisions:
        encoders["int8"] = build_int8_encoder(network.encoder, mosaics)
    if "bf16" in precisions:
        encoders["bf16"] = build_emulated_bf16_encoder(network.encoder)
    logits = {name: torch.zeros(len(mosaics), len(VIEWS), 5) for name in encoders}
    cpu_seconds = dict.fromkeys(encoders, 0.0)
    for slide_index, view_index in np.ndindex(len(mosaics), len(VIEWS)):
        for name, encode in encoders.items():
            start_time = time.process_time()
            feature_map = encode(mosaics[slide_index], VIEWS[view_index])
            cpu_seconds[name] += time.process_time() - start_time
            logits[name][slide_index, view_index] = network.readout(feature_map.mean(1))

    exact_scores = logits["fp32"].mean(1).sigmoid().sum(1)
    yield "fp32 scores", ", ".join(f"{score:.2f}" for score in exact_scores)
    for name in precisions:
        first_view_error = logits[name][:, 0] - logits["fp32"][:, 0]
        for label, correction in (name, 0), (f"{name}, corrected", first_view_error):
            errors = ((logits[name].mean(1) - correction).sigmoid().sum(1) - exact_scores).abs()
            summary = f"largest {errors.max():.3f}, mean {errors.mean():.3f}"
            yield f"{label}: error", f"{summary}; {(errors > TOLERANCE).sum()} above {TOLERANCE}"
    if "int8" in precisions:
        ratio = cpu_seconds["int8"] / cpu_seconds["fp32"]
        yield "int8 CPU time over fp32's, plain / corrected", f"{ratio:.2f} / {ratio + 1 / 8:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=10, help="how many real biopsies to use")
    parser.add_argument(
        "--precisions",
        nargs="+",
        choices=["bf16", "int8"],
        default=["bf16", "int8"],
        help="the reduced precisions to compare with fp32",
    )
    arguments = parser.parse_args()
    print_table(measure_precisions(arguments.slides, arguments.precisions))
