import pytest
import tifffile

from panda_kit.errors import KitError
from panda_kit.slides import SlideRef
from panda_kit.tables import Label
from panda_kit.tiling import tile_slide
from train.recipe import load_recipe
from train.slides.caches.masks import cache_masks, read_mask
from train.slides.cohort import LabelledSlide
from train.specs.data import MasksSpec


def test_real_masks_give_tile_targets(shared, real_slides, run):
    slides = [
        LabelledSlide(Label(path.stem, 3, centre="radboud"), SlideRef(path.stem, path))
        for path in real_slides
    ]
    masks = cache_masks(MasksSpec(), shared / "data/panda", slides, run)
    assert list(masks.has_cancer.values()) == [True, False]

    tilings = {"all": load_recipe("aksell").tilings["all"]}
    boxes = tile_slide(real_slides[0], tilings).tiles["all"][0].boxes
    mask_path = shared / f"data/panda/train_label_masks/{slides[0].image_id}_mask.tiff"
    is_cancer_pixel = tifffile.imread(mask_path)[..., 0] >= 3
    cancer_fractions = [
        is_cancer_pixel[max(y, 0) : y + height, max(x, 0) : x + width].sum() / (width * height)
        for x, y, width, height in boxes
    ]
    is_cancer_tile = masks.compute_tile_targets(slides[0], boxes)[:, 0] == 0
    assert is_cancer_tile.tolist() == [fraction > 0.01 for fraction in cancer_fractions]
    assert is_cancer_tile.any()


def test_missing_and_corrupt_masks_are_named(tmp_path, run):
    slide = LabelledSlide(Label("a", 0), SlideRef("a", tmp_path))
    with pytest.raises(KitError, match="train_label_masks: this recipe needs masks"):
        cache_masks(MasksSpec(), tmp_path, [slide], run)
    path = tmp_path / "a_mask.tiff"
    path.write_bytes(b"II*\0 truncated")
    with pytest.raises(KitError, match=r"a_mask\.tiff: not a readable mask"):
        read_mask(path)
