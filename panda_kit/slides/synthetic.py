"""Synthetic biopsies with known grades: for the demo, tests and timing, never for accuracy."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import tifffile
from PIL import Image

from panda_kit.slides.sparse_image import BLOCK_SIZE, WHITE, SparseImage

PANDA_LEVEL1_MPP = 1.944
PANDA_JPEG_QUALITY = 70
GLEASON_PATTERNS_BY_GRADE = {0: (0, 0), 1: (3, 3), 2: (3, 4), 3: (4, 3), 4: (4, 4), 5: (5, 4)}
CORE_WIDTH_PX = 400  # of the band in which the core is drawn
CORE_RADIUS_PX = 160
CORE_TIP_LENGTH_PX = 120
CORE_WAVE_AMPLITUDE_PX = 30
STROMA_COLOUR = 228, 158, 196
CYTOPLASM_COLOUR = 196, 132, 190
NUCLEUS_COLOUR = 98, 58, 140
LUMEN_COLOUR = 248, 244, 248


class GlandStyle(NamedTuple):
    """How the glands of one Gleason pattern are drawn."""

    count_per_10000_px: float
    radius_range_px: tuple[int, int]
    lumen_count: int
    lumen_radius_fraction: float


GLAND_STYLES_BY_PATTERN = {
    0: GlandStyle(0.7, (28, 55), 1, 0.75),
    3: GlandStyle(7.0, (10, 17), 1, 0.5),
    4: GlandStyle(2.5, (25, 45), 9, 0.13),
    5: GlandStyle(14.0, (12, 26), 0, 0.0),
}


@dataclass(frozen=True)
class SyntheticSlide:
    """A needle core that lies along the diagonal of a white canvas.

    Attributes:
        grade: The ISUP grade, from 0 (benign) to 5.
        seed: The seed of every random choice.
        width: The canvas width in pixels at PANDA_LEVEL1_MPP.
        height: The canvas height in the same pixels.
        core_length: The core's length in the same pixels.
    """

    grade: int
    seed: int = 0
    width: int = 2304
    height: int = 1280
    core_length: int = 2000

    def render_image(self) -> SparseImage:
        """Draw the slide at PANDA_LEVEL1_MPP."""
        core = _draw_core(self.grade, self.core_length, self._make_rng())
        core_to_canvas = self._build_core_to_canvas()
        canvas_to_core = cv2.invertAffineTransform(core_to_canvas)
        grid_shape = math.ceil(self.height / BLOCK_SIZE), math.ceil(self.width / BLOCK_SIZE)
        blocks = {}
        for row, column in np.ndindex(grid_shape):
            x, y = canvas_to_core @ [(column + 0.5) * BLOCK_SIZE, (row + 0.5) * BLOCK_SIZE, 1]
            is_along_core = -BLOCK_SIZE < x < self.core_length + BLOCK_SIZE
            is_beside_core = -BLOCK_SIZE < y < CORE_WIDTH_PX + BLOCK_SIZE
            if not (is_along_core and is_beside_core):
                continue
            core_to_block = core_to_canvas - [[0, 0, column * BLOCK_SIZE], [0, 0, row * BLOCK_SIZE]]
            block = cv2.warpAffine(core, core_to_block, (BLOCK_SIZE,) * 2, borderValue=(WHITE,) * 3)
            if block.min() < WHITE:
                blocks[row, column] = block
        return SparseImage(
            self.width, self.height, PANDA_LEVEL1_MPP, BLOCK_SIZE, BLOCK_SIZE, blocks
        )

    def render_pattern_mask(self) -> np.ndarray:
        """Return each pixel's Gleason pattern, or 0, as uint8 of shape (height, width)."""
        patterns = np.zeros(self.core_length, np.uint8)
        for left, right, pattern in _sample_segments(
            self.grade, self.core_length, self._make_rng()
        ):
            patterns[round(left) : round(right)] = pattern
        band = np.tile(patterns, (CORE_WIDTH_PX, 1))
        size = self.width, self.height
        return cv2.warpAffine(band, self._build_core_to_canvas(), size, flags=cv2.INTER_NEAREST)

    def write(self, path: Path, with_level0: bool = True) -> Path:
        """Save the slide in PANDA's format and return `path`. Level 0 takes most of the time."""
        write_panda_tiff(path, self.render_image(), with_level0)
        return path

    def _make_rng(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, 1])

    def _build_core_to_canvas(self) -> np.ndarray:
        """Return the affine matrix that rotates the core and moves it to the canvas centre."""
        angle = -math.degrees(math.atan2(self.height, self.width))
        matrix = cv2.getRotationMatrix2D((self.core_length / 2, CORE_WIDTH_PX / 2), angle, 1)
        matrix[:, 2] += np.array([self.width - self.core_length, self.height - CORE_WIDTH_PX]) / 2
        return matrix


def write_panda_tiff(path: Path, level1: SparseImage, with_level0: bool = True) -> None:
    """Write a BigTIFF pyramid of 512 px RGB JPEG tiles with shared tables, as PANDA's are.

    Args:
        path: The file to write.
        level1: The image of level 1. The other levels are four times finer and coarser.
        with_level0: If False, `level1` is the file's finest level.
    """
    blank_tile = _encode_jpeg(np.full((BLOCK_SIZE, BLOCK_SIZE, 3), WHITE, np.uint8))

    def iter_tiles(level: SparseImage) -> Iterator[bytes]:
        for top in range(0, level.height, BLOCK_SIZE):
            for left in range(0, level.width, BLOCK_SIZE):
                box = left, top, BLOCK_SIZE, BLOCK_SIZE
                yield _encode_jpeg(level.crop(*box)) if level.sum_darkness(*box) else blank_tile

    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for index, step in enumerate((0.25, 1, 4) if with_level0 else (1, 4)):
            level = level1 if step == 1 else level1.resample(level1.microns_per_pixel * step)
            tiff.write(
                iter_tiles(level),
                shape=(level.height, level.width, 3),
                dtype=np.uint8,
                tile=(BLOCK_SIZE, BLOCK_SIZE),
                compression="zlib",
                jpegtables=_encode_jpeg(np.zeros((8, 8, 3), np.uint8), is_tables_only=True),
                photometric="rgb",
                subfiletype=int(index > 0),
                resolution=(1e4 / level.microns_per_pixel,) * 2,
                resolutionunit="centimeter",
                metadata=None,
            )
    # tifffile needs imagecodecs to write JPEG, even from encoded tiles, so the tag is set last.
    with tifffile.TiffFile(path, mode="r+") as written:
        for page in written.pages:
            page.aspage().tags["Compression"].overwrite(tifffile.COMPRESSION.JPEG)


def _encode_jpeg(pixels: np.ndarray, is_tables_only: bool = False) -> bytes:
    """Return a JPEG stream of the tables alone, or of the pixels without tables."""
    stream = io.BytesIO()
    stream_type = 1 if is_tables_only else 2
    Image.fromarray(pixels).save(
        stream, "JPEG", quality=PANDA_JPEG_QUALITY, keep_rgb=True, streamtype=stream_type
    )
    return stream.getvalue()


def _sample_segments(
    grade: int, length: int, rng: np.random.Generator
) -> list[tuple[float, float, int]]:
    """Return the start, end and pattern of the benign, primary, secondary and benign segments."""
    tumour_length = rng.uniform(0.3, 0.9) * length
    start = rng.uniform(0, length - tumour_length)
    edges = [start, start + tumour_length * rng.uniform(0.6, 0.8), start + tumour_length]
    patterns = [0, *GLEASON_PATTERNS_BY_GRADE[grade], 0]
    return list(zip([0, *edges], [*edges, length], patterns, strict=True))


def _draw_core(grade: int, length: int, rng: np.random.Generator) -> np.ndarray:
    """Return a horizontal core on white, as uint8 RGB of shape (CORE_WIDTH_PX, length, 3)."""
    core = np.empty((CORE_WIDTH_PX, length, 3), np.uint8)
    core[:] = STROMA_COLOUR
    for left, right, pattern in _sample_segments(grade, length, rng):
        _draw_glands(core, left, right, GLAND_STYLES_BY_PATTERN[pattern], rng)
    for x, y in rng.uniform(0, (length, CORE_WIDTH_PX), (length, 2)):  # stromal nuclei
        _draw_disc(core, x, y, 1.2, NUCLEUS_COLOUR)

    noise = cv2.GaussianBlur(rng.standard_normal(core.shape[:2], np.float32), (0, 0), 1.2)
    stain_gains = (rng.uniform(0.8, 1.15) * rng.uniform(0.92, 1.08, 3)).astype(np.float32)
    xs = np.arange(length)
    wave = np.sin(xs / rng.uniform(150, 400) + rng.uniform(0, 6))
    centre_ys = CORE_WIDTH_PX / 2 + CORE_WAVE_AMPLITUDE_PX * wave
    tip_distances = np.minimum(xs, length - 1 - xs)
    radii = CORE_RADIUS_PX * np.sqrt(np.minimum(1, tip_distances / CORE_TIP_LENGTH_PX))
    is_inside = np.abs(np.arange(CORE_WIDTH_PX)[:, None] - centre_ys) < radii
    darkness = (WHITE - core) * stain_gains * ((1 + 0.5 * noise) * is_inside)[..., None]
    return np.clip(WHITE - darkness, 0, WHITE).astype(np.uint8)


def _draw_glands(
    core: np.ndarray, left: float, right: float, style: GlandStyle, rng: np.random.Generator
) -> None:
    gland_count = round(style.count_per_10000_px * (right - left) * CORE_WIDTH_PX / 1e4)
    for _ in range(gland_count):
        x = rng.uniform(left, right)
        y = rng.uniform(0, CORE_WIDTH_PX)
        radius = rng.uniform(*style.radius_range_px)
        _draw_disc(core, x, y, radius, CYTOPLASM_COLOUR)
        nucleus_count = round(radius * 1.6)
        if style.lumen_count == 1:  # a single gland has its nuclei in a ring
            distances = radius * np.full(nucleus_count, 0.9)
        else:
            distances = radius * np.sqrt(rng.uniform(0, 1, nucleus_count))
        angles = 2 * np.pi * rng.uniform(0, 1, nucleus_count)
        for dx, dy in zip(distances * np.cos(angles), distances * np.sin(angles), strict=True):
            _draw_disc(core, x + dx, y + dy, 2, NUCLEUS_COLOUR)
        lumen_spread = radius if style.lumen_count > 1 else 0
        for dx, dy in rng.uniform(-0.6, 0.6, (style.lumen_count, 2)) * lumen_spread:
            _draw_disc(core, x + dx, y + dy, radius * style.lumen_radius_fraction, LUMEN_COLOUR)


def _draw_disc(
    image: np.ndarray, x: float, y: float, radius: float, colour: tuple[int, ...]
) -> None:
    cv2.circle(image, (round(x), round(y)), round(radius), colour, -1, cv2.LINE_AA)
