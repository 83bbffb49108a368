"""Scales any slide recipe down to train in seconds, keeping every component and dependency."""

from collections.abc import Mapping
from typing import Any

from panda_kit.models.spec import NetworkSpec
from panda_kit.tiling import TilingSpec
from train.kinds import DEFAULT_KIND
from train.recipe import list_shipped_recipes, load_recipe, resolve_recipe_table
from train.specs import ModelSpec
from train.specs.labels import CleaningRule

Overrides = dict[str, Any]  # by dotted key

SLIDE_RECIPES = [
    name
    for name in list_shipped_recipes()
    if resolve_recipe_table(name).get("kind", DEFAULT_KIND) == "slides"
]
LEARNING_RATES = {"adam": 3e-3, "rmsprop": 1e-3, "sgd": 3e-2, "radam": 1.5e-2, "over9000": 1.5e-2}
MAX_LAYER_WIDTH = 64
MIN_RELIABLE_EPOCH_COUNT = 5  # With fewer, the scores are too poor to clean labels with.


def get_minimal_overrides(name: str, epoch_count: int) -> list[str]:
    """Return the recipe's name and the `--set` arguments that scale it down."""
    recipe = load_recipe(name, download=False)
    if recipe.kind == "finetune":
        return [name, "--set=folds.count=2", f"--set=fit.epochs={epoch_count}"]
    overrides: Overrides = {"folds.count": 2}
    for key, tiling in recipe.tilings.items():
        overrides |= add_key_prefix(f"tilings.{key}", _get_tiling_overrides(tiling))
    for key, model in recipe.models.items():
        overrides |= add_key_prefix(f"models.{key}", _get_model_overrides(model, epoch_count))
        overrides |= add_key_prefix(f"models.{key}.network", _get_network_overrides(model))
    for key, stack in recipe.stacks.items():
        if stack.learner.kind != "blend":
            overrides[f"stacks.{key}.learner.count"] = 60
    return [name, *(f"--set={key}={format_toml(value)}" for key, value in overrides.items())]


def add_key_prefix(prefix: str, overrides: Mapping[str, Any]) -> Overrides:
    return {f"{prefix}.{key}": value for key, value in overrides.items()}


def format_toml(value: Any) -> str:
    if isinstance(value, dict):
        entries = [f"{key} = {format_toml(child)}" for key, child in value.items()]
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_toml, value))}]"
    return str(value).lower() if isinstance(value, bool) else repr(value)


def _get_tiling_overrides(tiling: TilingSpec) -> Overrides:
    # Such a tiling also serves a second stage at twice the resolution.
    is_high_resolution = tiling.microns_per_pixel < 1 and tiling.tile_size > 256
    overrides: Overrides = {
        "microns_per_pixel": 1.94 if is_high_resolution else 3.9,
        "tile_size": 64 if is_high_resolution or tiling.select.kind == "fitted" else 32,
    }
    if tiling.select.kind == "tiers":
        overrides["select.tiers"] = [[2, 2], [8, 1]]
    elif tiling.tile_count:
        overrides["select.count"] = 16
    else:
        overrides["select.share"] = 0.5
    return overrides


def _get_model_overrides(model: ModelSpec, epoch_count: int) -> Overrides:
    fit = model.fit
    overrides: Overrides = {
        "pretrained": False,
        "fit.epochs": max(epoch_count, fit.keep_best),
        "fit.batch_size": 6,
        "fit.micro_batch": 6,
        "fit.precision": "fp32",
        "fit.frozen_norm": False,  # A random backbone has no statistics to keep.
        "fit.learning_rate": LEARNING_RATES[fit.optimiser],
        "fit.warmup_epochs": min(fit.warmup_epochs, 1),
        "fit.half_size_epochs": min(fit.half_size_epochs, 1),
        "clean": [_relax_cleaning_rule(rule, epoch_count) for rule in model.clean],
        # Dropout holes that are sized in pixels would cover a small mosaic.
        "augment.mosaic": [
            transform for transform in model.augment.mosaic if "hole_width_range" not in transform
        ],
    }
    if model.folds:
        overrides |= {"folds": [0], "weight": 1.0 if model.weight else 0.0}
    elif isinstance(model.weight, tuple):
        overrides["weight"] = list(model.weight[:2])
    if model.most_tiles:
        overrides["most_tiles"] = 12
    if model.sample:
        overrides["sample"] = 12
    if model.select:
        overrides["select.keep"] = 9
    if model.select and model.select.closer:
        overrides["select.closer.size"] = 32
    return overrides


def _get_network_overrides(model: ModelSpec) -> Overrides:
    network = model.network
    assert network.backbone
    if model.encoder:  # The preset fixes the architecture, but its options can be reduced.
        options = {"img_size": 28, "depth": 1, "embed_dim": 24}
        overrides: Overrides = {"backbone.options": options, "input.tile_size": 28}
    else:
        has_group_norm = "norm_layer" in network.backbone.options
        overrides = {
            "backbone.name": "test_resnet",
            "backbone.options": {"norm_layer": "groupnorm1"} if has_group_norm else {},
            "input.invert": True,
        }
        if network.input.tile_size:
            overrides["input.tile_size"] = 32
    return overrides | _get_readout_overrides(network)


def _get_readout_overrides(network: NetworkSpec) -> Overrides:
    overrides: Overrides = {
        "tile_layers": [_narrow_layer(layer.model_dump()) for layer in network.tile_layers],
        "slide_layers": [_narrow_layer(layer.model_dump()) for layer in network.slide_layers],
    }
    if network.map:
        map_overrides = {
            "size": 16,
            "pointwise": [32, 16],
            "stages": [[1, 16], [1, 32]],
            "shift": 2,
        }
        overrides |= add_key_prefix("map", map_overrides)
    return overrides


def _narrow_layer(layer: dict[str, Any]) -> dict[str, Any]:
    width_keys = layer.keys() & {"width", "hidden"}
    return layer | {key: min(layer[key], MAX_LAYER_WIDTH) for key in width_keys}


def _relax_cleaning_rule(rule: CleaningRule, epoch_count: int) -> dict[str, Any]:
    if rule.kind != "gap":
        return rule.model_dump()
    max_error = 5 if epoch_count < MIN_RELIABLE_EPOCH_COUNT else 2.5
    return rule.model_dump() | {"gap": max_error, "centres": {}}
