"""Layers that each replace several of a backbone's. They compute with fp32 weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "identity": nn.Identity,
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}


@torch.library.custom_op("panda_kit::convolve_depthwise", mutates_args=())
def convolve_depthwise(
    inputs: Tensor,
    input_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: int,
    padding: int,
    output_size: int,
    input_activation: str,
    output_activation: str,
) -> tuple[Tensor, Tensor]:
    """Apply a bias, an activation, a depthwise convolution, its bias and another activation.

    On a GPU, one Triton kernel does this in one pass over memory. This body is the reference.

    Args:
        inputs: (images, size, size, channels).
        input_bias: (channels,), in fp32.
        weight: (kernel size, kernel size, channels), in fp32.
        bias: (channels,), in fp32.
        stride: The same in both directions.
        padding: The zeros above and to the left. Those on the other sides follow from the size.
        output_size: The height and width of the output.
        input_activation: A key of `ACTIVATIONS`.
        output_activation: A key of `ACTIVATIONS`.

    Returns:
        The (images, size, size, channels) output, and its (images, channels) mean in fp32.
    """
    kernel_size = len(weight)
    values = ACTIVATIONS[input_activation]()(inputs.float() + input_bias).permute(0, 3, 1, 2)
    values = F.pad(values, (padding, kernel_size, padding, kernel_size))
    values = F.conv2d(values, weight.permute(2, 0, 1)[:, None], bias, stride, groups=len(bias))
    values = values[:, :, :output_size, :output_size].permute(0, 2, 3, 1)
    values = ACTIVATIONS[output_activation]()(values)
    return values.to(inputs.dtype).contiguous(), values.mean((1, 2))


@convolve_depthwise.register_kernel("cuda")
def _launch_triton_kernel(*arguments: Any) -> tuple[Tensor, Tensor]:
    # Only torch's CUDA builds install Triton.
    from panda_kit.inference.runtimes.fused.depthwise_kernel import launch_kernel

    return launch_kernel(*arguments)


@convolve_depthwise.register_fake
def _allocate_outputs(
    inputs: Tensor,
    input_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: int,
    padding: int,
    output_size: int,
    input_activation: str,
    output_activation: str,
) -> tuple[Tensor, Tensor]:
    image_count = inputs.shape[0]
    outputs = inputs.new_empty(image_count, output_size, output_size, len(bias))
    return outputs, inputs.new_empty(image_count, len(bias), dtype=torch.float32)


class FusedDepthwiseConv(nn.Module):
    """`convolve_depthwise` with a convolution's weights, on channels-first tensors.

    The biases and activations around the convolution start as no-ops, and are set by the caller.

    Args:
        convolution: A depthwise convolution with a square kernel.
        padding: The zeros above and to the left of the input.
        output_size: The height and width of the output.
    """

    weight: Tensor
    bias: Tensor
    input_bias: Tensor

    def __init__(self, convolution: nn.Conv2d, padding: int, output_size: int) -> None:
        super().__init__()
        self.stride = convolution.stride[0]
        self.padding = padding
        self.output_size = output_size
        self.input_activation = "identity"
        self.output_activation = "identity"
        weight = convolution.weight.detach()[:, 0].permute(1, 2, 0)
        self.register_buffer("weight", weight.contiguous())
        self.register_buffer("bias", _get_bias(convolution))
        self.register_buffer("input_bias", torch.zeros_like(self.bias))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, and its (images, channels, 1, 1) spatial mean."""
        outputs, means = convolve_depthwise(
            inputs.permute(0, 2, 3, 1),
            self.input_bias,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            self.output_size,
            self.input_activation,
            self.output_activation,
        )
        return outputs.permute(0, 3, 1, 2), means.to(outputs.dtype)[:, :, None, None]


class GatedProjection(nn.Module):
    """A 1×1 convolution of `inputs * gate` that scales its weights instead of its inputs.

    Args:
        convolution: The 1×1 convolution.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.register_buffer("weight", convolution.weight.detach().flatten(1).contiguous())
        self.register_buffer("bias", _get_bias(convolution))

    def forward(self, inputs: Tensor, gate: Tensor) -> Tensor:
        """Project (images, channels, height, width) inputs; `gate` has height and width 1."""
        image_weights = (self.weight * gate.flatten(1)[:, None]).to(inputs.dtype)
        positions = inputs.permute(0, 2, 3, 1).flatten(1, 2)
        outputs = positions @ image_weights.mT + self.bias.to(inputs.dtype)
        return outputs.unflatten(1, inputs.shape[2:]).permute(0, 3, 1, 2)


def _get_bias(convolution: nn.Conv2d) -> Tensor:
    if convolution.bias is None:
        return convolution.weight.new_zeros(convolution.out_channels)
    return convolution.bias.detach()
