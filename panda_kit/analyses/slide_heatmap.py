"""A quick heatmap of one slide, with which the analyses locate its cancer."""

from panda_kit.inference.predictor import Predictor
from panda_kit.measurements.heatmap import Heatmap, compute_heatmap
from panda_kit.slides import SlideRef
from panda_kit.tiling import TiledSlide, tile_slide


def predict_heatmap(predictor: Predictor, slide: SlideRef) -> tuple[TiledSlide, Heatmap]:
    """Tile a slide, and compute its heatmap from the bundle's first pass."""
    manifest = predictor.bundle.manifest
    tiled_slide = tile_slide(
        slide.path,
        manifest.tilings,
        slide.microns_per_pixel,
        with_attribution=True,
        mpp_policy=slide.mpp_policy,
        with_cores=False,
    )
    attribution = predictor.predict(slide.path, tiled_slide, pass_count=1, with_attribution=True)
    assert tiled_slide.report_thumbnail is not None
    return tiled_slide, compute_heatmap(manifest, attribution.regions, tiled_slide.report_thumbnail)
