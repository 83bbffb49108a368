"""The encoder: pixel normalisation and the backbone. A compiled runtime replaces this part."""

from collections.abc import Mapping
from typing import Any

import timm
import torch
from timm.layers import StdConv2d, SwiGLUPacked
from torch import Tensor, nn

from panda_kit.errors import KitError
from panda_kit.models.spec import BackboneSpec, ClassTokenPoolingSpec, InputSpec, NetworkSpec

# In 8-bit levels. Added to an image's standard deviation, so that background noise stays small.
STANDARDISE_EPSILON = 10
# timm takes `mlp_layer` only as a class, which a manifest cannot hold.
MLP_LAYERS = {"SwiGLUPacked": SwiGLUPacked}


class Encoder(nn.Module):
    """Normalise images and compute the backbone's features at each position.

    Args:
        input_spec: How to normalise the pixels.
        backbone: The timm architecture and its options.
        pretrained: Whether timm downloads the architecture's weights.
        with_class_token: Whether the output starts with a transformer's class token.

    Attributes:
        feature_count: The width of the output.

    Raises:
        KitError: timm has no such architecture, or it lacks the requested class token.
    """

    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        input_spec: InputSpec,
        backbone: BackboneSpec,
        pretrained: bool = False,
        with_class_token: bool = False,
    ) -> None:
        super().__init__()
        self.backbone = _build_backbone(backbone, pretrained)
        if with_class_token and getattr(self.backbone, "cls_token", None) is None:
            raise KitError(
                f"pooling by class token requires a backbone that has one, got {backbone.name}"
            )
        self.with_class_token = with_class_token
        self.feature_count: int = self.backbone.num_features
        self.bgr = input_spec.channels == "bgr"
        self.standardise = input_spec.standardise
        mean = torch.tensor(input_spec.mean)
        std = torch.tensor(input_spec.std)
        sign = -1 if input_spec.invert else 1
        self.register_buffer("scale", sign / (255 * std), persistent=False)
        self.register_buffer("shift", (float(input_spec.invert) - mean) / std, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Encode a batch of images.

        Args:
            images: RGB from 0 to 255, of any dtype and shape (images, height, width, 3).

        Returns:
            Features of shape (images, positions, feature_count), with positions in row-major
            order. With `with_class_token`, the class token precedes them.
        """
        features = self.backbone.forward_features(self._normalise_images(images))
        if features.ndim == 3:
            return self._select_tokens(features)
        if getattr(self.backbone, "output_fmt", "NCHW") != "NHWC":
            features = features.permute(0, 2, 3, 1)
        return features.flatten(1, 2)

    def _normalise_images(self, images: Tensor) -> Tensor:
        """Convert (images, height, width, 3) pixels to the backbone's channels-first input."""
        if self.bgr:
            images = images.flip(-1)
        # Broadcasting over whole rows is many times faster than over the three channels.
        width = images.shape[2]
        rows = images.flatten(2).float() * self.scale.repeat(width) + self.shift.repeat(width)
        inputs = rows.reshape(images.shape).permute(0, 3, 1, 2)
        if not self.standardise:
            return inputs
        inputs = inputs - inputs.mean((2, 3), keepdim=True)
        std = (inputs * inputs).mean((2, 3), keepdim=True).sqrt()
        return inputs / (std + STANDARDISE_EPSILON * self.scale.abs().view(3, 1, 1))

    def _select_tokens(self, tokens: Tensor) -> Tensor:
        """Drop a transformer's register tokens, and its class token unless it is requested."""
        patch_tokens = tokens[:, getattr(self.backbone, "num_prefix_tokens", 0) :]
        if self.with_class_token:
            return torch.cat([tokens[:, :1], patch_tokens], 1)
        return patch_tokens


def build_encoder(spec: NetworkSpec, pretrained: bool = False) -> Encoder:
    """Build the encoder whose output `spec.pooling` expects.

    Args:
        spec: A network that has a backbone.
        pretrained: Whether timm downloads the architecture's weights.
    """
    assert spec.backbone
    with_class_token = isinstance(spec.pooling, ClassTokenPoolingSpec)
    return Encoder(spec.input, spec.backbone, pretrained, with_class_token)


def resolve_backbone_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a backbone's JSON options to keyword arguments of `timm.create_model`.

    Raises:
        KitError: `mlp_layer` is not a key of `MLP_LAYERS`.
    """
    if "mlp_layer" not in options:
        return dict(options)
    name = str(options["mlp_layer"])
    if name not in MLP_LAYERS:
        raise KitError(f"backbone.options.mlp_layer must be {' or '.join(MLP_LAYERS)}, got {name}")
    return {**options, "mlp_layer": MLP_LAYERS[name]}


def _build_backbone(spec: BackboneSpec, pretrained: bool) -> Any:
    if not timm.is_model(spec.name):
        raise KitError(f"timm {timm.__version__} has no backbone named {spec.name}")
    options = resolve_backbone_options(spec.options)
    backbone = timm.create_model(spec.name, pretrained, num_classes=0, **options)
    if spec.standard_weights:
        _enable_weight_standardisation(backbone)
    return backbone


def _enable_weight_standardisation(backbone: nn.Module) -> None:
    """Replace each plain convolution by a `StdConv2d` that shares its parameters."""
    for name, module in list(backbone.named_modules()):
        if type(module) is not nn.Conv2d:
            continue
        geometry: dict[str, Any] = {
            "kernel_size": module.kernel_size,
            "stride": module.stride,
            "padding": module.padding,
            "dilation": module.dilation,
            "groups": module.groups,
        }
        replacement = StdConv2d(module.in_channels, module.out_channels, **geometry)
        replacement.weight = module.weight
        replacement.bias = module.bias
        backbone.set_submodule(name, replacement)
