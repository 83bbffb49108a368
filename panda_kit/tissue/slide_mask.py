"""A low-resolution map of a slide that carries its own level-0 geometry."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class SlideMask:
    """Values on a square grid over part of a slide. Everything outside the grid is zero.

    Attributes:
        values: Shape (rows, columns), of any dtype.
        left: The grid's left edge, in level-0 pixels.
        top: The grid's top edge, in level-0 pixels.
        pixel_size: The side of one grid pixel, in level-0 pixels.
    """

    values: np.ndarray
    left: float
    top: float
    pixel_size: float

    def sample(self, x: ArrayLike, y: ArrayLike) -> np.ndarray:
        """Return the values at level-0 points. `x` and `y` are broadcast against each other."""
        row_count, column_count = self.values.shape
        rows = np.floor((np.asarray(y) - self.top) / self.pixel_size).astype(np.intp)
        columns = np.floor((np.asarray(x) - self.left) / self.pixel_size).astype(np.intp)
        is_inside = ((rows >= 0) & (rows < row_count)) & ((columns >= 0) & (columns < column_count))
        values = self.values[rows.clip(0, row_count - 1), columns.clip(0, column_count - 1)]
        return np.where(is_inside, values, self.values.dtype.type(0))

    def resample(
        self, left: float, top: float, pixel_size: float, shape: tuple[int, ...]
    ) -> np.ndarray:
        """Return the values at the pixel centres of another grid of `shape` (rows, columns)."""
        x = left + (np.arange(shape[1]) + 0.5) * pixel_size
        y = top + (np.arange(shape[0]) + 0.5) * pixel_size
        return self.sample(x[None, :], y[:, None])


EMPTY_MASK = SlideMask(np.zeros((1, 1), bool), left=0, top=0, pixel_size=1)
