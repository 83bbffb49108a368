"""Describes a recipe's stages and networks for `--plan`, without data or downloads."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from train.engine.backbones import UNRESOLVED_ARCHITECTURE, create_network
from train.kinds import create_pipeline
from train.specs import BaseRecipe, LearnerSpec


class ParameterCounts(NamedTuple):
    """A network's parameters outside and inside its poolings. Some papers omit the latter."""

    without_pooling: int
    pooling: int


def describe_plan(recipe: BaseRecipe) -> str:
    """Return the text that `--plan` prints."""
    pipeline = create_pipeline(recipe)
    stages = list(pipeline.list_stages())
    name_width = max(len(stage.name) for stage in stages)
    licence = f" ({recipe.licence})" if recipe.licence else ""
    lines = [f"recipe {recipe.name}{licence}", "", "stages"]
    lines += [f"  {stage.name:{name_width}}  {stage.description}" for stage in stages]
    for name, learner in recipe.learners.items():
        entries = [*_describe_backbone(learner), *pipeline.describe_network(name)]
        lines += ["", f"network {name}"]
        lines += [f"  {key:10}  {text}" for key, text in entries]
    return "\n".join(lines)


def count_parameters(learner: LearnerSpec) -> ParameterCounts:
    """Count a learner's parameters without allocating them."""
    with torch.device("meta"):
        network = create_network(learner.network, pretrained=False, seed=0)
    readout = network.readout
    pooling_parameters = [*readout.pooling.parameters(), *readout.bag_pooling.parameters()]
    pooling_count = sum(parameter.numel() for parameter in pooling_parameters)
    total_count = sum(parameter.numel() for parameter in network.parameters())
    return ParameterCounts(total_count - pooling_count, pooling_count)


def _describe_backbone(learner: LearnerSpec) -> Iterator[tuple[str, str]]:
    assert learner.network.backbone
    name = learner.network.backbone.name
    if name == UNRESOLVED_ARCHITECTURE:
        yield "backbone", str(learner.pretrained or "from a hub, with random weights")
        yield "parameters", "unknown until the hub's config is downloaded"
        return
    yield "backbone", name if learner.pretrained else f"{name}, with random weights"
    counts = count_parameters(learner)
    text = f"{sum(counts):,}"
    if counts.pooling:
        text += f" ({counts.without_pooling:,} without pooling)"
    yield "parameters", text
