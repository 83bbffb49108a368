"""Patches as training examples: sampled by class, cropped to a tile and augmented."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import cv2
import numpy as np

from panda_kit.slides.patches import ALLOWED_CLASSES_BY_LABEL, Patch, extract_tile
from train.engine.augmentation import Augmenter
from train.engine.batches import Example, Target
from train.patches.colour_transfer import (
    ColourStatistics,
    compute_grouped_colour_statistics,
    transfer_colours,
)
from train.patches.spec import TileModelSpec

MAX_LOG_ZOOM = 0.15
BACKGROUND_LEVEL_RANGE = (240, 256)
EDGE_OFFSET_RANGE = (-0.08, 0.4)  # from the centre, in tile sides; keeps at least 40% of the tile
FRAGMENT_SIDE_RANGE = (0.68, 0.9)  # in tile sides
BACKGROUND_PADDING_PROBABILITY = 0.4
JPEG_QUALITY_RANGE = (60, 91)  # PANDA's slides have quality 70


class PatchDataset:
    """The `Dataset` of labelled patches. An example is a bag of one tile.

    Args:
        patches: The patches, at the network's pixel size.
        model: The sampling and augmentation options.
        tile_size: The side length of an example in pixels.
    """

    def __init__(self, patches: Sequence[Patch], model: TileModelSpec, tile_size: int) -> None:
        self.patches = patches
        self.model = model
        self.tile_size = tile_size
        self.augmenter = Augmenter(model.augment)
        self.colours_by_slide = compute_grouped_colour_statistics("group_key", patches)
        slides_by_source = defaultdict(set)
        for patch in patches:
            slides_by_source[patch.source].add(patch.group_key)
        self.source_slides = [sorted(slides) for _, slides in sorted(slides_by_source.items())]

    def __len__(self) -> int:
        return len(self.patches)

    def sample_epoch_indices(self, rng: np.random.Generator) -> np.ndarray:
        """Sample as many indices as there are patches, with replacement."""
        probabilities = compute_sampling_probabilities(self.patches, self.model.class_shares)
        return rng.choice(len(self), len(self), p=probabilities)

    def get_example(self, index: int, rng: np.random.Generator | None) -> Example:
        """Return an augmented tile of a patch or, if `rng` is None, its central tile.

        The target has, for each of the four classes, how far it satisfies the patch's label.
        """
        patch = self.patches[index]
        target = np.array(ALLOWED_CLASSES_BY_LABEL[patch.label], np.float32)
        if rng is None:
            tile = extract_tile(patch.pixels, self.tile_size)
            return Example(patch.file, tile[None], Target(target))
        target[0] = max(target[0], self.model.doubt.get(patch.source, 0))
        return Example(patch.file, self._augment_patch(patch, rng), Target(target))

    def _augment_patch(self, patch: Patch, rng: np.random.Generator) -> np.ndarray:
        """Return a bag of shape (1, tile_size, tile_size, 3).

        `fragment` and `rgb_jpeg` draw no random number at 0, so that stored runs without them
        resume with the same examples.
        """
        model = self.model
        pixels = patch.pixels
        if model.fragment:
            if rng.random() < model.fragment:
                pixels = crop_fragment(pixels, self.tile_size, rng)
            if rng.random() < BACKGROUND_PADDING_PROBABILITY:
                pixels = pad_with_background(pixels, self.tile_size, rng)
        tile = crop_random_tile(pixels, self.tile_size, rng)
        if rng.random() < model.recolour:
            original_colours = self.colours_by_slide[patch.group_key]
            tile = transfer_colours(tile, original_colours, self._sample_colours(rng))
        if rng.random() < model.edge:
            tile = add_background_edge(tile, rng)
        bag = self.augmenter([tile], rng)
        if model.rgb_jpeg and rng.random() < model.rgb_jpeg:
            return compress_rgb_jpeg(bag[0], int(rng.integers(*JPEG_QUALITY_RANGE)))[None]
        return bag

    def _sample_colours(self, rng: np.random.Generator) -> ColourStatistics:
        """Sample a source uniformly, and then one of its slides."""
        slides = self.source_slides[rng.integers(len(self.source_slides))]
        return self.colours_by_slide[slides[rng.integers(len(slides))]]


def compute_sampling_probabilities(
    patches: Sequence[Patch], class_shares: Sequence[float]
) -> np.ndarray:
    """Return the probability with which each patch is sampled.

    Each label gets the mean share of the classes that it allows. Within a label, a slide's weight
    is the square root of its patch count, because its patches are correlated, and a source's
    weight is the square root of its slides' total weight.
    """
    patch_counts = Counter((patch.label, patch.group_key) for patch in patches)
    weights = np.array([patch_counts[patch.label, patch.group_key] ** -0.5 for patch in patches])
    labels = np.array([patch.label for patch in patches])
    sources = np.array([patch.source for patch in patches])
    for label in np.unique(labels):
        has_label = labels == label
        for source in np.unique(sources[has_label]):
            in_stratum = has_label & (sources == source)
            weights[in_stratum] /= np.sqrt(weights[in_stratum].sum())
        label_share = np.average(class_shares, weights=ALLOWED_CLASSES_BY_LABEL[label])
        weights[has_label] *= label_share / weights[has_label].sum()
    return weights / weights.sum()


def crop_random_tile(pixels: np.ndarray, tile_size: int, rng: np.random.Generator) -> np.ndarray:
    """Crop a tile at a random position and zoom. A patch that is too small is mirror-padded."""
    zoom = np.exp(rng.uniform(-MAX_LOG_ZOOM, MAX_LOG_ZOOM))
    return extract_tile(pixels, tile_size, round(tile_size * zoom), position=rng.random(2))


def crop_fragment(pixels: np.ndarray, tile_size: int, rng: np.random.Generator) -> np.ndarray:
    """Crop a random square that is smaller than a tile.

    Without this, padding would identify the sources whose patches are small, and their labels.
    """
    side_length = round(tile_size * rng.uniform(*FRAGMENT_SIDE_RANGE))
    top, left = (rng.integers(max(0, length - side_length) + 1) for length in pixels.shape[:2])
    return pixels[top : top + side_length, left : left + side_length]


def pad_with_background(pixels: np.ndarray, tile_size: int, rng: np.random.Generator) -> np.ndarray:
    """Pad a small patch to `tile_size` at a random position, as grading pads a small image."""
    padding = []
    for length in pixels.shape[:2]:
        missing_length = max(0, tile_size - length)
        leading_length = int(rng.integers(missing_length + 1))
        padding.append((leading_length, missing_length - leading_length))
    background_level = rng.integers(*BACKGROUND_LEVEL_RANGE)
    return np.pad(pixels, [*padding, (0, 0)], constant_values=background_level)


def add_background_edge(tile: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Replace the pixels beyond a random line by background, as at the edge of a core."""
    coordinates = np.linspace(-0.5, 0.5, len(tile))
    angle = rng.uniform(0, 2 * np.pi)
    distances = np.add.outer(coordinates * np.sin(angle), coordinates * np.cos(angle))
    is_background = distances > rng.uniform(*EDGE_OFFSET_RANGE)
    background_level = np.uint8(rng.integers(*BACKGROUND_LEVEL_RANGE))
    return np.where(is_background[..., None], background_level, tile)


def compress_rgb_jpeg(tile: np.ndarray, quality: int) -> np.ndarray:
    """Compress each channel as a greyscale JPEG, with no conversion to YCbCr.

    Tiles from PANDA's slides have these artefacts and downsampled patches do not, so without this
    augmentation they would identify the training slides, and their labels.
    """
    channels = []
    for channel in cv2.split(tile):
        _, encoded = cv2.imencode(".jpg", channel, [cv2.IMWRITE_JPEG_QUALITY, quality])
        channels.append(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE)))
    return np.stack(channels, -1)
