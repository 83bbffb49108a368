"""Expands a recipe's models and stacks into ensemble members, and those into bundle steps."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from panda_kit.bundle import BackboneStep, Manifest, ReadoutStep, Step, StepInput
from panda_kit.bundle.steps import build_step
from panda_kit.errors import KitError
from panda_kit.models.spec import NetworkSpec, RegressionSpec, TreesSpec
from panda_kit.specs import parse_spec
from panda_kit.tiling import TilingSpec
from train.engine.fingerprints import compute_digest
from train.engine.fit_stage import get_kept_epoch_names
from train.specs import ModelSpec, SlideRecipe, StackSpec
from train.specs.slides import BlendSpec, Fold

# The fields of `NetworkSpec` that follow the backbone and its pooling.
READOUT_FIELDS = ("map", "tile_layers", "bag_pooling", "slide_layers", "head", "clustered")


@dataclass(frozen=True)
class Member:
    """One model or stack, trained on all folds except `fold`."""

    group_name: str
    fold: Fold
    weight: float
    seed: int

    @property
    def name(self) -> str:
        """The name of the member's step, stage and weights file."""
        return get_member_name(self.group_name, self.fold)


def get_member_name(group_name: str, fold: Fold) -> str:
    """Return the name of the member of a model or stack that holds out `fold`."""
    return group_name if fold is None else f"{group_name}-fold{fold}"


def derive_member_seed(recipe_seed: int, group_name: str, fold: Fold) -> int:
    """Return a 32-bit seed that differs between members."""
    return int(compute_digest(recipe_seed, group_name, fold)[:8], 16)


def list_members(recipe: SlideRecipe, group_name: str) -> list[Member]:
    """Return the members of a model or stack."""
    group = recipe.member_groups[group_name]
    folds = recipe.get_folds(group)
    weights = group.weight if isinstance(group.weight, tuple) else [group.weight] * len(folds)
    return [
        Member(group_name, fold, weight, derive_member_seed(recipe.seed, group_name, fold))
        for fold, weight in zip(folds, weights, strict=True)
    ]


def plan_member_steps(recipe: SlideRecipe, member: Member) -> list[Step]:
    """Return one step for each epoch that a member keeps, without `features` and `sha256`."""
    group = recipe.member_groups[member.group_name]
    step_type: type[Step]
    if isinstance(group, StackSpec):
        names = [member.name]
        step_type, fields = ReadoutStep, _get_stack_fields(group, member.fold)
    else:
        names = get_kept_epoch_names(member.name, group.fit)
        if group.frozen:
            step_type, fields = ReadoutStep, _get_frozen_model_fields(recipe, group, member.fold)
        else:
            step_type, fields = BackboneStep, _get_model_fields(group, member.fold)
    fields["weight"] = member.weight / len(names)
    return [parse_spec(step_type, {"name": name, **fields}, member.group_name) for name in names]


def get_encoder_name(recipe: SlideRecipe, model: ModelSpec, fold: Fold) -> str:
    """Return the name of the step whose features a frozen model reads."""
    if model.start_from:
        return get_member_name(model.start_from, fold)
    return plan_encoder_step(recipe, model).name


def plan_encoder_step(recipe: SlideRecipe, model: ModelSpec) -> Step:
    """Return a frozen model's encoder. Equal encoders are shared, under the first model's name."""
    signature = model.encoder_signature
    first_name = next(
        name
        for name, other in _find_pretrained_frozen_models(recipe).items()
        if other.shares_encoder_with(model)
    )
    return BackboneStep(
        name=f"{first_name}-encoder",
        network=signature.network,
        tiling=signature.tiling,
        views=signature.views,
        weight=0,
    )


def plan_steps(recipe: SlideRecipe) -> dict[str, Step]:
    """Return every step of a recipe by name, in order.

    Raises:
        KitError: The steps do not form a valid manifest.
    """
    frozen_models = _find_pretrained_frozen_models(recipe).values()
    steps = [plan_encoder_step(recipe, model) for model in frozen_models]
    for group_name in recipe.member_groups:
        for member in list_members(recipe, group_name):
            steps += plan_member_steps(recipe, member)
    steps_by_name = {step.name: step for step in steps}
    for step in steps:
        if steps_by_name[step.name] != step:
            raise KitError(f"{recipe.name}: two members are named {step.name}; rename a model")
    manifest_fields = {
        "name": "",
        "licence": "",
        "training_data": "",
        "tilings": recipe.tilings,
        "steps": list(steps_by_name.values()),
        "combine": recipe.combine,
    }
    parse_spec(Manifest, manifest_fields, recipe.name)
    return steps_by_name


def collect_dependencies(names: Iterable[str], steps: Mapping[str, Step]) -> list[Step]:
    """Return the named steps and all steps that they read from, in the order of `steps`."""
    required_names = set(names)
    for step in reversed(list(steps.values())):
        if step.name in required_names:
            required_names |= {step_input.step for step_input in step.inputs}
    return [step for step in steps.values() if step.name in required_names]


def select_used_tilings(
    tilings: Mapping[str, TilingSpec], steps: Iterable[Step]
) -> dict[str, TilingSpec]:
    """Return the tilings that `steps` read."""
    return {step.tiling: tilings[step.tiling] for step in steps if step.tiling}


def create_partial_manifest(
    tilings: Mapping[str, TilingSpec], names: Sequence[str], steps: Mapping[str, Step]
) -> Manifest:
    """Return a manifest whose only members are the named steps, each with weight 1."""
    required_steps = [
        step.model_copy(update={"weight": float(step.name in names)})
        for step in collect_dependencies(names, steps)
    ]
    return Manifest(
        name=names[0],
        licence="",
        training_data="",
        tilings=select_used_tilings(tilings, required_steps),
        steps=tuple(map(build_step, required_steps)),
    )


def _get_model_fields(model: ModelSpec, fold: Fold) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "network": model.network,
        "tiling": model.tiling,
        "views": model.views,
        "sample": model.sample,
    }
    if model.select:
        ranking_step = get_member_name(model.select.by, fold)
        fields["inputs"] = [StepInput(step=ranking_step, output="tile_scores")]
        fields["keep"] = model.select.keep
        fields["closer"] = model.select.closer
    return fields


def _get_frozen_model_fields(recipe: SlideRecipe, model: ModelSpec, fold: Fold) -> dict[str, Any]:
    network = NetworkSpec(**{name: getattr(model.network, name) for name in READOUT_FIELDS})
    step_input = StepInput(
        step=get_encoder_name(recipe, model, fold),
        output="tile_map" if network.map else "tile_features",
    )
    return {"network": network, "inputs": [step_input]}


def _get_stack_fields(stack: StackSpec, fold: Fold) -> dict[str, Any]:
    learner = stack.learner
    if isinstance(learner, BlendSpec):
        network = NetworkSpec(head=RegressionSpec())
        output = "score"
    else:
        network = NetworkSpec(head=TreesSpec(count=learner.count, depth=learner.depth))
        output = "slide_features"
    inputs = [{"step": get_member_name(name, fold), "output": output} for name in stack.inputs]
    return {"network": network, "inputs": inputs}


def _find_pretrained_frozen_models(recipe: SlideRecipe) -> dict[str, ModelSpec]:
    return {
        name: model
        for name, model in recipe.models.items()
        if model.frozen and not model.start_from
    }
