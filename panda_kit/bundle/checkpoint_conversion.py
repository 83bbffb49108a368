"""Converting one third-party checkpoint into a network of this kit. This module imports torch."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from panda_kit.bundle.checkpoint_reader import read_tensors
from panda_kit.bundle.tensor_names import NamingScheme, list_naming_schemes
from panda_kit.errors import KitError
from panda_kit.models.network import Network
from panda_kit.models.spec import (
    BackboneSpec,
    ClassesSpec,
    ClassTokenSpec,
    DenseSpec,
    GeMSpec,
    InputSpec,
    NetworkSpec,
    OrdinalSpec,
    RegressionSpec,
)

HEAD_SPECS: dict[str, OrdinalSpec | ClassesSpec | RegressionSpec] = {
    "ordinal": OrdinalSpec(),
    "classes": ClassesSpec(),
    "regression": RegressionSpec(),
}
IMAGENET_CLASS_COUNT = 1000
PROBE_IMAGE_SIZE_PX = 64
PROBE_RELATIVE_TOLERANCE = 1e-3
MAX_RELATIVE_RESIDUAL = 0.3
BATCH_COUNTER_NAME = "num_batches_tracked"


@dataclass(frozen=True)
class BackboneMatch:
    """Where a checkpoint holds a backbone.

    Attributes:
        scheme: The naming scheme that the checkpoint follows.
        source_names: Maps each timm tensor name to the checkpoint's, prefix included.
        match_count: How many of those the checkpoint has.
    """

    scheme: NamingScheme
    source_names: dict[str, str]
    match_count: int


def convert_checkpoint(
    path: Path, backbone_name: str, input_spec: InputSpec, image_size: int, head_kind: str | None
) -> Network:
    """Load a checkpoint of a backbone, global pooling and one linear layer.

    Args:
        path: The checkpoint.
        backbone_name: The architecture's name in timm, torchvision or efficientnet-pytorch.
        input_spec: The preprocessing that the network was trained with.
        image_size: The side length, in pixels, of the images that the backbone reads.
        head_kind: A key of `HEAD_SPECS`, or None to infer it from the number of outputs.

    Raises:
        KitError: If a tensor is missing, has another shape, is not finite or is left over, or if
            the architecture computes something that a bundle cannot express.
    """
    tensors = {
        name: tensor
        for name, tensor in read_tensors(path).items()
        if not name.endswith(BATCH_COUNTER_NAME)
    }
    match = _match_backbone(path, tensors, backbone_name)
    backbone_spec = _set_image_size(match.scheme.backbone, image_size)
    reference = _create_backbone(backbone_spec)
    spec = _describe_pooling(reference, backbone_spec)
    # This runs on the initial weights, since trained ones can amplify rounding errors on noise.
    _check_pooled_features(path, spec, reference, image_size)
    reference_tensors = reference.state_dict()
    for name, source_name in match.source_names.items():
        _copy_tensor(path, tensors, source_name, reference_tensors[name])

    used_names = set(match.source_names.values())
    remaining = {name: tensor for name, tensor in tensors.items() if name not in used_names}
    head_name = _find_head(path, remaining, reference.num_features)
    exponent_name = _find_gem_exponent(remaining)
    _reject_unused_tensors(path, remaining, head_name, exponent_name, backbone_name)

    output_count = len(remaining[f"{head_name}weight"])
    head_spec = _select_head_spec(path, head_name, output_count, head_kind)
    if isinstance(spec.pooling, ClassTokenSpec) and input_spec.layout != "bag":
        raise KitError(
            f"--layout must be bag for the backbone {backbone_name}, which pools by its class "
            f"token, got {input_spec.layout}"
        )
    spec = spec.model_copy(update={"input": input_spec, "head": head_spec})
    readout_names = {"head.linear.weight": f"{head_name}weight"}
    if f"{head_name}bias" in tensors:
        readout_names["head.linear.bias"] = f"{head_name}bias"
    if exponent_name:
        spec = spec.model_copy(update={"pooling": GeMSpec()})
        readout_names["pooling.exponent"] = exponent_name
    network = _build_network(spec, reference)
    readout_tensors = network.readout.state_dict()
    readout_tensors["head.linear.bias"].zero_()
    for name, source_name in readout_names.items():
        _copy_tensor(path, tensors, source_name, readout_tensors[name])
    return network


def estimate_training_brightness(network: Network) -> float | None:
    """Estimate the mean pixel value of the training images, assuming the network's preprocessing.

    The first batch norm's running mean is the first convolution applied to the mean input, so a
    linear fit recovers that input.

    Returns:
        The mean on the scale of 0 to 255, or None if the backbone does not begin with a convolution
        and a batch norm or the fit is poor. Wrong preprocessing can put it outside that range.
    """
    assert network.encoder
    layers = [
        module for module in network.encoder.backbone.modules() if list(module.parameters(False))
    ]
    convolution, norm = layers[:2]
    if not (isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)):
        return None
    assert norm.running_mean is not None
    channel_gains = convolution.weight.detach().sum((2, 3))
    mean_input = torch.linalg.lstsq(channel_gains, norm.running_mean).solution
    residual = (channel_gains @ mean_input - norm.running_mean).norm()
    if residual >= MAX_RELATIVE_RESIDUAL * norm.running_mean.norm():
        return None
    return float(((mean_input - network.encoder.shift) / network.encoder.scale).mean())


def _create_backbone(spec: BackboneSpec) -> Any:
    if not timm.is_model(spec.name):
        raise KitError(
            f"--backbone must be an architecture of timm {timm.__version__}, such as "
            f"efficientnet_b0 or resnext50_32x4d, got {spec.name!r}"
        )
    options: dict[str, Any] = spec.options
    return timm.create_model(spec.name, num_classes=0, **options).eval()


def _match_backbone(path: Path, tensors: dict[str, Tensor], backbone_name: str) -> BackboneMatch:
    """Find the naming scheme and the prefix under which most of the backbone's tensors appear."""
    matches = []
    for scheme in list_naming_schemes(backbone_name):
        with torch.device("meta"):
            timm_names = list(_create_backbone(scheme.backbone).state_dict())
        timm_names = [name for name in timm_names if not name.endswith(BATCH_COUNTER_NAME)]
        translated_names = scheme.translate_names(timm_names)
        first_name = translated_names[timm_names[0]]
        for candidate in tensors:
            if not f".{candidate}".endswith(f".{first_name}"):
                continue
            prefix = candidate.removesuffix(first_name)
            source_names = {name: prefix + suffix for name, suffix in translated_names.items()}
            match_count = len(tensors.keys() & source_names.values())
            matches.append(BackboneMatch(scheme, source_names, match_count))
    if not matches:
        first_name = next(iter(tensors), "none")
        raise KitError(
            f"{path}: has no tensors of the backbone {backbone_name}; its first tensor is "
            f"{first_name}"
        )
    return max(matches, key=lambda match: match.match_count)


def _set_image_size(spec: BackboneSpec, image_size: int) -> BackboneSpec:
    """Pass `image_size` to an architecture that is built for one size, such as a ViT."""
    config = timm.get_pretrained_cfg(spec.name)
    if config is None or not config.fixed_input_size:
        return spec
    return spec.model_copy(update={"options": {**spec.options, "img_size": image_size}})


def _copy_tensor(path: Path, tensors: dict[str, Tensor], name: str, destination: Tensor) -> None:
    if name not in tensors:
        raise KitError(f"{path}: has no tensor {name} of shape {tuple(destination.shape)}")
    source = tensors[name]
    if torch.atleast_1d(source).shape != torch.atleast_1d(destination).shape:
        raise KitError(
            f"{path}: the tensor {name} must have shape {tuple(destination.shape)}, "
            f"got {tuple(source.shape)}"
        )
    if not source.isfinite().all():
        raise KitError(f"{path}: the tensor {name} has values that are not finite")
    destination.copy_(source.reshape(destination.shape))


def _is_imagenet_classifier(name: str, tensors: dict[str, Tensor]) -> bool:
    """Whether a tensor belongs to the ImageNet classifier, which a wrapper may leave unused."""
    return tensors[name].shape[:1] == (IMAGENET_CLASS_COUNT,)


def _find_head(path: Path, tensors: dict[str, Tensor], feature_count: int) -> str:
    """Return the prefix of the last linear layer's `weight` and `bias`."""
    weight_names = [
        name
        for name, tensor in tensors.items()
        if name.endswith("weight") and tensor.ndim == 2
        if not _is_imagenet_classifier(name, tensors)
    ]
    if not weight_names:
        raise KitError(
            f"{path}: has no linear head: expected a weight of shape (5, {feature_count}), "
            f"(6, {feature_count}) or (1, {feature_count}) after the backbone"
        )
    return weight_names[-1].removesuffix("weight")


def _find_gem_exponent(tensors: dict[str, Tensor]) -> str | None:
    """Return the name of a generalised mean (GeM) pooling's exponent, conventionally `p`."""
    for name, tensor in tensors.items():
        if name.rpartition(".")[2] == "p" and tensor.numel() == 1:
            return name
    return None


def _reject_unused_tensors(
    path: Path,
    tensors: dict[str, Tensor],
    head_name: str,
    exponent_name: str | None,
    backbone_name: str,
) -> None:
    used_names = {f"{head_name}weight", f"{head_name}bias", exponent_name}
    unused_names = [
        name
        for name in tensors
        if name not in used_names and not _is_imagenet_classifier(name, tensors)
    ]
    if unused_names:
        raise KitError(
            f"{path}: the tensor {unused_names[0]} ({len(unused_names)} in all) belongs to neither "
            f"the backbone {backbone_name} nor the linear head {head_name}weight"
        )


def _select_head_spec(
    path: Path, head_name: str, output_count: int, head_kind: str | None
) -> OrdinalSpec | ClassesSpec | RegressionSpec:
    candidates = [HEAD_SPECS[head_kind]] if head_kind else list(HEAD_SPECS.values())
    for spec in candidates:
        if spec.output_count == output_count:
            return spec
    allowed = " or ".join(f"{spec.output_count} (--head {spec.kind})" for spec in candidates)
    raise KitError(
        f"{path}: the number of outputs of {head_name}weight must be {allowed}, got {output_count}"
    )


def _describe_pooling(reference: Any, backbone_spec: BackboneSpec) -> NetworkSpec:
    """Return a network spec that pools features as the timm network `reference` does."""
    if getattr(reference, "global_pool", None) == "token":
        return NetworkSpec(backbone=backbone_spec, pooling=ClassTokenSpec())
    if _find_pooled_norm(reference):
        norm_layer = DenseSpec(width=reference.num_features, activation="none", norm=True)
        return NetworkSpec(backbone=backbone_spec, tile_layers=(norm_layer,))
    return NetworkSpec(backbone=backbone_spec)


@torch.no_grad()
def _check_pooled_features(path: Path, spec: NetworkSpec, reference: Any, image_size: int) -> None:
    """Raise `KitError` unless `spec` gives timm's own pooled features for a random image."""
    assert spec.backbone
    side_length = image_size if "img_size" in spec.backbone.options else PROBE_IMAGE_SIZE_PX
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(256, (1, side_length, side_length, 3), generator=generator)
    expected = reference(image.permute(0, 3, 1, 2) / 255)
    network = _build_network(spec, reference)
    network.readout.head = nn.Identity()
    features = network(image[None])
    tolerance = PROBE_RELATIVE_TOLERANCE * expected.abs().max()
    if features.shape != expected.shape or (features - expected).abs().max() > tolerance:
        raise KitError(
            f"{path}: the backbone {spec.backbone.name} has layers after its global pooling that "
            "a bundle cannot express"
        )


def _find_pooled_norm(reference: Any) -> nn.LayerNorm | None:
    """Return the layer norm that follows the global pooling in architectures such as ConvNeXt."""
    norm = getattr(getattr(reference, "head", None), "norm", None)
    return norm if isinstance(norm, nn.LayerNorm) else None


@torch.no_grad()
def _build_network(spec: NetworkSpec, reference: Any) -> Network:
    """Build a network with the weights of the timm backbone `reference`."""
    network = Network(spec).eval()
    assert network.encoder
    network.encoder.backbone.load_state_dict(reference.state_dict())
    pooled_norm = _find_pooled_norm(reference)
    if pooled_norm:
        # A dense layer is a linear layer and then a layer norm. Scaling the identity compensates
        # for the two norms' different epsilons.
        dense_layer: Any = network.readout.tile_layers.get_submodule("0")
        linear, _, norm, _ = dense_layer
        scale = math.sqrt(norm.eps / pooled_norm.eps)
        linear.load_state_dict(
            {
                "weight": scale * torch.eye(reference.num_features),
                "bias": torch.zeros(reference.num_features),
            }
        )
        norm.load_state_dict(pooled_norm.state_dict())
    return network
