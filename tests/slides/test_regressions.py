"""Files from public bug reports against slide readers grade as the clean biopsy does."""

import pytest

from panda_kit import Grader
from panda_kit.slides import discover_slides, open_slide
from panda_kit.tiling import TilingSpec, TissueSelectorSpec, tile_slide
from testing.slide_files import compute_mean_difference, get_rejection_reason, to_array

MPP = 1.94
TILINGS = {"main": TilingSpec(microns_per_pixel=MPP, tile_size=128, select=TissueSelectorSpec())}
WRONG_TAG_IDS = ["resolution-tenfold", "vips-stale-resolution"]
MULTI_SCENE_IDS = ["scn-unequal-regions", "two-scenes"]
LOSSLESS_IDS = [
    *("bfconvert-jpeg2000.ome", "czi-pylibczirw", "czi-scanner-jpegxr", "dicom-jpegls"),
    *("jp2", "ome-zarr.ome", "resolution-tenfold"),
]
READABLE_IDS = [
    *("aperio-empty-level-tiles", "aperio-gbk-description", "bfconvert-jpeg.ome", "icc-prophoto"),
    *("dicom-no-extension", "dicom-with-annotation", "vips-stale-resolution"),
    *LOSSLESS_IDS,
    *MULTI_SCENE_IDS,
]


@pytest.fixture(scope="module")
def discovery(shared):
    return discover_slides(shared / "regressions")


@pytest.fixture(scope="module")
def paths(discovery):
    return {slide.image_id: slide.path for slide in discovery.slides}


@pytest.fixture(scope="module")
def clean_path(shared):
    return next((shared / "data/biopsies").glob("768098d5*.png"))


@pytest.fixture(scope="module")
def grader():
    return Grader(runtime="torch")


@pytest.fixture(scope="module")
def clean_score(grader, clean_path):
    return grader.grade(clean_path, MPP).score


@pytest.fixture(scope="module")
def clean_tissue_mm2(clean_path):
    return tile_slide(clean_path, TILINGS, MPP).tissue_mm2


def get_mpp_arguments(image_id):
    return (MPP, "override") if image_id in WRONG_TAG_IDS else (None, "check")


def test_discover_slides_gives_each_file_one_row(discovery, paths):
    assert sorted(s.image_id for s in discovery.slides) == sorted(
        [*READABLE_IDS, "vsi-tiff-stacks/slide"]
    )
    assert [path.name for path in discovery.skipped_paths] == ["README.md", "annotation.dcm"]
    assert "bioformats2raw" in get_rejection_reason(paths["vsi-tiff-stacks/slide"])


@pytest.mark.parametrize("image_id", sorted(set(READABLE_IDS) - set(MULTI_SCENE_IDS)))
def test_read_image_matches_clean_pixels(paths, clean_path, image_id):
    slide = open_slide(paths[image_id], *get_mpp_arguments(image_id))
    image = slide.read_image(MPP)
    assert image.microns_per_pixel == pytest.approx(MPP)
    expected = to_array(open_slide(clean_path, MPP).read_level(0))
    max_difference = 0 if image_id in LOSSLESS_IDS else 1.5
    assert compute_mean_difference(to_array(image), expected) <= max_difference


@pytest.mark.parametrize("image_id", sorted(set(READABLE_IDS) - set(LOSSLESS_IDS)))
def test_grade_matches_clean_result(grader, paths, clean_score, clean_tissue_mm2, image_id):
    mpp, mpp_policy = get_mpp_arguments(image_id)
    result = grader.grade(paths[image_id], mpp, mpp_policy=mpp_policy)
    assert result.score == pytest.approx(clean_score, abs=0.25)
    tissue_mm2 = tile_slide(paths[image_id], TILINGS, mpp, mpp_policy=mpp_policy).tissue_mm2
    assert tissue_mm2 == pytest.approx(clean_tissue_mm2, rel=0.03)
