"""Named foundation encoders, each configured as its authors' loading code configures it."""

from dataclasses import dataclass

from panda_kit.models.spec import (
    BackboneSpec,
    ClassTokenAndAverageSpec,
    ClassTokenSpec,
    InputSpec,
    PoolingSpec,
)

INPUT_SIZE = 224  # pixels
IMAGENET_INPUT = InputSpec(
    tile_size=INPUT_SIZE, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
)


@dataclass(frozen=True)
class EncoderPreset:
    """The part of a network that a published encoder fixes.

    Attributes:
        backbone: The timm architecture, with every option that is needed to build it offline.
        input: The input size and the normalisation.
        pooling: How the tokens become one embedding for each tile.
        pretrained: The name under which timm downloads the weights.
        licence: The SPDX identifier of the weights' licence.
        is_gated: Whether the download requires an approved Hugging Face account.
    """

    backbone: BackboneSpec
    input: InputSpec
    pooling: PoolingSpec
    pretrained: str
    licence: str
    is_gated: bool


ENCODER_PRESETS = {
    "uni": EncoderPreset(
        backbone=BackboneSpec(
            name="vit_large_patch16_224",
            options={"img_size": INPUT_SIZE, "init_values": 1e-5, "dynamic_img_size": True},
        ),
        input=IMAGENET_INPUT,
        pooling=ClassTokenSpec(),
        pretrained="hf-hub:MahmoodLab/uni",
        licence="CC-BY-NC-ND-4.0",
        is_gated=True,
    ),
    "uni2-h": EncoderPreset(
        backbone=BackboneSpec(
            name="vit_giant_patch14_224",
            options={
                "img_size": INPUT_SIZE,
                "patch_size": 14,
                "embed_dim": 1536,
                "depth": 24,
                "num_heads": 24,
                "init_values": 1e-5,
                "mlp_ratio": 2.66667 * 2,
                "mlp_layer": "SwiGLUPacked",
                "act_layer": "silu",
                "no_embed_class": True,
                "reg_tokens": 8,
                "dynamic_img_size": True,
            },
        ),
        input=IMAGENET_INPUT,
        pooling=ClassTokenSpec(),
        pretrained="hf-hub:MahmoodLab/UNI2-h",
        licence="CC-BY-NC-ND-4.0",
        is_gated=True,
    ),
    "virchow2": EncoderPreset(
        backbone=BackboneSpec(
            name="vit_huge_patch14_224",
            options={
                "img_size": INPUT_SIZE,
                "init_values": 1e-5,
                "mlp_ratio": 5.3375,
                "mlp_layer": "SwiGLUPacked",
                "act_layer": "silu",
                "reg_tokens": 4,
                "global_pool": "",
                "dynamic_img_size": True,
            },
        ),
        input=IMAGENET_INPUT,
        pooling=ClassTokenAndAverageSpec(),
        pretrained="hf-hub:paige-ai/Virchow2",
        licence="CC-BY-NC-ND-4.0",
        is_gated=True,
    ),
    "h-optimus-0": EncoderPreset(
        backbone=BackboneSpec(
            name="vit_giant_patch14_reg4_dinov2",
            options={"img_size": INPUT_SIZE, "init_values": 1e-5, "dynamic_img_size": False},
        ),
        input=InputSpec(
            tile_size=INPUT_SIZE,
            mean=(0.707223, 0.578729, 0.703617),
            std=(0.211883, 0.230117, 0.177517),
        ),
        pooling=ClassTokenSpec(),
        pretrained="hf-hub:bioptimus/H-optimus-0",
        licence="Apache-2.0",
        is_gated=True,
    ),
    # The authors crop the central 224 px of a 256 px tile. A tiling with 224 px tiles has the same
    # magnification, and leaves no tissue between the tiles.
    "prov-gigapath": EncoderPreset(
        backbone=BackboneSpec(
            name="vit_giant_patch14_dinov2",
            options={"img_size": INPUT_SIZE, "patch_size": 16, "mlp_ratio": 5.33334},
        ),
        input=IMAGENET_INPUT,
        pooling=ClassTokenSpec(),
        pretrained="hf-hub:prov-gigapath/prov-gigapath",
        licence="Apache-2.0",
        is_gated=True,
    ),
    # timm resamples the position embedding, which is stored for 518 px, when it loads the weights.
    "dinov2-s": EncoderPreset(
        backbone=BackboneSpec(
            name="vit_small_patch14_dinov2.lvd142m", options={"img_size": INPUT_SIZE}
        ),
        input=IMAGENET_INPUT,
        pooling=ClassTokenSpec(),
        pretrained="vit_small_patch14_dinov2.lvd142m",
        licence="Apache-2.0",
        is_gated=False,
    ),
}
