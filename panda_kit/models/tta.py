"""The views of test-time augmentation (TTA), and the resizing of tiles for a network."""

from typing import Literal, NamedTuple, get_args

import cv2
import numpy as np

Orientation = Literal[
    "identity", "mirror", "flip", "turn180", "transpose", "turn90", "turn270", "antitranspose"
]
View = Literal[Orientation, "shuffled"]  # "shuffled" permutes a mosaic's tiles, and rotates none
VIEWS: tuple[View, ...] = get_args(Orientation)


class ViewTransform(NamedTuple):
    """A view as array operations on (..., height, width, 3).

    Attributes:
        is_transposed: Whether height and width are swapped first.
        flipped_axes: The axes that are then reversed.
    """

    is_transposed: bool
    flipped_axes: tuple[int, ...]


_HEIGHT_AXIS = -3
_WIDTH_AXIS = -2
_VIEW_TRANSFORMS: dict[View, ViewTransform] = {
    "identity": ViewTransform(False, ()),
    "mirror": ViewTransform(False, (_WIDTH_AXIS,)),
    "flip": ViewTransform(False, (_HEIGHT_AXIS,)),
    "turn180": ViewTransform(False, (_HEIGHT_AXIS, _WIDTH_AXIS)),
    "transpose": ViewTransform(True, ()),
    "turn90": ViewTransform(True, (_WIDTH_AXIS,)),
    "turn270": ViewTransform(True, (_HEIGHT_AXIS,)),
    "antitranspose": ViewTransform(True, (_HEIGHT_AXIS, _WIDTH_AXIS)),
    "shuffled": ViewTransform(False, ()),
}
_OPENCV_FLIP_CODES = {(_WIDTH_AXIS,): 1, (_HEIGHT_AXIS,): 0, (_HEIGHT_AXIS, _WIDTH_AXIS): -1}


def resize_tiles(tiles: np.ndarray, size: int | None) -> np.ndarray:
    """Resize square tiles by area interpolation.

    Args:
        tiles: Pixels of shape (tiles, side, side, 3).
        size: The new side length in pixels. None keeps the tiles unchanged.
    """
    if size is None or size == tiles.shape[1]:
        return tiles
    return np.stack(
        [cv2.resize(tile, (size, size), interpolation=cv2.INTER_AREA) for tile in tiles]
    )


def get_view_transform(view: View) -> ViewTransform:
    """Return the array operations of a view. Rotations are clockwise."""
    return _VIEW_TRANSFORMS[view]


def apply_view(image: np.ndarray, view: View) -> np.ndarray:
    """Rotate or flip one image of shape (height, width, 3)."""
    transform = get_view_transform(view)
    if transform.is_transposed:
        image = cv2.transpose(image)
    if transform.flipped_axes:
        image = cv2.flip(image, _OPENCV_FLIP_CODES[transform.flipped_axes])
    return image
