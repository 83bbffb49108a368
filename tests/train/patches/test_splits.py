"""Reading a table of patches, and assigning the patches to folds."""

import cv2
import numpy as np
import pytest

from panda_kit.errors import KitError
from panda_kit.slides.patches import read_patches
from tests.train.patches.synthetic_patches import TABLE_HEADER, make_patch
from train.patches.spec import PatchDataSpec
from train.patches.splits import NO_FOLD, assign_patch_folds


def write_patch_table(directory, *lines):
    cv2.imwrite(str(directory / "a.png"), np.full((40, 80, 3), (30, 20, 10), np.uint8))
    (directory / "labels.csv").write_text("\n".join([",".join(TABLE_HEADER), *lines]))
    return directory / "labels.csv"


def test_read_patches_deduplicates_and_resamples_in_rgb(tmp_path):
    (patch,) = read_patches(write_patch_table(tmp_path, *["a.png,Pattern3,0.5,Lab,s"] * 2), 2.0)
    assert (patch.label, patch.source, patch.pixels.shape) == ("pattern3", "lab", (10, 20, 3))
    assert patch.pixels[0, 0].tolist() == [10, 20, 30]


def test_read_patches_reports_every_invalid_row(tmp_path):
    reasons_by_line = {
        "b.png,benign,1,x,": "2: b.png is missing",
        "a.png,4,1,x,": "3: label must be",
        "a.png,benign,0,x,": "4: microns_per_pixel must be",
        "labels.csv,benign,1,x,": "5: labels.csv is not a readable image",
    }
    with pytest.raises(KitError, match="(?s)" + ".*".join(reasons_by_line.values())):
        read_patches(write_patch_table(tmp_path, *reasons_by_line), 2.0)


def test_read_patches_merges_spellings_of_source_and_slide(tmp_path):
    lines = ("a.png,benign,0.5,Lab,s1", "a.png,cancer,0.5,Lab,s1", "a.png,pattern3,0.5,LAB.,S1")
    patches = read_patches(write_patch_table(tmp_path, *lines), 2.0)
    assert [(patch.source, patch.slide) for patch in patches] == [("lab", "s1")] * 3


def test_assign_patch_folds_keeps_slides_sections_and_sources_together():
    labels = ("benign", "pattern3")
    patches = [make_patch(label, "a", f"s{index}") for index in range(9) for label in labels]
    patches += [make_patch("pattern5", source, name=name) for source in "bc" for name in "12"]
    data = PatchDataSpec(left_out=["B"], serial_sections=[["s0", "s1", "s2"]])
    folds = assign_patch_folds(patches, data, seed=0)
    assert (folds[:18:2] == folds[1:18:2]).all()
    assert len(set(folds[:6])) == 1
    assert np.bincount(folds[:18]).tolist() == [6, 6, 6]
    assert folds[18:].tolist() == [0, 0, NO_FOLD, NO_FOLD]


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        ("benign", {"left_out": ["z"]}, "no patch has the source z"),
        ("benign", {"folds": 4}, "data.folds is 4, but .* fill only 3"),
        ("benign", {}, "must include pattern3, pattern4 or pattern5, got benign"),
        ("pattern3", {}, "must include the label benign, got pattern3"),
    ],
)
def test_assign_patch_folds_rejects_unusable_patches(label, options, message):
    patches = [make_patch(label, slide=slide) for slide in "xyz"]
    with pytest.raises(KitError, match=message):
        assign_patch_folds(patches, PatchDataSpec(**options), seed=0)
