"""The readout: everything after the backbone.

It always runs in torch and in fp32, because GeM pooling overflows fp16.
"""

import torch
from torch import Tensor, nn

from panda_kit.isup import GRADES
from panda_kit.models.heads import build_head
from panda_kit.models.layers import build_layers
from panda_kit.models.pooling import AttentionPooling, build_pooling
from panda_kit.models.spatial_map import COORDINATE_COUNT, SpatialMap
from panda_kit.models.spec import NetworkSpec, PatternsSpec


class Readout(nn.Module):
    """The spatial map, tile layers, bag pooling, slide layers and head of a network.

    Args:
        spec: The network's components.
        feature_count: The width of the backbone's output or, without a backbone, of the input.

    Attributes:
        pooling: Reduces the encoder's positions to one row for each image. The caller applies it,
            and the methods of this class take its output.
    """

    def __init__(self, spec: NetworkSpec, feature_count: int) -> None:
        super().__init__()
        self.spec = spec
        self.feature_count = feature_count
        self.pooling = build_pooling(spec.pooling, feature_count)
        width = spec.pooling.get_output_width(feature_count)
        self.map: SpatialMap | None = None
        if spec.map:
            # Only the input of a network without a backbone includes the tile coordinates.
            self.map = SpatialMap(spec.map, width if spec.backbone else width - COORDINATE_COUNT)
            width = spec.map.width
        self.tile_layers, width = build_layers(spec.tile_layers, width)
        self.clusters = nn.Linear(width, len(GRADES)) if spec.clustered else None
        self.bag_pooling = build_pooling(spec.bag_pooling, width)
        width = spec.bag_pooling.get_output_width(width)
        self.slide_layers, width = build_layers(spec.slide_layers, width)
        self.head = build_head(spec.head, width)

    def forward(self, tile_features: Tensor) -> Tensor:
        """Map (..., tiles, features) to (..., logits)."""
        return self.head(self.compute_slide_features(tile_features))

    def compute_slide_features(self, tile_features: Tensor) -> Tensor:
        """Map (..., tiles, features) to the head's input, of shape (..., width)."""
        return self.slide_layers(self.bag_pooling(self._transform_tiles(tile_features)))

    def forward_bags(self, tile_features: Tensor, bag_sizes: list[int]) -> Tensor:
        """Compute the training outputs of bags of any sizes.

        Args:
            tile_features: The concatenated tiles of all slides, of shape (tiles, features).
            bag_sizes: The number of tiles of each slide.

        Returns:
            A row for each slide: the head's logits and then, with `spec.clustered`, the instance
            logits of the tiles with the highest and the lowest attention.
        """
        if self.map:
            tile_features = self.map(tile_features, bag_sizes)
        if len(set(bag_sizes)) == 1:
            batches = [tile_features.unflatten(0, (len(bag_sizes), -1))]
        else:
            batches = [bag[None] for bag in tile_features.split(bag_sizes)]
        rows = []
        for batch in batches:
            tiles = self.tile_layers(batch)
            logits = self.head(self.slide_layers(self.bag_pooling(tiles)))
            if self.spec.clustered:
                logits = torch.cat([logits, self._compute_instance_logits(tiles)], -1)
            rows.append(logits)
        return torch.cat(rows)

    def compute_scores(self, tile_features: Tensor) -> Tensor:
        """Map (slides, tiles, features) to scores of shape (slides, 1), without gradients."""
        logits = self(tile_features).numpy(force=True)
        return torch.from_numpy(self.spec.head.compute_score(logits))[:, None]

    def compute_tile_scores(self, tile_features: Tensor) -> Tensor:
        """Map one slide's (tiles, features) to scores of shape (tiles, 1) that rank its tiles.

        The score is the attention logit under attention pooling, the negative log probability of
        benign tissue for a pattern head, and otherwise the score of the tile as a bag of one.
        """
        if isinstance(self.bag_pooling, AttentionPooling):
            return self.bag_pooling.compute_scores(self._transform_tiles(tile_features))
        single_tile_bags = tile_features[:, None]
        if isinstance(self.spec.head, PatternsSpec):
            return -self(single_tile_bags).log_softmax(-1)[:, :1]
        return self.compute_scores(single_tile_bags)

    def _transform_tiles(self, features: Tensor) -> Tensor:
        """Apply the spatial map and the tile layers to (..., tiles, features)."""
        if self.map:
            bag_sizes = [features.shape[-2]] * features.shape[:-2].numel()
            mapped = self.map(features.flatten(0, -2), bag_sizes)
            features = mapped.unflatten(0, features.shape[:-1])
        return self.tile_layers(features)

    def _compute_instance_logits(self, tiles: Tensor) -> Tensor:
        """Classify the `spec.clustered` highest- and lowest-attention tiles of each bag.

        A bag with fewer than twice that many tiles repeats the tiles of each half.
        """
        assert self.clusters and self.spec.clustered
        assert isinstance(self.bag_pooling, AttentionPooling)
        ranks = torch.arange(self.spec.clustered) % max(1, tiles.shape[1] // 2)
        order = self.bag_pooling.compute_scores(tiles).argsort(dim=1, descending=True, stable=True)
        selected = tiles.take_along_dim(order[:, torch.cat([ranks, -1 - ranks])], 1)
        return self.clusters(selected).flatten(1)
