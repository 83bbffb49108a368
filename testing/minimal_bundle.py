"""A bundle and a cohort that are quick to create and to grade."""

import numpy as np
import torch

from panda_kit.bundle import BackboneStep, Manifest, write_bundle
from panda_kit.models.network import Network
from panda_kit.models.spec import BackboneSpec, InputSpec, NetworkSpec
from panda_kit.slides.synthetic import SyntheticSlide
from panda_kit.tiling import DarkestSelectorSpec, TilingSpec, arrange_tiles, tile_slide
from testing.fitting import fit_linear_head

TILING = TilingSpec(
    microns_per_pixel=1.94, tile_size=64, select=DarkestSelectorSpec(count=9), shifts=(0, 0.5)
)
VIEWS = {"identity": 2, "mirror": 2, "transpose": 1, "turn90": 1}


def write_cohort(directory, slide_count):
    """Write s00.tiff onwards. Slide n has grade n % 6."""
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(slide_count):
        slide = SyntheticSlide(index % 6, index, 1024, 512, 800)
        slide.write(directory / f"s{index:02}.tiff", with_level0=False)
    return directory


def make_network_spec(layout="bag", **components):
    input_spec = InputSpec(layout=layout, invert=True)
    return NetworkSpec(input=input_spec, backbone=BackboneSpec(name="test_resnet"), **components)


def write_minimal_bundle(directory, cohort):
    """Write a mosaic member and a bag member of 8 passes each, fitted to the cohort's grades."""
    steps = [
        BackboneStep(
            name=layout, network=make_network_spec(layout), tiling="t", views=VIEWS, weight=weight
        )
        for layout, weight in [("rows", 2), ("bag", 1)]
    ]
    paths = sorted(cohort.glob("*.tiff"))
    slide_tiles = [tile_slide(path, {"t": TILING}).tiles["t"][0].pixels for path in paths]
    grades = [index % 6 for index in range(len(paths))]
    networks = {}
    for seed, step in enumerate(steps):
        torch.manual_seed(seed)
        network = Network(step.network)
        images = np.stack([arrange_tiles(tiles, step.name) for tiles in slide_tiles])
        fit_linear_head(network, network.readout.head.linear, torch.from_numpy(images), grades)
        networks[step.name] = network
    manifest = Manifest(
        name="tiny",
        licence="CC0-1.0",
        training_data="generated slides",
        tilings={"t": TILING},
        steps=steps,
    )
    return write_bundle(directory, manifest, networks)
