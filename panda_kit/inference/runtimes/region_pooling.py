"""Pool a backbone's feature maps as a whole and, for attribution, region by region."""

import math

import torch
from torch import Tensor, nn


def pool_feature_maps(pooling: nn.Module, feature_maps: Tensor, regions_per_side: int) -> Tensor:
    """Pool each square feature map, and then each cell of a square grid over it.

    Args:
        pooling: Maps (..., positions, features) to (..., pooled features).
        feature_maps: (images, positions, features), with the positions in row-major order.
        regions_per_side: The side of the grid, or 0 for no regions.

    Returns:
        (images, 1 + regions_per_side², pooled features): the whole map, then the regions by row.
    """
    whole = pooling(feature_maps)[:, None]
    if not regions_per_side:
        return whole
    image_count = len(feature_maps)
    map_side = math.isqrt(feature_maps.shape[1])
    grid = feature_maps[:, : map_side**2].unflatten(1, (map_side, map_side))
    region_side = max(1, map_side // regions_per_side)
    resampled_side = regions_per_side * region_side
    if resampled_side != map_side:
        nearest = ((torch.arange(resampled_side) + 0.5) * map_side / resampled_side).long()
        grid = grid[:, nearest][:, :, nearest]
    blocks = grid.reshape(
        image_count, regions_per_side, region_side, regions_per_side, region_side, -1
    )
    regions = blocks.transpose(2, 3).reshape(image_count, regions_per_side**2, region_side**2, -1)
    return torch.cat([whole, pooling(regions)], dim=1)
