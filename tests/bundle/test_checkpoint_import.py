"""Each imported network is compared with the forward pass of the library that defined it."""

import logging
import re
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torchvision
from efficientnet_pytorch import EfficientNet
from PIL import Image
from torch import nn

from panda_kit import Grader, KitError
from panda_kit.bundle import open_bundle
from panda_kit.bundle.checkpoint_conversion import convert_checkpoint
from panda_kit.bundle.checkpoint_import import ImportOptions, import_checkpoints
from panda_kit.cli import main
from testing.torchvision_reference import TorchvisionB0

IMAGE_SIZE = 64
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


class GeM(nn.Module):
    def __init__(self):
        super().__init__()
        self.p = nn.Parameter(torch.tensor([2.5]))

    def forward(self, features):
        return features.clamp(min=1e-6).pow(self.p).mean((2, 3)).pow(1 / self.p)


class UnusedClassifierWrapper(nn.Module):
    """Uses only the features of a backbone that keeps its ImageNet classifier."""

    def __init__(self):
        super().__init__()
        self.enet = EfficientNet.from_name("efficientnet-b1")
        self.pool = GeM()
        self.myfc = nn.Linear(1280, 1, bias=False)

    def forward(self, images):
        return self.myfc(self.pool(self.enet.extract_features(images)))


def make_sequential_resnet():
    encoder = nn.Sequential(*list(torchvision.models.resnet18().children())[:-1])
    return nn.Sequential(encoder, nn.Flatten(), nn.Linear(512, 6))


@torch.no_grad()
def randomise_network(network, images):
    """Move every norm from its defaults, so that a wrong mapping of any tensor shows."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d | nn.LayerNorm):
            module.weight.uniform_(0.4, 0.8)
            module.bias.normal_(0, 0.2)
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
    network.train()(images)
    return network.eval()


def make_images(seed=0):
    """Return uint8 RGB images of shape (4, height, width, 3), about as bright as a slide."""
    generator = torch.Generator().manual_seed(seed)
    size = (4, IMAGE_SIZE, IMAGE_SIZE, 3)
    return torch.randint(150, 256, size, generator=generator, dtype=torch.uint8)


def normalise_images(images):
    return (images.permute(0, 3, 1, 2) / 255 - IMAGENET_MEAN) / IMAGENET_STD


def make_test_resnet(seed=0):
    torch.manual_seed(seed)
    network = timm.create_model("test_resnet", num_classes=5)
    return randomise_network(network, normalise_images(make_images()))


def compute_imported_logits(path, images, **options):
    options = ImportOptions(tile_size=IMAGE_SIZE, layout="bag", **options)
    network = convert_checkpoint(path, options.backbone, options.input_spec, IMAGE_SIZE, None)
    return network(images[:, None])


def run_import(*arguments):
    return main(["weights", "import", "checkpoint", *map(str, arguments)])


@pytest.mark.parametrize(
    ("backbone", "make_network", "prefix"),
    [
        ("efficientnet_b0", partial(timm.create_model, "efficientnet_b0", num_classes=5), "model."),
        ("test_convnext", partial(timm.create_model, "test_convnext", num_classes=6), "_orig_mod."),
        ("test_vit", partial(timm.create_model, "test_vit", num_classes=5, img_size=64), ""),
        ("resnet18", partial(torchvision.models.resnet18, num_classes=1), "module.model."),
        ("resnet18", make_sequential_resnet, ""),
        ("efficientnet-b1", UnusedClassifierWrapper, "module."),
    ],
    ids=["timm", "convnext", "vit", "torchvision", "sequential", "efficientnet-pytorch"],
)
@torch.no_grad()
def test_convert_checkpoint_matches_source_library(tmp_path, backbone, make_network, prefix):
    torch.manual_seed(0)
    images = make_images()
    reference = randomise_network(make_network(), normalise_images(images))
    state = {prefix + name: tensor for name, tensor in reference.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "a.pth")
    expected = reference(normalise_images(images))
    logits = compute_imported_logits(tmp_path / "a.pth", images, backbone=backbone)
    assert expected.std(0).min() > 1e-3
    assert (logits - expected).abs().max() < 0.01 * expected.std(0).min()


@pytest.mark.parametrize(
    ("options", "preprocess"),
    [
        ({"normalise": "unit", "invert": True}, lambda images: 1 - images / 255),
        ({"normalise": "none", "channels": "bgr"}, lambda images: images.flip(1)),
    ],
)
@torch.no_grad()
def test_convert_checkpoint_applies_preprocessing(tmp_path, options, preprocess):
    images = make_images()
    inputs = preprocess(images.permute(0, 3, 1, 2).float())
    reference = randomise_network(make_test_resnet(), inputs)
    torch.save(reference.state_dict(), tmp_path / "a.pth")
    logits = compute_imported_logits(tmp_path / "a.pth", images, backbone="test_resnet", **options)
    torch.testing.assert_close(logits, reference(inputs), atol=1e-4, rtol=0)


def test_imported_real_checkpoint_matches_torchvision(shared, tmp_path, caplog):
    """Of the real biopsies, this is the most sensitive to the default runtime's rounding."""
    slide_path = shared / "data/biopsies/768098d5b47a4b3e2f18993da3bda0a4.png"
    path = shared / "data/checkpoint/efficientnet-b0.pth"
    options = ["--backbone", "efficientnet_b0", "--normalise", "none"]
    assert run_import(path, *options, "--output", tmp_path / "bundle") == 0
    assert not caplog.records
    score = Grader(tmp_path / "bundle").grade(slide_path, mpp=1.94).score
    expected = TorchvisionB0(path).compute_score(np.array(Image.open(slide_path)))
    assert score == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "is_wrong"),
    [
        ({}, False),
        ({"invert": True}, True),
        ({"normalise": "unit"}, True),
        ({"normalise": "none"}, True),
    ],
)
def test_import_warns_of_wrong_preprocessing(tmp_path, caplog, options, is_wrong):
    torch.save(make_test_resnet().state_dict(), tmp_path / "a.pth")
    with caplog.at_level(logging.WARNING):
        options = ImportOptions("test_resnet", **options)
        import_checkpoints([tmp_path / "a.pth"], options, tmp_path / "bundle")
    assert ("Check --normalise and --invert" in caplog.text) == is_wrong


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"layer2.0.bn1.bias": None}, [], r"has no tensor layer2\.0\.bn1\.bias of shape"),
        ({"bn1.bias": torch.ones(3)}, [], r"the tensor bn1\.bias must have shape .* got \(3,\)"),
        ({"layer2.1.bn1.bias": torch.ones(3)}, [], r"tensor layer2\.1\.bn1\.bias .* neither"),
        ({"fc.bias": torch.full([5], np.nan)}, [], r"fc\.bias has values that are not finite"),
        ({"fc.weight": torch.ones(5, 7)}, [], r"the tensor fc\.weight must have shape"),
        ({"fc.weight": None, "fc.bias": None}, [], "has no linear head"),
        ({}, ["--head", "classes"], r"fc\.weight must be 6 \(--head classes\), got 5"),
        ({}, ["--backbone", "test_convnext"], "has no tensors of the backbone test_convnext"),
        ({}, ["--backbone", "resnet1"], "--backbone must be an architecture of timm"),
        ({}, ["--name", "pnd"], "the bundle name 'pnd' is reserved"),
        ({}, ["--tile-count", 8], "--tile-count must be a square number .* got 8"),
    ],
)
def test_import_rejects_mismatch_with_tensor_name(tmp_path, capsys, changes, arguments, message):
    state = make_test_resnet().state_dict() | changes
    torch.save(state, tmp_path / "a.pth")
    options = ["--backbone", "test_resnet", "--output", tmp_path / "bundle"]
    assert run_import(tmp_path / "a.pth", *options, *arguments) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "bundle").exists()


def test_import_rejects_layers_after_pooling(tmp_path):
    network = timm.create_model("mobilenetv3_small_050", num_classes=5)
    torch.save(network.state_dict(), tmp_path / "a.pth")
    with pytest.raises(KitError, match="has layers after its global pooling"):
        import_checkpoints([tmp_path / "a.pth"], ImportOptions("mobilenetv3_small_050"), tmp_path)


def test_import_makes_one_member_per_file_under_output_rule(tmp_path, capsys):
    paths = [tmp_path / "fold0/best (1).pth", tmp_path / "fold1/best (1).pth"]
    for seed, path in enumerate(paths):
        path.parent.mkdir()
        torch.save(make_test_resnet(seed).state_dict(), path)
    output = tmp_path / "folds"
    run = partial(run_import, "--backbone=test_resnet", "--licence=MIT", "--output", output)
    assert run(*paths) == run(*paths) == 0
    manifest = open_bundle(output).manifest
    assert (manifest.name, manifest.licence) == ("folds", "MIT")
    assert [step.name for step in manifest.members] == ["best-1-1", "best-1-2"]

    assert run(paths[0], paths[0]) == 2
    assert "would count twice" in capsys.readouterr().err
    (output / "README.md").write_text("edited")
    assert run(paths[0]) == 2
    assert run(paths[0], "--overwrite") == 0
    assert [path.name for path in output.glob("*.safetensors")] == ["best-1.safetensors"]
