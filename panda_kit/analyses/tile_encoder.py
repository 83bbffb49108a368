"""Running one backbone of a bundle on single tiles."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from panda_kit.bundle import BackboneStep, Bundle
from panda_kit.bundle.rules import MeanRule
from panda_kit.errors import KitError
from panda_kit.models.tta import resize_tiles
from panda_kit.tiling.spec import TilingSpec, TissueSelectorSpec

if TYPE_CHECKING:
    from panda_kit.inference.predictor import Predictor

TILES_PER_CALL = 256  # bounds the memory of the resized copies


def select_backbone_step(bundle: Bundle, name: str | None) -> BackboneStep:
    """Return the step with this name or, if `name` is None, the first that has a backbone."""
    steps = {step.name: step for step in bundle.manifest.steps if isinstance(step, BackboneStep)}
    if name is not None and name not in steps:
        raise KitError(
            f"--step must be a step with a backbone in {bundle.directory} "
            f"({', '.join(steps)}), got {name!r}"
        )
    return steps[name or next(iter(steps))]


def build_encoder_bundle(bundle: Bundle, step: BackboneStep) -> Bundle:
    """Return a bundle of `step` alone, which reads every tissue tile of one grid separately.

    It is for `encode_tiles` only: the step's head may have been trained on mosaics.
    """
    tiling = bundle.manifest.get_tiling(step)
    selects_all_tissue = isinstance(tiling.select, TissueSelectorSpec)
    tiling = TilingSpec(
        microns_per_pixel=tiling.microns_per_pixel,
        tile_size=tiling.tile_size,
        select=tiling.select if selects_all_tissue else TissueSelectorSpec(),
        finish=tiling.finish,
    )
    network_input = step.network.input.model_copy(update={"layout": "bag"})
    step_changes = {
        "network": step.network.model_copy(update={"input": network_input}),
        "views": {"identity": 1.0},
        "weight": 1.0,
        "inputs": (),
        "keep": None,
        "closer": None,
        "sample": None,
    }
    manifest_changes = {
        "steps": (step.model_copy(update=step_changes),),
        "tilings": {step.tiling: tiling},
        "combine": MeanRule(),
    }
    return replace(bundle, manifest=bundle.manifest.model_copy(update=manifest_changes))


def encode_tiles(predictor: "Predictor", tiles: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Return each tile's pooled backbone features.

    Args:
        predictor: Has loaded a bundle from `build_encoder_bundle`.
        tiles: 8-bit RGB, shape (tile_count, size, size, 3).

    Returns:
        Shape (tile_count, feature_count), float32.
    """
    (step,) = predictor.bundle.manifest.steps
    input_size = predictor.bundle.manifest.get_image_size(step)
    embed_images = predictor.ensemble.encoders[step.name]
    features = []
    for start in range(0, len(tiles), TILES_PER_CALL):
        images = resize_tiles(np.asarray(tiles[start : start + TILES_PER_CALL]), input_size)
        pooled = embed_images([(image, "identity") for image in images], 0)
        features.append(pooled[:, 0].numpy())
    return np.concatenate(features)
