"""Convolutions over tile features, arranged by the tiles' coordinates (Mun et al. 2021)."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from panda_kit.models.spec import SpatialMapSpec

COORDINATE_COUNT = 2  # a tile's column and row follow its features
INFERENCE_MAP_BATCH_SIZE = 16  # bounds the memory that a very large slide takes


class ResidualBlock(nn.Module):
    """ResNet's basic block: two 3 × 3 convolutions and a shortcut."""

    def __init__(self, input_width: int, output_width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.branch = nn.Sequential(
            *_build_convolution(input_width, output_width, kernel_size=3, stride=stride),
            nn.ReLU(),
            *_build_convolution(output_width, output_width, kernel_size=3),
        )
        # Each block starts as its shortcut, which keeps a deep stack trainable.
        nn.init.zeros_(self.branch[-1].weight)  # type: ignore[arg-type]
        self.shortcut = nn.Sequential()
        if input_width != output_width or stride != 1:
            self.shortcut.extend(_build_convolution(input_width, output_width, kernel_size=1))

    def forward(self, maps: Tensor) -> Tensor:
        """Map (maps, input_width, height, width) to (maps, output_width, ...) at the stride."""
        # The stride is a slice, because oneDNN's strided 1 × 1 convolution writes out of bounds on
        # narrow maps.
        subsampled = maps[..., :: self.stride, :: self.stride]
        return (self.branch(maps) + self.shortcut(subsampled)).relu()


class SpatialMap(nn.Module):
    """Scatter tile features onto square maps, convolve them, and gather a row for each tile.

    Args:
        layout: The size of a map and the widths of the layers.
        feature_count: The number of features of a tile, without its coordinates.
    """

    def __init__(self, layout: SpatialMapSpec, feature_count: int) -> None:
        super().__init__()
        self.layout = layout
        self.stride = 2 ** (len(layout.stages) - 1)
        # The 1 × 1 convolutions run on the tiles before scattering, so the background stays zero.
        self.pointwise = nn.Sequential()
        for input_width, output_width in pairwise((feature_count, *layout.pointwise)):
            self.pointwise.append(nn.Linear(input_width, output_width, bias=False))
            self.pointwise.append(nn.BatchNorm1d(output_width))
            self.pointwise.append(nn.ReLU())
        self.blocks = nn.Sequential()
        input_width = layout.pointwise[-1]
        for stage_index, (block_count, output_width) in enumerate(layout.stages):
            for block_index in range(block_count):
                stride = 2 if stage_index > 0 and block_index == 0 else 1
                self.blocks.append(ResidualBlock(input_width, output_width, stride))
                input_width = output_width

    def forward(self, tiles: Tensor, bag_sizes: list[int]) -> Tensor:
        """Compute each tile's features in its spatial context.

        Args:
            tiles: The concatenated tiles of all slides, of shape (tiles, feature_count + 2).
            bag_sizes: The number of tiles of each slide.

        Returns:
            The last block's output at each tile, of shape (tiles, layout.width).
        """
        size = self.layout.size
        grid_coordinates = tiles[:, -COORDINATE_COUNT:].round().long().cpu()
        coordinates = torch.cat(
            [self.compute_map_coordinates(bag) for bag in grid_coordinates.split(bag_sizes)]
        )
        # A slide that is larger than one map continues on further maps.
        slide_indices = torch.arange(len(bag_sizes)).repeat_interleave(torch.tensor(bag_sizes))
        map_keys = torch.column_stack([slide_indices, coordinates // size])
        distinct_keys, map_indices = map_keys.unique(dim=0, return_inverse=True)
        map_indices = map_indices.to(tiles.device)
        columns, rows = (coordinates % size).T.to(tiles.device)

        features = self.pointwise(tiles[:, :-COORDINATE_COUNT])
        maps = features.new_zeros(len(distinct_keys), size, size, features.shape[-1])
        maps.index_put_((map_indices, rows, columns), features, accumulate=True)
        maps = maps.permute(0, 3, 1, 2)
        batches = [maps] if self.training else maps.split(INFERENCE_MAP_BATCH_SIZE)
        outputs = torch.cat([self.blocks(batch) for batch in batches])
        return outputs[map_indices, :, rows // self.stride, columns // self.stride]

    def compute_map_coordinates(self, coordinates: Tensor) -> Tensor:
        """Centre one slide's (tiles, 2) coordinates on the fewest maps that span them.

        In training, the slide is also flipped, transposed and shifted at random.
        """
        if self.training:
            axis_order = torch.randperm(2)
            signs = 2 * torch.randint(2, (2,)) - 1
            coordinates = coordinates[:, axis_order] * signs
        coordinates = coordinates - coordinates.amin(0)
        extent = coordinates.amax(0) + 1
        padding = -extent % self.layout.size
        coordinates = coordinates + padding // 2
        if self.training:
            max_shift = self.layout.shift
            coordinates = coordinates + torch.randint(-max_shift, max_shift + 1, (2,))
        return coordinates


def _build_convolution(
    input_width: int, output_width: int, kernel_size: int, stride: int = 1
) -> list[nn.Module]:
    padding = kernel_size // 2
    convolution = nn.Conv2d(input_width, output_width, kernel_size, stride, padding, bias=False)
    return [convolution, nn.BatchNorm2d(output_width)]
