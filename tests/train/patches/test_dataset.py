import math

import numpy as np
import torch
from pytest import approx

from tests.train.patches.synthetic_patches import make_patch
from train.engine.losses import compute_loss
from train.patches.colour_transfer import compute_colour_statistics, transfer_colours
from train.patches.dataset import (
    PatchDataset,
    compress_rgb_jpeg,
    compute_sampling_probabilities,
    crop_fragment,
    pad_with_background,
)
from train.recipe import load_recipe
from train.specs import PatternLossSpec


def test_sampling_follows_class_shares_and_root_of_patch_count():
    patches = [make_patch("benign", slide="x")]
    patches += [make_patch("pattern3", slide=slide) for slide in "yzzzz"]
    probabilities = compute_sampling_probabilities(patches, (2, 3, 1, 1))
    assert probabilities == approx([0.4, 0.2, 0.1, 0.1, 0.1, 0.1])


def test_transfer_colours_matches_target_and_keeps_background():
    rng = np.random.default_rng(0)
    image = rng.normal((200, 90, 170), 10, (64, 64, 3)).astype(np.uint8)
    target_image = rng.normal((170, 130, 120), 16, (64, 64, 3)).astype(np.uint8)
    image[:8] = 250
    recoloured = transfer_colours(
        image, compute_colour_statistics([image]), compute_colour_statistics([target_image])
    )
    assert (recoloured[:8] == 250).all()
    assert recoloured[8:].mean((0, 1)) == approx(target_image.mean((0, 1)), abs=1.5)
    assert recoloured[8:].std((0, 1)) == approx(target_image.std((0, 1)), abs=1.5)


def test_get_example_is_seeded_and_applies_doubt_only_in_training():
    overrides = ["tiles.doubt={a=0.25}", "tiles.fragment=1", "tiles.rgb_jpeg=1"]
    dataset = PatchDataset([make_patch("pattern4")], load_recipe("starter", overrides).tiles, 32)
    example, repeated_example, other_example = (
        dataset.get_example(0, np.random.default_rng(seed)) for seed in (1, 1, 2)
    )
    assert example.items.shape == (1, 32, 32, 3)
    assert (example.items == repeated_example.items).all()
    assert (example.items != other_example.items).any()
    assert example.target.values.tolist() == [0.25, 0, 1, 0]
    assert dataset.get_example(0, None).target.values.tolist() == [0, 0, 1, 0]


def test_get_example_without_rng_crops_centre_and_mirrors_small_patch():
    patch = make_patch("benign")
    patch.pixels[:] = np.arange(40)[None, :, None]
    model = load_recipe("starter").tiles
    central_tile = PatchDataset([patch], model, 2).get_example(0, None).items[0]
    padded_tile = PatchDataset([patch], model, 42).get_example(0, None).items[0]
    assert central_tile[0, :, 0].tolist() == [19, 20]
    assert padded_tile[0, :, 0].tolist() == [0, *range(40), 39]


def test_fragment_is_smaller_than_tile_and_padded_with_background():
    rng = np.random.default_rng(0)
    fragment = crop_fragment(np.zeros((125, 125, 3), np.uint8), 100, rng)
    assert 68 <= len(fragment) <= 90
    padded = pad_with_background(fragment, 100, rng)
    assert padded.shape == (100, 100, 3)
    assert (padded < 240).sum() == fragment.size


def test_rgb_jpeg_compresses_channels_independently():
    tile = np.full((16, 16, 3), 128, np.uint8)
    tile[..., 0] = np.random.default_rng(0).integers(256, size=(16, 16))
    compressed = compress_rgb_jpeg(tile, quality=70)
    assert (compressed[..., 0] != tile[..., 0]).any()
    assert (compressed[..., 1:] == 128).all()


def test_pattern_loss_weights_classes_by_target():
    logits = torch.tensor([[0.4, 0.3, 0.2, 0.1]] * 3).log().requires_grad_()
    targets = torch.tensor([[0, 1, 0, 0], [0, 1, 1, 1], [0.25, 1, 0, 0]])
    losses = compute_loss(PatternLossSpec(), logits, targets)
    assert losses.tolist() == approx([-math.log(probability) for probability in (0.3, 0.6, 0.4)])
    (gradients,) = torch.autograd.grad(losses.sum(), logits)
    assert gradients.isfinite().all()
