"""Groups of related slides, and stratified folds that never split a group."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from panda_kit.errors import KitError
from panda_kit.tables import ID_COLUMN, read_rows

GROUP_COLUMN = ("group_id", "group")
Links = Iterable[Iterable[str]]  # Each link is a set of image ids that must share a fold.


def assign_groups(image_ids: Sequence[str], links: Links) -> np.ndarray:
    """Return a group index for each id. Directly or transitively linked ids share their index."""
    components = DisjointSet(image_ids)
    for first_id, *other_ids in links:
        for other_id in other_ids:
            components.add(first_id)
            components.add(other_id)
            components.merge(first_id, other_id)
    return _enumerate_values(components[image_id] for image_id in image_ids)


def link_by_value(image_ids: Sequence[str], values: Iterable[Hashable | None]) -> list[list[str]]:
    """Return one link for each distinct value, such as a patient id. None is not linked."""
    links: dict[Hashable, list[str]] = {}
    for image_id, value in zip(image_ids, values, strict=True):
        if value is not None:
            links.setdefault(value, []).append(image_id)
    return list(links.values())


def read_group_links(path: Path, image_ids: Sequence[str]) -> list[list[str]]:
    """Return the links in a table of image and group ids, which must name one of `image_ids`."""
    rows = read_rows(path, [[ID_COLUMN], [GROUP_COLUMN]])
    rows = [row for row in rows if row.parse_cell(ID_COLUMN, str)]
    links = link_by_value(
        [row.parse_cell(ID_COLUMN, str) or "" for row in rows],
        [row.parse_cell(GROUP_COLUMN, str) for row in rows],
    )
    if set(image_ids).isdisjoint(image_id for link in links for image_id in link):
        raise KitError(f"{path}: assigns a group to no slide of the label table")
    return links


def find_near_duplicates(
    image_ids: Sequence[str], hashes: Sequence[str], similarity: float
) -> Iterator[list[str]]:
    """Link slides whose hexadecimal hashes agree in more than `similarity` of their bits."""
    words = np.stack([np.frombuffer(bytes.fromhex(text), np.uint64) for text in hashes], axis=1)
    bit_count = 64 * len(words)
    for index, image_id in enumerate(image_ids):
        distances = np.bitwise_count(words[:, :index] ^ words[:, index, None]).sum(0)
        is_duplicate = (distances < (1 - similarity) * bit_count) | (distances == 0)
        yield [image_id, *(image_ids[match] for match in np.flatnonzero(is_duplicate).tolist())]


def assign_folds(
    strata: Sequence[Hashable], groups: np.ndarray, fold_count: int, seed: int
) -> np.ndarray:
    """Return a fold index for each item, balancing the strata without splitting a group.

    Groups are assigned in order of decreasing size, each to the fold that holds the smallest
    fraction of its strata. Ties go to the smallest fold.

    Args:
        strata: Each item's stratum, such as its centre and grade.
        groups: Each item's group index, from 0 with no gaps.
        fold_count: The number of folds.
        seed: Seeds the order of groups of equal size.
    """
    stratum_indices = _enumerate_values(strata)
    group_counts = np.zeros((groups.max() + 1, stratum_indices.max() + 1))
    np.add.at(group_counts, (groups, stratum_indices), 1)
    stratum_weights = 1 / group_counts.sum(0)

    shuffled_groups = np.random.default_rng(seed).permutation(len(group_counts))
    size_order = np.argsort(-group_counts[shuffled_groups].sum(1), kind="stable")
    fold_counts = np.zeros((fold_count, len(stratum_weights)))
    group_folds = np.zeros(len(group_counts), int)
    for group in shuffled_groups[size_order]:
        costs = (fold_counts * group_counts[group] * stratum_weights).sum(1).round(9)
        fold = np.lexsort((fold_counts.sum(1), costs))[0]
        group_folds[group] = fold
        fold_counts[fold] += group_counts[group]
    return group_folds[groups]


def _enumerate_values(values: Iterable[Hashable]) -> np.ndarray:
    """Replace each value by its index among the distinct values, in order of first appearance."""
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(value, len(indices)) for value in values])
