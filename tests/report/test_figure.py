import io
from pathlib import Path

import numpy as np
from PIL import Image

from panda_kit.bundle import open_bundle
from panda_kit.files import SOFTWARE_TAG
from panda_kit.inference.attribution import RegionLogits, SlideAttribution
from panda_kit.report import render_heatmap_png
from panda_kit.tiling import tile_slide

FORMAT_1 = Path(__file__).parents[1] / "stored/format-1"


def test_render_heatmap_png_colours_tissue_by_cancer_probability():
    manifest = open_bundle(FORMAT_1 / "bundle").manifest
    tiled_slide = tile_slide(FORMAT_1 / "s00.tiff", manifest.tilings, with_attribution=True)
    blue_fractions = []
    for logit in -9.0, 9.0:
        boxes = np.array([[0, 0, 2000, 2000]])
        regions = [RegionLogits(manifest.members[0].name, boxes, np.full((1, 5), logit), 1.0)]
        png = render_heatmap_png(manifest, SlideAttribution(tiled_slide, {}, regions))
        with Image.open(io.BytesIO(png)) as image:
            assert image.info["Software"] == SOFTWARE_TAG
            pixels = np.asarray(image).astype(int)
        blue_fractions.append((pixels[..., 2] > pixels[..., 0] + 40).mean())
    assert blue_fractions[0] > blue_fractions[1] + 0.03
