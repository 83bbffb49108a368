"""The tile features of a frozen backbone, computed once and shared by all folds and epochs."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from panda_kit.bundle import Step
from panda_kit.inference.runtimes.torch_runtime import BackboneReplica
from panda_kit.models.network import Network
from panda_kit.models.spatial_map import COORDINATE_COUNT
from panda_kit.tiling.tiles import append_grid_coordinates
from train.engine.backbones import create_network
from train.engine.fingerprints import compute_digest
from train.engine.run_directory import Run, WeightsInfo
from train.slides.caches.base import SlideArrayCache, SlideArrays
from train.slides.caches.tiles import TileCache
from train.slides.cohort import LabelledSlide
from train.slides.datasets import OptionalRng, TileSource, sample_tile_indices
from train.specs import AugmentationSpec, ModelSpec


class FeatureCache:
    """Several copies of each slide's features: one of its plain tiles, and augmented ones.

    A stored array has one row per tile, which ends in the tile's grid coordinates.

    Attributes:
        feature_count: The width of the arrays that `load_items` returns.
    """

    def __init__(self, tile_cache: TileCache, model: ModelSpec, encoder: Step, seed: int) -> None:
        self.tile_cache = tile_cache
        self.model = model
        self.encoder = encoder
        self.seed = seed
        self.run = tile_cache.run
        self.tile_source = TileSource(tile_cache, model.model_copy(update={"most_tiles": None}))
        self.feature_count = encoder.network.pooling.get_output_width(encoder.features)
        if model.network.map:
            self.feature_count += COORDINATE_COUNT
        self.copy_count = count_feature_copies(model, self.tile_source.grid_count)
        tiles_name = tile_cache.caches[model.training_tiling_name].directory.name
        encoding = [tiles_name, encoder.network, encoder.sha256, model.views]
        digest = compute_digest(encoding, _get_tile_augmentation(model), self.copy_count, seed)
        self._arrays = SlideArrayCache(self.run.cache_directory / f"features-{digest}")

    def load_items(self, slide: LabelledSlide, rng: OptionalRng) -> np.ndarray:
        """Return (tiles, features): of a random copy, or of the plain tiles if `rng` is None."""
        copy_index = int(rng.integers(self.copy_count)) if rng else 0
        features = self._arrays.read_array(slide, copy_index)[:, : self.feature_count]
        return features[sample_tile_indices(len(features), self.model.most_tiles, rng)]

    def read_plain_features(self, slide: LabelledSlide) -> np.ndarray:
        """Return the features of all of a slide's unaugmented tiles."""
        return self._arrays.read_array(slide, 0)[:, : self.feature_count]

    def fill_missing(self, slides: Sequence[LabelledSlide]) -> None:
        """Compute the features of the slides that have none yet."""
        missing_slides = self._arrays.find_missing(slides, self.run.process_group)
        self.tile_cache.restore_slides(missing_slides)
        self._arrays.fill_missing(missing_slides, self.run.process_group, self._compute_features)

    def _compute_features(self, slides: Sequence[LabelledSlide]) -> Iterator[SlideArrays]:
        process_group = self.run.process_group
        network = self.run.load_network(self.encoder.name, self.encoder.network)
        embed_images = create_embedder(network, self.model, process_group.device)
        pairs = self.run.map_slides(
            "features", self._load_copies, slides, process_group.thread_count
        )
        for slide, copies in pairs:
            arrays = [
                append_grid_coordinates(embed_images(images), boxes) for images, boxes in copies
            ]
            yield slide, arrays

    def _load_copies(self, slide: LabelledSlide) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the images and the boxes of each copy."""
        slide_rng = np.random.default_rng([self.seed, int(slide.key, 16)])
        copies = []
        for copy_index in range(self.copy_count):
            rng = slide_rng if copy_index > 0 else None
            tiles = self.tile_source.load_tiles(slide, rng)
            images = self.tile_source.create_images(tiles, rng)
            copies.append((images, tiles.boxes[: len(images)]))
        return copies


def save_frozen_encoder(step: Step, model: ModelSpec, seed: int, run: Run) -> Step:
    """Save a pretrained backbone as the weights of `step`, and return the completed step."""

    def save_weights() -> WeightsInfo:
        return run.save_network(step.name, create_network(step.network, model.pretrained, seed))

    inputs = [step.network, model.pretrained, seed]
    paths = [run.get_weights_path(step.name)]
    weights_info = run.run_cached_stage(
        step.name, inputs, save_weights, paths, main_process_only=True
    )
    return step.model_copy(update=weights_info)


def count_feature_copies(model: ModelSpec, grid_count: int) -> int:
    """Return `model.copies`, or 1 if all copies would be identical."""
    is_augmented = _get_tile_augmentation(model) != AugmentationSpec()
    return model.copies if is_augmented or grid_count > 1 else 1


def create_embedder(
    network: Network, model: ModelSpec, device: torch.device
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from uint8 (images, side, side, 3) to float32 (images, features).

    As in grading, the features are averaged over the model's TTA views.
    """

    @functools.cache
    def get_replica(side_length: int) -> BackboneReplica:
        assert network.encoder
        return BackboneReplica(
            network.encoder.eval(),
            network.readout.pooling,
            device,
            use_fp16=device.type == "cuda",
            pixels_per_image=side_length**2,
        )

    def embed_images(images: np.ndarray) -> np.ndarray:
        image_views = [(image, view) for view in model.views for image in images]
        features = get_replica(images.shape[1]).embed_images(image_views, 0)[:, 0]
        features_by_view = features.unflatten(0, (len(model.views), len(images))).numpy()
        return np.average(features_by_view, 0, list(model.views.values())).astype(np.float32)

    return embed_images


def _get_tile_augmentation(model: ModelSpec) -> AugmentationSpec:
    """Return the augmentation that precedes the backbone. Mixup is applied to the features."""
    return model.augment.model_copy(update={"mixup": 0.0})
