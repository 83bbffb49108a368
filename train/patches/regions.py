"""Cuts uniformly labelled slides and large images into patches."""

from collections.abc import Iterator
from pathlib import Path

from panda_kit.errors import SlideError
from panda_kit.files import compute_sha256
from panda_kit.slides.patches import (
    ALLOWED_CLASSES_BY_LABEL,
    FILE_COLUMN,
    LABEL_COLUMN,
    MPP_COLUMN,
    SLIDE_COLUMN,
    SOURCE_COLUMN,
    Patch,
)
from panda_kit.tables import Row, normalise_spellings, parse_number, read_rows
from panda_kit.tiling import TilingSpec, TissueSelectorSpec, tile_slide

PATCH_TO_TILE_RATIO = 1.125  # leaves room for a random crop
MIN_TISSUE_FRACTION = 0.4
GRID_SHIFTS = (0.0, 0.5)


def read_region_patches(table_path: Path, tiling: TilingSpec) -> list[Patch]:
    """Tile the tissue of each region, and give every tile its region's label.

    Args:
        table_path: A table with the columns of a patch table. A slide that states its pixel size
            needs no `microns_per_pixel`.
        tiling: The bundle's tiling, which sets the pixel size and the size of the patches.

    Returns:
        The patches, in an order that depends only on content.

    Raises:
        KitError: A row is invalid, or its file cannot be tiled.
    """
    region_tiling = TilingSpec(
        microns_per_pixel=tiling.microns_per_pixel,
        tile_size=round(PATCH_TO_TILE_RATIO * tiling.tile_size),
        select=TissueSelectorSpec(share=MIN_TISSUE_FRACTION),
        shifts=GRID_SHIFTS,
    )
    required_columns = [[FILE_COLUMN], [LABEL_COLUMN], [SOURCE_COLUMN]]
    rows = read_rows(table_path, required_columns, [MPP_COLUMN, SLIDE_COLUMN])
    patches_by_region = {}
    for row in normalise_spellings(rows, SOURCE_COLUMN, SLIDE_COLUMN):
        patches = list(_extract_patches(table_path.parent, row, region_tiling))
        patches_by_region[patches[0].identity] = patches
    return [patch for _, patches in sorted(patches_by_region.items()) for patch in patches]


def _extract_patches(directory: Path, row: Row, tiling: TilingSpec) -> Iterator[Patch]:
    file = row.parse_cell(FILE_COLUMN, str)
    label = row.parse_cell(LABEL_COLUMN, str.casefold)
    source = row.parse_cell(SOURCE_COLUMN, str.casefold)
    microns_per_pixel = row.parse_cell(MPP_COLUMN, parse_number)
    if not file:
        raise row.make_error("file must not be empty")
    if not source:
        raise row.make_error("source must not be empty")
    if label not in ALLOWED_CLASSES_BY_LABEL:
        allowed_labels = ", ".join(ALLOWED_CLASSES_BY_LABEL)
        raise row.make_error(f"label must be one of {allowed_labels}, got {label or ''!r}")
    try:
        tiled_slide = tile_slide(
            directory / file, {"patches": tiling}, microns_per_pixel, quality_control=False
        )
    except SlideError as error:
        raise row.make_error(f"{file}: {error.reason}") from error
    checksum = compute_sha256(directory / file)
    for grid in tiled_slide.tiles["patches"]:
        for pixels, (x, y, _, _) in zip(grid.pixels, grid.boxes, strict=True):
            yield Patch(
                file=f"{file}#x={x}&y={y}",
                label=label,
                source=source,
                slide=row.parse_cell(SLIDE_COLUMN, str),
                sha256=checksum,
                microns_per_pixel=microns_per_pixel or tiling.microns_per_pixel,
                pixels=pixels,
            )
