"""Every shipped model as shipped: two optimiser steps, an export and a grade, on real biopsies.

The backbones, tile counts, batches and micro-batches are the recipes' own, and the weights are
random. On a GPU, it reports the peak memory of the steps. That takes a few minutes; a CPU takes
hours. `--estimate` takes no step: it traces one forward pass with fake tensors on the CPU, and adds
the tensors saved for backpropagation to the parameters, gradients and optimiser state.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.runs import DATA
from panda_kit.bundle import Step, write_bundle
from panda_kit.inference.aggregation import aggregate_logits
from panda_kit.inference.options import GradingOptions
from panda_kit.inference.predictor import Predictor
from panda_kit.models.network import Network
from panda_kit.slides import find_slides
from panda_kit.tables import Label
from testing.full_size import prepare_model, take_steps
from testing.minimal_recipes import SLIDE_RECIPES
from train.engine.backbones import create_network
from train.engine.batches import Example, collate_examples
from train.engine.distributed import join_process_group
from train.engine.interruptible_budget import InterruptibleBudget
from train.engine.run_directory import Run
from train.recipe import load_recipe
from train.slides.caches.masks import MaskCache, cache_masks
from train.slides.caches.tiles import TileCache
from train.slides.cohort import LabelledSlide
from train.slides.members import create_partial_manifest, list_members, plan_steps
from train.slides.reader_pool import ReaderPool
from train.slides.reader_tasks import extract_tiles
from train.specs import ModelSpec, SlideRecipe

TRAINING_BYTES_PER_PARAMETER = 4 * 4  # fp32 weight, gradient and two optimiser moments


def measure_recipe(
    name: str, slides: Sequence[LabelledSlide], run: Run, arguments: argparse.Namespace
) -> Iterator[str]:
    """Yield a table row for each of a recipe's models."""
    recipe = load_recipe(name, download=False)
    with ReaderPool(1) as reader_pool:
        tile_cache = TileCache(run, reader_pool, recipe.training_tilings, "jpeg")
        tile_cache.restore_slides(slides)
    masks = MaskCache()
    if any(model.trains_on_masks for model in recipe.models.values()):
        masks = cache_masks(recipe.data.masks, arguments.data, slides, run)
    device = run.process_group.device
    trained_networks: dict[str, Network] = {}
    for model_name, model in recipe.models.items():
        if arguments.estimate and model.frozen:
            continue
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        network, examples = prepare_model(recipe, model_name, slides, tile_cache, masks)
        row = f"| `{name}` | {model_name} | {model.fit.micro_batch or model.fit.batch_size} |"
        if arguments.estimate:
            yield f"{row} {estimate_training_bytes(model, examples) / 1e9:.1f} | |"
            continue
        take_steps(recipe, model_name, network, examples, model.fit.batch_size, run.process_group)
        peak = f"{torch.cuda.max_memory_allocated() / 1e9:.1f}" if device.type == "cuda" else ""
        network.zero_grad()
        trained_networks[model_name] = network.cpu()
        score = ""
        if model.predicts_grade:  # The others run as inputs of later models.
            score = f"{export_and_grade(recipe, model_name, trained_networks, slides[0], run):.2f}"
        yield f"{row} {peak} | {score} |"


def export_and_grade(
    recipe: SlideRecipe,
    model_name: str,
    trained_networks: dict[str, Network],
    slide: LabelledSlide,
    run: Run,
) -> float:
    """Write a bundle of a model's first member and its inputs, and return a slide's score."""

    def get_network(step: Step) -> Network:
        if step.name.endswith("-encoder"):
            return create_network(step.network, pretrained=False, seed=0)
        return trained_networks[step.name.split("-fold")[0]]

    member_name = list_members(recipe, model_name)[0].name
    manifest = create_partial_manifest(recipe.tilings, [member_name], plan_steps(recipe))
    networks = {step.name: get_network(step) for step in manifest.steps}
    with tempfile.TemporaryDirectory() as directory:
        bundle = write_bundle(Path(directory), manifest, networks)
        options = GradingOptions(device=run.process_group.device.type, runtime="torch")
        predictor = Predictor(bundle, options)
    tiled_slide = extract_tiles(slide.reference, manifest.tilings)
    logits = predictor.predict(slide.reference.path, tiled_slide).logits
    return aggregate_logits(bundle.manifest, logits).score


def estimate_training_bytes(model: ModelSpec, examples: list[Example]) -> int:
    """Estimate the GPU memory of one micro-batch in mixed precision."""
    if model.is_detector:  # It trains on one tile per logit.
        tile_count = len(examples[0].target.values)
        examples = [example._replace(items=example.items[:tile_count]) for example in examples]
    micro_batch = list(islice(cycle(examples), model.fit.micro_batch or model.fit.batch_size))
    batch = collate_examples(micro_batch, torch.device("cpu"))
    saved_bytes = {}

    def record_tensor(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        saved_bytes[storage] = storage.nbytes()
        return tensor

    with torch.device("meta"):
        network = Network(model.network)
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        torch.autocast("cpu", torch.float16),
        torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor),
    ):
        for module in network.modules():
            for name, tensor in module.named_parameters(recurse=False):
                module.register_parameter(name, torch.nn.Parameter(torch.empty(tensor.shape)))
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype))
        network.forward_bags(torch.empty(batch.items.shape, dtype=torch.uint8), batch.bag_sizes)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    return sum(saved_bytes.values()) + TRAINING_BYTES_PER_PARAMETER * parameter_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=SLIDE_RECIPES, help="default: all")
    parser.add_argument("--estimate", action="store_true", help="only estimate the GPU memory")
    parser.add_argument("--data", type=Path, default=DATA / "panda", help="slides and masks")
    parser.add_argument("--mpp", type=float, help="pixel size of slides that state none")
    arguments = parser.parse_args()
    references = find_slides(arguments.data / "train_images", microns_per_pixel=arguments.mpp)
    slides = [
        LabelledSlide(Label(reference.image_id, index % 3 + 3), reference, key=f"{index:x}")
        for index, reference in enumerate(references)
    ]
    print("| recipe | model | micro-batch | GPU memory, GB | score |\n" + "| --- " * 5 + "|")
    device_name = "cpu" if arguments.estimate else "auto"
    with tempfile.TemporaryDirectory() as directory, join_process_group(device_name) as group:
        run = Run(Path(directory), Path(directory), group, InterruptibleBudget())
        for name in arguments.recipes:
            for row in measure_recipe(name, slides, run, arguments):
                print(row, flush=True)


if __name__ == "__main__":
    main()
