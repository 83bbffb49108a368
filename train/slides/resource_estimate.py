"""The stage `trial`: estimates a run's disk space and duration from a few slides.

The trial also triggers, at the start, errors that would otherwise stop the run hours later: weights
that do not download, a backbone that rejects the tile size, or a batch that exceeds GPU memory.
"""

import logging
import math
import shutil
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from panda_kit.errors import KitError, summarise_error
from panda_kit.execution.time_budget import TimeBudget, format_duration
from panda_kit.models.network import Network
from train.engine.backbones import create_network
from train.engine.batches import Example
from train.engine.distributed import ProcessGroup
from train.engine.run_directory import Run
from train.engine.trainer import Trainer
from train.slides.caches.features import count_feature_copies, create_embedder
from train.slides.caches.masks import MaskCache
from train.slides.caches.tiles import TileCache
from train.slides.cohort import LabelledSlide
from train.slides.datasets import SlideDataset, TileSource, create_dataset
from train.slides.members import get_encoder_name
from train.specs import ModelSpec, SlideRecipe

logger = logging.getLogger(__name__)

SAMPLE_SLIDE_COUNT = 12
FORWARD_FRACTION = 1 / 3  # of a training step's duration
FLOAT32_BYTES = 4
# A checkpoint holds the weights, their average and two optimiser moments. Two checkpoints exist
# while one replaces the other.
CHECKPOINT_WEIGHT_COPIES = 2 * 4
FINAL_WEIGHT_COPIES = 2  # in `weights/` and in the bundle


class ResourceEstimate(BaseModel):
    """The result in `stages/trial.json`. The aliases are the stored keys."""

    stage_seconds: dict[str, float] = Field(default={}, alias="seconds")
    cache_bytes: float = Field(default=0, alias="cache")
    weights_bytes: float = Field(default=0, alias="weights")


class SlideCost(NamedTuple):
    """The mean duration of training on one slide, or of embedding it, and its mean image count."""

    seconds: float
    image_count: float


def estimate_resources(
    recipe: SlideRecipe, slides: Sequence[LabelledSlide], tile_cache: TileCache, masks: MaskCache
) -> None:
    """Run the trial, and log the estimated disk space and duration.

    Raises:
        KitError: A network cannot be trained, or a disk has too little free space.
    """
    run = tile_cache.run
    process_group = run.process_group

    def run_trial() -> dict[str, Any]:
        return _run_trial(recipe, slides, tile_cache, masks).model_dump(by_alias=True)

    inputs = [recipe, len(slides), process_group.device.type, process_group.size]
    result = run.run_cached_stage("trial", inputs, run_trial, main_process_only=True)
    estimate = ResourceEstimate.model_validate(result)
    process_group.run_on_main_process(lambda: _check_disk_space(estimate, slides, tile_cache))
    durations = {name: seconds for name, seconds in estimate.stage_seconds.items() if seconds}
    logger.info(
        "  time: about %s on %d × %s (%s)",
        format_duration(sum(durations.values())),
        process_group.size,
        process_group.device.type,
        ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in durations.items()),
    )


def _check_disk_space(
    estimate: ResourceEstimate, slides: Sequence[LabelledSlide], tile_cache: TileCache
) -> None:
    run = tile_cache.run
    logger.info(
        "  disk: about %s of cache, and %s of weights",
        _format_size(estimate.cache_bytes),
        _format_size(estimate.weights_bytes),
    )
    uncached_count = sum(bool(tile_cache.find_missing_tilings(slide)) for slide in slides)
    run.cache_directory.mkdir(parents=True, exist_ok=True)
    requirements = [
        (run.cache_directory, estimate.cache_bytes * uncached_count / len(slides)),
        (run.output_directory, estimate.weights_bytes),
    ]
    for directory, _ in requirements:
        device_id = directory.stat().st_dev
        required_bytes = sum(size for path, size in requirements if path.stat().st_dev == device_id)
        free_bytes = shutil.disk_usage(directory).free
        if required_bytes > free_bytes:
            raise KitError(
                f"{directory}: the run needs {_format_size(required_bytes)} on this disk, which "
                f"has {_format_size(free_bytes)} free; free some space, or move the cache with "
                "--cache"
            )


def _run_trial(
    recipe: SlideRecipe, slides: Sequence[LabelledSlide], tile_cache: TileCache, masks: MaskCache
) -> ResourceEstimate:
    run = tile_cache.run
    estimate = ResourceEstimate()
    sample = _cache_sample(recipe, slides, tile_cache, masks, estimate)
    if not sample:  # The stage `tiles` reports the failures.
        return estimate
    weight_sizes: list[int] = []
    seen_encoders: set[str] = set()
    for name, model in recipe.models.items():
        run.time_budget.raise_if_expired()
        network = create_network(model.network, model.pretrained, recipe.seed)
        source = TileSource(tile_cache, model)
        dataset = create_dataset(sample, source, model, masks)
        cost = _measure_slide_cost(name, network, model, dataset, run)
        network_bytes = FLOAT32_BYTES * sum(tensor.numel() for tensor in network.parameters())
        folds = recipe.get_folds(model)
        held_out_fraction = 1 / recipe.folds.count
        scoring_passes = source.grid_count * len(folds) * held_out_fraction
        if recipe.can_score_from_features(model):
            scoring_passes = 0
        if model.frozen:  # Training the heads takes negligible time beside the backbone.
            encoders = {get_encoder_name(recipe, model, fold) for fold in folds}
            copy_count = count_feature_copies(model, source.grid_count) * len(
                encoders - seen_encoders
            )
            seen_encoders |= encoders
            passes_per_slide = copy_count + scoring_passes
            copy_bytes = cost.image_count * network.readout.feature_count * FLOAT32_BYTES
            estimate.cache_bytes += len(slides) * copy_count * copy_bytes
            if copy_count:
                weight_sizes.append(network_bytes)
        else:
            epoch_passes = 1 - held_out_fraction + held_out_fraction * FORWARD_FRACTION
            passes_per_slide = len(folds) * model.fit.epochs * epoch_passes
            passes_per_slide += scoring_passes * len(model.views) * FORWARD_FRACTION
            weight_sizes += [network_bytes] * len(folds) * max(1, model.fit.keep_best)
        total_seconds = len(slides) * passes_per_slide * cost.seconds
        estimate.stage_seconds[name] = total_seconds / run.process_group.size
    estimate.weights_bytes = FINAL_WEIGHT_COPIES * sum(weight_sizes)
    estimate.weights_bytes += CHECKPOINT_WEIGHT_COPIES * max(weight_sizes)
    return estimate


def _cache_sample(
    recipe: SlideRecipe,
    slides: Sequence[LabelledSlide],
    tile_cache: TileCache,
    masks: MaskCache,
    estimate: ResourceEstimate,
) -> list[LabelledSlide]:
    """Cache a few slides' tiles, add the tile cache to `estimate`, and return the usable slides."""
    permutation = np.random.default_rng(recipe.seed).permutation(len(slides))
    sample = [slides[index] for index in permutation]
    sample.sort(key=lambda slide: slide.image_id not in masks.paths)  # Slides with masks go first.
    sample = sample[:SAMPLE_SLIDE_COUNT]

    uncached_count = sum(bool(tile_cache.find_missing_tilings(slide)) for slide in sample)
    start_time = time.monotonic()
    failures = tile_cache.fill_missing(sample)
    if uncached_count:
        seconds_per_slide = (time.monotonic() - start_time) / uncached_count
        estimate.stage_seconds["tiles"] = seconds_per_slide * len(slides)
    sample = [slide for slide in sample if slide.image_id not in failures]
    for slide in sample:
        estimate.cache_bytes += tile_cache.get_size_bytes(slide) * len(slides) / len(sample)
    return sample


def _measure_slide_cost(
    name: str, network: Network, model: ModelSpec, dataset: SlideDataset, run: Run
) -> SlideCost:
    """Return the slower of loading and computing, since they overlap."""
    process_group = run.process_group
    rng = np.random.default_rng(0)
    start_time = time.monotonic()
    examples = [dataset.get_example(index, rng) for index in range(len(dataset))]
    loading_seconds = (time.monotonic() - start_time) / len(examples) / process_group.thread_count
    image_count = float(np.mean([len(example.items) for example in examples]))
    try:
        if model.frozen:
            embed_images = create_embedder(network, model, process_group.device)
            images = examples[0].items
            seconds = _time_second_call(lambda: embed_images(images)) * image_count / len(images)
        else:
            seconds = _time_training(name, network, model, examples, process_group, image_count)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise KitError(
            f"models.{name}: the backbone cannot take its tiles: {summarise_error(error)}; a "
            "transformer may need network.backbone.options.img_size"
        ) from error
    return SlideCost(max(loading_seconds, seconds), image_count)


def _time_training(
    name: str,
    network: Network,
    model: ModelSpec,
    examples: list[Example],
    process_group: ProcessGroup,
    image_count: float,
) -> float:
    """Return the seconds that training on one slide of `image_count` images takes."""
    trainer = Trainer(network, model.fit, ProcessGroup(process_group.device), TimeBudget())
    slide_count = min(
        trainer.micro_batch_size, math.ceil(model.fit.batch_size / process_group.size)
    )

    def time_step(batch: list[Example]) -> float:
        return _time_second_call(lambda: trainer.train_step(batch, 0.0, name))

    if model.is_detector:  # It ranks every tile, and trains on the top ones.
        ranking_seconds = _time_second_call(lambda: trainer.select_top_instances(examples[0]))
        step_seconds = time_step([trainer.select_top_instances(examples[0])] * slide_count)
        return ranking_seconds * image_count / len(examples[0].items) + step_seconds / slide_count

    batch = [examples[index % len(examples)] for index in range(slide_count)]
    if model.most_tiles and not model.trains_on_masks and process_group.device.type == "cuda":
        largest_batch = [pad_example(example, model.most_tiles) for example in batch]
        trainer.train_step(largest_batch, 0.0, name)
    return time_step(batch) * image_count / sum(len(example.items) for example in batch)


def pad_example(example: Example, tile_count: int) -> Example:
    """Return an example whose tiles repeat up to `tile_count`, to test the peak memory."""
    shape = (tile_count, *example.items.shape[1:])
    second_view = None if example.second_view is None else np.resize(example.second_view, shape)
    return example._replace(items=np.resize(example.items, shape), second_view=second_view)


def _time_second_call(function: Callable[[], object]) -> float:
    """Return the seconds of one call, after a warm-up call."""
    function()
    start_time = time.monotonic()
    function()
    return time.monotonic() - start_time


def _format_size(byte_count: float) -> str:
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.0f} MB"
