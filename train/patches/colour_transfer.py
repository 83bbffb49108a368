"""Linear colour transfer between slides, so that a laboratory's stain does not predict cancer."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

import cv2
import numpy as np

from panda_kit.slides.patches import Patch

# 8-bit levels of the green channel. Pixels between the two are partly recoloured.
MIN_BACKGROUND_GREEN = 225
MAX_TISSUE_GREEN = 195
MIN_TISSUE_PIXEL_COUNT = 17  # with fewer, the statistics include the background
VARIANCE_FLOOR = 4  # in squared 8-bit levels; keeps the covariance of a flat image invertible


class ColourStatistics(NamedTuple):
    """The distribution of tissue colours in RGB.

    Attributes:
        mean: Of shape (3,).
        covariance_root: The symmetric square root of the covariance, of shape (3, 3).
    """

    mean: np.ndarray
    covariance_root: np.ndarray


def compute_colour_statistics(images: Iterable[np.ndarray]) -> ColourStatistics:
    """Estimate the tissue colours of uint8 RGB images from every second row and column."""
    pixels = np.concatenate([image[::2, ::2].reshape(-1, 3) for image in images])
    tissue_pixels = pixels[pixels[:, 1] < MIN_BACKGROUND_GREEN]
    if len(tissue_pixels) >= MIN_TISSUE_PIXEL_COUNT:
        pixels = tissue_pixels
    covariance = np.cov(pixels.T, bias=True) + VARIANCE_FLOOR * np.eye(3)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return ColourStatistics(pixels.mean(0), eigenvectors * np.sqrt(eigenvalues) @ eigenvectors.T)


def compute_grouped_colour_statistics(
    attribute: Literal["group_key", "source"], patches: Iterable[Patch]
) -> dict[str, ColourStatistics]:
    """Return the statistics of the patches that share each value of `attribute`, sorted by it."""
    images_by_group = defaultdict(list)
    for patch in patches:
        images_by_group[getattr(patch, attribute)].append(patch.pixels)
    return {
        name: compute_colour_statistics(images_by_group[name]) for name in sorted(images_by_group)
    }


def transfer_colours(
    image: np.ndarray, original: ColourStatistics, target: ColourStatistics
) -> np.ndarray:
    """Map the tissue of a uint8 RGB image from its `original` statistics to the `target` ones.

    The background is unchanged.
    """
    matrix = target.covariance_root @ np.linalg.inv(original.covariance_root)
    offset = target.mean - matrix @ original.mean
    recoloured = cv2.transform(image, np.column_stack([matrix, offset]))
    darkness = MIN_BACKGROUND_GREEN - image[..., 1].astype(np.float32)
    tissue_weights = np.clip(darkness / (MIN_BACKGROUND_GREEN - MAX_TISSUE_GREEN), 0, 1)
    return cv2.blendLinear(recoloured, image, tissue_weights, 1 - tissue_weights)
