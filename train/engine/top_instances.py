"""Top-instance selection for training a detector (Campanella et al. 2019).

Max pooling passes a gradient only to the highest-scoring tile, so the other tiles need only a
forward pass without gradients.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from panda_kit.models.network import Network
from train.engine.batches import Batch, Example, collate_examples

PIXELS_PER_BATCH = {"cpu": 4 * 256**2, "cuda": 64 * 360**2}


@torch.no_grad()
def select_top_instances(
    example: Example, network: Network, forward: Callable[[Network, Batch], Tensor]
) -> Example:
    """Reduce a detector's example to the top tile of each logit. Others are returned unchanged."""
    if not example.augment_selected:
        return example
    device = next(network.parameters()).device
    batch_size = max(1, PIXELS_PER_BATCH[device.type] // example.items.shape[1] ** 2)
    was_training = network.training
    network.eval()
    logits = []
    for start in range(0, len(example.items), batch_size):
        tiles = example.items[start : start + batch_size]
        batch = collate_examples([example._replace(items=tiles)], device)
        logits.append(forward(network, batch._replace(bag_sizes=[1] * len(tiles))))
    network.train(was_training)
    top_tiles = example.items[torch.cat(logits).argmax(0).numpy(force=True)]
    return Example(example.name, example.augment_selected(top_tiles), example.target)
