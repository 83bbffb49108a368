"""The measurements of one slide and its cores."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from panda_kit.bundle import Manifest
from panda_kit.inference.aggregation import SlidePrediction
from panda_kit.inference.attribution import RegionLogits
from panda_kit.measurements.extent import TumourExtent, measure_extent
from panda_kit.measurements.gleason import convert_patterns_to_grade, estimate_gleason
from panda_kit.measurements.heatmap import compute_region_values, select_pattern_regions
from panda_kit.measurements.records import CoreMeasurements, SlideMeasurements, TumourMeasurements
from panda_kit.tiling import TiledSlide
from panda_kit.tissue.cores import Core

NO_TUMOUR = TumourMeasurements(tumour_length_mm=0.0, tumour_percent=0.0)
# In a core without a grade of its own, a rarer pattern is treated as the tile model's noise.
MIN_UNGRADED_PATTERN_FRACTION = 0.1


def measure_slide(
    manifest: Manifest,
    prediction: SlidePrediction,
    regions: Sequence[RegionLogits],
    tiled_slide: TiledSlide,
    core_predictions: Sequence[SlidePrediction | None] | None = None,
    quality_control: bool = True,
) -> SlideMeasurements:
    """Measure a graded slide and each of its cores. No measurement contradicts its grade.

    Args:
        manifest: The bundle that graded the slide.
        prediction: The whole slide's prediction.
        regions: Attribution regions. Only those of pattern models are read; without any, the
            tumour measurements are None.
        tiled_slide: The slide, with its cores.
        core_predictions: One for each core, or None where it was not graded separately. A
            slide's only core always has the slide's prediction.
        quality_control: Whether to withhold the results of a core with too little usable tissue.
    """
    core_map = tiled_slide.cores
    cores = core_map.cores
    if len(cores) == 1:
        core_predictions = [prediction]
    sections = [
        _describe_core(core, core_prediction)
        for core, core_prediction in zip(
            cores, core_predictions or [None] * len(cores), strict=True
        )
    ]
    extents: list[TumourExtent | None] = [None] * len(cores)
    pattern_regions = select_pattern_regions(manifest, regions)
    if pattern_regions:
        region_values = compute_region_values(manifest, pattern_regions)
        extents = [measure_extent(core_map, core, region_values) for core in cores]
        sections = [
            replace(section, **asdict(_measure_core(section, extent, prediction.isup_grade)))
            for section, extent in zip(sections, extents, strict=True)
        ]
    if quality_control and len(cores) > 1:
        sections = [_withhold_unusable_core(tiled_slide, section) for section in sections]

    tumour = TumourMeasurements()
    if pattern_regions:
        tumour = _measure_whole_slide(prediction.isup_grade, sections, extents)
    grades = [section.isup_grade for section in sections if section.isup_grade is not None]
    return SlideMeasurements(
        **asdict(tumour),
        core_count=len(_group_sections(sections)),
        positive_core_count=_count_positive_cores(prediction.isup_grade, sections),
        highest_core_isup_grade=max(grades, default=None),
        cores=tuple(sections),
    )


def _withhold_unusable_core(tiled_slide: TiledSlide, section: CoreMeasurements) -> CoreMeasurements:
    """Remove the section's results if quality control would withhold them from a slide."""
    has_cancer = bool(section.isup_grade or section.tumour_length_mm)
    quality = tiled_slide.get_core_quality(section.core_index)
    if quality.get_rejection_reason(int(has_cancer)):
        return replace(section, isup_grade=None, score=None, **asdict(TumourMeasurements()))
    return section


def _describe_core(core: Core, prediction: SlidePrediction | None) -> CoreMeasurements:
    x, y, width, height = (round(value) for value in core.box)
    return CoreMeasurements(
        core_index=core.index,
        x=x,
        y=y,
        width=width,
        height=height,
        core_length_mm=round(float(core.length_mm), 2),
        isup_grade=prediction.isup_grade if prediction else None,
        score=prediction.score if prediction else None,
        serial_section_of=None if core.section_group == core.index else core.section_group,
    )


def _measure_core(
    section: CoreMeasurements, extent: TumourExtent | None, slide_grade: int
) -> TumourMeasurements:
    """Return the tumour in one section. `extent` is None if no tile covers the section."""
    if extent is None:
        return TumourMeasurements()
    grade = section.isup_grade
    if grade is None and slide_grade and extent.has_focus:
        areas = extent.pattern_areas_mm2
        is_present = areas >= MIN_UNGRADED_PATTERN_FRACTION * areas.sum()
        grade = convert_patterns_to_grade(areas * is_present)
    if not grade:
        return NO_TUMOUR
    return _describe_tumour(
        grade, extent.pattern_areas_mm2, extent.length_mm, section.core_length_mm
    )


def _measure_whole_slide(
    slide_grade: int, sections: Sequence[CoreMeasurements], extents: Sequence[TumourExtent | None]
) -> TumourMeasurements:
    """Sum the positive cores, each represented by its section with the longest tumour."""
    if not slide_grade:
        return NO_TUMOUR
    distinct_cores = [
        max(group, key=lambda section: section.tumour_length_mm or 0)
        for group in _group_sections(sections)
    ]
    positive_extents = [
        extent
        for core in distinct_cores
        if core.tumour_length_mm and (extent := extents[core.core_index])
    ]
    if not positive_extents:
        # Foci that are too small to make any one core positive can add up over the slide.
        examined_extents = [extent for extent in extents if extent]
        examined_extents.sort(key=lambda extent: extent.pattern_areas_mm2.sum())
        positive_extents = examined_extents[-1:]
    if not positive_extents:
        return TumourMeasurements()
    return _describe_tumour(
        slide_grade,
        pattern_areas_mm2=np.sum([extent.pattern_areas_mm2 for extent in positive_extents], axis=0),
        tumour_length_mm=sum(round(extent.length_mm, 2) for extent in positive_extents),
        core_length_mm=sum(core.core_length_mm for core in distinct_cores),
    )


def _describe_tumour(
    grade: int, pattern_areas_mm2: np.ndarray, tumour_length_mm: float, core_length_mm: float
) -> TumourMeasurements:
    tumour_length_mm = round(tumour_length_mm, 2)
    return TumourMeasurements(
        **estimate_gleason(grade, pattern_areas_mm2)._asdict(),
        tumour_length_mm=tumour_length_mm,
        tumour_percent=round(100 * tumour_length_mm / core_length_mm, 1),
    )


def _group_sections(sections: Sequence[CoreMeasurements]) -> list[list[CoreMeasurements]]:
    """Return, for each distinct core, its serial sections."""
    groups = defaultdict(list)
    for section in sections:
        is_first = section.serial_section_of is None
        groups[section.core_index if is_first else section.serial_section_of].append(section)
    return list(groups.values())


def _count_positive_cores(slide_grade: int, sections: Sequence[CoreMeasurements]) -> int | None:
    """Return None if a cancer slide's cores have neither grades nor tumour lengths."""
    positive_count = sum(
        any(section.isup_grade or section.tumour_length_mm for section in group)
        for group in _group_sections(sections)
    )
    if not slide_grade:
        return positive_count
    if all(core.isup_grade is None and core.tumour_length_mm is None for core in sections):
        return None
    return max(positive_count, 1)
