"""Round convolution weights to bf16 so that their errors cancel.

If each tap is rounded alone, the taps of an edge filter no longer sum to zero. That error is the
same at every position, so pooling does not average it away, and it can move a score by tenths.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import hardtanh, unfold

from panda_kit.inference.runtimes.probe_images import render_probe_images

MAX_TAP_COUNT = 256  # compensating longer filters costs much and gains little
MAX_PATCH_COUNT = 4096
RELATIVE_DAMPING = 1e-4
ABSOLUTE_DAMPING = 1e-9
NO_OP_CLAMP_LIMIT = 1e30


@torch.no_grad()
def round_to_bf16(encoder: nn.Module, side_length: int) -> None:
    """Round, in place, every convolution that feeds a batch norm.

    The norm's running mean absorbs the mean error that remains.

    Args:
        encoder: Takes (images, side, side, 3) RGB.
        side_length: The side of the calibration images, in pixels.
    """
    quantiser = _Quantiser()
    hooks = []
    for layer in encoder.modules():
        if isinstance(layer, nn.Conv2d):
            hooks.append(layer.register_forward_hook(quantiser.record_convolution))
        elif isinstance(layer, nn.BatchNorm2d):
            hooks.append(layer.register_forward_pre_hook(quantiser.quantise_convolution))
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # sums, and so the weights, must not depend on the number of cores
    try:
        encoder(render_probe_images(side_length))
    finally:
        torch.set_num_threads(thread_count)
    for hook in hooks:
        hook.remove()


class _Quantiser:
    """Forward hooks that quantise a convolution when its output reaches a batch norm."""

    def __init__(self) -> None:
        self.convolution: Any = None
        self.inputs: Any = None
        self.outputs: Any = None

    def record_convolution(self, layer: nn.Module, inputs: tuple[Tensor], outputs: Tensor) -> None:
        self.convolution = layer
        self.inputs = inputs[0]
        self.outputs = outputs

    def quantise_convolution(self, norm: Any, inputs: tuple[Tensor]) -> None:
        if inputs[0] is not self.outputs:
            return
        self.convolution.weight.copy_(_round_with_compensation(self.convolution, self.inputs))
        mean_error = (self.convolution.forward(self.inputs) - self.outputs).mean((0, 2, 3))
        norm.running_mean += mean_error
        self.outputs += mean_error[:, None, None]  # later layers get the same input as before
        self.convolution.register_forward_hook(_prevent_norm_folding)


def _prevent_norm_folding(layer: nn.Module, inputs: object, outputs: Tensor) -> Tensor:
    """Insert a no-op clamp. Without it, OpenVINO folds the norm and rounds the weights again."""
    return hardtanh(outputs, -NO_OP_CLAMP_LIMIT, NO_OP_CLAMP_LIMIT)


def _round_with_compensation(convolution: nn.Conv2d, inputs: Tensor) -> Tensor:
    """Compensate each tap's error with later, correlated taps (Frantar et al.'s GPTQ)."""
    tap_count = convolution.weight[0].numel()
    if tap_count > MAX_TAP_COUNT:
        return convolution.weight.bfloat16()
    covariance = _compute_tap_covariance(convolution, inputs)
    compensation = torch.linalg.cholesky(torch.linalg.inv(covariance), upper=True)
    compensation = compensation / compensation.diagonal(dim1=1, dim2=2)[..., None]
    filters = convolution.weight.reshape(convolution.groups, -1, tap_count).double()
    for tap in range(tap_count):
        error = filters[..., tap] - filters[..., tap].bfloat16()
        filters -= error[..., None] * compensation[:, None, tap]
    return filters.view(convolution.weight.shape)


def _compute_tap_covariance(convolution: nn.Conv2d, inputs: Tensor) -> Tensor:
    """Return the damped (groups, taps, taps) covariance of a sample of the input's patches."""
    stride = 1 + math.isqrt(inputs[:, 0].numel() // MAX_PATCH_COUNT)
    padding = max(convolution.kernel_size) // 2 * max(convolution.dilation)
    patches = unfold(inputs, convolution.kernel_size, convolution.dilation, padding, stride)
    tap_count = convolution.weight[0].numel()
    patches = patches.transpose(0, 1).reshape(convolution.groups, tap_count, -1).double()
    patches -= patches.mean(-1, keepdim=True)
    covariance = patches @ patches.mT
    diagonal = covariance.diagonal(dim1=1, dim2=2)
    diagonal += RELATIVE_DAMPING * diagonal.mean(1, keepdim=True) + ABSOLUTE_DAMPING
    return covariance
