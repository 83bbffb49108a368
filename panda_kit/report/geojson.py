"""A slide's results as QuPath objects: annotations, and a grid of tiles with measurements."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from panda_kit.grading.results import SlideResult
from panda_kit.measurements import TumourMeasurements
from panda_kit.measurements.heatmap import (
    CANCER_CHANNEL,
    GLEASON_CLASSES,
    PATTERN_CHANNELS,
    SCORE_CHANNEL,
    Heatmap,
    TissueClass,
    compute_mask_area_mm2,
    get_thumbnail_grid,
)
from panda_kit.report.images import UNUSABLE_COLOUR
from panda_kit.report.layers import HeatmapSource
from panda_kit.report.outlines import Polygon, trace_core, trace_polygons
from panda_kit.tiling import TiledSlide
from panda_kit.tissue.report_thumbnail import ReportThumbnail

TISSUE_CLASS = TissueClass("Tissue", (0, 110, 180))
CORE_CLASS = TissueClass("Core", (0, 60, 120))
UNUSABLE_CLASS = TissueClass("Unusable", UNUSABLE_COLOUR)
AREA_MEASUREMENT = "Area mm^2"
UNIT_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)])


class _PathObject(NamedTuple):
    """A QuPath object, in the slide's level-0 pixels. Its measurements must be numbers."""

    object_type: str
    tissue_class: TissueClass
    polygons: Sequence[Polygon]
    measurements: Mapping[str, float | None]
    name: str | None = None
    metadata: Mapping[str, str | None] | None = None


def build_geojson(
    result: SlideResult, tiled_slide: TiledSlide, source: HeatmapSource | None
) -> dict[str, Any]:
    """Return a FeatureCollection in QuPath's coordinates.

    Args:
        result: The slide's result.
        tiled_slide: The slide, with its report thumbnail.
        source: The heatmap to export, or None for a slide without a grade.
    """
    thumbnail = tiled_slide.report_thumbnail
    assert thumbnail
    path_objects = [_create_tissue_annotation(result, thumbnail, source)]
    if thumbnail.unusable_mask.any():
        path_objects.append(_create_annotation(UNUSABLE_CLASS, thumbnail, thumbnail.unusable_mask))
    path_objects += _iter_core_annotations(result, tiled_slide)
    if source:
        path_objects += _iter_class_annotations(source.heatmap)
        path_objects += _iter_tiles(source)
    features = [_to_feature(item, thumbnail.viewer_transform) for item in path_objects]
    return {"type": "FeatureCollection", "features": features}


def _create_annotation(
    tissue_class: TissueClass,
    thumbnail: ReportThumbnail,
    mask: np.ndarray,
    measurements: Mapping[str, float | None] | None = None,
) -> _PathObject:
    polygons = trace_polygons(mask, get_thumbnail_grid(thumbnail))
    area = {AREA_MEASUREMENT: compute_mask_area_mm2(thumbnail, mask)}
    return _PathObject("annotation", tissue_class, polygons, {**(measurements or {}), **area})


def _create_tissue_annotation(
    result: SlideResult, thumbnail: ReportThumbnail, source: HeatmapSource | None
) -> _PathObject:
    measurements: dict[str, float | None] = {}
    if result.prediction:
        measurements["ISUP grade"] = result.prediction.isup_grade
        measurements["Score"] = result.prediction.score
        measurements["Cancer probability"] = result.prediction.cancer_probability
    if source:
        measurements["Share looked at"] = source.heatmap.coverage
    measurements["Usable tissue fraction"] = result.usable_tissue_fraction
    tumour = result.measurements or TumourMeasurements()
    measurements |= _describe_tumour(tumour)
    annotation = _create_annotation(TISSUE_CLASS, thumbnail, thumbnail.tissue_mask, measurements)
    metadata = {"image_id": result.image_id, "gleason_score": tumour.gleason_score}
    return annotation._replace(metadata=metadata)


def _iter_core_annotations(result: SlideResult, tiled_slide: TiledSlide) -> Iterator[_PathObject]:
    for section in result.measurements.cores if result.measurements else ():
        core = tiled_slide.cores.cores[section.core_index]
        measurements = {
            "Core index": section.core_index,
            "Serial section of": section.serial_section_of,
            "ISUP grade": section.isup_grade,
            "Score": section.score,
            "Core length mm": section.core_length_mm,
            **_describe_tumour(section),
            AREA_MEASUREMENT: core.area_mm2,
        }
        yield _PathObject(
            "annotation",
            CORE_CLASS,
            trace_core(tiled_slide.cores, core),
            measurements,
            name=f"{result.image_id} core {section.core_index}",
            metadata={"image_id": result.image_id, "gleason_score": section.gleason_score},
        )


def _describe_tumour(tumour: TumourMeasurements) -> dict[str, float | None]:
    return {
        "Pattern 4 %": tumour.pattern4_percent,
        "Pattern 5 %": tumour.pattern5_percent,
        "Tumour length mm": tumour.tumour_length_mm,
        "Tumour %": tumour.tumour_percent,
    }


def _iter_class_annotations(heatmap: Heatmap) -> Iterator[_PathObject]:
    cancer_classes = heatmap.classes[1:]
    cancer_masks = heatmap.compute_class_masks()[1:]
    for tissue_class, mask in zip(cancer_classes, cancer_masks, strict=True):
        if mask.any():
            measurements = _describe_values(heatmap, heatmap.values[mask].mean(axis=0))
            yield _create_annotation(tissue_class, heatmap.thumbnail, mask, measurements)


def _iter_tiles(source: HeatmapSource) -> Iterator[_PathObject]:
    """Yield the examined tissue as tiles on the grid of the regions with the largest weight."""
    heatmap = source.heatmap
    reference_box = max(source.regions, key=lambda region: region.weight).boxes[0]
    side = reference_box[2:].max()
    rows, columns = np.nonzero(heatmap.examined_mask)
    centres = (np.column_stack([columns, rows]) + 0.5) * heatmap.grid.pixel_size
    centres += heatmap.grid.left, heatmap.grid.top
    tile_indices = ((centres - reference_box[:2]) // side).astype(int)
    for tile_index in _find_unique_rows(tile_indices):
        corner = reference_box[:2] + side * tile_index
        values = heatmap.compute_box_mean([*corner, side, side])
        if values is not None:
            tissue_class = heatmap.classes[int(heatmap.predict_classes(values))]
            polygon = [corner + side * UNIT_SQUARE]
            yield _PathObject("tile", tissue_class, [polygon], _describe_values(heatmap, values))


def _find_unique_rows(indices: np.ndarray) -> np.ndarray:
    """Do the work of `np.unique(indices, axis=0)`, far faster for millions of small integers."""
    origin = indices.min(axis=0)
    offsets = indices - origin
    is_present = np.zeros(offsets.max(axis=0) + 1, bool)
    is_present[offsets[:, 0], offsets[:, 1]] = True
    return origin + np.argwhere(is_present)


def _describe_values(heatmap: Heatmap, values: np.ndarray) -> dict[str, float | None]:
    measurements: dict[str, float | None] = {}
    if heatmap.has_probabilities:
        measurements["Cancer probability"] = values[CANCER_CHANNEL]
    if heatmap.has_scores:
        measurements["Score"] = values[SCORE_CHANNEL]
    if heatmap.has_patterns:
        for tissue_class, value in zip(GLEASON_CLASSES, values[PATTERN_CHANNELS], strict=True):
            measurements[f"{tissue_class.name} probability"] = value
    return measurements


def _to_feature(path_object: _PathObject, transform: np.ndarray) -> dict[str, Any]:
    """`transform` has shape (2, 3), and maps the slide's level-0 pixels to QuPath's."""
    coordinates = [
        [(ring @ transform[:, :2].T + transform[:, 2]).round(1).tolist() for ring in polygon]
        for polygon in path_object.polygons
    ]
    if path_object.object_type == "tile":
        geometry = {"type": "Polygon", "coordinates": coordinates[0]}
    else:
        geometry = {"type": "MultiPolygon", "coordinates": coordinates}
    properties: dict[str, Any] = {
        "objectType": path_object.object_type,
        "classification": {
            "name": path_object.tissue_class.name,
            "color": path_object.tissue_class.colour,
        },
        "measurements": {
            name: round(float(value), 4)
            for name, value in path_object.measurements.items()
            if value is not None
        },
    }
    if path_object.name:
        properties["name"] = path_object.name
    if path_object.metadata:
        properties["metadata"] = {key: text for key, text in path_object.metadata.items() if text}
    return {"type": "Feature", "geometry": geometry, "properties": properties}
