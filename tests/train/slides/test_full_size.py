"""A quick form of `benchmarks.full_size`: real backbones and micro-batches, on one small tile."""

import math

import pytest

from panda_kit.slides import SlideRef
from panda_kit.tables import Label
from panda_kit.tiling import TilingSpec
from testing.full_size import prepare_model, take_steps
from testing.minimal_recipes import SLIDE_RECIPES
from train.recipe import load_recipe, resolve_recipe_table
from train.slides.caches.masks import MaskCache
from train.slides.caches.tiles import TileCache
from train.slides.cohort import LabelledSlide

SMALL_TILING = TilingSpec(
    microns_per_pixel=3.9, tile_size=32, select={"kind": "darkest", "count": 1}
)


def list_distinct_models():
    """Return, for each trained architecture, the model with the smallest micro-batch."""
    candidates = []
    for recipe_name in SLIDE_RECIPES:
        for name, model in resolve_recipe_table(recipe_name)["models"].items():
            is_per_tile = model["fit"].get("loss", {}).get("kind") == "patterns"
            if not (model.get("frozen") or model.get("select") or is_per_tile):
                architecture = model["network"]["backbone"]["name"].split(".")[0]
                micro_batch = model["fit"].get("micro_batch", model["fit"]["batch_size"])
                candidates.append((micro_batch, architecture, recipe_name, name))
    models = {}
    for _, architecture, recipe_name, name in sorted(candidates):
        models.setdefault(architecture, (recipe_name, name))
    return list(models.values())


@pytest.mark.parametrize(("recipe_name", "name"), list_distinct_models())
def test_shipped_backbone_takes_steps_at_its_micro_batch(
    recipe_name, name, panda_directory, run, reader_pool
):
    """One 32 px tile shrinks to a 1 × 1 map, which batch norm rejects for a lone slide."""
    overrides = [f"models.{name}.fit.precision=fp32", f"models.{name}.augment={{}}"]
    recipe = load_recipe(recipe_name, overrides, download=False)
    model = recipe.models[name]
    model_input = model.network.input.model_copy(update={"tile_size": None})
    network_spec = model.network.model_copy(update={"input": model_input})
    recipe.models[name] = model.model_copy(update={"network": network_spec, "most_tiles": None})
    reference = SlideRef("s003", panda_directory / "train_images/s003.tiff")
    slides = [LabelledSlide(Label("s003", 3), reference, key="0")]
    tile_cache = TileCache(run, reader_pool, {model.training_tiling_name: SMALL_TILING}, "jpeg")
    tile_cache.restore_slides(slides)

    network, examples = prepare_model(recipe, name, slides, tile_cache, MaskCache())
    initial_bias = list(network.readout.head.parameters())[-1].clone()
    micro_batch = model.fit.micro_batch or model.fit.batch_size
    losses = take_steps(recipe, name, network, examples, micro_batch, run.process_group)
    assert all(map(math.isfinite, losses))
    assert not list(network.readout.head.parameters())[-1].equal(initial_bias)
