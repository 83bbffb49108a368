"""The error of bf16 in a backbone's pooled features, with ImageNet's weights."""

import copy

import pytest
import torch

from panda_kit.inference.runtimes.bf16_quantisation import round_to_bf16
from panda_kit.models.encoder import Encoder
from panda_kit.models.spec import BackboneSpec, InputSpec
from panda_kit.slides.synthetic import SyntheticSlide

SIDE_PX = 256


@pytest.fixture(scope="module")
def encoder():
    backbone = BackboneSpec(name="efficientnet_b0.ra_in1k")
    return Encoder(InputSpec(invert=True), backbone, pretrained=True).eval()


@pytest.fixture(scope="module")
def image():
    return SyntheticSlide(5, 7, 600, 400, 600).render_image().crop(150, 0, SIDE_PX, SIDE_PX)


@torch.no_grad()
def compute_relative_error(feature_map, encoder, image):
    expected = encoder(torch.from_numpy(image)[None]).mean(1)
    return float((feature_map.mean(1) - expected).norm() / expected.norm())


@torch.no_grad()
def test_round_to_bf16_beats_independent_rounding(encoder, image):
    independent = copy.deepcopy(encoder)
    compensated = copy.deepcopy(encoder)
    round_to_bf16(compensated, SIDE_PX)
    errors = []
    for rounded_encoder in independent, compensated:
        for layer in rounded_encoder.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.weight.copy_(layer.weight.bfloat16())
        feature_map = rounded_encoder(torch.from_numpy(image)[None])
        errors.append(compute_relative_error(feature_map, encoder, image))
    independent_error, compensated_error = errors
    assert compensated_error < min(0.02, independent_error / 3)


def test_convert_encoder_keeps_first_block_in_fp32(encoder, image):
    export = pytest.importorskip("panda_kit.inference.runtimes.openvino_export")
    from panda_kit.inference.runtimes.openvino_runtime import RequestChain

    graphs = export.convert_encoder(copy.deepcopy(encoder), SIDE_PX, "bf16")
    assert list(graphs["f32"].output().shape) == [1, SIDE_PX // 2, SIDE_PX // 2, 16]
    has_bf16 = "BF16" in export.ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    models = export.compile_graphs({"f32": graphs["f32"]}, 1)
    models += export.compile_graphs({"bf16" if has_bf16 else "f32": graphs["bf16"]}, 1)
    feature_map = RequestChain(models).infer_image(image, "identity")
    assert compute_relative_error(feature_map, encoder, image) < 0.05
