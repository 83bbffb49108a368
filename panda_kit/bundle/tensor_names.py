"""Translating timm's tensor names into those of other libraries' equivalent networks."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pydantic import JsonValue

from panda_kit.models.spec import BackboneSpec

# Each table maps a timm layer to the other library's. An EfficientNet block has one of four forms,
# which its set of layers identifies.
_EFFICIENTNET_PYTORCH_OUTER_LAYERS = {
    "conv_stem": "_conv_stem",
    "bn1": "_bn0",
    "conv_head": "_conv_head",
    "bn2": "_bn1",
}
_EFFICIENTNET_PYTORCH_BLOCKS = [
    {
        "conv_dw": "_depthwise_conv",
        "bn1": "_bn1",
        "se.conv_reduce": "_se_reduce",
        "se.conv_expand": "_se_expand",
        "conv_pw": "_project_conv",
        "bn2": "_bn2",
    },
    {
        "conv_pw": "_expand_conv",
        "bn1": "_bn0",
        "conv_dw": "_depthwise_conv",
        "bn2": "_bn1",
        "se.conv_reduce": "_se_reduce",
        "se.conv_expand": "_se_expand",
        "conv_pwl": "_project_conv",
        "bn3": "_bn2",
    },
]
_TORCHVISION_EFFICIENTNET_BLOCKS = [
    {"conv": "0.0", "bn1": "0.1"},
    {"conv_exp": "0.0", "bn1": "0.1", "conv_pwl": "1.0", "bn2": "1.1"},
    {
        "conv_dw": "0.0",
        "bn1": "0.1",
        "se.conv_reduce": "1.fc1",
        "se.conv_expand": "1.fc2",
        "conv_pw": "2.0",
        "bn2": "2.1",
    },
    {
        "conv_pw": "0.0",
        "bn1": "0.1",
        "conv_dw": "1.0",
        "bn2": "1.1",
        "se.conv_reduce": "2.fc1",
        "se.conv_expand": "2.fc2",
        "conv_pwl": "3.0",
        "bn3": "3.1",
    },
]
# `nn.Sequential(*list(resnet.children())[:-2])` numbers a ResNet's layers.
_SEQUENTIAL_RESNET_INDICES = {
    "conv1": 0,
    "bn1": 1,
    "layer1": 4,
    "layer2": 5,
    "layer3": 6,
    "layer4": 7,
}
_BLOCK_LAYER_PATTERN = re.compile(r"blocks\.(\d+)\.(\d+)\.(.+)")
# torchvision's EfficientNet-B5 to B7 and V2 use TensorFlow's batch norm epsilon with symmetric
# padding, which is a timm `tf_` network with these options.
_SYMMETRIC_PADDING: dict[str, JsonValue] = {"pad_type": ""}

NameTranslator = Callable[[Sequence[str]], dict[str, str]]


@dataclass(frozen=True)
class NamingScheme:
    """One way in which a checkpoint may name a backbone's tensors.

    Attributes:
        library: The library that names them so, for messages.
        backbone: The timm network that computes what that library's network does.
        translate_names: Maps the timm network's tensor names to the library's.
    """

    library: str
    backbone: BackboneSpec
    translate_names: NameTranslator = field(default=lambda names: {name: name for name in names})


def list_naming_schemes(backbone_name: str) -> list[NamingScheme]:
    """Return the schemes that a checkpoint of this architecture may follow.

    Args:
        backbone_name: The architecture's name in timm, torchvision or efficientnet-pytorch.
    """
    efficientnet = re.fullmatch(r"(tf_)?efficientnet[-_]b(\d)(_ns|_ap|\..*)?", backbone_name)
    if efficientnet:
        size = int(efficientnet[2])
        native = BackboneSpec(name=f"efficientnet_b{size}")
        tensorflow = BackboneSpec(name=f"tf_efficientnet_b{size}")
        torchvision = native
        if size >= 5:
            torchvision = BackboneSpec(name=tensorflow.name, options=_SYMMETRIC_PADDING)
        return [
            NamingScheme("timm", tensorflow if efficientnet[1] else native),
            NamingScheme("torchvision", torchvision, _to_torchvision_efficientnet),
            NamingScheme("efficientnet-pytorch", tensorflow, to_efficientnet_pytorch),
        ]
    if re.fullmatch(r"efficientnet_v2_[sml]", backbone_name):
        timm_name = f"tf_efficientnetv2_{backbone_name[-1]}"
        backbone = BackboneSpec(name=timm_name, options=_SYMMETRIC_PADDING)
        return [NamingScheme("torchvision", backbone, _to_torchvision_efficientnet)]
    backbone = BackboneSpec(name=backbone_name)
    # torchvision's ResNets, ResNeXts and DenseNets have timm's tensor names.
    schemes = [NamingScheme("timm", backbone)]
    if re.search("resne[x]?t", backbone_name):
        schemes.append(NamingScheme("nn.Sequential", backbone, _to_sequential_resnet))
    return schemes


def to_efficientnet_pytorch(timm_names: Sequence[str]) -> dict[str, str]:
    """Map the tensor names of a timm EfficientNet to those of efficientnet-pytorch."""
    layer_names = dict(_EFFICIENTNET_PYTORCH_OUTER_LAYERS)
    blocks = _group_block_layers(timm_names)
    for block_index, ((stage, index), layers) in enumerate(blocks.items()):
        for layer, translated in _find_block_form(layers, _EFFICIENTNET_PYTORCH_BLOCKS).items():
            layer_names[f"blocks.{stage}.{index}.{layer}"] = f"_blocks.{block_index}.{translated}"
    return _replace_layer_names(timm_names, layer_names)


def _to_torchvision_efficientnet(timm_names: Sequence[str]) -> dict[str, str]:
    # The names are relative to `features`, which a checkpoint may have renamed.
    blocks = _group_block_layers(timm_names)
    head_index = max(stage for stage, _ in blocks) + 2
    layer_names = {
        "conv_stem": "0.0",
        "bn1": "0.1",
        "conv_head": f"{head_index}.0",
        "bn2": f"{head_index}.1",
    }
    for (stage, index), layers in blocks.items():
        for layer, translated in _find_block_form(layers, _TORCHVISION_EFFICIENTNET_BLOCKS).items():
            layer_names[f"blocks.{stage}.{index}.{layer}"] = (
                f"{stage + 1}.{index}.block.{translated}"
            )
    return _replace_layer_names(timm_names, layer_names)


def _to_sequential_resnet(timm_names: Sequence[str]) -> dict[str, str]:
    translated_names = {}
    for name in timm_names:
        layer, _, remainder = name.partition(".")
        translated_names[name] = f"{_SEQUENTIAL_RESNET_INDICES.get(layer, layer)}.{remainder}"
    return translated_names


def _group_block_layers(timm_names: Sequence[str]) -> dict[tuple[int, int], set[str]]:
    """Return the layers of each EfficientNet block, by (stage, index within the stage)."""
    blocks: dict[tuple[int, int], set[str]] = {}
    for name in timm_names:
        match = _BLOCK_LAYER_PATTERN.fullmatch(name.rpartition(".")[0])
        if match:
            blocks.setdefault((int(match[1]), int(match[2])), set()).add(match[3])
    return blocks


def _find_block_form(layers: set[str], forms: Sequence[dict[str, str]]) -> dict[str, str]:
    return next(form for form in forms if form.keys() == layers)


def _replace_layer_names(timm_names: Sequence[str], layer_names: dict[str, str]) -> dict[str, str]:
    translated_names = {}
    for name in timm_names:
        layer, _, tensor = name.rpartition(".")
        translated_names[name] = f"{layer_names[layer]}.{tensor}"
    return translated_names
