"""Slides as training examples: their tiles, or a frozen backbone's features."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from panda_kit.models.tta import resize_tiles
from panda_kit.tiling import Tiles, arrange_tiles
from train.engine.augmentation import Augmenter, blend_items
from train.engine.batches import Example, Target
from train.engine.targets import create_slide_target, select_loss_weights
from train.slides.caches.masks import MaskCache
from train.slides.caches.tiles import TileCache
from train.slides.cohort import LabelledSlide
from train.specs import ModelSpec

OptionalRng = np.random.Generator | None  # None disables augmentation and random sampling.
TileScorer = Callable[[LabelledSlide, int], np.ndarray]  # The (tiles,) scores of a slide's grid.


class ItemSource(Protocol):
    """Supplies the input of a network."""

    def load_items(self, slide: LabelledSlide, rng: OptionalRng) -> np.ndarray:
        """Return uint8 (images, height, width, 3), or float32 (tiles, features)."""


class TileSource:
    """Loads the images that a model's backbone sees. In training, it draws a random grid.

    Args:
        tile_cache: Holds the model's training tiling.
        model: The model's spec.
        score_tiles: Ranks the tiles for `model.select`. Without it, the first tiles are kept.
    """

    def __init__(
        self, tile_cache: TileCache, model: ModelSpec, score_tiles: TileScorer | None = None
    ) -> None:
        self.tile_cache = tile_cache
        self.model = model
        self.score_tiles = score_tiles
        self.grid_count = tile_cache.tilings[model.training_tiling_name].grid_count
        self.augmenter = Augmenter(model.augment, model.network.input.layout)

    def load_items(self, slide: LabelledSlide, rng: OptionalRng) -> np.ndarray:
        """Return a slide's uint8 (images, height, width, 3) input."""
        return self.create_images(self.load_tiles(slide, rng), rng)

    def load_tiles(self, slide: LabelledSlide, rng: OptionalRng) -> Tiles:
        """Return the selected and subsampled tiles of one grid. No other tile is decoded."""
        grid_index = int(rng.integers(self.grid_count)) if rng else 0
        tiling_name = self.model.training_tiling_name
        encoded = self.tile_cache.read_encoded_tiles(slide, tiling_name, grid_index)
        selection = self.model.select
        if not selection:
            indices = sample_tile_indices(len(encoded), self.model.most_tiles, rng)
            return encoded.decode_tiles(indices)

        scores = self.score_tiles(slide, grid_index) if self.score_tiles else np.zeros(len(encoded))
        is_padding = encoded.boxes[:, 2] == 0
        top_indices = np.lexsort((-scores, is_padding))[: selection.keep]
        tiles = encoded.decode_tiles(top_indices).select_top_k(scores[top_indices], selection.keep)
        if selection.closer:
            tiles = tiles.extract_zoom_windows(selection.closer.count, selection.closer.size)
        indices = sample_tile_indices(len(tiles), self.model.most_tiles, rng)
        return Tiles(tiles.pixels[indices], tiles.boxes[indices])

    def create_images(self, tiles: Tiles, rng: OptionalRng) -> np.ndarray:
        """Resize, augment and arrange tiles as the network's input."""
        input_spec = self.model.network.input
        pixels = resize_tiles(tiles.pixels, input_spec.tile_size)
        if rng:
            return self.augmenter(list(pixels), rng)
        return arrange_tiles(pixels, input_spec.layout)


class SlideDataset:
    """One example per slide, with mixup and a second view if the model asks for them.

    Args:
        slides: The slides.
        source: Supplies their items.
        model: The model's spec.
        soft_grades: Pseudo-labels that replace the grades of the label table, by id.
    """

    def __init__(
        self,
        slides: Sequence[LabelledSlide],
        source: ItemSource,
        model: ModelSpec,
        soft_grades: Mapping[str, float] | None = None,
    ) -> None:
        self.slides = slides
        self.source = source
        self.model = model
        self.soft_grades = soft_grades or {}

    def __len__(self) -> int:
        return len(self.slides)

    def sample_epoch_indices(self, rng: np.random.Generator) -> np.ndarray:
        """Return a random permutation of the slides."""
        return rng.permutation(len(self))

    def get_example(self, index: int, rng: OptionalRng) -> Example:
        """Return a slide's example, augmented unless `rng` is None."""
        example = self._load_example(self.slides[index], rng)
        augmentation = self.model.augment
        if not rng or rng.random() >= augmentation.mixup:
            return example
        other = self._load_example(self.slides[int(rng.integers(len(self)))], rng)
        fraction = rng.beta(augmentation.mixup_alpha, augmentation.mixup_alpha)
        second_view = None
        if example.second_view is not None and other.second_view is not None:
            second_view = blend_items(example.second_view, other.second_view, fraction)
        items = blend_items(example.items, other.items, fraction)
        target = example.target.blend_with(other.target, fraction)
        return Example(example.name, items, target, second_view)

    def _load_example(self, slide: LabelledSlide, rng: OptionalRng) -> Example:
        second_view = None
        if rng and self.model.fit.consistency:
            second_view = self.source.load_items(slide, rng)
        items = self.source.load_items(slide, rng)
        return Example(slide.image_id, items, self._create_target(slide), second_view)

    def _create_target(self, slide: LabelledSlide) -> Target:
        grade = self.soft_grades.get(slide.image_id, slide.label.isup_grade)
        return create_slide_target(slide.label, grade, self.model.network.head.kind, self.model.fit)


class DetectorDataset(SlideDataset):
    """Unaugmented candidate tiles, of which the trainer selects and augments the top ones."""

    source: TileSource

    def _load_example(self, slide: LabelledSlide, rng: OptionalRng) -> Example:
        def augment_selected(tiles: np.ndarray) -> np.ndarray:
            return self.source.augmenter(list(tiles), rng) if rng else tiles

        candidates = self.source.create_images(self.source.load_tiles(slide, rng), None)
        target = self._create_target(slide)
        return Example(slide.image_id, candidates, target, augment_selected=augment_selected)


class MaskDataset(SlideDataset):
    """The slides that have a mask, with one target per tile."""

    source: TileSource

    def __init__(
        self, slides: Sequence[LabelledSlide], source: TileSource, masks: MaskCache
    ) -> None:
        masked_slides = [slide for slide in slides if slide.image_id in masks.paths]
        super().__init__(masked_slides, source, source.model)
        self.masks = masks

    def _load_example(self, slide: LabelledSlide, rng: OptionalRng) -> Example:
        tiles = self.source.load_tiles(slide, rng)
        second_view = None
        if rng and self.model.fit.consistency:
            second_view = self.source.create_images(tiles, rng)
        target = Target(
            self.masks.compute_tile_targets(slide, tiles.boxes),
            loss_weights=select_loss_weights(self.model.fit, slide.label.centre),
        )
        return Example(slide.image_id, self.source.create_images(tiles, rng), target, second_view)


def create_dataset(
    slides: Sequence[LabelledSlide],
    source: ItemSource,
    model: ModelSpec,
    masks: MaskCache,
    soft_grades: Mapping[str, float] | None = None,
) -> SlideDataset:
    """Return the kind of dataset that `model` trains on."""
    if model.trains_on_masks:
        assert isinstance(source, TileSource)  # Such a model cannot be frozen.
        return MaskDataset(slides, source, masks)
    if model.is_detector:
        return DetectorDataset(slides, source, model)
    return SlideDataset(slides, source, model, soft_grades)


def sample_tile_indices(tile_count: int, max_count: int | None, rng: OptionalRng) -> np.ndarray:
    """Return at most `max_count` sorted tile indices: random ones, or the first without `rng`."""
    if max_count is None or tile_count <= max_count:
        return np.arange(tile_count)
    if rng:
        return np.sort(rng.choice(tile_count, max_count, replace=False))
    return np.arange(max_count)
