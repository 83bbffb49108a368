"""Poolings, which reduce (..., items, features) to (..., output features).

The items are the positions of one image, or the tiles of one slide. Each pooling's spec documents
its options.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from panda_kit.models import spec

GEM_EPSILON = 1e-6  # keeps the logarithm of a zero activation finite


class AveragePooling(nn.Module):
    """Mean pooling."""

    def forward(self, items: Tensor) -> Tensor:
        """Return each feature's mean over the items."""
        return items.mean(-2)


class MaximumPooling(nn.Module):
    """Max pooling."""

    def forward(self, items: Tensor) -> Tensor:
        """Return each feature's maximum over the items."""
        return items.amax(-2)


class GeMPooling(nn.Module):
    """Generalised mean pooling with a learned exponent."""

    def __init__(self, exponent: float) -> None:
        super().__init__()
        self.exponent = nn.Parameter(torch.tensor([exponent]))

    def forward(self, items: Tensor) -> Tensor:
        """Return each feature's generalised mean over the items."""
        powers = (items.clamp(min=GEM_EPSILON).log() * self.exponent).exp()  # far faster than pow
        return powers.mean(-2).pow(1 / self.exponent)


class AttentionPooling(nn.Module):
    """Gated attention pooling."""

    def __init__(self, feature_count: int, hidden_width: int) -> None:
        super().__init__()
        self.content = nn.Linear(feature_count, hidden_width)
        self.gate = nn.Linear(feature_count, hidden_width)
        self.rate = nn.Linear(hidden_width, 1)  # the score layer; bundles store this name

    def compute_scores(self, items: Tensor) -> Tensor:
        """Return the attention logits, of shape (..., items, 1)."""
        return self.rate(self.content(items).tanh() * self.gate(items).sigmoid())

    def forward(self, items: Tensor) -> Tensor:
        """Return the attention-weighted mean of the items."""
        return (self.compute_scores(items).softmax(-2) * items).sum(-2)


class AverageAndMaximumPooling(nn.Module):
    """Concatenated mean and max pooling."""

    def forward(self, items: Tensor) -> Tensor:
        """Return the features' means, followed by their maxima."""
        return torch.cat([items.mean(-2), items.amax(-2)], -1)


class ConcatTilesPooling(nn.Module):
    """Pooling over tiles whose features come from `AverageAndMaximumPooling`."""

    def forward(self, items: Tensor) -> Tensor:
        """Return the mean of the tiles' means, followed by the maximum of their maxima."""
        averages, maxima = items.chunk(2, -1)
        return torch.cat([averages.mean(-2), maxima.amax(-2)], -1)


class NetVLADPooling(nn.Module):
    """NetVLAD pooling, with soft assignment to learned cluster centres."""

    def __init__(self, feature_count: int, cluster_count: int) -> None:
        super().__init__()
        self.assign = nn.Linear(feature_count, cluster_count)
        centres = torch.randn(cluster_count, feature_count) / math.sqrt(feature_count)
        self.centres = nn.Parameter(centres)

    def forward(self, items: Tensor) -> Tensor:
        """Return the normalised residuals of all clusters, of shape (..., clusters × features)."""
        assignments = self.assign(items).softmax(-1).mT
        residuals = assignments @ items - assignments.sum(-1, keepdim=True) * self.centres
        return normalize(normalize(residuals, dim=-1).flatten(-2), dim=-1)


class LastPooling(nn.Module):
    """Pooling after a recurrent layer."""

    def forward(self, items: Tensor) -> Tensor:
        """Return the last item."""
        return items[..., -1, :]


class ClassTokenPooling(nn.Module):
    """Pooling of a transformer's tokens, of which the first is the class token."""

    def forward(self, items: Tensor) -> Tensor:
        """Return the class token."""
        return items[..., 0, :]


class ClassTokenAndAveragePooling(nn.Module):
    """Pooling of a transformer's tokens, of which the first is the class token."""

    def forward(self, items: Tensor) -> Tensor:
        """Return the class token, followed by the mean of the patch tokens."""
        return torch.cat([items[..., 0, :], items[..., 1:, :].mean(-2)], -1)


class PatternCountsPooling(nn.Module):
    """Soft counts of benign tiles and of the tiles of each Gleason pattern."""

    def __init__(self, counting: spec.PatternCountsSpec) -> None:
        super().__init__()
        self.counting = counting

    def forward(self, logits: Tensor) -> Tensor:
        """Reduce tile logits of shape (..., tiles, 4) to counts of shape (..., 4)."""
        counting = self.counting
        benign_logits = logits[..., :1]
        pattern_logits = logits[..., 1:]
        cancer_log_odds = pattern_logits.logsumexp(-1, keepdim=True) - benign_logits
        threshold = math.log(counting.confidence / (1 - counting.confidence))
        margin = counting.sharpness * (cancer_log_odds - threshold)
        offsets = logits.new_tensor(counting.offsets)
        pattern_probabilities = (counting.sharpness * (pattern_logits + offsets)).softmax(-1)
        benign_weights = (-margin).sigmoid()
        pattern_weights = margin.sigmoid() * pattern_probabilities
        return torch.cat([benign_weights, pattern_weights], -1).sum(-2)


def build_pooling(pooling: spec.PoolingSpec, feature_count: int) -> nn.Module:
    """Build the module of a pooling whose items are `feature_count` wide."""
    match pooling:
        case spec.AverageSpec():
            return AveragePooling()
        case spec.MaximumSpec():
            return MaximumPooling()
        case spec.GeMSpec():
            return GeMPooling(pooling.exponent)
        case spec.AttentionSpec():
            return AttentionPooling(feature_count, pooling.hidden)
        case spec.AverageAndMaximumSpec():
            return AverageAndMaximumPooling()
        case spec.ConcatTilesSpec():
            return ConcatTilesPooling()
        case spec.NetVLADSpec():
            return NetVLADPooling(feature_count, pooling.clusters)
        case spec.LastSpec():
            return LastPooling()
        case spec.ClassTokenSpec():
            return ClassTokenPooling()
        case spec.ClassTokenAndAverageSpec():
            return ClassTokenAndAveragePooling()
        case spec.PatternCountsSpec():
            return PatternCountsPooling(pooling)
