"""Encoder presets against timm models that are built as each encoder's loading code builds them.

The pathology encoders are gated, so they are compared on small models with random weights.
"""

import pytest
import timm
import torch
from timm.layers import SwiGLUPacked
from torch import nn
from torchvision.transforms.functional import normalize

from panda_kit.models.network import Network
from panda_kit.models.presets import ENCODER_PRESETS
from panda_kit.models.spec import NetworkSpec

IMAGENET_STATISTICS = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
H_OPTIMUS_STATISTICS = ((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517))
SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
SMALL_MODEL_OPTIONS = {"embed_dim": 48, "depth": 2, "num_heads": 2}
PUBLISHED_MODELS = {
    "uni": (
        "vit_large_patch16_224",
        {"patch_size": 16, "init_values": 1e-5, "dynamic_img_size": True},
    ),
    "uni2-h": (
        "vit_giant_patch14_224",
        {
            "patch_size": 14,
            "depth": 24,
            "num_heads": 24,
            "init_values": 1e-5,
            "embed_dim": 1536,
            "mlp_ratio": 2.66667 * 2,
            "no_embed_class": True,
            "reg_tokens": 8,
            "dynamic_img_size": True,
            **SWIGLU,
        },
    ),
    "virchow2": (
        "vit_huge_patch14_224",
        {
            "init_values": 1e-5,
            "reg_tokens": 4,
            "mlp_ratio": 5.3375,
            "global_pool": "",
            "dynamic_img_size": True,
            **SWIGLU,
        },
    ),
    "h-optimus-0": ("vit_giant_patch14_reg4_dinov2", {"global_pool": "token", "init_values": 1e-5}),
    "prov-gigapath": (
        "vit_giant_patch14_dinov2",
        {"patch_size": 16, "embed_dim": 1536, "depth": 40, "num_heads": 24, "mlp_ratio": 5.33334},
    ),
}


def make_network_spec(name, **options):
    preset = ENCODER_PRESETS[name]
    backbone = preset.backbone.model_copy(update={"options": preset.backbone.options | options})
    spec = NetworkSpec(input=preset.input, backbone=backbone, pooling=preset.pooling)
    return NetworkSpec.model_validate_json(spec.model_dump_json())


def build_published_model(name, **options):
    architecture, published_options = PUBLISHED_MODELS[name]
    options = published_options | options
    return timm.create_model(architecture, img_size=224, num_classes=0, **options).eval()


def make_tiles():
    return torch.randint(256, (2, 224, 224, 3), generator=torch.manual_seed(0), dtype=torch.uint8)


def preprocess_tiles(tiles, statistics):
    return normalize(tiles.permute(0, 3, 1, 2) / 255, *statistics)


def embed_tiles(network, tiles):
    return network.readout.pooling(network.eval().encoder(tiles))


@pytest.mark.parametrize("name", PUBLISHED_MODELS)
@torch.no_grad()
def test_preset_matches_timm_output_on_small_random_model(name):
    torch.manual_seed(0)
    reference = build_published_model(name, **SMALL_MODEL_OPTIONS)
    for parameter in reference.parameters():
        parameter.normal_(0, 0.2)  # the initial layer scale of 1e-5 would hide the blocks
    network = Network(make_network_spec(name, **SMALL_MODEL_OPTIONS))
    network.encoder.backbone.load_state_dict(reference.state_dict())

    tiles = make_tiles()
    statistics = H_OPTIMUS_STATISTICS if name == "h-optimus-0" else IMAGENET_STATISTICS
    expected = reference(preprocess_tiles(tiles, statistics))
    if name == "virchow2":  # tokens 1 to 4 are registers
        expected = torch.cat([expected[:, 0], expected[:, 5:].mean(1)], -1)
    torch.testing.assert_close(embed_tiles(network, tiles), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "embedding_width"),
    [
        ("uni", 1024),
        ("uni2-h", 1536),
        ("virchow2", 2560),
        ("h-optimus-0", 1536),
        ("prov-gigapath", 1536),
    ],
)
def test_preset_has_published_shapes_at_full_size(name, embedding_width):
    with torch.device("meta"):
        network = Network(make_network_spec(name))
        reference = build_published_model(name)
    backbone = network.encoder.backbone
    shapes = {key: tensor.shape for key, tensor in backbone.state_dict().items()}
    assert shapes == {key: tensor.shape for key, tensor in reference.state_dict().items()}
    assert backbone.blocks[0].attn.num_heads == reference.blocks[0].attn.num_heads
    assert network.readout.head.linear.in_features == embedding_width


@torch.no_grad()
def test_dinov2_preset_matches_timm_output_with_real_weights():
    reference = timm.create_model(
        ENCODER_PRESETS["dinov2-s"].pretrained, pretrained=True, dynamic_img_size=True
    ).eval()
    statistics = (reference.pretrained_cfg["mean"], reference.pretrained_cfg["std"])
    tiles = make_tiles()[:1]
    network = Network(make_network_spec("dinov2-s"), pretrained=True)
    expected = reference(preprocess_tiles(tiles, statistics))
    torch.testing.assert_close(embed_tiles(network, tiles), expected, atol=1e-3, rtol=1e-3)
