"""Heads, which map features to logits. Each head's spec defines what its logits mean."""

import torch
from torch import Tensor, nn

from panda_kit.isup import BIN_COUNT, convert_gleason_to_grade, encode_ordinal_bins
from panda_kit.models import spec
from panda_kit.models.layers import SqueezeExciteGate

MIN_TILE_COUNT = 1e-12  # keeps the logarithm of an absent class finite
MIN_BIN_PROBABILITY = 1e-6  # keeps the logit of an impossible bin finite
CANCER_PATTERNS = spec.PATTERNS[1:]


class LinearHead(nn.Module):
    """An optional squeeze-and-excite gate, dropout and a linear layer.

    Args:
        head: The head's spec.
        feature_count: The width of the input.
        output_count: The number of outputs before the auxiliary ones. Defaults to the spec's.
    """

    def __init__(
        self, head: spec.LinearHeadSpec, feature_count: int, output_count: int | None = None
    ) -> None:
        super().__init__()
        self.gate = SqueezeExciteGate(feature_count, head.gate) if head.gate else nn.Identity()
        self.dropout = nn.Dropout(head.dropout)
        self.linear = nn.Linear(feature_count, (output_count or head.output_count) + head.auxiliary)

    def forward(self, features: Tensor) -> Tensor:
        """Map (..., features) to (..., outputs + auxiliary outputs)."""
        return self.linear(self.dropout(self.gate(features)))


class CoralHead(LinearHead):
    """Ordinal bins that share one logit and have decreasing biases."""

    def __init__(self, head: spec.CoralSpec, feature_count: int) -> None:
        super().__init__(head, feature_count, output_count=1)
        self.gaps = nn.Parameter(torch.ones(BIN_COUNT - 1))  # between consecutive bins' biases

    def forward(self, features: Tensor) -> Tensor:
        """Map (..., features) to (..., 5 + auxiliary outputs)."""
        outputs = super().forward(features)
        offsets = nn.functional.pad(self.gaps.abs().cumsum(0), (1, 0))
        bin_logits = outputs[..., :1] + offsets.mean() - offsets
        return torch.cat([bin_logits, outputs[..., 1:]], -1)


class RegressionHead(LinearHead):
    """One score, which starts in the middle of its range."""

    def __init__(self, head: spec.RegressionSpec, feature_count: int) -> None:
        super().__init__(head, feature_count)
        self.score_range = head.between
        nn.init.constant_(self.linear.bias[:1], 0 if head.between else BIN_COUNT / 2)

    def forward(self, features: Tensor) -> Tensor:
        """Map (..., features) to (..., 1 + auxiliary outputs)."""
        outputs = super().forward(features)
        if not self.score_range:
            return outputs
        min_score, max_score = self.score_range
        scores = min_score + (max_score - min_score) * outputs[..., :1].sigmoid()
        return torch.cat([scores, outputs[..., 1:]], -1)


class TreesHead(nn.Module):
    """The sum of full binary decision trees, stored in heap order.

    Node n leads to node 2n + 2 if its feature exceeds its threshold, and otherwise to 2n + 1.

    Attributes:
        feature: The feature index of each internal node, of shape (trees, leaves - 1).
        threshold: The threshold of each internal node, of the same shape.
        leaf: The value of each leaf, of shape (trees, leaves).
    """

    feature: Tensor
    threshold: Tensor
    leaf: Tensor

    def __init__(self, head: spec.TreesSpec) -> None:
        super().__init__()
        self.depth = head.depth
        leaf_count = 2**head.depth
        self.register_buffer("feature", torch.zeros(head.count, leaf_count - 1, dtype=torch.int64))
        self.register_buffer("threshold", torch.zeros(head.count, leaf_count - 1))
        self.register_buffer("leaf", torch.zeros(head.count, leaf_count))

    def forward(self, features: Tensor) -> Tensor:
        """Map (..., features) to scores of shape (..., 1)."""
        tree_count, internal_node_count = self.feature.shape
        trees = torch.arange(tree_count)
        nodes = torch.zeros(*features.shape[:-1], tree_count, dtype=torch.int64)
        for _ in range(self.depth):
            values = features.gather(-1, self.feature[trees, nodes])
            nodes = 2 * nodes + 1 + (values > self.threshold[trees, nodes])
        return self.leaf[trees, nodes - internal_node_count].sum(-1, keepdim=True)


class PatternsHead(nn.Module):
    """A linear classifier of one tile: benign, or Gleason pattern 3, 4 or 5."""

    def __init__(self, head: spec.PatternsSpec, feature_count: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(head.dropout)
        self.linear = nn.Linear(feature_count, len(spec.PATTERNS))

    def forward(self, features: Tensor) -> Tensor:
        """Map (..., features) to logits of shape (..., 4)."""
        return self.linear(self.dropout(features))


class IsupRuleHead(nn.Module):
    """The ISUP grading rule for needle biopsies, on tile counts. It has no parameters.

    Every comparison is a sigmoid, so the score is continuous in the counts and differentiable.
    """

    def __init__(self, head: spec.IsupRuleSpec) -> None:
        super().__init__()
        self.rule = head

    def forward(self, counts: Tensor) -> Tensor:
        """Map the counts of benign and pattern 3, 4 and 5 tiles (..., 4) to bin logits (..., 5)."""
        rule = self.rule
        counts = counts.clamp(min=MIN_TILE_COUNT)
        benign_count = counts[..., :1]
        pattern_counts = counts[..., 1:]
        cancer_count = pattern_counts.sum(-1, keepdim=True)
        tile_count = counts.sum(-1, keepdim=True)

        # The expected fraction of false positive tiles falls from `fragment_share` on a few tiles
        # to `false_share` on many.
        prior_tile_count = rule.false_tiles / rule.fragment_share
        false_positive_fraction = (rule.false_tiles + rule.false_share * tile_count) / (
            prior_tile_count + tile_count
        )
        cancer_log_odds = (cancer_count / benign_count).log()
        margin = rule.steepness * (cancer_log_odds - false_positive_fraction.logit())
        # asinh compresses large margins, so that probabilities still rank confident slides.
        cancer_logit = 2 * (margin / 2).asinh()

        min_secondary_count = (
            rule.minor_share * cancer_count + false_positive_fraction * tile_count / 2
        )
        bins_given_cancer = self._compute_bins_given_cancer(pattern_counts, min_secondary_count)
        # Bins 1 to 4 are zero up to a cancer probability of 0.5, so that such a slide rounds to 0.
        higher_bins = (cancer_logit / 2).tanh().relu() * bins_given_cancer[..., 1:]
        return torch.cat([cancer_logit, higher_bins.logit(MIN_BIN_PROBABILITY)], -1)

    def _compute_bins_given_cancer(self, counts: Tensor, min_secondary_count: Tensor) -> Tensor:
        """Compute the expected bins (..., 5) from the counts of patterns 3, 4 and 5 (..., 3).

        The primary pattern is the most frequent. The secondary pattern is the highest other one
        that reaches `min_secondary_count`, or else the primary pattern.
        """
        primary_probabilities = (self.rule.steepness * counts.log()).softmax(-1)
        presence = (self.rule.steepness * (counts / min_secondary_count).log()).sigmoid()
        bins = counts.new_zeros(*counts.shape[:-1], BIN_COUNT)
        for primary_index, primary in enumerate(CANCER_PATTERNS):
            remaining_probability = primary_probabilities[..., primary_index, None]
            for secondary_index, secondary in reversed(list(enumerate(CANCER_PATTERNS))):
                if secondary == primary:
                    continue
                probability = remaining_probability * presence[..., secondary_index, None]
                bins = bins + probability * counts.new_tensor(_encode_gleason(primary, secondary))
                remaining_probability = remaining_probability - probability
            pure_bins = counts.new_tensor(_encode_gleason(primary, primary))
            bins = bins + remaining_probability * pure_bins
        return bins


def build_head(head: spec.HeadSpec, feature_count: int) -> nn.Module:
    """Build the module of a head whose input is `feature_count` wide."""
    match head:
        case spec.OrdinalSpec() | spec.ReachedSpec() | spec.ClassesSpec():
            return LinearHead(head, feature_count)
        case spec.CoralSpec():
            return CoralHead(head, feature_count)
        case spec.RegressionSpec():
            return RegressionHead(head, feature_count)
        case spec.TreesSpec():
            return TreesHead(head)
        case spec.PatternsSpec():
            return PatternsHead(head, feature_count)
        case spec.IsupRuleSpec():
            return IsupRuleHead(head)
        case spec.AnyCancerSpec() | spec.AnyPatternSpec():
            return nn.Identity()


def _encode_gleason(primary: int, secondary: int) -> list[float]:
    return encode_ordinal_bins(convert_gleason_to_grade(primary, secondary)).tolist()
