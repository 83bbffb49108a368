"""Fake checkpoints with the winner's file names and keys, whose scores depend on the image."""

import argparse
import json

import numpy as np
import torch

from panda_kit.bundle import open_bundle
from panda_kit.bundle.pnd_import import import_pnd_checkpoints
from panda_kit.slides.synthetic import SyntheticSlide
from testing.fitting import fit_linear_head
from testing.winner_reference import B0, B0_FILES, B1, B1_FILES, extract_tiles


def write_fake_checkpoints(
    directory, downsample_factor=1, sampled_tile_count=None, slide_count=18, imagenet=None
):
    """Write the eight checkpoints, each with a head fitted to mosaics of synthetic slides.

    Args:
        directory: Where to write them. It is returned.
        downsample_factor: Divides the tile sizes of the mosaics.
        sampled_tile_count: Fit on mosaics of this many tiles, where whole ones cost too much.
        slide_count: The number of synthetic slides.
        imagenet: timm's pretrained EfficientNet-B0. Without it, the backbones are random.
    """
    directory.mkdir(parents=True, exist_ok=True)
    grades = [index % 6 for index in range(slide_count)]
    core_length = 4500 if downsample_factor == 1 else 2000
    images = [_render_slide(grade, 9000 + index, core_length) for index, grade in enumerate(grades)]
    for seed, name in enumerate(B0_FILES + B1_FILES):
        torch.manual_seed(seed)
        rng = np.random.default_rng(seed)
        is_b0 = name in B0_FILES
        model = B0() if is_b0 else B1()
        backbone = model.basemodel if is_b0 else model.net["net"]
        _initialise_backbone(backbone, imagenet)
        mosaics = []
        for image in images:
            tile_size = model.tile_size // downsample_factor
            tiles = extract_tiles(image, tile_size, model.tile_count, is_shifted=seed % 2)
            if sampled_tile_count:
                spacing = model.tile_count / sampled_tile_count
                positions = (np.arange(sampled_tile_count) + rng.random()) * spacing
                tiles = tiles[positions.astype(int)]
            mosaics.append(model.build_mosaic(tiles))
        head = model.myfc if is_b0 else backbone._fc[3]
        fit_linear_head(model, head, torch.cat(mosaics), grades)
        state = model.state_dict()
        if not is_b0:
            state = {"epoch": 29, "state_dict": state, "hparams": argparse.Namespace(lr=3e-4)}
        torch.save(state, directory / name, _use_new_zipfile_serialization=False)  # as in 2020
    return directory


def import_downsampled_bundle(checkpoints, directory, downsample_factor):
    """Import the checkpoints as a bundle, and divide its tile sizes by `downsample_factor`."""
    import_pnd_checkpoints(checkpoints, directory)
    manifest = json.loads((directory / "manifest.json").read_text())
    for tiling in manifest["tilings"].values():
        tiling["tile_size"] //= downsample_factor
    (directory / "manifest.json").write_text(json.dumps(manifest))
    return open_bundle(directory)


def _render_slide(grade, seed, core_length):
    image = SyntheticSlide(grade, seed, core_length, 1200, core_length).render_image()
    return image.crop(0, 0, image.width, image.height)


@torch.no_grad()
def _initialise_backbone(backbone, imagenet):
    """Give every tensor a non-default value, so that a wrong mapping of any one is detected."""
    for module in backbone.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.uniform_(0.4, 0.8)
            module.bias.normal_(0, 0.1)
        elif isinstance(module, torch.nn.Conv2d):
            module.weight.mul_(3)
    stages = []
    for block in backbone._blocks:
        arguments = block._block_args
        if arguments.stride in (1, [1]) and arguments.input_filters == arguments.output_filters:
            block._bn2.weight.mul_(0.2)  # as in trained networks, a residual is a small change
            stages[-1].append(block)
        else:
            stages.append([block])
    if hasattr(backbone._avg_pooling, "p"):
        backbone._avg_pooling.p.uniform_(2.5, 3.5)
    if imagenet:
        _copy_pretrained_weights(imagenet, backbone, stages)


def _copy_pretrained_weights(imagenet, backbone, stages):
    """Copy the weights with 5% of noise, so that the members differ."""
    layer_pairs = [
        (backbone._conv_stem, imagenet.conv_stem),
        (backbone._bn0, imagenet.bn1),
        (backbone._conv_head, imagenet.conv_head),
        (backbone._bn1, imagenet.bn2),
    ]
    for stage, pretrained_stage in zip(stages, imagenet.blocks, strict=True):
        layer_pairs += zip(stage, pretrained_stage, strict=False)  # B1's extra blocks stay random
    for target, source in layer_pairs:
        for tensor, pretrained in zip(target.parameters(), source.parameters(), strict=True):
            tensor.copy_(pretrained * (1 + 0.05 * torch.randn_like(pretrained)))
