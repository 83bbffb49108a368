"""Selection of large squares first, then of smaller ones from what remains."""

import math
from collections.abc import Sequence

from panda_kit.slides import SparseImage
from panda_kit.tiling.selectors.grid import (
    Shift,
    Square,
    compute_centred_origin,
    list_grid_squares,
    rank_squares,
)


def select_multiscale_squares(
    image: SparseImage, tiers: Sequence[tuple[int, int]], side_length: int, shift: Shift
) -> list[Square | None]:
    """Return a mosaic's pieces in reading order, with None for a piece that is absent or repeated.

    Each tier is a count of squares and a multiple of `side_length`. The tiers' grids share a
    corner, so two squares overlap only in whole pieces.
    """
    column_count = math.isqrt(sum(count * multiple**2 for count, multiple in tiers))
    origin = compute_centred_origin(image, tiers[0][1] * side_length, shift)
    used_pieces: set[Square] = set()
    mosaic: list[Square | None] = [None] * column_count**2
    first_row = 0
    for count, multiple in tiers:
        squares = list_grid_squares(image, origin._replace(side_length=multiple * side_length))
        squares = _sort_by_remaining_darkness(image, squares, used_pieces, side_length)
        for index, square in enumerate(squares[:count]):
            square_row, square_column = divmod(index, column_count // multiple)
            for (piece_row, piece_column), piece in _split_square(square, side_length).items():
                if piece not in used_pieces:
                    row = first_row + square_row * multiple + piece_row
                    column = square_column * multiple + piece_column
                    mosaic[row * column_count + column] = piece
                    used_pieces.add(piece)
        first_row += count * multiple**2 // column_count
    return mosaic


def _sort_by_remaining_darkness(
    image: SparseImage, squares: list[Square], used_pieces: set[Square], side_length: int
) -> list[Square]:
    """Sort squares as if `used_pieces` were white."""
    darkness: dict[Square, float] = {}
    for square in squares:
        total = image.sum_darkness(*square.box)
        if total:
            overlap = used_pieces.intersection(_split_square(square, side_length).values())
            darkness[square] = total - sum(image.sum_darkness(*piece.box) for piece in overlap)
    return rank_squares(darkness)


def _split_square(square: Square, side_length: int) -> dict[tuple[int, int], Square]:
    """Return a square's pieces of `side_length` px, by row and column."""
    indices = range(square.side_length // side_length)
    return {
        (row, column): Square(
            square.x + column * side_length, square.y + row * side_length, side_length
        )
        for row in indices
        for column in indices
    }
