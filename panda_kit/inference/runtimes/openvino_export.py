"""Convert a backbone to OpenVINO graphs, and compile them for this CPU."""

import io
import math
import sys
import warnings
from typing import TYPE_CHECKING, Any
from zipfile import ZipFile

import numpy as np
import torch

from panda_kit.bundle import Bundle, Step
from panda_kit.execution.resources import get_cpu_count
from panda_kit.inference.runtimes.base import load_encoder
from panda_kit.inference.runtimes.bf16_quantisation import round_to_bf16
from panda_kit.inference.runtimes.probe_images import PROBE_SIDE_PX

if TYPE_CHECKING:
    from panda_kit.models.encoder import Encoder

# OpenVINO reports every import to its makers unless this module cannot be imported.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
import openvino as ov  # noqa: E402
from openvino import opset13  # noqa: E402

# Creating OpenVINO's first array takes a lock and releases the GIL, so two threads that do it at
# the same time deadlock.
_ = ov.Tensor(ov.Type.u8, [1]).data

# A large image is calibrated on a small one whose side has the same remainder, and so the same
# padding in each strided layer.
CALIBRATION_SIDE_PX = 256
MAX_TOTAL_STRIDE = 64
# A spatial mean over a feature map at least this high is computed in two stages.
MIN_SPLIT_MEAN_HEIGHT = 192
# Part of the cache key of compiled graphs. Increase it whenever the exported graphs change.
EXPORT_VERSION = 2


def export_compiled_backbone(
    bundle: Bundle, step: Step, image_size: int, precision: str, stream_count: int
) -> bytes:
    """Return a zip archive of a step's compiled graphs, each named by its precision."""
    graphs = convert_encoder(load_encoder(bundle, step), image_size, precision)
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as archive:
        for name, model in zip(graphs, compile_graphs(graphs, stream_count), strict=True):
            archive.writestr(name, model.export_model().getvalue())
    return buffer.getvalue()


def compile_graphs(graphs: dict[str, Any], stream_count: int) -> list[Any]:
    """Compile the graphs of `convert_encoder` for `stream_count` concurrent images."""
    core = ov.Core()
    models = []
    for precision, graph in graphs.items():
        config = build_compile_config(precision, stream_count)
        if any(node.get_type_name() == "GroupNormalization" for node in graph.get_ops()):
            config["SNIPPETS_MODE"] = "DISABLE"  # its fused kernel crashes OpenVINO in a ResNet
        models.append(core.compile_model(graph, "CPU", config))
    return models


def build_compile_config(precision: str, stream_count: int) -> dict[str, Any]:
    """Return OpenVINO's settings for compiling or importing a graph."""
    return {
        "INFERENCE_PRECISION_HINT": precision,
        "NUM_STREAMS": stream_count,
        "INFERENCE_NUM_THREADS": get_cpu_count(),
        "ENABLE_CPU_PINNING": False,  # the reader processes share these cores
    }


def convert_encoder(encoder: "Encoder", image_size: int, precision: str) -> dict[str, Any]:
    """Convert an encoder to graphs that run one after the other, keyed by their precisions.

    Args:
        encoder: It is modified, and must not be used afterwards. The graphs take the channels in
            the backbone's order.
        image_size: The side of an input image, in pixels.
        precision: "f32" or "bf16".
    """
    if precision == "bf16":
        has_fixed_size = hasattr(encoder.backbone, "patch_embed")
        calibration_side = image_size
        if image_size > PROBE_SIDE_PX and not has_fixed_size:
            calibration_side = CALIBRATION_SIDE_PX + image_size % MAX_TOTAL_STRIDE
        round_to_bf16(encoder, calibration_side)
    encoder.bgr = False  # OpenCV swaps the channels much faster than OpenVINO
    example = torch.zeros(1, image_size, image_size, 3, dtype=torch.uint8)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.export.export(encoder, (example,))
        graph = ov.convert_model(program, input=[(list(example.shape), ov.Type.u8)])
    if precision == "f32":
        _split_spatial_means(graph)
    bottleneck = _find_first_bottleneck(graph, image_size) if precision == "bf16" else None
    if bottleneck:
        stem_graph, body_graph = _split_graph(graph, bottleneck)
        return {"f32": stem_graph, "bf16": body_graph}
    return {precision: graph}


def _split_spatial_means(graph: Any) -> None:
    """Average large feature maps over their height first, and then over their width.

    In OpenVINO, one mean over the 768 × 768 positions of a squeeze-and-excite block accumulates
    enough rounding error to change a slide's score by more than 0.001.
    """
    for node in graph.get_ordered_ops():
        if node.get_type_name() != "ReduceMean":
            continue
        source = node.input_value(0)
        shape = list(source.get_partial_shape().get_min_shape())
        axes = sorted(axis % len(shape) for axis in _get_reduction_axes(node))
        if axes == [2, 3] and shape[2] >= MIN_SPLIT_MEAN_HEIGHT:
            column_sums = opset13.reduce_sum(source, np.array([2]), keep_dims=True)
            column_means = opset13.multiply(column_sums, np.float32(1 / shape[2]))
            node.input(0).replace_source_output(column_means.output(0))
    graph.validate_nodes_and_infer_types()


def _get_reduction_axes(node: Any) -> list[int]:
    """Return a reduction's axes, or an empty list if the graph computes them."""
    axes = node.input_value(1).get_node()
    return axes.get_vector().tolist() if axes.get_type_name() == "Constant" else []


def _find_first_bottleneck(graph: Any, image_size: int) -> Any:
    """Find the narrowest half-resolution map, after a depthwise layer, that no edge bypasses.

    Up to there, the signal is small beside each channel's mean, and bf16 would round it away.
    """
    half_resolution = [math.ceil(image_size / 2)] * 2
    candidates = []
    pending_consumers: set[str] = set()
    is_after_depthwise = False
    for node in graph.get_ordered_ops():
        if node.get_type_name() == "Constant":
            continue
        is_after_depthwise |= node.get_type_name() == "GroupConvolution"
        pending_consumers.discard(node.get_name())
        resolution = list(node.get_output_partial_shape(0).get_max_shape())[2:]
        if is_after_depthwise and not pending_consumers and resolution == half_resolution:
            candidates.append(node.output(0))
        for output in node.outputs():
            consumers = output.get_target_inputs()
            pending_consumers |= {consumer.get_node().get_name() for consumer in consumers}
    return min(reversed(candidates), key=lambda output: output.shape[1], default=None)


def _split_graph(graph: Any, output: Any) -> tuple[Any, Any]:
    """Split at `output`, which is passed on with its channels last, as both halves store it."""
    consumers = output.get_target_inputs()
    first_result = opset13.transpose(output, [0, 2, 3, 1])
    second_parameter = opset13.parameter(first_result.shape, ov.Type.f32)
    channels_first = opset13.transpose(second_parameter, [0, 3, 1, 2]).output(0)
    for consumer in consumers:
        consumer.replace_source_output(channels_first)
    first_graph = ov.Model([first_result], graph.get_parameters())
    second_graph = ov.Model(graph.get_results(), [second_parameter])
    return first_graph, second_graph
