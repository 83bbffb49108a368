"""Random augmentation of tiles and mosaics. All randomness comes from the caller's generator."""

import inspect
import random
import threading
from collections.abc import Callable, Sequence
from typing import Any

import albumentations
import cv2
import numpy as np

from panda_kit.errors import KitError, summarise_error
from panda_kit.tiling import Layout, arrange_tiles
from train.specs import AugmentationSpec, TransformTable

# The RGB absorbance of haematoxylin and eosin (Ruifrok and Johnston 2001). The residual vector is
# orthogonal to both, and completes the basis.
_STAIN_VECTORS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])
_RESIDUAL_VECTOR = np.cross(*_STAIN_VECTORS) / np.linalg.norm(np.cross(*_STAIN_VECTORS))
_STAIN_BASIS = np.vstack([_STAIN_VECTORS, _RESIDUAL_VECTOR]).T
_SEED_LIMIT = 2**63


class Augmenter:
    """Applies an `AugmentationSpec`. It is thread-safe."""

    def __init__(self, spec: AugmentationSpec, layout: Layout = "bag") -> None:
        self.spec = spec
        self.layout = layout
        # An albumentations pipeline holds its random state, so each thread needs its own.
        self._thread_state = threading.local()

    def __call__(self, tiles: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        """Augment one slide's RGB tiles, and return its (images, height, width, 3) input."""
        tile_pipeline, mosaic_pipeline = self._get_seeded_pipelines(rng)
        if self.spec.stain:
            transform_stain = create_stain_transform(self.spec.stain, rng)
            tiles = [transform_stain(tile) for tile in tiles]
        if self.spec.tile:
            tiles = self._transform_tiles(tile_pipeline, tiles, rng)
        if rng.random() < self.spec.shuffle:
            tiles = [tiles[index] for index in rng.permutation(len(tiles))]
        images = arrange_tiles(np.stack(tiles), self.layout)
        if self.spec.mosaic:
            return mosaic_pipeline(image=images[0])["image"][None]
        return images

    def _get_seeded_pipelines(self, rng: np.random.Generator) -> list[albumentations.Compose]:
        if not hasattr(self._thread_state, "pipelines"):
            self._thread_state.pipelines = [
                compose_transforms(self.spec.tile),
                compose_transforms(self.spec.mosaic),
            ]
        for pipeline in self._thread_state.pipelines:
            pipeline.set_random_state(rng, random.Random(int(rng.integers(_SEED_LIMIT))))
        return self._thread_state.pipelines

    def _transform_tiles(
        self,
        pipeline: albumentations.Compose,
        tiles: Sequence[np.ndarray],
        rng: np.random.Generator,
    ) -> list[np.ndarray]:
        shared_seed = int(rng.integers(_SEED_LIMIT)) if self.spec.together else None
        transformed_tiles = []
        for tile in tiles:
            if shared_seed is not None:
                pipeline.set_random_seed(shared_seed)
            transformed_tiles.append(pipeline(image=tile)["image"])
        return transformed_tiles


def create_stain_transform(
    strength: float, rng: np.random.Generator
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that randomly changes the hue and intensity of a uint8 RGB tile's stains.

    White pixels stay white.
    """
    perturbed_basis = _STAIN_BASIS + rng.normal(0, strength / 4, (3, 3))
    stain_gains = np.exp(rng.uniform(-strength, strength, 3))
    mixing_matrix = perturbed_basis * stain_gains @ np.linalg.inv(_STAIN_BASIS)
    # The offset column makes the matrix act on absorbed light, 255 - x.
    affine_matrix = np.column_stack([mixing_matrix, 255 * (1 - mixing_matrix.sum(1))])
    # By the Beer-Lambert law, a power of the transmitted light is a multiple of optical density.
    density_gain = np.exp(rng.uniform(-strength, strength))
    lookup_table = np.rint(255 * np.linspace(0, 1, 256) ** density_gain).astype(np.uint8)
    return lambda tile: cv2.LUT(cv2.transform(tile, affine_matrix), lookup_table)


def blend_items(first: np.ndarray, second: np.ndarray, fraction: float) -> np.ndarray:
    """Return `fraction * first + (1 - fraction) * second`, cycling the shorter bag."""
    item_count = max(len(first), len(second))
    blended = np.empty((item_count, *first.shape[1:]), first.dtype)
    for index in range(item_count):
        first_item = first[index % len(first)]
        second_item = second[index % len(second)]
        weighted_sum = cv2.addWeighted(first_item, fraction, second_item, 1 - fraction, 0)
        blended[index] = weighted_sum.reshape(first_item.shape)
    return blended


def compose_transforms(tables: Sequence[TransformTable]) -> albumentations.Compose:
    """Build an albumentations pipeline from a recipe's list of transforms.

    Raises:
        ValueError: A transform or argument is unknown, which albumentations would ignore.
    """
    return albumentations.Compose([_build_transform(table) for table in tables])


def validate_augmentation(spec: AugmentationSpec, source: str) -> None:
    """Raise `KitError` for an invalid transform. `source` names the table in the message."""
    try:
        compose_transforms(spec.tile + spec.mosaic)
    except ValueError as error:
        raise KitError(f"{source}: {error}") from None


def _build_transform(table: Any) -> Any:
    if not isinstance(table, dict) or "name" not in table:
        raise ValueError(f"each transform needs the name of an albumentations class, got {table}")
    arguments = dict(table)
    name = str(arguments.pop("name"))
    transform_class = getattr(albumentations, name, None)
    base_classes = (albumentations.BasicTransform, albumentations.BaseCompose)
    if not (isinstance(transform_class, type) and issubclass(transform_class, base_classes)):
        raise ValueError(f"albumentations has no transform named {name}")
    unknown_names = arguments.keys() - inspect.signature(transform_class).parameters.keys()
    if unknown_names:
        raise ValueError(f"{name} has no argument named {', '.join(sorted(unknown_names))}")
    try:
        if "transforms" in arguments:
            arguments["transforms"] = [_build_transform(child) for child in arguments["transforms"]]
        return transform_class(**arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {summarise_error(error)}") from None
