"""A slide's page: its figures, the viewer's data, and its tables."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from panda_kit.bundle import Bundle, Manifest
from panda_kit.errors import SlideError
from panda_kit.grading.results import SlideResult
from panda_kit.inference.attribution import SlideAttribution
from panda_kit.inference.member_predictions import (
    PassLogits,
    compute_member_predictions,
    compute_weighted_mean,
)
from panda_kit.inference.pass_plan import build_pass_plan, find_backbone_passes
from panda_kit.measurements.heatmap import compute_mask_area_mm2
from panda_kit.report import images
from panda_kit.report.layers import HeatmapSource, Layer, build_layers
from panda_kit.report.members import group_members, list_bundle_rows
from panda_kit.report.rendering import render_template
from panda_kit.report.tissue_images import (
    DETAIL_TILE_SIZE_PX,
    ReportDetail,
    TissueImages,
    read_tissue_images,
)
from panda_kit.report.top_tiles import TopTile, select_top_tiles
from panda_kit.slides import SlideRef
from panda_kit.tiling import TiledSlide
from panda_kit.tissue.report_thumbnail import ReportThumbnail


def render_slide_page(
    bundle: Bundle,
    slide: SlideRef,
    result: SlideResult,
    attribution: SlideAttribution,
    *,
    sources: Sequence[HeatmapSource],
    geojson: dict[str, Any],
    page_name: str,
    detail: ReportDetail,
) -> str:
    """Return the HTML of a slide's page. A slide without a grade shows no model output.

    Args:
        bundle: The bundle that graded the slide.
        slide: The file, which is read again for the viewer.
        result: The slide's result.
        attribution: The slide's tiles, thumbnail and logits.
        sources: Its heatmaps, of which the first ranks the top tiles. Empty without a grade.
        geojson: The FeatureCollection that the page offers for download.
        page_name: The page's file name.
        detail: How much tissue the page holds.
    """
    tiled_slide = attribution.tiled_slide
    thumbnail = tiled_slide.report_thumbnail
    assert thumbnail
    layers = build_layers(sources)
    top_tiles = select_top_tiles(sources[0]) if sources else []
    tissue_images, detail_error = _read_images(slide, thumbnail, top_tiles, detail)
    tissue_colour, background_colour = _compute_median_colours(thumbnail)
    return render_template(
        "slide.html",
        bundle,
        result=result,
        page_name=page_name,
        geojson=geojson,
        flags=tiled_slide.quality.flags if result.quality_flags else (),
        viewer=_build_viewer_data(tiled_slide, result, layers, top_tiles, tissue_images),
        layers=layers,
        heatmap=sources[0].heatmap if sources else None,
        top_tiles=top_tiles,
        tissue_images=tissue_images,
        detail_error=detail_error,
        unusable_mm2=compute_mask_area_mm2(thumbnail, thumbnail.unusable_mask),
        coverage=_compute_coverage(thumbnail, sources),
        colourmap=images.COLOURMAP,
        unusable_colour=images.UNUSABLE_COLOUR,
        tissue_colour=tissue_colour,
        background_colour=background_colour,
        ensemble=_describe_ensemble(bundle.manifest, attribution.logits) if sources else None,
    )


def _read_images(
    slide: SlideRef, thumbnail: ReportThumbnail, top_tiles: Sequence[TopTile], detail: ReportDetail
) -> tuple[TissueImages, str | None]:
    """Return the images, and the reason if a level that grading did not need is unreadable."""
    opened_slide = slide.open()
    crop_boxes = [tile.crop_box for tile in top_tiles]
    try:
        return read_tissue_images(opened_slide, thumbnail, crop_boxes, detail), None
    except SlideError as error:
        return read_tissue_images(opened_slide, thumbnail, crop_boxes, "light"), error.reason


def _compute_coverage(thumbnail: ReportThumbnail, sources: Sequence[HeatmapSource]) -> float:
    """Return the fraction of the tissue that any model examined."""
    examined_mask = np.any([source.heatmap.examined_mask for source in sources], axis=0)
    return float(examined_mask.sum() / thumbnail.tissue_mask.sum())


def _compute_median_colours(thumbnail: ReportThumbnail) -> tuple[list[int], list[int]]:
    """Return the median RGB colours of the tissue and of the background."""
    mask_height, mask_width = thumbnail.tissue_mask.shape
    size = (mask_width, mask_height)
    pixels = cv2.resize(thumbnail.pixels, size, interpolation=cv2.INTER_NEAREST)
    tissue_colour = np.median(pixels[thumbnail.tissue_mask], axis=0)
    background_colour = np.median(pixels[~thumbnail.tissue_mask], axis=0)
    return tissue_colour.astype(int).tolist(), background_colour.astype(int).tolist()


def _build_viewer_data(
    tiled_slide: TiledSlide,
    result: SlideResult,
    layers: Sequence[Layer],
    top_tiles: Sequence[TopTile],
    tissue_images: TissueImages,
) -> dict[str, Any]:
    """Return what viewer.js reads. Boxes and points are in level-0 pixels."""
    thumbnail = tiled_slide.report_thumbnail
    assert thumbnail
    height, width = (side * thumbnail.mask_pixel_size for side in thumbnail.tissue_mask.shape)
    quality_overlay = None
    if thumbnail.unusable_mask.any():
        quality_overlay = images.encode_png(images.render_unusable_overlay(thumbnail.unusable_mask))
    cores = [
        {
            "index": core.index,
            "box": core.box,
            "outlines": [np.rint(outline).astype(int).tolist() for outline in core.outlines],
        }
        for core in (tiled_slide.cores.cores if result.prediction else ())
    ]
    return {
        "box": [float(value) for value in (thumbnail.left, thumbnail.top, width, height)],
        "microns_per_pixel": thumbnail.microns_per_pixel,
        "overview": images.encode_jpeg(thumbnail.pixels),
        "overview_downsample": width / thumbnail.pixels.shape[1],
        "detail_tiles": tissue_images.detail_tiles,
        "detail_tile_size": DETAIL_TILE_SIZE_PX,
        "detail_downsample": tissue_images.detail_downsample,
        "heatmaps": [
            {"key": layer.key, "url": images.encode_png(layer.overlay)} for layer in layers
        ],
        "quality_overlay": quality_overlay,
        "top_tiles": [{"box": tile.box, "crop_box": tile.crop_box} for tile in top_tiles],
        "cores": cores,
    }


def _describe_ensemble(manifest: Manifest, logits: PassLogits) -> dict[str, Any]:
    predictions = compute_member_predictions(manifest, logits)
    bundle_rows = list_bundle_rows(manifest, predictions)
    return {
        "planned_pass_count": len(find_backbone_passes(manifest, build_pass_plan(manifest).passes)),
        "groups": group_members(manifest, predictions),
        "bundles": bundle_rows,
        # A blend's bundles are on different scales, so the mean of their bins has no meaning.
        "bins": None if bundle_rows else compute_weighted_mean(predictions, "bins"),
    }
