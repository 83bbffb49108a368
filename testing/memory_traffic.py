"""Count the bytes that a network's operators read and write, without running them."""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TrafficCounter(TorchDispatchMode):
    """Adds up the size of every tensor argument and result, except those of views."""

    def __init__(self):
        super().__init__()
        self.total_bytes = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        if not operator.is_view and operator is not torch.ops.aten._unsafe_view.default:
            self.total_bytes += count_bytes(arguments) + count_bytes(result)
        if operator is torch.ops.aten.convolution.default and arguments[2] is not None:
            self.total_bytes += 2 * count_bytes(result)  # cuDNN's bias is a second kernel
        return result


def count_bytes(values):
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))


@torch.no_grad()
def count_pass_bytes(encoder, image_size):
    """Return the traffic of one image through a copy of `encoder` on the meta device."""
    encoder = copy.deepcopy(encoder).to("meta")
    pixels = torch.empty(1, image_size, image_size, 3, dtype=torch.uint8, device="meta")
    with TrafficCounter() as counter:
        encoder(pixels)
    return counter.total_bytes
