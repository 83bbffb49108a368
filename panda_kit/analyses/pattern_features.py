"""Sampling tiles whose Gleason pattern is known, from labelled patches or single-pattern slides."""

from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from panda_kit.analyses.single_pattern import BENIGN_PATTERN, SinglePatternSlides
from panda_kit.analyses.slide_heatmap import predict_heatmap
from panda_kit.bundle import BackboneStep, Bundle
from panda_kit.inference.predictor import Predictor
from panda_kit.models.spec import PATTERNS
from panda_kit.slides import SlideRef
from panda_kit.slides.patches import extract_tile, read_patches

TilesByPattern = dict[int, list[np.ndarray]]
MAX_TILES_PER_SLIDE = 20


def sample_patch_tiles(
    table_path: Path, bundle: Bundle, step: BackboneStep, max_tile_count: int, seed: int
) -> TilesByPattern:
    """Return up to `max_tile_count` tiles of each pattern, one from each labelled patch."""
    tiling = bundle.manifest.get_tiling(step)
    patches = read_patches(table_path, tiling.microns_per_pixel)
    order = np.random.default_rng(seed).permutation(len(patches))
    tiles = {}
    for pattern in PATTERNS:
        label = "benign" if pattern == BENIGN_PATTERN else f"pattern{pattern}"
        matching = (patches[index] for index in order if patches[index].label == label)
        tiles[pattern] = [
            extract_tile(patch.pixels, tiling.tile_size)
            for patch in islice(matching, max_tile_count)
        ]
    return tiles


def sample_slide_tiles(
    slides: SinglePatternSlides,
    predictor: Predictor,
    step: BackboneStep,
    max_tile_count: int,
    seed: int,
) -> TilesByPattern:
    """Return up to `max_tile_count` tiles of each pattern.

    A slide with cancer contributes only the tiles that the bundle's heatmap predicts as cancer.
    """
    rng = np.random.default_rng(seed)
    tiles = {}
    for pattern in PATTERNS:
        sample_slide = partial(_sample_one_slide, predictor, step, pattern, rng)
        pattern_tiles = chain.from_iterable(slides.map_slides(pattern, sample_slide))
        tiles[pattern] = list(islice(pattern_tiles, max_tile_count))
    return tiles


def _sample_one_slide(
    predictor: Predictor,
    step: BackboneStep,
    pattern: int,
    rng: np.random.Generator,
    slide: SlideRef,
) -> np.ndarray:
    tiled_slide, heatmap = predict_heatmap(predictor, slide)
    tiles = tiled_slide.tiles[step.tiling][0]
    indices = np.flatnonzero(tiles.is_real).tolist()
    if pattern != BENIGN_PATTERN:
        means = {index: heatmap.compute_box_mean(tiles.boxes[index]) for index in indices}
        indices = [
            index
            for index, mean in means.items()
            if mean is not None and heatmap.predict_classes(mean)
        ]
    return tiles.pixels[rng.permutation(indices).astype(int)[:MAX_TILES_PER_SLIDE]]
