"""Telling a file's scenes from its associated images, and from each other's focal planes."""

import math
import re
from collections.abc import Sequence

import cv2
import numpy as np

from panda_kit.slides.backends.base import Backend, match_level
from panda_kit.slides.errors import UnreadableFileError
from panda_kit.slides.pixel_size import PixelSize

ASSOCIATED_IMAGE_NAME = re.compile(
    r'(^|["\n]|<ImageType>)(slide )?(label|macro|thumbnail|overview|preview)([ _]image)?'
    r'( \d+x\d+.*)?\s*($|["<])',
    re.IGNORECASE,
)
NO_SCENE_REASON = "not a slide: it holds only a label, macro or thumbnail image"
MAX_SCENE_COUNT = 200
MAX_SCENE_MPP = 2.2  # an image this fine can be graded, so it is never discarded as an overview
MAX_SCENE_MPP_RATIO = 2.5  # to the largest image; 20× and 40× scenes can share a file
MAX_ASSOCIATED_SIDE = 2560  # px, of an unnamed label or macro image
MAX_ASSOCIATED_AREA_FRACTION = 1 / 16  # of the largest image
THUMBNAIL_SIDE = 512  # px, at most
COMPARISON_BLUR_MICRONS = 48  # a Gaussian sigma that hides the defocus between focal planes
MIN_COMPARISON_BLUR_PX = 2  # of the thumbnail; it hides differences in resampling
MAX_SAME_CONTENT_DIFFERENCE = 16  # in 8-bit levels, at any pixel of the blurred thumbnails

Scene = Sequence[Backend]  # the focal planes of one scanned region


def select_scene_indices(images: Sequence[tuple[tuple[int, int], PixelSize]]) -> list[int]:
    """Return the indices of the images that are scenes, not unnamed labels or overviews.

    An image that states no pixel size and is not small counts as a scene, so that the slide is
    rejected until `--mpp` is given and no tissue is lost.

    Args:
        images: The (width, height) and pixel size of each full-resolution image in a file.
    """
    largest_size, largest_pixel_size = max(images, key=lambda image: math.prod(image[0]))
    largest_mpp = largest_pixel_size.microns_per_pixel or 0
    has_fine_image = any(
        (pixel_size.microns_per_pixel or math.inf) <= MAX_SCENE_MPP for _, pixel_size in images
    )
    is_largest_an_overview = has_fine_image and largest_mpp > MAX_SCENE_MPP * MAX_SCENE_MPP_RATIO
    max_mpp = max(MAX_SCENE_MPP, 0 if is_largest_an_overview else MAX_SCENE_MPP_RATIO * largest_mpp)

    def is_scene(size: tuple[int, int], pixel_size: PixelSize) -> bool:
        if pixel_size.microns_per_pixel:
            return pixel_size.microns_per_pixel <= max_mpp
        area_fraction = math.prod(size) / math.prod(largest_size)
        return max(size) > MAX_ASSOCIATED_SIDE or area_fraction > MAX_ASSOCIATED_AREA_FRACTION

    return [index for index, image in enumerate(images) if is_scene(*image)]


def select_scenes(scenes: Sequence[Scene]) -> list[Scene]:
    """Return the scenes that `select_scene_indices` keeps."""
    if not scenes:
        raise UnreadableFileError(NO_SCENE_REASON)
    images = [(_get_size(scene[0]), scene[0].pixel_size) for scene in scenes]
    return [scenes[index] for index in select_scene_indices(images)]


def merge_repeated_scenes(scenes: Sequence[Scene]) -> list[Scene]:
    """Return one scene for each scanned region.

    Many files do not say whether their images are scenes, focal planes or reduced copies. Images
    that show the same content become focal planes, and a reduced copy is dropped.
    """
    if len(scenes) > MAX_SCENE_COUNT:
        raise UnreadableFileError(
            f"not a slide: it has {len(scenes)} images, and the limit is {MAX_SCENE_COUNT}"
        )
    thumbnails: dict[int, np.ndarray] = {}

    def is_repeated(first: Backend, second: Backend) -> bool:
        if first.position != second.position:
            return False
        if not match_level(_get_size(first), _get_size(second)):
            return False
        for backend in first, second:
            if id(backend) not in thumbnails:
                thumbnails[id(backend)] = read_thumbnail(backend)
        return _is_same_thumbnail(
            thumbnails[id(first)], thumbnails[id(second)], _estimate_width_microns(first)
        )

    planes_by_index: dict[int, list[Backend]] = {}
    for index in sorted(range(len(scenes)), key=lambda i: -scenes[i][0].levels[0].width):
        scene = scenes[index]
        known = next((p for p in planes_by_index.values() if is_repeated(p[-1], scene[0])), None)
        if known is None:
            planes_by_index[index] = list(scene)
        elif _get_size(known[0]) == _get_size(scene[0]):
            known.extend(scene)
    return [planes_by_index[index] for index in sorted(planes_by_index)]


def has_same_content(first: Backend, second: Backend) -> bool:
    """Return whether two images of one shape show the same, apart from resolution and focus."""
    return _is_same_thumbnail(
        read_thumbnail(first), read_thumbnail(second), _estimate_width_microns(first)
    )


def read_thumbnail(backend: Backend) -> np.ndarray:
    """Return the whole image as uint8 RGB, at most THUMBNAIL_SIDE px a side."""
    ratio = max(max(_get_size(backend)) / THUMBNAIL_SIDE, 1)
    image = backend.read_downsampled(2 ** math.ceil(math.log2(ratio)))
    return image.crop(0, 0, image.width, image.height)


def _is_same_thumbnail(first: np.ndarray, second: np.ndarray, width_microns: float) -> bool:
    size = min(first.shape[1::-1], second.shape[1::-1])
    sigma = max(COMPARISON_BLUR_MICRONS * size[0] / width_microns, MIN_COMPARISON_BLUR_PX)
    blurred = [
        cv2.GaussianBlur(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), (0, 0), sigma)
        for pixels in (first, second)
    ]
    return bool(cv2.absdiff(blurred[0], blurred[1]).max() <= MAX_SAME_CONTENT_DIFFERENCE)


def _estimate_width_microns(backend: Backend) -> float:
    return backend.levels[0].width * (backend.pixel_size.microns_per_pixel or MAX_SCENE_MPP)


def _get_size(backend: Backend) -> tuple[int, int]:
    return backend.levels[0].width, backend.levels[0].height
