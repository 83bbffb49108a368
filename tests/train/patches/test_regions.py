import pytest

from panda_kit.errors import KitError
from panda_kit.tables import write_table
from panda_kit.tiling import TilingSpec, TissueSelectorSpec
from tests.train.patches.synthetic_patches import TABLE_HEADER, write_region
from train.patches.regions import read_region_patches

TILING = TilingSpec(microns_per_pixel=2, tile_size=32, select=TissueSelectorSpec())


def read_regions(directory, *rows):
    write_region(directory / "a.png", "pattern4", 360)
    write_table(directory / "regions.csv", TABLE_HEADER, rows)
    return read_region_patches(directory / "regions.csv", TILING)


@pytest.mark.parametrize(("microns_per_pixel", "tiles_per_grid"), [(2, 100), (1, 25)])
def test_read_region_patches_covers_tissue_twice(tmp_path, microns_per_pixel, tiles_per_grid):
    row = ["a.png", "Pattern4", microns_per_pixel, "Lab", None]
    patches = read_regions(tmp_path, row, row)
    assert len(patches) == pytest.approx(2 * tiles_per_grid, rel=0.25)
    assert len({patch.file for patch in patches}) == len(patches)
    assert {(patch.label, patch.source, patch.pixels.shape) for patch in patches} == {
        ("pattern4", "lab", (36, 36, 3))
    }
    assert len({patch.group_key for patch in patches}) == 1


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (["b.png", "benign", 2, "lab", None], "b.png: No such file"),
        (["a.png", "benign", None, "lab", None], "a.png: unknown pixel size"),
        (["a.png", "4", 2, "lab", None], "label must be one of"),
        (["a.png", "benign", 2, None, None], "source must not be empty"),
    ],
)
def test_read_region_patches_names_invalid_row(tmp_path, row, reason):
    with pytest.raises(KitError, match=f"row 2: {reason}"):
        read_regions(tmp_path, row)
