"""Time each tile selector at full size, or draw the selectors side by side.

    python -m benchmarks.selectors [--picture docs/selectors.png]

A time is for selecting and extracting one grid's tiles, once the slide is read and segmented.
"""

import argparse
import math
import statistics
import tempfile
import timeit
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from benchmarks.runs import create_synthetic_slide, read_panda_sizes
from panda_kit.inspection.preview import TILE_COLOUR, compute_tile_outlines
from panda_kit.slides import Slide, open_slide
from panda_kit.slides.synthetic import BLOCK_SIZE, SyntheticSlide, write_panda_tiff
from panda_kit.tiling import MultiscaleSelectorSpec, TilingSpec
from panda_kit.tiling.extraction import extract_tiles
from panda_kit.tiling.tiles import OUTLINE_CORNERS
from panda_kit.tissue.segmentation import Tissue, segment_tissue

QUANTILES = {"median slide": 0.5, "99th percentile": 0.99}
REPEAT_COUNT = 3
PANEL_WIDTH_PX = 384
PANEL_HEIGHT_PX = 310
CAPTION_HEIGHT_PX = 45
PANELS_PER_ROW = 4


def make_tiling(tile_size: int, select: dict[str, Any], **options: Any) -> TilingSpec:
    """Return a tiling at 1.94 µm/px."""
    keys = {"microns_per_pixel": 1.94, "tile_size": tile_size, "select": select}
    return TilingSpec.model_validate(keys | options)


SELECTOR_TILINGS = {
    "darkest": make_tiling(256, {"kind": "darkest", "count": 36}),
    "tissue": make_tiling(256, {"kind": "tissue"}),
    "placed": make_tiling(256, {"kind": "placed", "count": 40}),
    "skeleton": make_tiling(256, {"kind": "skeleton", "count": 36}),
    "midline": make_tiling(256, {"kind": "midline", "count": 36}),
    "fitted": make_tiling(512, {"kind": "fitted", "count": 16}),
    "tiers": make_tiling(64, {"kind": "tiers", "tiers": [[24, 4], [16, 3], [12, 2]]}),
    "tissue, rotated by 72 degrees": make_tiling(256, {"kind": "tissue"}, angles=[72]),
}
POSTPROCESSED_TILINGS = {
    "tissue, drop_pen, contrast": make_tiling(
        256, {"kind": "tissue"}, finish=["drop_pen", "contrast"]
    ),
    "darkest, crop_foreground": make_tiling(
        128, {"kind": "darkest", "count": 144}, finish=["crop_foreground"]
    ),
}


def segment_slide(path: Path) -> tuple[Slide, Tissue]:
    """Open a slide and segment its first level."""
    slide = open_slide(path)
    return slide, segment_tissue(slide.read_level(0))


def print_times(directory: Path) -> None:
    """Print a Markdown table of median times, writing synthetic slides into `directory`."""
    sizes = read_panda_sizes()
    slides = []
    for quantile in QUANTILES.values():
        size = sizes.iloc[round(quantile * (len(sizes) - 1))]
        synthetic = create_synthetic_slide(int(size.width), int(size.height), seed=3)
        path = synthetic.write(directory / f"{quantile}.tiff", with_level0=False)
        slides.append(segment_slide(path))

    print("| selector | tiles |", *(f"{name} |" for name in QUANTILES))
    print("|" + " --- |" * (2 + len(slides)))
    for name, spec in (SELECTOR_TILINGS | POSTPROCESSED_TILINGS).items():
        entries = []
        for slide, tissue in slides:
            extract = partial(extract_tiles, slide, tissue, spec, 0)
            seconds = timeit.repeat(extract, number=1, repeat=REPEAT_COUNT)
            entries.append(f"{1000 * statistics.median(seconds):.0f} ms |")
        print(f"| {name} | {spec.summary} |", *entries)


def write_three_cores(path: Path) -> Path:
    """Write a synthetic slide with three cores of different slopes."""
    cores_by_block = {
        (0, 0): SyntheticSlide(2, 1, 3584, 1024, 2900),
        (2, 0): SyntheticSlide(4, 2, 2560, 2048, 2200),
        (2, 5): SyntheticSlide(0, 3, 1024, 2048, 1300),
    }
    blocks = {
        (first_row + row, first_column + column): block
        for (first_row, first_column), core in cores_by_block.items()
        for (row, column), block in core.render_image().blocks.items()
    }
    template = cores_by_block[0, 0].render_image()
    canvas = replace(template, width=3840, height=6 * BLOCK_SIZE, blocks=blocks)
    write_panda_tiff(path, canvas, with_level0=False)
    return path


def merge_piece_outlines(
    spec: MultiscaleSelectorSpec, outlines: np.ndarray, is_real: np.ndarray
) -> np.ndarray:
    """Turn the outlines of a mosaic's real pieces into one outline for each whole tile."""
    column_count = math.isqrt(spec.count)
    bands = []
    for tier_index, (count, multiple) in enumerate(spec.tiers):
        band = tier_index * spec.count + np.arange(count).reshape(-1, column_count // multiple)
        bands.append(band.repeat(multiple, axis=0).repeat(multiple, axis=1))
    tile_ids = np.vstack(bands).ravel()[is_real]
    merged = []
    for tile_id in np.unique(tile_ids):
        pieces = outlines[tile_ids == tile_id]
        merged.append(np.where(OUTLINE_CORNERS, pieces.max(axis=0), pieces.min(axis=0)))
    return np.array(merged)


def draw_selectors(slide: Slide, tissue: Tissue, path: Path) -> None:
    """Save an image with one panel for each selector."""
    image = tissue.image
    zoom = min(PANEL_WIDTH_PX / image.width, PANEL_HEIGHT_PX / image.height)
    thumbnail = image.resample(image.microns_per_pixel / zoom)
    panels = []
    for name, spec in SELECTOR_TILINGS.items():
        panel = thumbnail.crop(
            0, -CAPTION_HEIGHT_PX, PANEL_WIDTH_PX, PANEL_HEIGHT_PX + CAPTION_HEIGHT_PX
        )
        tiles = extract_tiles(slide, tissue, spec, 0)
        outlines = compute_tile_outlines(tissue, slide, tiles)
        if isinstance(spec.select, MultiscaleSelectorSpec):
            outlines = merge_piece_outlines(spec.select, outlines, tiles.is_real)
        corners = np.rint(outlines * zoom + (0, CAPTION_HEIGHT_PX)).astype(np.int32)
        cv2.polylines(panel, list(corners), True, TILE_COLOUR, 1, cv2.LINE_AA)
        cv2.putText(panel, name, (8, 22), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (0, 0, 0), 1, cv2.LINE_AA)
        panels.append(panel)
    starts = range(0, len(panels), PANELS_PER_ROW)
    rows = [np.hstack(panels[start : start + PANELS_PER_ROW]) for start in starts]
    Image.fromarray(np.vstack(rows)).quantize(64).save(path, optimize=True)


def main() -> None:
    """Print the times, or draw the image."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, help="draw the selectors instead of timing them")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.picture:
            slide, tissue = segment_slide(write_three_cores(Path(directory) / "cores.tiff"))
            draw_selectors(slide, tissue, arguments.picture)
        else:
            print_times(Path(directory))


if __name__ == "__main__":
    main()
