"""Making one upright image with square pixels from a file's scenes and focal planes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from panda_kit.slides.backends.base import Backend, Blocks, Box, Boxes, Level
from panda_kit.slides.backends.scenes import Scene, merge_repeated_scenes, read_thumbnail
from panda_kit.slides.pixel_size import MppPolicy, PixelSize, resolve_pixel_size
from panda_kit.slides.sparse_image import WHITE, SparseImage

SCENE_GAP_MICRONS = 1000  # between scenes that state no position; it keeps their cores apart
FOCUS_MPP = 2.2  # the coarsest pixel size at which sharpness is measured
FOCUS_WINDOW_SIZE = 128  # px a side, at that pixel size
FOCUS_WINDOW_COUNT = 24
# For each TIFF and EXIF orientation: transpose, then mirror x, then mirror y.
ORIENTATION_STEPS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


def combine_scenes(
    scenes: Sequence[Scene], requested_mpp: float | None, mpp_policy: MppPolicy
) -> Backend:
    """Return one backend for all the scenes of a file, with the pixel size resolved."""
    backends = []
    for planes in merge_repeated_scenes(scenes):
        pixel_size = resolve_pixel_size(planes[0].pixel_size, requested_mpp, mpp_policy)
        backend = select_sharpest_plane(planes, pixel_size)
        backend.pixel_size = pixel_size
        if backend.orientation != 1 or pixel_size.aspect_ratio != 1:
            backend = UprightBackend(backend)
        backends.append(backend)
    if len(backends) == 1 and backends[0].position in (None, (0, 0)):
        return backends[0]
    return MultiSceneBackend(backends)


def select_sharpest_plane(planes: Scene, pixel_size: PixelSize) -> Backend:
    """Return the focal plane with the most fine detail in a sample of windows on the tissue."""
    if len(planes) == 1:
        return planes[0]
    middle_plane = planes[len(planes) // 2]
    max_downsample = FOCUS_MPP / (pixel_size.microns_per_pixel or FOCUS_MPP)
    downsample = 2 ** max(int(math.log2(max_downsample)), 0)
    boxes = _sample_tissue_boxes(middle_plane, FOCUS_WINDOW_SIZE * downsample)
    energies = np.array(
        [
            _measure_detail(plane.read_downsampled(downsample, boxes), boxes // downsample)
            for plane in planes
        ]
    )
    # Every window has the same weight, so that a pen mark or a fold cannot decide alone.
    relative_energies = energies / np.maximum(energies.max(axis=0), 1)
    return planes[int(relative_energies.sum(axis=1).argmax())]


def _sample_tissue_boxes(backend: Backend, side: int) -> np.ndarray:
    """Return level-0 boxes of `side` px, spread evenly over the stained part of the image."""
    thumbnail = read_thumbnail(backend)
    saturation = np.ptp(thumbnail, axis=2)
    _, is_stained = cv2.threshold(saturation, 0, WHITE, cv2.THRESH_OTSU)
    centres = np.argwhere(is_stained if is_stained.any() else saturation >= 0)[:, ::-1]
    centres = centres[np.linspace(0, len(centres) - 1, FOCUS_WINDOW_COUNT).astype(int)]
    size = np.array([backend.levels[0].width, backend.levels[0].height])
    sides = np.minimum(side, size)
    corners = (centres + 0.5) * size / thumbnail.shape[1::-1] - sides / 2
    corners = corners.clip(0, size - sides).astype(int)
    return np.hstack([corners, np.broadcast_to(sides, corners.shape)])


def _measure_detail(image: SparseImage, boxes: np.ndarray) -> list[float]:
    """Return the variance of the green channel's Laplacian in each box."""
    windows = (image.crop(x, y, max(w, 1), max(h, 1)) for x, y, w, h in boxes.tolist())
    return [float(cv2.Laplacian(window[..., 1], cv2.CV_32F, ksize=3).var()) for window in windows]


class UprightBackend(Backend):
    """An image with its orientation tag applied, and its finer axis reduced to square pixels."""

    def __init__(self, stored: Backend) -> None:
        self._stored = stored
        aspect_ratio = stored.pixel_size.aspect_ratio
        self._x_step = max(1 / aspect_ratio, 1)
        self._y_step = max(aspect_ratio, 1)
        self._is_transposed, self._is_x_mirrored, self._is_y_mirrored = ORIENTATION_STEPS[
            stored.orientation
        ]
        self.format = stored.format
        self.pixel_size = replace(stored.pixel_size, aspect_ratio=1.0)
        if stored.position is not None:
            self.position = stored.position[0] / self._x_step, stored.position[1] / self._y_step
        self.levels = [self._convert_level(level) for level in stored.levels]
        self._to_stored = self._build_matrix_to_stored()
        from_stored = np.linalg.inv(self._to_stored)
        x, y, width, height = np.rint(_transform_boxes(np.array([stored.bounds]), from_stored)[0])
        self.scanned_box = int(x), int(y), int(width), int(height)

    @property
    def viewer_transform(self) -> np.ndarray:
        """The affine matrix, of shape (2, 3), to the stored pixels that QuPath shows."""
        return self._stored.viewer_transform @ self._to_stored

    def iter_blocks(self, level: int, downsample: int, boxes: Boxes) -> Blocks:
        """Yield the stored level's blocks, resampled, transposed and mirrored."""
        stored_boxes = None if boxes is None else _transform_boxes(boxes, self._to_stored)
        image = self._stored.read_level(level, downsample, stored_boxes)
        width = max(self.levels[level].width // downsample, 1)
        height = max(self.levels[level].height // downsample, 1)
        size = (height, width) if self._is_transposed else (width, height)
        for x, y, pixels in image.iter_resampled_blocks(*size, self._x_step, self._y_step):
            if self._is_transposed:
                x, y = y, x
                pixels = cv2.transpose(pixels)
            if self._is_x_mirrored:
                x = width - x - pixels.shape[1]
                pixels = cv2.flip(pixels, 1)
            if self._is_y_mirrored:
                y = height - y - pixels.shape[0]
                pixels = cv2.flip(pixels, 0)
            yield x, y, pixels

    def _convert_level(self, level: Level) -> Level:
        width = max(round(level.width / self._x_step), 1)
        height = max(round(level.height / self._y_step), 1)
        if self._is_transposed:
            return Level(height, width, level.downsample)
        return Level(width, height, level.downsample)

    def _build_matrix_to_stored(self) -> np.ndarray:
        """Return the (3, 3) matrix from this backend's level 0 to the stored one's."""
        matrix = np.eye(3)
        if self._is_x_mirrored:
            matrix[0] = -1, 0, self.levels[0].width
        if self._is_y_mirrored:
            matrix[1] = 0, -1, self.levels[0].height
        if self._is_transposed:
            matrix = matrix[[1, 0, 2]]
        return np.diag([self._x_step, self._y_step, 1]) @ matrix


class MultiSceneBackend(Backend):
    """Scenes on one canvas: at their positions if they state them, and otherwise side by side.

    The canvas has the pixel size and the levels of the coarsest scene, so none is enlarged.
    """

    def __init__(self, scenes: Sequence[Backend]) -> None:
        self._scenes = scenes
        self.format = scenes[0].format
        unknown = [i for i, scene in enumerate(scenes) if not scene.pixel_size.microns_per_pixel]
        scene_mpps = np.array([scene.pixel_size.microns_per_pixel or 1 for scene in scenes])
        reference = scenes[int(scene_mpps.argmax())]
        self.pixel_size = reference.pixel_size
        if unknown:
            self.pixel_size = scenes[unknown[0]].pixel_size
        if unknown and len(scenes) > 1:
            origin = f"{self.pixel_size.origin} for image {unknown[0] + 1} of {len(scenes)}"
            self.pixel_size = PixelSize(None, origin)
        canvas_mpp = float(scene_mpps.max())
        self._scene_steps = canvas_mpp / scene_mpps  # scene pixels per canvas pixel
        sizes = np.array([(scene.levels[0].width, scene.levels[0].height) for scene in scenes])
        sizes = np.rint(sizes / self._scene_steps[:, None]).astype(int)
        self._corners = self._arrange_scenes(sizes, canvas_mpp)
        left, top = self._corners.min(axis=0).tolist()
        width, height = (self._corners + sizes).max(axis=0).tolist()
        self.scanned_box: Box = left, top, width - left, height - top
        self.levels = [
            Level(
                math.ceil(width / level.downsample),
                math.ceil(height / level.downsample),
                level.downsample,
            )
            for level in reference.levels
        ]

    def iter_blocks(self, level: int, downsample: int, boxes: Boxes) -> Blocks:
        """Yield the blocks of each scene in turn, read from its own best level."""
        total_downsample = self.levels[level].downsample * downsample
        for scene, corner, step in zip(self._scenes, self._corners, self._scene_steps, strict=True):
            scene_boxes = None if boxes is None else (boxes - [*corner, 0, 0]) * step
            image = scene.read_downsampled(float(total_downsample * step), scene_boxes)
            left, top = np.rint(corner / total_downsample).astype(int).tolist()
            for row, column in sorted(image.blocks):
                x = column * image.block_width
                y = row * image.block_height
                pixels = image.blocks.pop((row, column))  # so that the scene is not held twice
                yield left + x, top + y, pixels[: image.height - y, : image.width - x]

    def _arrange_scenes(self, sizes: np.ndarray, canvas_mpp: float) -> np.ndarray:
        """Return the top left corner of each scene on the canvas, in shape (count, 2)."""
        positions = [scene.position for scene in self._scenes]
        if None not in positions and len(set(positions)) == len(positions):
            corners = np.rint(np.array(positions) / self._scene_steps[:, None]).astype(int)
            return corners - np.minimum(corners.min(axis=0), 0)
        pitches = sizes[:, 0] + round(SCENE_GAP_MICRONS / canvas_mpp)
        return np.column_stack([np.cumsum(pitches) - pitches, np.zeros(len(sizes), int)])


def _transform_boxes(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return boxes under a (3, 3) matrix that keeps their sides parallel to the axes."""
    starts = boxes[:, :2] @ matrix[:2, :2].T + matrix[:2, 2]
    ends = starts + boxes[:, 2:] @ matrix[:2, :2].T
    return np.hstack([np.minimum(starts, ends), np.abs(ends - starts)])
