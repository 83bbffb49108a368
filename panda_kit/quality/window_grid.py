"""A grid of measurement windows over a thumbnail's extent, and averages over neighbourhoods."""

from collections.abc import Iterator
from itertools import islice

import cv2
import numpy as np

from panda_kit.quality.window_features import (
    WINDOW_SIZE_PX,
    WindowFeatures,
    compute_window_features,
)
from panda_kit.slides import SparseImage
from panda_kit.slides.slide import is_within_mpp_tolerance
from panda_kit.tissue.segmentation import Tissue

QUALITY_MICRONS_PER_PIXEL = 1.94  # the thresholds hold at this pixel size
BATCH_SIZE = 256  # windows, so that the intermediate arrays stay in the CPU's cache


class WindowGrid:
    """Square windows of about 62 µm that tile the bounding box of a mask.

    Args:
        scanned: The image as read, with its artefacts.
        tissue: Its segmentation.
        extent: The mask, with the shape of the tissue's thumbnail.

    Attributes:
        box: The bounding box, as slices of the thumbnail.
        shape: The number of rows and columns of windows.
    """

    def __init__(self, scanned: SparseImage, tissue: Tissue, extent: np.ndarray) -> None:
        self._scanned = scanned
        self._background_colour = tissue.background.colour
        self._side_length = WINDOW_SIZE_PX
        if not is_within_mpp_tolerance(scanned.microns_per_pixel, QUALITY_MICRONS_PER_PIXEL):
            zoom = QUALITY_MICRONS_PER_PIXEL / scanned.microns_per_pixel
            self._side_length = round(WINDOW_SIZE_PX * zoom)

        thumbnail = tissue.thumbnail
        x, y, width, height = cv2.boundingRect(extent)
        self.box = np.s_[y : y + height, x : x + width]
        self._left = tissue.offset[0] + thumbnail.left + x * thumbnail.downsample
        self._top = tissue.offset[1] + thumbnail.top + y * thumbnail.downsample
        # For each row and column of the box, the index of the window that holds its centre.
        windows_per_pixel = thumbnail.downsample / self._side_length
        self._rows = ((np.arange(height) + 0.5) * windows_per_pixel).astype(np.intp)
        self._columns = ((np.arange(width) + 0.5) * windows_per_pixel).astype(np.intp)
        self._pixels_per_window = windows_per_pixel**-2
        self.shape = (int(self._rows[-1]) + 1, int(self._columns[-1]) + 1)

    def compute_coverage(self, mask: np.ndarray) -> np.ndarray:
        """Return the fraction of each window that a thumbnail mask covers."""
        rows, columns = np.nonzero(mask[self.box])
        indices = self._rows[rows] * self.shape[1] + self._columns[columns]
        counts = np.bincount(indices, minlength=self.shape[0] * self.shape[1])
        return counts.reshape(self.shape) / self._pixels_per_window

    def upsample_values(self, values: np.ndarray) -> np.ndarray:
        """Turn one value for each window into one for each thumbnail pixel of `box`."""
        return values.take(self._rows, axis=0).take(self._columns, axis=1)

    def measure_windows(self, is_selected: np.ndarray) -> WindowFeatures:
        """Measure the selected windows, of which there must be at least one, in reading order."""
        windows = self._iter_windows(is_selected)
        batches = []
        for _ in range(0, np.count_nonzero(is_selected), BATCH_SIZE):
            pixels = np.stack(list(islice(windows, BATCH_SIZE)))
            batches.append(compute_window_features(pixels, self._background_colour))
        return WindowFeatures(*map(np.concatenate, zip(*batches, strict=True)))

    def _iter_windows(self, is_selected: np.ndarray) -> Iterator[np.ndarray]:
        """Crop each horizontal run of windows at once, which is faster than one by one."""
        side_length = self._side_length
        edges = np.argwhere(np.diff(is_selected, axis=1, prepend=False, append=False))
        for row, start, _, end in edges.reshape(-1, 4).tolist():
            x = self._left + start * side_length
            y = self._top + row * side_length
            run = self._scanned.crop(x, y, (end - start) * side_length, side_length)
            if side_length != WINDOW_SIZE_PX:
                size = ((end - start) * WINDOW_SIZE_PX, WINDOW_SIZE_PX)
                run = cv2.resize(run, size, interpolation=cv2.INTER_AREA)
            yield from run.reshape(WINDOW_SIZE_PX, -1, WINDOW_SIZE_PX, 3).swapaxes(0, 1)


class Neighbourhoods:
    """For each measured window, the measured windows within `radius` windows of it.

    Attributes:
        counts: The size of each neighbourhood, in reading order.
    """

    def __init__(self, is_measured: np.ndarray, radius: int) -> None:
        # The index of each measured window, with -1 elsewhere and in a border.
        indices = np.full(is_measured.shape, -1, np.int32)
        indices[is_measured] = np.arange(np.count_nonzero(is_measured))
        side_length = 2 * radius + 1
        squares = np.lib.stride_tricks.sliding_window_view(
            np.pad(indices, radius, constant_values=-1), (side_length, side_length)
        )
        self._indices = np.ascontiguousarray(squares[is_measured].reshape(-1, side_length**2).T)
        self.counts = np.count_nonzero(self._indices >= 0, axis=0)

    def average_values(self, values: np.ndarray) -> np.ndarray:
        """Average an array that has the measured windows along its first axis."""
        padded = np.concatenate([values, np.zeros_like(values[:1])])  # index -1 adds zero
        total = sum(padded.take(indices, axis=0) for indices in self._indices)
        return (np.transpose(total) / self.counts).T

    def average_features(self, features: WindowFeatures) -> WindowFeatures:
        """Average every statistic."""
        table = self.average_values(np.column_stack(features))
        column_counts = [values[0].size for values in features]
        columns = np.split(table, np.cumsum(column_counts)[:-1], axis=1)
        pairs = zip(columns, features, strict=True)
        return WindowFeatures(*(means.reshape(values.shape) for means, values in pairs))
