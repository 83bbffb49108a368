"""The Triton kernel of `layers.convolve_depthwise`.

It uses no matrix instructions, so it compiles for a T4 (compute capability 7.5) too.
"""

# Triton compiles these functions from source, and accepts only its own annotations.
# mypy: disable-error-code="no-untyped-def, assignment"

import torch
import triton
import triton.language as tl
from torch import Tensor

# Each program computes a tile of TILE_HEIGHT rows, with TILE_ROW_SIZE = columns × channels.
TILE_HEIGHT = 4
TILE_ROW_SIZE = 1024
MIN_TILE_DEPTH = 8
MAX_TILE_DEPTH = 32
LOG2_E = tl.constexpr(1.4426950408889634)


def launch_kernel(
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
    """Run the kernel. The arguments and results are those of `layers.convolve_depthwise`."""
    image_count, input_size, _, channel_count = inputs.shape
    largest_power_of_two_factor = channel_count & -channel_count
    tile_depth = min(max(largest_power_of_two_factor, MIN_TILE_DEPTH), MAX_TILE_DEPTH)
    tile_width = TILE_ROW_SIZE // tile_depth
    tile_count = triton.cdiv(output_size, TILE_HEIGHT) * triton.cdiv(output_size, tile_width)
    program_count = image_count * tile_count * triton.cdiv(channel_count, tile_depth)
    outputs = inputs.new_empty(image_count, output_size, output_size, channel_count)
    # A sum for each tile, since atomic additions would make the rounding vary between runs.
    tile_sums = inputs.new_empty(image_count, tile_count, channel_count, dtype=torch.float32)
    with torch.cuda.device_of(inputs):
        convolve_tile[(program_count,)](
            inputs.contiguous(),
            input_bias,
            weight,
            bias,
            outputs,
            tile_sums,
            input_size,
            output_size,
            channel_count=channel_count,
            kernel_size=len(weight),
            stride=stride,
            padding=padding,
            input_activation=input_activation,
            output_activation=output_activation,
            tile_height=TILE_HEIGHT,
            tile_width=tile_width,
            tile_depth=tile_depth,
        )
    return outputs, tile_sums.sum(1) / output_size**2


@triton.jit
def convolve_tile(
    inputs,
    input_bias,
    weight,
    bias,
    outputs,
    tile_sums,
    input_size,
    output_size,
    channel_count: tl.constexpr,
    kernel_size: tl.constexpr,
    stride: tl.constexpr,
    padding: tl.constexpr,
    input_activation: tl.constexpr,
    output_activation: tl.constexpr,
    tile_height: tl.constexpr,
    tile_width: tl.constexpr,
    tile_depth: tl.constexpr,
):
    """Compute one (tile_height, tile_width, tile_depth) tile of the output, and its sums."""
    depth_count = tl.cdiv(channel_count, tile_depth)
    column_count = tl.cdiv(output_size, tile_width)
    tile_count = column_count * tl.cdiv(output_size, tile_height)
    tile_index = tl.program_id(0) // depth_count
    image_index = (tile_index // tile_count).to(tl.int64)
    top = tile_index % tile_count // column_count * tile_height
    columns = tile_index % column_count * tile_width + tl.arange(0, tile_width)[:, None]
    channels = tl.program_id(0) % depth_count * tile_depth + tl.arange(0, tile_depth)[None, :]
    is_channel = channels < channel_count
    inputs += image_index * input_size * input_size * channel_count
    outputs += image_index * output_size * output_size * channel_count

    input_shift = tl.load(input_bias + channels, is_channel)
    zeros = tl.zeros((tile_width, tile_depth), tl.float32)
    row_sums = (zeros + tl.load(bias + channels, is_channel),) * tile_height
    # The loops are unrolled. Each input row is loaded and activated once for each kernel column,
    # and then added to every output row that it contributes to.
    for kernel_x in tl.static_range(kernel_size):
        taps = ()
        for kernel_y in tl.static_range(kernel_size):
            tap_offset = (kernel_y * kernel_size + kernel_x) * channel_count
            taps += (tl.load(weight + tap_offset + channels, is_channel),)
        x = columns * stride + kernel_x - padding
        for input_row in tl.static_range((tile_height - 1) * stride + kernel_size):
            y = top * stride + input_row - padding
            is_inside = is_channel & (x >= 0) & (x < input_size) & (y >= 0) & (y < input_size)
            values = tl.load(inputs + (y * input_size + x) * channel_count + channels, is_inside)
            values = apply_activation(values.to(tl.float32) + input_shift, input_activation)
            values = tl.where(is_inside, values, 0.0)
            updated_sums = ()  # Triton's tuples are immutable, and it has no lists
            for row in tl.static_range(tile_height):
                row_sum = row_sums[row]
                if row * stride <= input_row and input_row < row * stride + kernel_size:
                    row_sum += values * taps[input_row - row * stride]
                updated_sums += (row_sum,)
            row_sums = updated_sums

    column_sums = zeros
    for row in tl.static_range(tile_height):
        is_inside = is_channel & (columns < output_size) & (top + row < output_size)
        values = apply_activation(row_sums[row], output_activation)
        offsets = ((top + row) * output_size + columns) * channel_count + channels
        tl.store(outputs + offsets, values, is_inside)
        column_sums += tl.where(is_inside, values, 0.0)
    channel_sums = tl.sum(column_sums, 0, keep_dims=True)
    tl.store(tile_sums + tile_index * channel_count + channels, channel_sums, is_channel)


@triton.jit
def apply_activation(values, name: tl.constexpr):
    """Apply the activation of this name in `layers.ACTIVATIONS`."""
    if name == "silu":
        # `tl.sigmoid` takes about twice the instructions, to handle subnormal numbers.
        root = tl.rsqrt(1 + tl.exp2(values * -LOG2_E))
        values = values * root * root
    elif name == "relu":
        values = tl.maximum(values, 0.0, tl.PropagateNan.ALL)
    return values
