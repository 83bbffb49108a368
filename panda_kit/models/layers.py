"""Layers between the backbone and the head, on (..., tiles, features) or (..., features)."""

from torch import Tensor, nn

from panda_kit.models import spec

ACTIVATIONS = {"relu": nn.ReLU, "mish": nn.Mish, "none": nn.Identity}


class SqueezeExciteGate(nn.Module):
    """Scale each feature by a weight in (0, 1) that is computed from all the features."""

    def __init__(self, feature_count: int, hidden_width: int) -> None:
        super().__init__()
        self.squeeze = nn.Linear(feature_count, hidden_width)
        self.excite = nn.Linear(hidden_width, feature_count)

    def forward(self, features: Tensor) -> Tensor:
        """Scale features of shape (..., features)."""
        return features * self._compute_weights(features)

    def _compute_weights(self, features: Tensor) -> Tensor:
        return self.excite(self.squeeze(features).relu()).sigmoid()


class SharedSqueezeExciteGate(SqueezeExciteGate):
    """A gate whose weights are computed from the mean of a slide's tiles and shared by them."""

    def forward(self, features: Tensor) -> Tensor:
        """Scale features of shape (..., tiles, features)."""
        return features * self._compute_weights(features.mean(-2, keepdim=True))


class RecurrentLayer(nn.GRU):
    """A GRU that returns its outputs without the final hidden state."""

    def forward(self, features: Tensor) -> Tensor:  # type: ignore[override]
        """Map (..., tiles, features) to (..., tiles, hidden_size)."""
        outputs, _ = super().forward(features)
        return outputs


def build_layers(layers: tuple[spec.LayerSpec, ...], feature_count: int) -> tuple[nn.Module, int]:
    """Build a sequence of layers.

    Args:
        layers: The layers, in order. Without any, the module is the identity.
        feature_count: The width of the first layer's input.

    Returns:
        The module, and the width of its output.
    """
    modules = []
    for layer in layers:
        modules.append(_build_layer(layer, feature_count))
        if isinstance(layer, spec.DenseSpec | spec.RecurrentSpec):
            feature_count = layer.width
    return nn.Sequential(*modules), feature_count


def _build_layer(layer: spec.LayerSpec, feature_count: int) -> nn.Module:
    match layer:
        case spec.DenseSpec():
            return nn.Sequential(
                nn.Linear(feature_count, layer.width),
                ACTIVATIONS[layer.activation](),
                nn.LayerNorm(layer.width) if layer.norm else nn.Identity(),
                nn.Dropout(layer.dropout),
            )
        case spec.SelfAttentionSpec():
            return nn.TransformerEncoderLayer(
                feature_count, layer.heads, layer.hidden, layer.dropout, batch_first=True
            )
        case spec.ExciteSpec():
            return SharedSqueezeExciteGate(feature_count, max(1, feature_count // layer.reduction))
        case spec.RecurrentSpec():
            return RecurrentLayer(feature_count, layer.width, batch_first=True)
