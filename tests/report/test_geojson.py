"""Heatmaps, top tiles and GeoJSON lie on the lesion, in the pixels that QuPath uses."""

import json
from typing import NamedTuple

import cv2
import numpy as np
import pytest
import tifffile
from shapely import Point
from shapely.geometry import shape

from panda_kit.grading.results import SlideResult
from panda_kit.inference.aggregation import aggregate_logits
from panda_kit.inference.options import GradingOptions
from panda_kit.inference.predictor import Predictor
from panda_kit.inference.runtimes import torch_runtime
from panda_kit.measurements import measure_slide
from panda_kit.models.tta import VIEWS
from panda_kit.report.geojson import build_geojson
from panda_kit.report.layers import HeatmapSource, compute_heatmap_sources
from panda_kit.report.top_tiles import select_top_tiles
from panda_kit.tiling import TiledSlide, tile_slide
from testing.slide_files import write_sparse
from tests.report import synthetic_lesion
from tests.report.synthetic_lesion import LESION_CENTRE, LESION_RADIUS

OPTIONS = GradingOptions(runtime="torch", precision="fp32")


class Export(NamedTuple):
    source: HeatmapSource
    tiled_slide: TiledSlide
    features: list


@pytest.fixture(scope="module")
def slide_path(tmp_path_factory):
    return synthetic_lesion.write_slide(tmp_path_factory.mktemp("lesion") / "lesion.tiff")


@pytest.fixture
def export_slide(slide_path, tmp_path, monkeypatch):
    monkeypatch.setattr(
        torch_runtime, "load_encoder", lambda *_: synthetic_lesion.DarknessEncoder()
    )

    def export_slide(*arguments, path=slide_path, **options):
        bundle = synthetic_lesion.write_darkness_bundle(tmp_path / "bundle", *arguments, **options)
        manifest = bundle.manifest
        tiled_slide = tile_slide(path, manifest.tilings, with_attribution=True)
        attribution = Predictor(bundle, OPTIONS).predict(path, tiled_slide, with_attribution=True)
        prediction = aggregate_logits(manifest, attribution.logits)
        measurements = measure_slide(manifest, prediction, attribution.regions, tiled_slide)
        result = SlideResult("lesion", "ok", prediction=prediction, measurements=measurements)
        [source] = compute_heatmap_sources(manifest, attribution.regions, tiled_slide)
        text = json.dumps(build_geojson(result, tiled_slide, source))
        return Export(source, tiled_slide, json.loads(text)["features"])

    return export_slide


def select_objects(features, object_type, class_name):
    """Return the geometry and the properties of each matching feature."""
    return [
        (shape(feature["geometry"]), feature["properties"])
        for feature in features
        if feature["properties"]["objectType"] == object_type
        and feature["properties"]["classification"]["name"] == class_name
    ]


def assert_tumour_on_lesion(features, centre=4 * LESION_CENTRE, radius=4 * LESION_RADIUS):
    [(tumour, _)] = select_objects(features, "annotation", "Tumor")
    assert tumour.centroid.distance(Point(centre)) < 0.3 * radius
    assert Point(centre).buffer(1.6 * radius).contains(tumour)


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("view", [*VIEWS, "shuffled"])
def test_mosaic_heatmap_locates_lesion_in_every_view(export_slide, layout, view):
    assert_tumour_on_lesion(export_slide(layout, [view]).features)


@pytest.mark.parametrize("topology", ["bag", "keep", "tile_features", "slide_features"])
def test_bag_heatmap_and_top_tile_locate_lesion(export_slide, topology):
    export = export_slide(topology, ["identity", "turn90"])
    assert_tumour_on_lesion(export.features)
    x, y, side, _ = select_top_tiles(export.source)[0].box
    assert np.hypot(*(4 * LESION_CENTRE - (x + side / 2, y + side / 2))) < 4 * LESION_RADIUS


def test_heatmap_locates_lesion_at_other_pixel_size_with_black_padding(export_slide, tmp_path):
    pixels = cv2.resize(synthetic_lesion.render_pixels(), None, fx=1.5, fy=1.5)
    padded = np.pad(pixels, ((130, 40), (700, 0), (0, 0)))
    path = tmp_path / "padded.tiff"
    tifffile.imwrite(path, padded, resolution=(1.5e4 / 1.944,) * 2, resolutionunit="centimeter")
    export = export_slide("rows", path=path)
    centre = 1.5 * LESION_CENTRE + (700, 130)
    assert_tumour_on_lesion(export.features, centre, 1.5 * LESION_RADIUS)

    thumbnail = export.tiled_slide.report_thumbnail
    zoom = len(thumbnail.pixels) / (len(thumbnail.tissue_mask) * thumbnail.mask_pixel_size)
    x, y = ((centre - (thumbnail.left, thumbnail.top)) * zoom).astype(int)
    radius = int(LESION_RADIUS * zoom)
    assert thumbnail.pixels[y - radius : y + radius, x - radius : x + radius, 1].mean() < 55


@pytest.mark.parametrize(("tile_count", "minimum", "maximum"), [(4, 0.04, 0.12), (196, 0.99, 1)])
def test_coverage_is_tissue_under_tiles(export_slide, tile_count, minimum, maximum):
    assert minimum <= export_slide("rows", tile_count=tile_count).source.heatmap.coverage <= maximum


def test_geojson_is_valid_and_measures_what_it_outlines(export_slide):
    source, tiled_slide, features = export_slide("bag")
    assert all(shape(feature["geometry"]).is_valid for feature in features)
    [(tissue, properties)] = select_objects(features, "annotation", "Tissue")
    assert properties["measurements"]["Area mm^2"] == pytest.approx(
        tiled_slide.tissue_mm2, abs=1e-3
    )
    assert tissue.area * 0.486e-3**2 == pytest.approx(tiled_slide.tissue_mm2, rel=0.01)

    tumour_tiles = select_objects(features, "tile", "Tumor")
    benign_tiles = select_objects(features, "tile", "Benign")
    assert min(tile["measurements"]["Cancer probability"] for _, tile in tumour_tiles) >= 0.5
    assert max(tile["measurements"]["Cancer probability"] for _, tile in benign_tiles) < 0.5
    assert sum((tile & tissue).area for tile, _ in tumour_tiles + benign_tiles) > 0.98 * tissue.area
    assert source.heatmap.coverage > 0.98

    [(core, properties)] = select_objects(features, "annotation", "Core")
    assert (core & tissue).area == pytest.approx(tissue.area, rel=0.01)
    assert (properties["name"], properties["metadata"]) == ("lesion core 0", {"image_id": "lesion"})
    assert properties["measurements"]["Core length mm"] == pytest.approx(2.5, rel=0.1)
    assert properties["measurements"].keys() >= {"ISUP grade", "Score"}


def test_geojson_starts_at_openslide_bounds_of_tiff_with_missing_tiles(export_slide, tmp_path):
    openslide = pytest.importorskip("openslide")
    padding = np.array([768, 512])
    widths = (padding[1], 0), (padding[0], 0), (0, 0)
    pixels = np.pad(synthetic_lesion.render_pixels(), widths, constant_values=255)
    path = write_sparse(tmp_path / "sparse.tiff", pixels)
    with openslide.OpenSlide(path) as slide:
        origin = np.array([int(slide.properties[f"openslide.bounds-{axis}"]) for axis in "xy"])
    assert (origin >= padding).all()
    features = export_slide("bag", path=path).features
    assert_tumour_on_lesion(features, LESION_CENTRE + padding - origin, LESION_RADIUS)


def test_mosaic_attribution_averages_to_logits_and_changes_no_score(winner_bundle, cohort):
    path = cohort / "s04.tiff"
    predictor = Predictor(winner_bundle, OPTIONS)
    tiled_slide = tile_slide(path, winner_bundle.manifest.tilings)
    plain = predictor.predict(path, tiled_slide, pass_count=1)
    attribution = predictor.predict(path, tiled_slide, pass_count=1, with_attribution=True)
    assert (plain.logits, plain.regions) == (attribution.logits, [])
    region = attribution.regions[0]
    assert len(region.boxes) == 4 * 36
    np.testing.assert_allclose(region.logits.mean(0), *attribution.logits.values(), atol=1e-3)
