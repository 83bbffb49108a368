"""From a slide to the tiles of several tilings, reading each level once."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from panda_kit.errors import FailureKind, NoTissueError, SlideError
from panda_kit.quality import QUALITY_MICRONS_PER_PIXEL, Quality, assess_quality
from panda_kit.slides import MppPolicy, Slide, SparseImage, open_slide
from panda_kit.slides.slide import MPP_TOLERANCE
from panda_kit.tiling.extraction import extract_tiles, validate_tile_count
from panda_kit.tiling.spec import TilingSpec
from panda_kit.tiling.tiles import Tiles
from panda_kit.tissue.cores import CoreMap, find_cores
from panda_kit.tissue.morphology import dilate_mask
from panda_kit.tissue.report_thumbnail import ReportThumbnail, build_report_thumbnail
from panda_kit.tissue.segmentation import Tissue, segment_tissue

MIN_TISSUE_MM2 = 0.02
CORE_MARGIN_MASK_PX = 8  # of background that a core's own tiles keep around it

Level = tuple[int, int]  # the level's index and a further downsample, from `Slide.select_level`
TilesByTiling = dict[str, list[Tiles]]


@dataclass(frozen=True)
class TiledSlide:
    """What grading and training need from a slide.

    Attributes:
        tiles: For each tiling's name, the tiles of each of its grids.
        tissue_mm2: The area of the segmented tissue, usable or not.
        report_thumbnail: The image for a report, if `with_attribution` was set.
        quality: The result of quality control.
        cores: The slide's needle cores, if `with_cores` or `per_core` was set.
        core_tiles: If `per_core` was set, for each core the tiles that it would have alone on the
            slide. The entry is empty for a core without usable tissue.
    """

    tiles: TilesByTiling
    tissue_mm2: float
    report_thumbnail: ReportThumbnail | None = None
    quality: Quality = field(default_factory=Quality)
    cores: CoreMap = field(default_factory=CoreMap)
    core_tiles: tuple[TilesByTiling, ...] = ()

    def get_core_quality(self, core_index: int) -> Quality:
        """Return the quality of one core, which decides whether its own grade can be reported."""
        if not self.quality.flags:
            return self.quality
        labels = self.cores.labels
        is_unusable = self.quality.unusable.resample(
            labels.left, labels.top, labels.pixel_size, labels.values.shape
        )
        usable_fraction = 1 - float(is_unusable[labels.values == core_index + 1].mean())
        flags = self.quality.flags if usable_fraction < 1 else ()
        return replace(self.quality, usable_tissue_fraction=usable_fraction, flags=flags)

    def get_core_slide(self, core_index: int) -> "TiledSlide | None":
        """Return one core as a slide of its own, or None if it has no usable tissue.

        The slide must have been tiled with `per_core`. Boxes stay in the whole slide's pixels.
        """
        tiles = self.core_tiles[core_index]
        if not tiles:
            return None
        area_mm2 = self.cores.cores[core_index].area_mm2
        return TiledSlide(tiles, area_mm2, quality=self.get_core_quality(core_index))


def tile_slide(
    source: Path | Slide,
    tilings: Mapping[str, TilingSpec],
    microns_per_pixel: float | None = None,
    with_attribution: bool = False,
    *,
    mpp_policy: MppPolicy = "check",
    quality_control: bool = True,
    require_he: bool = True,
    with_cores: bool = True,
    per_core: bool = False,
) -> TiledSlide:
    """Read a slide, check its quality and extract its tiles, for grading and training alike.

    Low quality is not an error here: ask `TiledSlide.quality` whether to report a grade.

    Args:
        source: The slide's file, or a slide that is already open.
        tilings: The tilings to extract, by name.
        microns_per_pixel: The pixel size of level 0, as for `open_slide`.
        with_attribution: Whether to build `report_thumbnail`, on which a report draws attribution.
            It changes nothing else: the predictor computes the attribution itself.
        mpp_policy: How `microns_per_pixel` and the file's own value are reconciled.
        quality_control: Whether unusable regions are erased before tiles are selected. Quality is
            assessed either way. A slide that is too poor for any grade keeps all its tissue.
        require_he: Whether a slide that appears to have another stain is an error. If not, whatever
            has the colours of H&E is tiled, and the slide is flagged `abnormal_colour`.
        with_cores: Whether to find the cores.
        per_core: Whether to extract each core's own tiles as well.

    Raises:
        NoTissueError: The slide has no tissue.
        SlideError: The slide is unreadable, too large or not H&E.
    """
    if isinstance(source, Slide):
        slide = source
    else:
        slide = open_slide(source, microns_per_pixel, mpp_policy)
    specs_by_level: dict[Level, dict[str, TilingSpec]] = {}
    for name, spec in tilings.items():
        specs_by_level.setdefault(slide.select_level(spec.microns_per_pixel), {})[name] = spec
    levels = sorted(specs_by_level, reverse=True)  # the coarsest first
    quality_level = select_quality_level(slide, levels)

    result = TiledSlide({}, 0.0)
    segmented: dict[Level, tuple[SparseImage, Tissue]] = {}
    if quality_level is not None:
        segmented[quality_level] = _segment_level(slide, quality_level, require_he)
        quality = assess_quality(*segmented[quality_level], slide.microns_per_pixel)
        result = replace(result, quality=quality)

    for level in levels:
        if level not in segmented:
            segmented[level] = _segment_level(slide, level, require_he)
        scanned, tissue = segmented.pop(level)
        if level == levels[0]:
            result = replace(result, tissue_mm2=tissue.area_mm2)
            if with_attribution:
                thumbnail = build_report_thumbnail(slide, scanned, tissue, result.quality.unusable)
                result = replace(result, report_thumbnail=thumbnail)
            if with_cores or per_core:
                cores = find_cores(tissue, slide.microns_per_pixel)
                core_tiles: list[TilesByTiling] = [{} for _ in cores.cores if per_core]
                result = replace(result, cores=cores, core_tiles=tuple(core_tiles))
        del scanned  # frees the blocks that artefact removal replaced
        if quality_control:
            tissue = erase_unusable_regions(slide, tissue, result.quality)
        result.tiles.update(_extract_tilings(slide, tissue, specs_by_level[level]))
        if per_core:
            _add_core_tiles(result, slide, tissue, specs_by_level[level])
        del tissue  # before the next level is read

    # A core that vanished from one level cannot be graded by every tiling.
    core_tiles = [tiles if len(tiles) == len(tilings) else {} for tiles in result.core_tiles]
    tiles = {name: result.tiles[name] for name in tilings}
    return replace(result, tiles=tiles, core_tiles=tuple(core_tiles))


def select_quality_level(slide: Slide, levels: list[Level]) -> Level | None:
    """Return the level for quality control: one of `levels` if possible, to save a read.

    The result is None if the slide is too coarse for quality control.
    """
    if slide.microns_per_pixel > QUALITY_MICRONS_PER_PIXEL * (1 + MPP_TOLERANCE):
        return None
    ideal_level = slide.select_level(QUALITY_MICRONS_PER_PIXEL)
    return max((level for level in levels if level <= ideal_level), default=ideal_level)


def validate_tissue(slide: Slide, tissue: Tissue) -> None:
    """Raise SlideError if the slide is not H&E, and NoTissueError if it has too little tissue."""
    if tissue.non_he_reason:
        raise SlideError(slide.path, tissue.non_he_reason, FailureKind.NOT_H_AND_E)
    if tissue.area_mm2 < MIN_TISSUE_MM2:
        raise NoTissueError(slide.path, "no H&E tissue found")


def erase_unusable_regions(slide: Slide, tissue: Tissue, quality: Quality) -> Tissue:
    """Return the tissue without its unusable regions, unless no grade would be reported anyway."""
    if not quality.flags or not quality.is_gradable:
        return tissue
    is_unusable = tissue.resample_mask(quality.unusable, slide.microns_per_pixel)
    usable = tissue.erase_region(is_unusable * np.uint8(255))
    return usable if usable.area_mm2 else tissue


def _segment_level(slide: Slide, level: Level, require_he: bool) -> tuple[SparseImage, Tissue]:
    scanned = slide.read_level(*level)
    tissue = segment_tissue(scanned)
    if require_he or tissue.area_mm2 < MIN_TISSUE_MM2:
        validate_tissue(slide, tissue)
    return scanned, tissue


def _extract_tilings(slide: Slide, tissue: Tissue, specs: dict[str, TilingSpec]) -> TilesByTiling:
    return {
        name: [extract_tiles(slide, tissue, spec, index) for index in range(spec.grid_count)]
        for name, spec in specs.items()
    }


def _add_core_tiles(
    result: TiledSlide, slide: Slide, tissue: Tissue, specs: dict[str, TilingSpec]
) -> None:
    """Add to `result.core_tiles` the tiles of each core, with all other tissue erased."""
    core_count = len(result.core_tiles)
    if core_count == 1:
        result.core_tiles[0].update({name: result.tiles[name] for name in specs})
        return
    for spec in specs.values():
        validate_tile_count(slide, core_count * spec.grid_count * spec.tile_count, spec.tile_size)
    labels = tissue.resample_mask(result.cores.labels, slide.microns_per_pixel)
    for index, tiles in enumerate(result.core_tiles):
        core_mask = (labels == index + 1) * np.uint8(255)
        other_cores = dilate_mask((labels > 0) * np.uint8(255) & ~core_mask, 1) & ~core_mask
        core_tissue = tissue.erase_region(
            ~dilate_mask(core_mask, CORE_MARGIN_MASK_PX) | other_cores
        )
        if core_tissue.area_mm2 >= MIN_TISSUE_MM2:
            tiles.update(_extract_tilings(slide, core_tissue, specs))
