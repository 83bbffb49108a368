import numpy as np
import pytest

from panda_kit.execution.prefetch import map_in_threads
from train.engine.augmentation import Augmenter, blend_items, create_stain_transform
from train.recipe import load_recipe
from train.specs import AugmentationSpec

TILES = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)


def test_augmenter_depends_on_generator_and_not_on_thread():
    rotation = [{"name": "Affine", "rotate": [-90, 90], "p": 1}]
    spec = AugmentationSpec(stain=0.2, shuffle=0.5, tile=rotation, mosaic=rotation)
    augmenter = Augmenter(spec, "rows")

    def augment_with_seed(seed):
        return augmenter(list(TILES), np.random.default_rng(seed)).tobytes()

    images = [augment_with_seed(seed) for seed in range(12)]
    assert list(map_in_threads(augment_with_seed, range(12), thread_count=4)) == images
    assert len(set(images)) == 12


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["pnd", "panda"])
def test_shipped_augmentations_preserve_shape_and_dtype(name):
    tiles = list(np.tile(TILES, (1, 3, 3, 1)))
    for model in load_recipe(name).models.values():
        layout = model.network.input.layout
        expected_shape = (4, 96, 96, 3) if layout == "bag" else (1, 192, 192, 3)
        for seed in range(6):
            images = Augmenter(model.augment, layout)(tiles, np.random.default_rng(seed))
            assert images.dtype == np.uint8
            assert images.shape == expected_shape


def test_stain_transform_changes_tissue_and_keeps_background_white():
    pixels = np.array([[[255, 255, 255], [200, 120, 180]]], np.uint8)
    background, tissue = create_stain_transform(0.3, np.random.default_rng(1))(pixels)[0]
    assert background.tolist() == [255, 255, 255]
    assert 5 < abs(tissue.astype(int) - pixels[0, 1]).max() < 90


def test_blend_items_cycles_shorter_bag():
    long_bag = np.float32([[0, 0], [4, 4], [8, 8]])
    short_bag = np.float32([[4, 8]])
    assert blend_items(long_bag, short_bag, 0.25).tolist() == [[3, 6], [4, 7], [5, 8]]
