"""The kinds of recipe. Each has a spec and a pipeline, which are imported only when used."""

from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from panda_kit.errors import KitError
from train.specs import BaseRecipe

if TYPE_CHECKING:
    from train.engine.pipeline import TrainingPipeline


class RecipeKind(NamedTuple):
    """The `module:class` names of a `BaseRecipe` subclass and of its `TrainingPipeline`."""

    recipe_type: str
    pipeline_type: str


DEFAULT_KIND = "slides"
RECIPE_KINDS = {
    "slides": RecipeKind("train.specs.slides:SlideRecipe", "train.slides.pipeline:SlidePipeline"),
    "patches": RecipeKind("train.patches.spec:PatchRecipe", "train.patches.pipeline:PatchPipeline"),
    "finetune": RecipeKind(
        "train.specs.finetune:FinetuneRecipe", "train.slides.finetune_pipeline:FinetunePipeline"
    ),
}


def get_recipe_type(kind: object, source: str | Path) -> type[BaseRecipe]:
    """Return the spec class of a `kind`. `source` names the recipe in the error message."""
    if not isinstance(kind, str) or kind not in RECIPE_KINDS:
        raise KitError(f"{source}: kind must be one of {', '.join(RECIPE_KINDS)}, got {kind!r}")
    return resolve_name(RECIPE_KINDS[kind].recipe_type)


def create_pipeline(recipe: Any) -> "TrainingPipeline":
    """Return the pipeline that trains a validated recipe."""
    return resolve_name(RECIPE_KINDS[recipe.kind].pipeline_type)(recipe)
