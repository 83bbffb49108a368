"""Grades of single cores from the tile features that the whole slide's passes computed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from panda_kit.inference.aggregation import SlidePrediction, aggregate_logits
from panda_kit.inference.ensemble import SlideInference
from panda_kit.inference.pass_plan import Pass
from panda_kit.tiling import Tiles
from panda_kit.tissue.cores import CoreMap

# For each tiling and each of its grids, one value for each tile.
ByTile = dict[str, list[np.ndarray]]


def predict_cores(
    inference: SlideInference, passes: Sequence[Pass]
) -> list[SlidePrediction | None]:
    """Run the readouts again on each core's tiles. `is_tile_model` must hold.

    Args:
        inference: The whole slide's inference. Passes that it has not cached run first.
        passes: The passes that gave the slide's grade.

    Returns:
        A prediction for each core, or None for a core that is too small to hold a tile.
    """
    inference.compute_logits(passes)
    core_map = inference.slide.cores
    core_indices = {
        name: [_assign_tiles(core_map, tiles) for tiles in grids]
        for name, grids in inference.slide.tiles.items()
    }
    predictions = []
    for core in core_map.cores:
        tile_indices = {
            name: [np.flatnonzero(indices == core.index) for indices in grids]
            for name, grids in core_indices.items()
        }
        predictions.append(_predict_subset(inference, passes, tile_indices))
    return predictions


def _assign_tiles(core_map: CoreMap, tiles: Tiles) -> np.ndarray:
    """Return the index of the core nearest to each tile's centre, or -1."""
    centres = tiles.boxes[:, :2] + tiles.boxes[:, 2:] / 2
    core_indices, _ = core_map.locate_points(centres[:, 0], centres[:, 1])
    return np.where(tiles.is_real, core_indices, -1)


def _predict_subset(
    inference: SlideInference, passes: Sequence[Pass], tile_indices: ByTile
) -> SlidePrediction | None:
    empty_grids = {
        grid
        for grids in tile_indices.values()
        for grid, indices in enumerate(grids)
        if not len(indices)
    }
    passes = [pass_key for pass_key in passes if pass_key.grid not in empty_grids]
    if not passes:
        return None

    tiles = {
        name: [
            grid_tiles.select_indices(indices, len(indices))
            for grid_tiles, indices in zip(grids, tile_indices[name], strict=True)
        ]
        for name, grids in inference.slide.tiles.items()
    }
    subset_inference = SlideInference(inference.ensemble, replace(inference.slide, tiles=tiles))
    for pass_key, features in inference.features.items():
        if tiling := inference.manifest.get_step(pass_key.step).tiling:
            subset_inference.features[pass_key] = features[tile_indices[tiling][pass_key.grid]]
    return aggregate_logits(inference.manifest, subset_inference.compute_logits(passes))
