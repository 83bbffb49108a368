"""Operations on masks, which are 8-bit arrays of 0 and 255."""

import cv2
import numpy as np


def mask_in_range(pixels: np.ndarray, lower: tuple[int, ...], upper: tuple[int, ...]) -> np.ndarray:
    """Return the mask of pixels with every channel between `lower` and `upper`, inclusive."""
    return cv2.inRange(pixels, lower, upper)


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Dilate by a square that extends `radius` pixels from its centre."""
    return cv2.dilate(mask, _build_square_kernel(radius))


def erode_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Erode by a square that extends `radius` pixels from its centre."""
    return cv2.erode(mask, _build_square_kernel(radius))


def remove_thin_structures(mask: np.ndarray) -> np.ndarray:
    """Remove whatever is less than three pixels wide."""
    return dilate_mask(erode_mask(mask, 1), 1)


def fill_holes(mask: np.ndarray, max_area_px: float) -> np.ndarray:
    """Return a copy of `mask` in which holes smaller than `max_area_px` are filled."""
    filled = mask.copy()
    contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    for contour in contours:
        if cv2.contourArea(contour) < max_area_px:
            cv2.fillPoly(filled, [contour], 255)
    return filled


def count_pixels(mask: np.ndarray) -> int:
    """Return the number of pixels that are set."""
    return cv2.countNonZero(mask)


def select_seeded_components(
    mask: np.ndarray, seeds: np.ndarray, min_seed_count: float
) -> np.ndarray:
    """Keep the connected components of `mask` with at least `min_seed_count` pixels of `seeds`."""
    selected = np.zeros_like(mask)
    if count_pixels(seeds) >= min_seed_count:
        label_count, labels = cv2.connectedComponents(mask)
        indices = np.flatnonzero(mask > 0)
        pixel_labels = labels.ravel()[indices].astype(np.intp)
        seed_counts = np.bincount(pixel_labels[seeds.ravel()[indices] > 0], minlength=label_count)
        is_selected = seed_counts >= min_seed_count
        selected.ravel()[indices[is_selected[pixel_labels]]] = 255
    return selected


def find_uniform_regions(pixels: np.ndarray, radius: int, max_range: int) -> np.ndarray:
    """Return the mask of pixels around which green varies by at most `max_range` grey levels.

    Green is the channel that both stains absorb. The neighbourhood extends `radius` pixels.
    """
    green = cv2.extractChannel(pixels, 1)
    local_range = dilate_mask(green, radius) - erode_mask(green, radius)
    return mask_in_range(local_range, (0,), (max_range,))


def find_nearest_indices(is_set: np.ndarray) -> np.ndarray:
    """Return for each pixel the nearest true pixel, as an index into `values[is_set]`."""
    _, numbers = cv2.distanceTransformWithLabels(
        (~is_set).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    return numbers - 1


def _build_square_kernel(radius: int) -> np.ndarray:
    side_length = 2 * radius + 1
    return np.ones((side_length, side_length), np.uint8)
