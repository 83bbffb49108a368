"""Seeded bootstrap resampling, in which all slides of a patient are drawn together."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

CHUNK_SIZE = 400_000  # weights per chunk; small enough to stay in the CPU's caches
INTERVAL_PERCENTILES = (2.5, 97.5)


@dataclass(frozen=True)
class Bootstrap:
    """The number of resamples and their random seed."""

    resample_count: int = 2000
    seed: int = 0

    def iter_weights(self, group_keys: Sequence[Hashable]) -> Iterator[np.ndarray]:
        """Yield how often each slide is drawn, in chunks of shape (slides, resamples).

        The first chunk is one column of ones: the original sample.

        Args:
            group_keys: A key for each slide. Slides with equal keys are drawn together.
        """
        indices_by_key = {key: index for index, key in enumerate(dict.fromkeys(group_keys))}
        group_indices = np.array([indices_by_key[key] for key in group_keys])
        group_count = len(indices_by_key)
        yield np.ones((len(group_keys), 1))

        rng = np.random.default_rng(self.seed)
        max_column_count = CHUNK_SIZE // len(group_keys) + 1
        for start in range(0, self.resample_count, max_column_count):
            column_count = min(max_column_count, self.resample_count - start)
            drawn_groups = rng.integers(group_count, size=(group_count, column_count))
            flat_indices = drawn_groups * column_count + np.arange(column_count)
            counts = np.bincount(flat_indices.ravel(), minlength=group_count * column_count)
            yield counts.astype(np.float32).reshape(group_count, column_count)[group_indices]


def compute_interval(values: np.ndarray) -> list[float] | None:
    """Return the 95% percentile interval of the finite values, or None if there are none."""
    finite_values = values[np.isfinite(values)]
    if len(finite_values) == 0:
        return None
    return np.percentile(finite_values, INTERVAL_PERCENTILES).tolist()
