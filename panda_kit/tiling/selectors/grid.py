"""Selection of squares on a regular grid."""

from collections.abc import Iterable
from typing import NamedTuple

from panda_kit.slides import SparseImage
from panda_kit.tissue.segmentation import Tissue

Shift = tuple[float, float]  # x and y, in fractions of a tile


class Square(NamedTuple):
    """The upper left corner and the side of a square, in an image's pixels."""

    x: int
    y: int
    side_length: int

    @classmethod
    def from_centre(cls, centre: complex, side_length: int) -> "Square":
        """Return the square that is centred nearest to the point x + iy."""
        half = side_length / 2
        return cls(round(centre.real - half), round(centre.imag - half), side_length)

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The x, y, width and height."""
        return self.x, self.y, self.side_length, self.side_length


def select_darkest_squares(image: SparseImage, side_length: int, shift: Shift) -> list[Square]:
    """Return every square of a centred grid that is not white, darkest first."""
    origin = compute_centred_origin(image, side_length, shift)
    return sort_by_darkness(image, list_grid_squares(image, origin))


def select_tissue_squares(
    tissue: Tissue, min_fraction: float, side_length: int, shift: Shift
) -> list[Square]:
    """Return the squares with at least `min_fraction` of tissue, darkest first.

    The grid passes through the tissue's centroid, so margins do not move it.
    """
    origin = _shift_square(*tissue.compute_centroid(), side_length, shift)
    squares = list_grid_squares(tissue.image, origin)
    fractions = {square: tissue.compute_tissue_fraction(*square) for square in squares}
    min_fraction = min(min_fraction, max(fractions.values()))  # a speck still gets its tile
    selected = [square for square in squares if fractions[square] >= min_fraction]
    return sort_by_darkness(tissue.image, selected)


def compute_centred_origin(image: SparseImage, side_length: int, shift: Shift) -> Square:
    """Return the first square of a grid that is centred on the canvas, as PANDA teams' were."""
    padding_x = -image.width % side_length
    padding_y = -image.height % side_length
    return _shift_square(-(padding_x // 2), -(padding_y // 2), side_length, shift)


def list_grid_squares(image: SparseImage, origin: Square) -> list[Square]:
    """Return, in reading order, the squares of `origin`'s grid that overlap a stored block."""
    side_length = origin.side_length
    corners = set()
    for _, x, y, pixels in image.iter_blocks():
        tops = range(y - (y - origin.y) % side_length, y + pixels.shape[0], side_length)
        lefts = range(x - (x - origin.x) % side_length, x + pixels.shape[1], side_length)
        corners |= {(top, left) for top in tops for left in lefts}
    return [Square(left, top, side_length) for top, left in sorted(corners)]


def sort_by_darkness(image: SparseImage, squares: Iterable[Square]) -> list[Square]:
    """Return the squares that are not white, darkest first."""
    return rank_squares({square: image.sum_darkness(*square.box) for square in squares})


def rank_squares(scores: dict[Square, float]) -> list[Square]:
    """Return the squares whose score is not zero, by descending score. Ties keep their order."""
    squares = [square for square, score in scores.items() if score]
    return sorted(squares, key=scores.__getitem__, reverse=True)


def _shift_square(x: int, y: int, side_length: int, shift: Shift) -> Square:
    return Square(x - round(shift[0] * side_length), y - round(shift[1] * side_length), side_length)
