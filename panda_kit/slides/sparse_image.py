"""An RGB image that uses memory for its tissue and none for its white background."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np

WHITE = 255
BLOCK_SIZE = 512

Block = tuple[int, int, np.ndarray]  # x, y and uint8 RGB pixels of shape (height, width, 3)


@dataclass(frozen=True)
class SparseImage:
    """An image stored as a grid of uint8 RGB blocks.

    A missing block is white, and so is everything outside the image. Equal blocks may share one
    array, so blocks must never be modified. A block may extend past the edge of the image.

    Attributes:
        width: Width in pixels.
        height: Height in pixels.
        microns_per_pixel: Pixel size in µm.
        block_width: Horizontal pitch of the grid in pixels.
        block_height: Vertical pitch of the grid in pixels.
        blocks: Arrays of shape (height, width, 3), keyed by (row, column).
        left: The x at which the image starts in the grid; non-zero only for a window.
        top: The y at which the image starts in the grid; non-zero only for a window.
    """

    width: int
    height: int
    microns_per_pixel: float
    block_width: int
    block_height: int
    blocks: dict[tuple[int, int], np.ndarray]
    left: int = 0
    top: int = 0

    def get_window(self, x: int, y: int, width: int, height: int) -> "SparseImage":
        """Return a box of the image as an image that shares its blocks."""
        return replace(self, width=width, height=height, left=self.left + x, top=self.top + y)

    def iter_blocks(self) -> Iterator[tuple[tuple[int, int], int, int, np.ndarray]]:
        """Yield each block's key, and the x, y and pixels of its part inside the image."""
        for (row, column), block in self.blocks.items():
            x = column * self.block_width - self.left
            y = row * self.block_height - self.top
            rows = slice(max(-y, 0), max(self.height - y, 0))
            columns = slice(max(-x, 0), max(self.width - x, 0))
            pixels = block[rows, columns]
            if pixels.size:
                yield (row, column), max(x, 0), max(y, 0), pixels

    def crop(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        """Return a box as a new uint8 array of shape (height, width, 3)."""
        pixels = np.full((height, width, 3), WHITE, np.uint8)
        for left, top, stored in self._iter_stored_pixels(x, y, width, height):
            pixels[top : top + stored.shape[0], left : left + stored.shape[1]] = stored
        return pixels

    def sum_darkness(self, x: int, y: int, width: int, height: int) -> int:
        """Return the sum of 255 - value over a box, without copying its pixels."""
        return sum(
            WHITE * stored.size - int(cv2.sumElems(stored.reshape(len(stored), -1))[0])
            for _, _, stored in self._iter_stored_pixels(x, y, width, height)
        )

    def resample(self, microns_per_pixel: float, block_size: int = BLOCK_SIZE) -> "SparseImage":
        """Return the image at another pixel size, in square blocks of `block_size` px."""
        step = microns_per_pixel / self.microns_per_pixel
        width = max(1, round(self.width / step))
        height = max(1, round(self.height / step))
        blocks = {
            (y // block_size, x // block_size): pixels
            for x, y, pixels in self.iter_resampled_blocks(width, height, step, step, block_size)
        }
        return SparseImage(width, height, microns_per_pixel, block_size, block_size, blocks)

    def iter_resampled_blocks(
        self, width: int, height: int, x_step: float, y_step: float, block_size: int = BLOCK_SIZE
    ) -> Iterator[Block]:
        """Yield the non-empty blocks of a resampled copy, from top to bottom.

        Args:
            width: Width of the copy in pixels.
            height: Height of the copy in pixels.
            x_step: Pixels of this image per pixel of the copy, horizontally.
            y_step: The same, vertically.
            block_size: Side length of the yielded blocks.
        """
        interpolation = cv2.INTER_AREA if max(x_step, y_step) > 1 else cv2.INTER_CUBIC
        for top in range(0, height, block_size):
            bottom = min(top + block_size, height)
            source_y = round(top * y_step)
            source_height = max(1, round(bottom * y_step) - source_y)
            for left in range(0, width, block_size):
                right = min(left + block_size, width)
                source_x = round(left * x_step)
                source_width = max(1, round(right * x_step) - source_x)
                box = source_x, source_y, source_width, source_height
                if any(self._iter_stored_pixels(*box)):
                    size = right - left, bottom - top
                    yield left, top, cv2.resize(self.crop(*box), size, interpolation=interpolation)

    def _iter_stored_pixels(self, x: int, y: int, width: int, height: int) -> Iterator[Block]:
        """Yield the stored pixels under a box, each part with its offset in the box."""
        x += self.left
        y += self.top
        left = max(x, self.left)
        top = max(y, self.top)
        right = min(x + width, self.left + self.width)
        bottom = min(y + height, self.top + self.height)
        if left >= right or top >= bottom:
            return
        for row in range(top // self.block_height, (bottom - 1) // self.block_height + 1):
            for column in range(left // self.block_width, (right - 1) // self.block_width + 1):
                block = self.blocks.get((row, column))
                if block is None:
                    continue
                block_x = column * self.block_width
                block_y = row * self.block_height
                start_x = max(left - block_x, 0)
                start_y = max(top - block_y, 0)
                stored = block[start_y : bottom - block_y, start_x : right - block_x]
                yield block_x + start_x - x, block_y + start_y - y, stored
