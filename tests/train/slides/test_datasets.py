from types import SimpleNamespace

import numpy as np
import pytest

from panda_kit.errors import KitError
from panda_kit.slides import SlideRef
from panda_kit.tables import Label
from panda_kit.tiling import arrange_tiles, tile_slide
from testing.synthetic_cohort import MINIMAL_RECIPE
from train.recipe import load_recipe
from train.slides.caches.tiles import TileCache
from train.slides.cohort import LabelledSlide
from train.slides.datasets import SlideDataset, TileSource, sample_tile_indices


def cache_slide(recipe, path, run, reader_pool, codec):
    slide = LabelledSlide(Label("a", 3), SlideRef("a", path), "key")
    tile_cache = TileCache(run, reader_pool, recipe.tilings, codec)
    assert tile_cache.fill_missing([slide]) == {}
    return tile_cache, slide


@pytest.mark.parametrize(("codec", "max_error"), [("png", 0), ("jpeg", 3)])
def test_tile_cache_matches_grading_tiles(real_slides, run, reader_pool, codec, max_error):
    recipe = load_recipe("pnd")
    tile_cache, slide = cache_slide(recipe, real_slides[0], run, reader_pool, codec)
    grids = tile_slide(real_slides[0], recipe.tilings).tiles["64x192"]
    for grid_index, expected_tiles in enumerate(grids):
        encoded = tile_cache.read_encoded_tiles(slide, "64x192", grid_index)
        pixels = encoded.decode_tiles(np.arange(8)).pixels
        assert abs(pixels.astype(int) - expected_tiles.pixels[:8]).mean() <= max_error
    mosaic = TileSource(tile_cache, recipe.models["b1"]).load_items(slide, None)
    assert abs(mosaic.astype(int) - arrange_tiles(grids[0].pixels, "columns")).mean() <= max_error


def test_corrupt_cache_file_is_deleted_and_restored(panda_directory, run, reader_pool):
    slide_path = panda_directory / "train_images/s003.tiff"
    recipe = load_recipe(MINIMAL_RECIPE)
    tile_cache, slide = cache_slide(recipe, slide_path, run, reader_pool, "jpeg")
    cache_path = tile_cache.caches["all"].get_path(slide)
    content = cache_path.read_bytes()
    cache_path.write_bytes(content[:2000] + bytes(9) + content[2009:])
    with pytest.raises(KitError, match="corrupt cache file, now deleted"):
        tile_cache.read_encoded_tiles(slide, "all", 0)
    tile_cache.restore_slides([slide])
    assert len(tile_cache.read_encoded_tiles(slide, "all", 0)) > 0


def test_sample_tile_indices_is_random_only_in_training():
    rng = np.random.default_rng(0)
    assert {index for _ in range(30) for index in sample_tile_indices(9, 3, rng)} == set(range(9))
    assert sample_tile_indices(9, 3, None).tolist() == [0, 1, 2]
    assert sample_tile_indices(3, 5, rng).tolist() == [0, 1, 2]


def test_mixup_blends_items_and_targets_equally():
    model = load_recipe(MINIMAL_RECIPE, ["models.bag.augment.mixup=1"]).models["bag"]
    slides = [LabelledSlide(Label("", grade), None) for grade in (0, 5)]
    source = SimpleNamespace(load_items=lambda slide, rng: np.float32([[slide.label.isup_grade]]))
    dataset = SlideDataset(slides, source, model)
    examples = [dataset.get_example(0, np.random.default_rng(seed)) for seed in range(10)]
    for example in examples:
        assert example.items.item() == pytest.approx(example.target.values[:5].sum(), abs=1e-5)
        assert example.items.item() == pytest.approx(example.target.grade, abs=1e-5)
    assert any(0 < example.items.item() < 5 for example in examples)
    assert dataset.get_example(0, None).items.item() == 0
