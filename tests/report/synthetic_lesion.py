"""A slide with one dark lesion at a known position, and bundles that predict cancer there."""

import cv2
import numpy as np
import torch

from panda_kit.bundle import BackboneStep, Manifest, ReadoutStep, StepInput, write_bundle
from panda_kit.models.network import Network
from panda_kit.models.spec import NetworkSpec
from panda_kit.slides.sparse_image import SparseImage
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP, SyntheticSlide, write_panda_tiff
from panda_kit.tiling import DarkestSelectorSpec, TilingSpec, TissueSelectorSpec
from testing.minimal_bundle import make_network_spec

# In level-1 pixels, each of which is four level-0 pixels wide.
SLIDE_WIDTH = 1536
SLIDE_HEIGHT = 900
LESION_CENTRE = np.array([1010, 560])
LESION_RADIUS = 60
LESION_COLOUR = 105, 45, 135

FEATURE_COUNT = 96
CANCER_ABSORPTION = 0.62
LOGIT_GAIN = 40


def render_pixels():
    slide = SyntheticSlide(0, 1, SLIDE_WIDTH, SLIDE_HEIGHT, 1300)
    pixels = slide.render_image().crop(0, 0, SLIDE_WIDTH, SLIDE_HEIGHT)
    canvas = np.zeros(pixels.shape[:2], np.uint8)
    is_lesion = cv2.circle(canvas, LESION_CENTRE.tolist(), LESION_RADIUS, 1, -1) > 0
    noise = np.random.default_rng(0).normal(LESION_COLOUR, 14, (is_lesion.sum(), 3))
    pixels[is_lesion] = noise.clip(0, 255)
    return pixels


def write_slide(path):
    size = SLIDE_WIDTH, SLIDE_HEIGHT
    write_panda_tiff(path, SparseImage(*size, PANDA_LEVEL1_MPP, *size, {(0, 0): render_pixels()}))
    return path


class DarknessEncoder(torch.nn.Module):
    """A backbone whose features are the green absorption, from 0 to 1, of each 16 px square."""

    def forward(self, images):
        absorption = 1 - images[:, None, ..., 1].float() / 255
        pooled = torch.nn.functional.avg_pool2d(absorption, 16)
        return pooled.flatten(1)[..., None].expand(-1, -1, FEATURE_COUNT)


@torch.no_grad()
def _build_network(spec):
    network = Network(spec, feature_count=FEATURE_COUNT)
    network.readout.head.linear.weight.fill_(LOGIT_GAIN / FEATURE_COUNT)
    network.readout.head.linear.bias.fill_(-LOGIT_GAIN * CANCER_ABSORPTION)
    return network


def write_darkness_bundle(directory, topology, views=("identity",), tile_count=100):
    """`topology` is a layout, or how a second step reads a bag: "keep" or an output's name."""
    layout = topology if topology in ("rows", "columns") else "bag"
    selector = TissueSelectorSpec() if topology == "bag" else DarkestSelectorSpec(count=tile_count)
    tiling = TilingSpec(microns_per_pixel=1.94, tile_size=64, select=selector, shifts=(0, 0.5))
    steps = [
        BackboneStep(
            name="a",
            network=make_network_spec(layout),
            tiling="t",
            views=dict.fromkeys(views, 1),
            weight=float(topology == layout),
        )
    ]
    if topology == "keep":
        inputs = [StepInput(step="a", output="tile_scores")]
        network = make_network_spec("rows")
        steps.append(BackboneStep(name="b", network=network, tiling="t", inputs=inputs, keep=16))
    elif topology != layout:
        inputs = [StepInput(step="a", output=topology)]
        steps.append(ReadoutStep(name="b", network=NetworkSpec(), inputs=inputs))
    manifest = Manifest(name="n", licence="", training_data="", tilings={"t": tiling}, steps=steps)
    networks = {step.name: _build_network(step.network) for step in steps}
    return write_bundle(directory, manifest, networks)
