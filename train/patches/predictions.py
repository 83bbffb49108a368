"""Out-of-fold predictions: each fold network's logits on the patches that it held out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from panda_kit.execution.time_budget import TimeBudget
from panda_kit.models.network import Network
from panda_kit.models.spec import PatternsSpec
from panda_kit.models.tta import View, apply_view
from panda_kit.slides.patches import ALLOWED_CLASSES_BY_LABEL, Patch, extract_tile
from train.patches.colour_transfer import (
    ColourStatistics,
    compute_grouped_colour_statistics,
    transfer_colours,
)

BATCH_SIZE = 32
PROBABILITY_COLUMNS = ("p_benign", "p_pattern3", "p_pattern4", "p_pattern5")
TABLE_HEADER = ("file", "label", "source", "slide", "fold", *PROBABILITY_COLUMNS)


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """The logits of every held-out patch.

    Attributes:
        patches: The patches that some fold held out.
        folds: The fold of each patch.
        logits: Of shape (members, colourings, patches, 4). The first colouring is the original,
            and the others are those of the sources in alphabetical order.
    """

    patches: list[Patch]
    folds: np.ndarray
    logits: np.ndarray

    @property
    def mean_logits(self) -> np.ndarray:
        """The mean over the members, of shape (colourings, patches, 4)."""
        return self.logits.mean(0)

    @property
    def targets(self) -> np.ndarray:
        """Whether each patch's label allows each class, of shape (patches, 4)."""
        return np.array([ALLOWED_CLASSES_BY_LABEL[patch.label] for patch in self.patches])

    @property
    def is_cancer(self) -> np.ndarray:
        """Whether each patch is labelled as cancer."""
        return self.targets[:, 0] == 0

    def iter_table_rows(self) -> Iterator[list[object]]:
        """Yield the rows of `out-of-fold.csv`, whose columns are `TABLE_HEADER`."""
        probabilities = PatternsSpec().compute_probabilities(self.mean_logits[0]).round(4)
        for patch, fold, row in zip(self.patches, self.folds, probabilities.tolist(), strict=True):
            yield [patch.file, patch.label, patch.source, patch.slide, fold, *row]


def predict_patches(
    network: Network,
    patches: Sequence[Patch],
    target_colours: Sequence[ColourStatistics],
    *,
    tile_size: int,
    views: Mapping[View, float],
    time_budget: TimeBudget,
) -> np.ndarray:
    """Classify each patch's central tile, in its own colours and then in each of `target_colours`.

    Returns:
        The weighted mean of the views' logits, of shape (1 + len(target_colours), patches, 4).
    """
    colours_by_slide = compute_grouped_colour_statistics("group_key", patches)
    tiles = [extract_tile(patch.pixels, tile_size) for patch in patches]
    logits = [_predict_tiles(network, tiles, views, time_budget)]
    for colours in target_colours:
        recoloured_tiles = [
            transfer_colours(tile, colours_by_slide[patch.group_key], colours)
            for tile, patch in zip(tiles, patches, strict=True)
        ]
        logits.append(_predict_tiles(network, recoloured_tiles, views, time_budget))
    return np.stack(logits)


@torch.inference_mode()
def _predict_tiles(
    network: Network, tiles: list[np.ndarray], views: Mapping[View, float], time_budget: TimeBudget
) -> np.ndarray:
    device = next(network.parameters()).device
    batch_logits = []
    for start in range(0, len(tiles), BATCH_SIZE):
        time_budget.raise_if_expired()
        view_logits = []
        for view in views:
            images = np.stack(
                [apply_view(tile, view) for tile in tiles[start : start + BATCH_SIZE]]
            )
            single_tile_bags = torch.from_numpy(images)[:, None].to(device)
            view_logits.append(network(single_tile_bags).numpy(force=True))
        batch_logits.append(np.average(view_logits, axis=0, weights=list(views.values())))
    return np.concatenate(batch_logits)
