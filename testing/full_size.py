"""Takes optimiser steps with a shipped model's real backbone and micro-batch."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from panda_kit.execution.time_budget import TimeBudget
from panda_kit.models.network import Network
from panda_kit.tiling.tiles import append_grid_coordinates
from train.engine.backbones import create_network
from train.engine.batches import Example
from train.engine.distributed import ProcessGroup
from train.engine.trainer import Trainer
from train.slides.caches.features import create_embedder
from train.slides.caches.masks import MaskCache
from train.slides.caches.tiles import TileCache
from train.slides.cohort import LabelledSlide
from train.slides.datasets import TileSource, create_dataset
from train.slides.members import list_members, plan_member_steps
from train.slides.resource_estimate import pad_example
from train.specs import SlideRecipe

STEP_COUNT = 2


def prepare_model(
    recipe: SlideRecipe,
    name: str,
    slides: Sequence[LabelledSlide],
    tile_cache: TileCache,
    masks: MaskCache,
) -> tuple[Network, list[Example]]:
    """Return a model's trainable network, with random weights, and one example per slide.

    A bag is padded to `most_tiles`, so that it needs as much memory as any slide can.
    """
    model = recipe.models[name]
    source = TileSource(tile_cache, model)
    dataset = create_dataset(slides, source, model, masks)
    rng = np.random.default_rng(0)
    examples = [dataset.get_example(index, rng) for index in range(len(dataset))]
    network = create_network(model.network, pretrained=False, seed=0)
    if model.most_tiles and not model.trains_on_masks:
        examples = [pad_example(example, model.most_tiles) for example in examples]
    if not model.frozen:
        return network, examples

    embed_images = create_embedder(network, model, tile_cache.run.process_group.device)
    for index, slide in enumerate(slides):
        tiles = source.load_tiles(slide, None)
        features = embed_images(source.create_images(tiles, None))
        if model.network.map:
            features = append_grid_coordinates(features, tiles.boxes)
        examples[index] = examples[index]._replace(items=features)
    step = plan_member_steps(recipe, list_members(recipe, name)[0])[0]
    feature_count = examples[0].items.shape[1]
    return create_network(step.network, False, seed=0, feature_count=feature_count), examples


def take_steps(
    recipe: SlideRecipe,
    name: str,
    network: Network,
    examples: Sequence[Example],
    batch_size: int,
    process_group: ProcessGroup,
) -> list[float]:
    """Take `STEP_COUNT` steps on `batch_size` repeated examples, and return the losses."""
    fit = recipe.models[name].fit
    trainer = Trainer(network, fit, process_group, TimeBudget())
    selected_examples = [trainer.select_top_instances(example) for example in examples]
    batch = list(islice(cycle(selected_examples), batch_size))
    return [trainer.train_step(batch, fit.learning_rate, name) for _ in range(STEP_COUNT)]
