"""Biopsies assembled from out-of-fold tile logits, since the patches include no graded slide."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from panda_kit.isup import convert_gleason_to_grade
from panda_kit.slides.patches import Patch
from train.patches.predictions import OutOfFoldPredictions

TILES_PER_BIOPSY = 300
MIN_PATCHES_PER_SLIDE = 5  # slides with fewer are pooled by source
CANCER_FRACTIONS = (0.05, 0.1, 0.2, 0.4, 0.8)
SECONDARY_FRACTION_RANGE = (0.15, 0.45)  # of the cancer
# The approximate percentage of each Gleason score among PANDA's cancers.
GLEASON_FREQUENCIES = {
    (3, 3): 35,
    (3, 4): 17,
    (4, 3): 16,
    (4, 4): 16,
    (4, 5): 11,
    (5, 4): 3,
    (5, 5): 2,
}


class SyntheticBiopsies(NamedTuple):
    """Bags of tile logits with known grades.

    Attributes:
        logits: Of shape (members, biopsies, TILES_PER_BIOPSY, 4).
        grades: Each biopsy's ISUP grade.
        cancer_fractions: The fraction of each biopsy's tiles that come from cancer patches.
    """

    logits: np.ndarray
    grades: np.ndarray
    cancer_fractions: np.ndarray


class _TileSampler:
    """Samples patch indices from one slide at a time, so that errors stay correlated."""

    def __init__(self, patches: Sequence[Patch], rng: np.random.Generator) -> None:
        self.rng = rng
        self.pools_by_label = _group_patch_indices(patches)
        self.gleason_scores = [
            score
            for score in GLEASON_FREQUENCIES
            if all(f"pattern{pattern}" in self.pools_by_label for pattern in score)
        ]

    def sample_tiles(self, label: str, biopsy_fraction: float) -> np.ndarray:
        pools = self.pools_by_label[label]
        pool = pools[self.rng.integers(len(pools))]
        return self.rng.choice(pool, round(biopsy_fraction * TILES_PER_BIOPSY))

    def sample_tumour(self, biopsy_fraction: float) -> tuple[np.ndarray, int]:
        """Return the patch indices and the ISUP grade of a tumour with a random Gleason score."""
        frequencies = np.array([GLEASON_FREQUENCIES[score] for score in self.gleason_scores], float)
        score_index = self.rng.choice(len(frequencies), p=frequencies / frequencies.sum())
        primary, secondary = self.gleason_scores[score_index]
        secondary_fraction = biopsy_fraction * self.rng.uniform(*SECONDARY_FRACTION_RANGE)
        if primary == secondary:
            secondary_fraction = 0
        primary_tiles = self.sample_tiles(f"pattern{primary}", biopsy_fraction - secondary_fraction)
        secondary_tiles = self.sample_tiles(f"pattern{secondary}", secondary_fraction)
        grade = convert_gleason_to_grade(primary, secondary)
        return np.concatenate([primary_tiles, secondary_tiles]), grade


def assemble_biopsies(
    predictions: OutOfFoldPredictions, biopsy_count: int, seed: int
) -> SyntheticBiopsies:
    """Assemble equal numbers of benign and cancer biopsies.

    A biopsy has the benign tiles of one slide, and each of its patterns comes from one slide. All
    of its tiles are in one random colouring.

    Args:
        predictions: The patches and their logits.
        biopsy_count: The number of biopsies, which is rounded down to a multiple of 10.
        seed: Seeds the sampling.
    """
    rng = np.random.default_rng(seed)
    sampler = _TileSampler(predictions.patches, rng)
    colouring_count = predictions.logits.shape[1]
    repeat_count = biopsy_count // (2 * len(CANCER_FRACTIONS))
    logits = []
    grades = []
    cancer_fractions = []
    for _, fraction, has_cancer in product(range(repeat_count), CANCER_FRACTIONS, (False, True)):
        tiles = sampler.sample_tiles("benign", 1)
        grade = 0
        if has_cancer:
            tumour_tiles, grade = sampler.sample_tumour(fraction)
            tiles = np.concatenate([tumour_tiles, tiles])[:TILES_PER_BIOPSY]
        logits.append(predictions.logits[:, rng.integers(colouring_count), tiles])
        grades.append(grade)
        cancer_fractions.append(fraction if has_cancer else 0.0)
    return SyntheticBiopsies(np.stack(logits, 1), np.array(grades), np.array(cancer_fractions))


def _group_patch_indices(patches: Sequence[Patch]) -> dict[str, list[list[int]]]:
    """Return, for each label, the patch indices of each slide."""
    patch_counts = Counter((patch.label, patch.group_key) for patch in patches)
    pools: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, patch in enumerate(patches):
        has_own_pool = patch_counts[patch.label, patch.group_key] >= MIN_PATCHES_PER_SLIDE
        pools[patch.label][patch.group_key if has_own_pool else patch.source].append(index)
    return {label: list(pools_by_name.values()) for label, pools_by_name in pools.items()}
