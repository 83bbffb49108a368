"""Collecting decoded blocks into a SparseImage, in memory proportional to the tissue."""

import functools
from collections.abc import Iterable

import cv2
import numpy as np

from panda_kit.slides.errors import TooLargeError
from panda_kit.slides.sparse_image import BLOCK_SIZE, WHITE, Block, SparseImage

MAX_EXACT_BYTES = 256 << 20  # above this, a block of plain background is stored as one colour
MAX_IMAGE_BYTES = 1536 << 20
MAX_BACKGROUND_RANGE = 10  # of each channel within a block of background, after averaging 8 × 8 px

BlockKey = tuple[int, int]  # row and column


def assemble_image(
    blocks: Iterable[Block], width: int, height: int, microns_per_pixel: float
) -> SparseImage:
    """Return the image that consists of `blocks`.

    Blocks may have any size and order; from top to bottom takes the least memory. Where blocks
    overlap, the darker value is kept, so that one's white margin cannot hide another's tissue.
    """
    builder = _ImageBuilder(width, height)
    for x, y, pixels in blocks:
        builder.add_block(x, y, pixels)
    builder.store_pending_blocks()
    return SparseImage(width, height, microns_per_pixel, BLOCK_SIZE, BLOCK_SIZE, builder.stored)


class _ImageBuilder:
    """Regrids blocks. A grid block is pending while it may be written to, and then stored."""

    def __init__(self, width: int, height: int) -> None:
        self.stored: dict[BlockKey, np.ndarray] = {}
        self._pending: dict[BlockKey, np.ndarray] = {}
        self._width = width
        self._height = height
        self._current_row = 0
        self._stored_array_ids: set[int] = set()
        self._stored_bytes = 0

    def add_block(self, x: int, y: int, pixels: np.ndarray) -> None:
        key = y // BLOCK_SIZE, x // BLOCK_SIZE
        if key[0] != self._current_row:
            self._current_row = key[0]
            self.store_pending_blocks(end_row=self._current_row)
        is_aligned = x % BLOCK_SIZE == y % BLOCK_SIZE == 0
        is_new = key not in self.stored and key not in self._pending
        if is_aligned and is_new and pixels.shape[:2] == (BLOCK_SIZE, BLOCK_SIZE):
            self._store_block(key, pixels)
        else:
            self._paste_pixels(x, y, pixels)

    def store_pending_blocks(self, end_row: int | None = None) -> None:
        for key in list(self._pending):
            if end_row is None or key[0] < end_row:
                self._store_block(key, self._pending.pop(key))

    def _paste_pixels(self, x: int, y: int, pixels: np.ndarray) -> None:
        right = min(x + pixels.shape[1], self._width)
        bottom = min(y + pixels.shape[0], self._height)
        for top in range(y - y % BLOCK_SIZE, bottom, BLOCK_SIZE):
            rows = slice(max(top - y, 0), min(top + BLOCK_SIZE, bottom) - y)
            for left in range(x - x % BLOCK_SIZE, right, BLOCK_SIZE):
                columns = slice(max(left - x, 0), min(left + BLOCK_SIZE, right) - x)
                source = pixels[rows, columns]
                key = top // BLOCK_SIZE, left // BLOCK_SIZE
                if key not in self._pending:
                    if not source.size or source.min() == WHITE:
                        continue
                    if source.shape[:2] == (BLOCK_SIZE, BLOCK_SIZE) and key not in self.stored:
                        self._store_block(key, source.copy())
                        continue
                    self._pending[key] = self._open_block(key)
                target = self._pending[key][max(y - top, 0) :, max(x - left, 0) :]
                target = target[: source.shape[0], : source.shape[1]]
                np.minimum(target, source, out=target)

    def _open_block(self, key: BlockKey) -> np.ndarray:
        if key in self.stored:
            block = self.stored.pop(key)
            if id(block) in self._stored_array_ids:
                self._stored_array_ids.remove(id(block))
                self._stored_bytes -= block.nbytes
            return block.copy()
        height = min(BLOCK_SIZE, self._height - key[0] * BLOCK_SIZE)
        width = min(BLOCK_SIZE, self._width - key[1] * BLOCK_SIZE)
        return np.full((height, width, 3), WHITE, np.uint8)

    def _store_block(self, key: BlockKey, block: np.ndarray) -> None:
        if id(block) not in self._stored_array_ids:  # equal tiles share one array
            colour = _get_background_colour(block) if self._stored_bytes > MAX_EXACT_BYTES else None
            if colour:
                self.stored[key] = _make_uniform_block(colour)
                return
            self._stored_array_ids.add(id(block))
            self._stored_bytes += block.nbytes
        if self._stored_bytes > MAX_IMAGE_BYTES:
            megapixels = MAX_IMAGE_BYTES // 3 // 10**6
            raise TooLargeError(
                f"more than {megapixels} megapixels of tissue at the requested pixel size"
            )
        self.stored[key] = block


def _get_background_colour(block: np.ndarray) -> tuple[int, ...] | None:
    """Return the block's mean colour if it is plain background, and otherwise None."""
    averaged = cv2.resize(block, (BLOCK_SIZE // 8,) * 2, interpolation=cv2.INTER_AREA)
    if any(np.ptp(channel) > MAX_BACKGROUND_RANGE for channel in cv2.split(averaged)):
        return None
    return tuple(round(mean) for mean in cv2.mean(averaged)[:3])


@functools.lru_cache(4096)
def _make_uniform_block(colour: tuple[int, ...]) -> np.ndarray:
    row = np.full((BLOCK_SIZE, 3), colour, np.uint8)
    return np.broadcast_to(row, (BLOCK_SIZE, BLOCK_SIZE, 3))
