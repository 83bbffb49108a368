import pytest
import torch
from pydantic import ValidationError

from panda_kit.errors import KitError
from panda_kit.models.encoder import Encoder
from panda_kit.models.network import Network
from panda_kit.models.spec import BackboneSpec, ClassTokenSpec, InputSpec, NetworkSpec

MINIMAL_BACKBONE = BackboneSpec(name="test_resnet")
DETECTOR = {
    "tile_layers": [{"kind": "dense", "width": 1, "activation": "none"}],
    "bag_pooling": {"kind": "maximum"},
    "head": {"kind": "any_cancer"},
}


def make_images(*shape):
    return torch.randint(256, (*shape, 3), generator=torch.manual_seed(0), dtype=torch.uint8)


def capture_backbone_input(images, **input_options):
    """Return the backbone's input, of shape (images, pixels, channels)."""
    encoder = Encoder(InputSpec(**input_options), MINIMAL_BACKBONE)
    encoder.backbone.forward_features = lambda inputs: inputs
    return encoder(images)


@pytest.mark.parametrize(
    ("name", "options", "position_count"),
    [
        ("test_resnet", {}, 4),
        ("test_efficientnet", {}, 4),
        ("test_convnext", {}, 4),
        ("mobilenetv3_small_050", {}, 4),  # its classifier is wider than its feature map
        ("test_vit", {"img_size": 64}, 16),  # patch tokens, after a class token
        ("test_mambaout", {}, 4),  # channels last
    ],
)
def test_encoder_returns_features_by_position(name, options, position_count):
    network = Network(NetworkSpec(backbone=BackboneSpec(name=name, options=options))).eval()
    features = network.encoder(make_images(2, 64, 64))
    assert features.shape == (2, position_count, network.encoder.feature_count)
    assert network(make_images(2, 3, 64, 64)).shape == (2, 5)


def test_encoder_swaps_inverts_and_scales_pixels():
    pixel = torch.tensor([[[[255, 102, 0]]]], dtype=torch.uint8)
    inputs = capture_backbone_input(
        pixel, channels="bgr", invert=True, mean=(0.5, 0.1, 0), std=(0.25, 1, 1)
    )
    assert inputs.ravel().tolist() == pytest.approx([2, 0.5, 0], abs=1e-6)


@pytest.mark.parametrize("tint", [(0, 0, 0), (20, -30, -5)])
def test_standardise_removes_tint_and_keeps_background_flat(tint):
    image = torch.tensor([[[[100, 50, 255], [160, 70, 255]]]]) + torch.tensor(tint)
    expected = torch.tensor([[[-30 / 40, -10 / 20, 0], [30 / 40, 10 / 20, 0]]])
    inputs = capture_backbone_input(image, standardise=True, std=(0.2, 0.3, 0.4))
    torch.testing.assert_close(inputs, expected)


def test_forward_bags_matches_forward_for_unequal_sizes():
    network = Network(NetworkSpec(backbone=MINIMAL_BACKBONE)).eval()
    images = make_images(5, 32, 32)
    expected = torch.cat([network(images[None, :2]), network(images[None, 2:])])
    torch.testing.assert_close(network.forward_bags(images, [2, 3]), expected)


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ({"name": "resnet19"}, "no backbone named resnet19"),
        ({"name": "test_vit", "options": {"mlp_layer": "Glu"}}, "must be SwiGLUPacked, got Glu"),
        ({"name": "test_resnet"}, "class token requires a backbone that has one, got test_resnet"),
    ],
)
def test_network_rejects_unusable_backbone(backbone, message):
    with pytest.raises(KitError, match=message):
        Network(NetworkSpec(backbone=backbone, pooling=ClassTokenSpec()))


@pytest.mark.parametrize(
    "backbone", [{"name": "hf-hub:a/b"}, {"name": "resnet18", "options": {"checkpoint_path": "x"}}]
)
def test_backbone_spec_rejects_external_weights(backbone):
    with pytest.raises(ValidationError):
        BackboneSpec(**backbone)


@pytest.mark.parametrize(
    ("components", "message"),
    [
        ({"bag_pooling": {"kind": "concat_tiles"}}, '"average_and_maximum" when .* got "average"'),
        ({"clustered": 2}, 'must be "attention" when clustered is set, got "average"'),
        ({"bag_pooling": {"kind": "class_token"}}, "set pooling.kind instead"),
        ({"pooling": {"kind": "class_token"}, "input": {"layout": "rows"}}, '"bag" .* got "rows"'),
        (DETECTOR | {"input": {"layout": "rows"}}, 'layout must be "bag" when head.kind'),
        (DETECTOR | {"tile_layers": [{"kind": "excite"}]}, 'tile_layers.0.kind must be "dense"'),
        (DETECTOR | {"tile_layers": []}, "tile_layers must end with .* width = 1"),
        (DETECTOR | {"map": {"pointwise": [1], "stages": [[1, 1]]}}, "map must not be set"),
        (DETECTOR | {"slide_layers": [{"width": 1}]}, "slide_layers must be empty"),
    ],
)
def test_network_spec_rejects_incompatible_components(components, message):
    with pytest.raises(ValidationError, match=message):
        NetworkSpec(backbone=MINIMAL_BACKBONE, **components)
