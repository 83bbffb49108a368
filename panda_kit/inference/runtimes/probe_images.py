"""Synthetic tissue with which a runtime calibrates and checks a backbone."""

from functools import cache

import torch
from torch import Tensor

from panda_kit.slides.synthetic import SyntheticSlide

PROBE_SIDE_PX = 512


@cache
def render_probe_images(side_length: int) -> Tensor:
    """Render a core with background beside it, as (images, side, side, 3) uint8 RGB tiles.

    The tiles cover about `PROBE_SIDE_PX` pixels each way. There is at least one.
    """
    tiles_per_side = max(1, PROBE_SIDE_PX // side_length)
    total_side = tiles_per_side * side_length
    slide = SyntheticSlide(3, 0, total_side, total_side, total_side)
    pixels = torch.from_numpy(slide.render_image().crop(0, 0, total_side, total_side))
    tiles = pixels.view(tiles_per_side, side_length, tiles_per_side, side_length, 3)
    return tiles.transpose(1, 2).flatten(0, 1)
