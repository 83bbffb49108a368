"""The fused GPU path. Without a GPU, its graph runs on the CPU and its kernel is interpreted."""

import importlib
from functools import partial

import pytest
import torch
from torch import nn

from panda_kit.bundle import open_bundle
from panda_kit.bundle.pnd_import import B0
from panda_kit.inference.runtimes.fused import selection
from panda_kit.inference.runtimes.fused.folding import fold_encoder
from panda_kit.inference.runtimes.fused.layers import (
    FusedDepthwiseConv,
    GatedProjection,
    convolve_depthwise,
)
from panda_kit.inference.runtimes.torch_runtime import TorchRuntime
from panda_kit.models.encoder import Encoder, build_encoder
from panda_kit.models.pooling import AveragePooling
from panda_kit.models.spec import BackboneSpec, InputSpec
from testing.memory_traffic import count_pass_bytes
from testing.real_checkpoint import load_real_network, read_real_mosaics

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def make_pixels(image_count, image_size):
    generator = torch.Generator().manual_seed(0)
    shape = image_count, image_size, image_size, 3
    return torch.randint(0, 255, shape, dtype=torch.uint8, generator=generator)


def make_encoder(name, options, pixels, seed=0):
    """Build a random encoder whose batch norms are far from the identity."""
    torch.manual_seed(seed)
    encoder = Encoder(InputSpec(channels="bgr"), BackboneSpec(name=name, options=options))
    for layer in encoder.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
            layer.weight.uniform_(0.3, 0.6)
            layer.bias.normal_(0, 0.2)
    encoder(pixels)
    return encoder.eval()


def count_layers(module, layer_type):
    return sum(isinstance(layer, layer_type) for layer in module.modules())


@pytest.mark.parametrize(
    ("name", "options", "image_size", "depthwise_count", "gate_count"),
    [
        ("tf_efficientnet_b0", {}, 64, 16, 5),  # even sizes have asymmetric padding
        ("tf_efficientnet_b0", {}, 65, 16, 5),
        ("mobilenetv3_small_050", {}, 64, 11, 1),
        ("test_efficientnet_gn", {}, 64, 2, 0),
        ("test_convnext", {}, 64, 9, 0),
        ("test_resnet", {}, 64, 0, 0),
        ("test_vit", {"img_size": 64}, 64, 0, 0),
    ],
)
def test_fold_encoder_preserves_features(name, options, image_size, depthwise_count, gate_count):
    pixels = make_pixels(3, image_size)
    encoder = make_encoder(name, options, pixels)
    expected = encoder(pixels)
    folded = fold_encoder(encoder, image_size, torch.float32)
    torch.testing.assert_close(folded(pixels), expected, atol=1e-3, rtol=1e-3)
    assert torch.equal(encoder(pixels), expected)
    assert count_layers(folded, nn.BatchNorm2d) == 0
    assert count_layers(folded, FusedDepthwiseConv) == depthwise_count
    assert count_layers(folded, GatedProjection) == gate_count


def test_folded_b0_moves_under_2_gb_per_pass():
    encoder = build_encoder(B0.network).eval().to("meta", memory_format=torch.channels_last)
    assert 1.29e9 < count_pass_bytes(fold_encoder(encoder, 1536), 1536) < 2e9


def test_folded_fp16_matches_fp32_on_real_checkpoint(shared):
    network = load_real_network(shared / "data")
    mosaic = read_real_mosaics(shared / "data")["768098d5b47a4b3e2f18993da3bda0a4"]
    pixels = torch.from_numpy(mosaic[None, 512:1024, :512])
    expected, score = (
        network.readout(encoder(pixels).float().mean(1)).sigmoid().sum().item()
        for encoder in (network.encoder, fold_encoder(network.encoder, 512))
    )
    assert 2.2 < expected < 2.8  # between two grades, where errors show most
    assert score == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("kernel_size", "stride", "padding", "output_size", "channel_count", "activations"),
    [
        (3, 1, 1, 6, 16, ("silu", "silu")),
        (5, 2, 1, 3, 6, ("relu", "identity")),
        (3, 2, 0, 3, 64, ("identity", "relu")),
    ],
)
def test_depthwise_kernel_matches_reference(
    monkeypatch, kernel_size, stride, padding, output_size, channel_count, activations
):
    if not HAS_GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    triton = pytest.importorskip("triton")
    if not HAS_GPU:  # `triton.jit` reads the variable when it decorates a function
        importlib.reload(triton.language.standard)
        importlib.reload(triton.language)
    kernel = importlib.import_module("panda_kit.inference.runtimes.fused.depthwise_kernel")
    torch.manual_seed(0)
    tensors = [
        torch.randn(2, 6, 6, channel_count).half(),
        torch.randn(channel_count),
        torch.randn(kernel_size, kernel_size, channel_count),
        torch.randn(channel_count),
    ]
    settings = stride, padding, output_size, *activations
    expected_outputs, expected_means = convolve_depthwise(*tensors, *settings)
    outputs, means = kernel.launch_kernel(*(tensor.to(DEVICE) for tensor in tensors), *settings)
    torch.testing.assert_close(outputs.cpu(), expected_outputs, atol=1e-3, rtol=2e-3)
    torch.testing.assert_close(means.cpu(), expected_means, atol=1e-4, rtol=1e-4)


def test_members_share_one_compilation():
    compiled_graphs = []

    def record_graph(graph_module, example_inputs):
        compiled_graphs.append(graph_module)
        return graph_module

    pixels = make_pixels(2, 32)
    encoders = [make_encoder("test_efficientnet", {}, pixels, seed) for seed in (0, 1)]
    members = [fold_encoder(encoder, 32, torch.float32) for encoder in encoders]
    compiled_function = selection.compile_architecture(members[0], backend=record_graph)
    for encoder, folded in zip(encoders, members, strict=True):
        compiled = selection.CompiledEncoder(folded, compiled_function, batch_size=2)
        for batch in pixels, pixels[:1]:
            torch.testing.assert_close(compiled(batch), encoder(batch), atol=1e-3, rtol=1e-3)
    assert len(compiled_graphs) == 1


def fold_with_error(encoder, image_size, factor):
    folded = fold_encoder(encoder, image_size)
    return lambda pixels: folded(pixels) * factor


@pytest.mark.parametrize(
    ("slide_count", "seconds", "fold", "expected_note"),
    [
        (600, [0.002, 0.001], fold_encoder, "eager 2 ms an image, fused 1 ms; using fused."),
        (600, [0.002, 0.003], fold_encoder, "fused 3 ms; using eager, since it is faster"),
        (2, [0.002], None, "using eager, since the run is too short"),
        (600, [0.002, 0.001], partial(fold_with_error, factor=1.1), "error of 0.1 exceeds"),
        (600, [0.002, 0.001], partial(fold_with_error, factor=torch.nan), "error of nan exceeds"),
        (600, [0.002], None, "using eager, since the fused path failed"),
    ],
)
def test_selector_accepts_only_correct_and_faster_path(
    minimal_bundle, monkeypatch, slide_count, seconds, fold, expected_note
):
    timings = iter(seconds)
    monkeypatch.setattr(selection, "time_image", lambda *_: next(timings))
    monkeypatch.setattr(selection, "fold_encoder", fold)
    monkeypatch.setattr("panda_kit.inference.runtimes.torch_runtime.CPU_BATCH_PIXELS", 2 * 64**2)
    monkeypatch.setattr("panda_kit.inference.runtimes.torch_runtime.GPU_BATCH_PIXELS", 2 * 64**2)
    bundle = open_bundle(minimal_bundle)
    arguments = bundle, bundle.manifest.get_step("bag"), AveragePooling()
    runtime = TorchRuntime([DEVICE], use_fp16=True, fusion=selection.FusionSelector(slide_count))
    images = [(image, "flip") for image in make_pixels(3, 64).numpy()]
    features = runtime.load_backbone(*arguments)(images, 0)
    expected = TorchRuntime([DEVICE], use_fp16=False).load_backbone(*arguments)(images, 0)
    [note] = runtime.notes
    assert expected_note in note
    assert (features - expected).norm() / expected.norm() < 0.02
