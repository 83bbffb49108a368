"""What a slide is, and whether it could be graded, found without running a model."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from panda_kit.errors import FailureKind, LowQualityError, SlideError
from panda_kit.inspection.preview import compute_tile_outlines, render_preview, save_preview
from panda_kit.quality import Quality, assess_quality
from panda_kit.slides import Slide, SlideRef, SparseImage
from panda_kit.tiling.extraction import extract_tiles
from panda_kit.tiling.spec import TilingSpec
from panda_kit.tiling.tiler import erase_unusable_regions, select_quality_level, validate_tissue
from panda_kit.tissue.cores import find_cores
from panda_kit.tissue.segmentation import Tissue, segment_tissue

DECIMAL_COUNT = 4
STATUS_BY_FAILURE_KIND = {
    FailureKind.NO_TISSUE: "no_tissue",
    FailureKind.LOW_QUALITY: "low_quality",
}


@dataclass
class Inspection:
    """One slide's entry in `inspect --json`. The field names are public.

    Whatever could not be determined before the slide was rejected is None or empty.

    Attributes:
        image_id: The slide's id.
        path: Its file.
        format: The file format.
        width: The width of level 0, in pixels.
        height: The height of level 0, in pixels.
        levels: The number of pyramid levels.
        downsamples: Each level's downsample from level 0.
        microns_per_pixel: The pixel size of level 0.
        scale_origin: Where the pixel size comes from.
        tissue_mm2: The area of the tissue.
        removed_mm2: The area of pen, padding and coverslip edges, with their rims.
        usable_tissue_fraction: The fraction of the tissue that passes quality control.
        quality_flags: Why the remainder does not.
        core_lengths_mm: The length of each core, with every serial section listed.
        tiles: The number of tiles in the first grid.
        status: `ok`, `low_quality`, `no_tissue` or `failed`, as grading would report.
        reason: Why the status is not `ok`.
    """

    image_id: str
    path: str
    format: str | None = None
    width: int | None = None
    height: int | None = None
    levels: int | None = None
    downsamples: list[float] = field(default_factory=list)
    microns_per_pixel: float | None = None
    scale_origin: str | None = None
    tissue_mm2: float | None = None
    removed_mm2: float | None = None
    usable_tissue_fraction: float | None = None
    quality_flags: list[str] = field(default_factory=list)
    core_lengths_mm: list[float] = field(default_factory=list)
    tiles: int | None = None
    status: str = "ok"
    reason: str = ""


def inspect_slide(
    slide_ref: SlideRef, spec: TilingSpec, preview_path: Path | None = None, overwrite: bool = False
) -> Inspection:
    """Describe a slide. A slide that would be rejected gets a status and a reason, not an error.

    Args:
        slide_ref: The slide.
        spec: The tiling to check it against.
        preview_path: Where to save a PNG of the tissue and the first grid's tiles.
        overwrite: Whether the preview may replace a file that the kit did not write.
    """
    inspection = Inspection(slide_ref.image_id, str(slide_ref.path))
    try:
        slide = slide_ref.open()
        _describe_header(inspection, slide)
        _describe_tissue(inspection, slide, spec, preview_path, overwrite)
    except SlideError as error:
        inspection.status = STATUS_BY_FAILURE_KIND.get(error.kind, "failed")
        inspection.reason = error.reason
    return inspection


def _describe_header(inspection: Inspection, slide: Slide) -> None:
    inspection.format = slide.format
    inspection.width = slide.width
    inspection.height = slide.height
    inspection.levels = len(slide.levels)
    inspection.downsamples = [round(level.downsample, DECIMAL_COUNT) for level in slide.levels]
    inspection.microns_per_pixel = slide.pixel_size.microns_per_pixel
    inspection.scale_origin = slide.pixel_size.origin


def _describe_tissue(
    inspection: Inspection,
    slide: Slide,
    spec: TilingSpec,
    preview_path: Path | None,
    overwrite: bool,
) -> None:
    # A slide that is too coarse for the tiling still has its tissue measured.
    level = slide.select_level(max(spec.microns_per_pixel, slide.microns_per_pixel))
    scanned = slide.read_level(*level)
    tissue = segment_tissue(scanned)
    inspection.tissue_mm2 = round(tissue.area_mm2, DECIMAL_COUNT)
    inspection.removed_mm2 = round(tissue.artefact_area_mm2, DECIMAL_COUNT)

    quality = Quality()
    outlines = np.empty((0, 4, 2))
    try:
        slide.select_level(spec.microns_per_pixel)  # rejects a slide that is too coarse
        validate_tissue(slide, tissue)
        quality = _assess_slide_quality(slide, level, scanned, tissue)
        inspection.usable_tissue_fraction = round(quality.usable_tissue_fraction, DECIMAL_COUNT)
        inspection.quality_flags = [flag.value for flag in quality.flags]
        reason = quality.get_rejection_reason(isup_grade=None)
        if reason:
            raise LowQualityError(slide.path, reason)

        cores = find_cores(tissue, slide.microns_per_pixel).cores
        inspection.core_lengths_mm = [round(core.length_mm, 2) for core in cores]
        tiles = extract_tiles(slide, erase_unusable_regions(slide, tissue, quality), spec, 0)
        outlines = compute_tile_outlines(tissue, slide, tiles)
        inspection.tiles = len(outlines)
    finally:  # the preview of a rejected slide shows why it was rejected
        if preview_path:
            is_unusable = tissue.resample_mask(quality.unusable, slide.microns_per_pixel)
            save_preview(preview_path, render_preview(tissue, is_unusable, outlines), overwrite)


def _assess_slide_quality(
    slide: Slide, level: tuple[int, int], scanned: SparseImage, tissue: Tissue
) -> Quality:
    """Assess quality as `tile_slide` does, on a finer level if `level` is too coarse for it."""
    quality_level = select_quality_level(slide, [level])
    if quality_level is None:
        return Quality()
    if quality_level != level:
        scanned = slide.read_level(*quality_level)
        tissue = segment_tissue(scanned)
        validate_tissue(slide, tissue)
    return assess_quality(scanned, tissue, slide.microns_per_pixel)
