"""Rewrite the torch.fx graph of any timm backbone so that inference moves fewer bytes.

Each rewrite matches a pattern of layers, not an architecture, and leaves the rest as it is.
"""

import copy
import operator
from typing import Any

import torch
from timm.layers import BatchNormAct2d, Conv2dSame, get_notrace_functions, get_notrace_modules
from timm.layers.padding import get_same_padding
from torch import Tensor, fx, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.nn.utils import convert_conv2d_weight_memory_format, fuse_conv_bn_eval

from panda_kit.inference.runtimes.fused.layers import (
    ACTIVATIONS,
    FusedDepthwiseConv,
    GatedProjection,
)
from panda_kit.models.encoder import Encoder

# Exact types: a subclass such as `StdConv2d` transforms its weights when it runs.
CONVOLUTION_TYPES = nn.Conv2d, Conv2dSame
NORM_TYPES = nn.BatchNorm2d, BatchNormAct2d
FP32_LAYER_TYPES = FusedDepthwiseConv, GatedProjection, nn.BatchNorm2d
MAX_DEPTHWISE_KERNEL_SIZE = 7  # the kernel's loops are unrolled
ACTIVATION_NAMES = {layer_type: name for name, layer_type in ACTIVATIONS.items()}


class FoldedBackbone(nn.Module):
    """A rewritten graph, with the attributes of a timm backbone that `Encoder` reads."""

    def __init__(self, graph_module: fx.GraphModule, backbone: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.graph_module = graph_module
        self.dtype = dtype
        self.num_prefix_tokens = getattr(backbone, "num_prefix_tokens", 0)
        self.output_fmt = getattr(backbone, "output_fmt", "NCHW")

    def forward_features(self, inputs: Tensor) -> Tensor:
        """Run the graph on (images, 3, height, width) inputs."""
        return self.graph_module(inputs.to(self.dtype))


@torch.no_grad()
def fold_encoder(encoder: Encoder, image_size: int, dtype: torch.dtype = torch.float16) -> Encoder:
    """Return a copy of an encoder that computes the same features with less memory traffic.

    Batch norms are folded into convolutions, squeeze-and-excitation gates into the projections that
    follow them, and each depthwise convolution absorbs its padding, biases, activations and mean.

    Args:
        encoder: In evaluation mode and fp32, on any device.
        image_size: The side of the images, in pixels. The copy accepts no other size.
        dtype: The type of the activations and of most weights, in place of autocast.
    """
    folded = copy.deepcopy(encoder)
    root = _FeatureExtractor(folded.backbone).eval()
    tracer = _Tracer(autowrap_functions=tuple(get_notrace_functions()))
    graph_module = fx.GraphModule(root, tracer.trace(root))
    ShapeProp(graph_module).propagate(folded.scale.new_zeros(1, 3, image_size, image_size))
    rewriter = _GraphRewriter(graph_module)
    for rewrite in rewriter.fold_norm, rewriter.drop_no_op, rewriter.fold_gate:
        for node in list(graph_module.graph.nodes):
            rewrite(node)
    for node in list(filter(rewriter.is_fusable_depthwise, graph_module.graph.nodes)):
        rewriter.fuse_depthwise(node)
    graph_module.delete_all_unused_submodules()
    graph_module.recompile()
    _convert_weights(graph_module, dtype)
    folded.backbone = FoldedBackbone(graph_module, encoder.backbone, dtype)
    return folded.requires_grad_(False).eval()


def _convert_weights(graph_module: fx.GraphModule, dtype: torch.dtype) -> None:
    fp32_layers = {
        name: copy.deepcopy(layer)
        for name, layer in graph_module.named_modules()
        if isinstance(layer, FP32_LAYER_TYPES)
    }
    graph_module.to(dtype)
    convert_conv2d_weight_memory_format(graph_module, torch.channels_last)
    for name, layer in fp32_layers.items():
        graph_module.set_submodule(name, layer)


class _FeatureExtractor(nn.Module):
    """The root of the trace. It hides the optional parameters of `forward_features` from fx."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        # fx finds timm's untraceable functions only in the globals of a `forward` that it calls.
        backbone.forward = backbone.forward_features
        self.backbone = backbone

    def forward(self, inputs: Tensor) -> Tensor:
        return self.backbone(inputs)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, qualified_name: str) -> bool:
        leaf_types = nn.Conv2d, nn.BatchNorm2d, *get_notrace_modules()
        return isinstance(module, leaf_types) or super().is_leaf_module(module, qualified_name)


class _GraphRewriter:
    """The rewrites. Each takes a node, and does nothing unless its pattern starts there."""

    def __init__(self, graph_module: fx.GraphModule) -> None:
        self.graph_module = graph_module
        self.graph = graph_module.graph

    def fold_norm(self, node: fx.Node) -> None:
        """Convolution, batch norm -> convolution. timm's norms may include an activation."""
        norm_node = _get_only_user(node)
        norm = self._get_layer(norm_node)
        if norm_node and self._is_convolution(node) and type(norm) in NORM_TYPES:
            self._set_layer(node, fuse_conv_bn_eval(self._get_layer(node), norm))
            self._set_layer(norm_node, getattr(norm, "act", nn.Identity()))

    def drop_no_op(self, node: fx.Node) -> None:
        """Remove a layer that does nothing at inference, and would hide a pattern."""
        if type(self._get_layer(node)) in (nn.Identity, nn.Dropout):
            self._bypass_node(node)

    def fold_gate(self, node: fx.Node) -> None:
        """Product with a value for each channel, 1×1 convolution -> `GatedProjection`."""
        projection_node = _get_only_user(node)
        if node.target is not operator.mul or not projection_node:
            return
        if not self._is_convolution(projection_node):
            return
        projection = self._get_layer(projection_node)
        inputs_shape, gate_shape = map(_get_shape, node.args)
        is_pointwise = (
            projection.kernel_size == projection.stride == (1, 1)
            and projection.groups == 1
            and _get_shape(projection_node)[2:] == inputs_shape[2:]
        )
        if not is_pointwise or gate_shape != (1, projection.in_channels, 1, 1):
            return
        position_count = inputs_shape[2] * inputs_shape[3]
        if position_count > projection.out_channels:  # else the weights are larger than the inputs
            self._set_layer(projection_node, GatedProjection(projection))
            projection_node.args = node.args
            self.graph.erase_node(node)

    def is_fusable_depthwise(self, node: fx.Node) -> bool:
        """Return whether the node is a convolution that `FusedDepthwiseConv` can compute."""
        if not self._is_convolution(node):
            return False
        layer = self._get_layer(node)
        sizes = layer.kernel_size, layer.stride, layer.padding, _get_shape(node.args[0])[2:]
        return (
            layer.groups == layer.in_channels == layer.out_channels
            and all(isinstance(size, tuple) and size[0] == size[1] for size in sizes)
            and layer.kernel_size[0] <= MAX_DEPTHWISE_KERNEL_SIZE
            and layer.dilation == (1, 1)
            and layer.padding_mode == "zeros"
        )

    def fuse_depthwise(self, node: fx.Node) -> None:
        """Bias, activation, depthwise convolution, activation, mean -> `FusedDepthwiseConv`."""
        convolution = self._get_layer(node)
        padding = convolution.padding[0]
        if type(convolution) is Conv2dSame:
            input_size = _get_shape(node.args[0])[2]
            kernel_size = convolution.kernel_size[0]
            padding = get_same_padding(input_size, kernel_size, convolution.stride[0], 1) // 2
        fused = FusedDepthwiseConv(convolution, padding, output_size=_get_shape(node)[2])
        self._set_layer(node, fused)
        if _get_only_user(node.all_input_nodes[0]):
            fused.input_activation = self._absorb_activation(node.all_input_nodes[0])
        producer_node = node.all_input_nodes[0]
        if self._is_convolution(producer_node) and _get_only_user(producer_node):
            producer = copy.deepcopy(self._get_layer(producer_node))
            if producer.bias is not None:
                fused.input_bias = producer.bias.detach()
                producer.bias = None
                self._set_layer(producer_node, producer)
        fused.output_activation = self._absorb_activation(_get_only_user(node))
        self._unpack_output_and_mean(node)

    def _absorb_activation(self, node: fx.Node | None) -> str:
        """Remove the node if it is one of `ACTIVATIONS`, and return the name to apply instead."""
        name = ACTIVATION_NAMES.get(type(self._get_layer(node)))
        # An in-place activation also changes what the other users of its input read.
        if not node or not name or not _get_only_user(node.all_input_nodes[0]):
            return "identity"
        self._bypass_node(node)
        return name

    def _unpack_output_and_mean(self, node: fx.Node) -> None:
        users = list(node.users)
        with self.graph.inserting_after(node):
            output_node = self.graph.call_function(operator.getitem, (node, 0))
            mean_node = self.graph.call_function(operator.getitem, (node, 1))
        output_node.meta = dict(node.meta)
        mean_shape = *_get_shape(node)[:2], 1, 1
        for user in users:
            if user.target == "mean" and _get_shape(user) == mean_shape:
                mean_node.meta = dict(user.meta)
                user.replace_all_uses_with(mean_node)
                self.graph.erase_node(user)
            else:
                user.replace_input_with(node, output_node)

    def _get_layer(self, node: fx.Node | None) -> Any:
        if node and node.op == "call_module":
            return self.graph_module.get_submodule(str(node.target))
        return None

    def _set_layer(self, node: fx.Node, layer: nn.Module) -> None:
        """Register the layer under a new name, since other nodes may call the old layer."""
        node.target = f"folded_{node.name}"
        self.graph_module.add_module(node.target, layer)

    def _is_convolution(self, node: fx.Node) -> bool:
        return type(self._get_layer(node)) in CONVOLUTION_TYPES

    def _bypass_node(self, node: fx.Node) -> None:
        node.replace_all_uses_with(node.all_input_nodes[0])
        self.graph.erase_node(node)


def _get_only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _get_shape(argument: Any) -> tuple[int, ...]:
    """Return the shape that `ShapeProp` recorded, or () if the argument is not a tensor."""
    metadata = getattr(argument, "meta", {}).get("tensor_meta")
    return tuple(getattr(metadata, "shape", ()))
