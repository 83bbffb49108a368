"""Grouping of tissue fragments into needle cores. Points are complex, x + iy, in millimetres."""

from dataclasses import dataclass

import cv2
import numpy as np

from panda_kit.tissue.morphology import find_nearest_indices

MAX_FRAGMENT_GAP_MM = 0.93  # tissue 1 mm away is another core; the difference covers rounding
MIN_FRAGMENT_MM2 = 0.015  # a smaller speck neither joins fragments nor adds to a length
# Two groups of at least this length are joined only end to end.
MIN_ORIENTED_LENGTH_MM = 2.0
MAX_CONTACT_TO_END_MM = 1.3  # about the width of a core
MIN_JOINT_ANGLE_DEGREES = 60  # 180 is a straight core, and 0 is two cores side by side
# A group is debris if it is smaller than this area and than this fraction of the largest group.
MAX_DEBRIS_MM2 = 0.3
MAX_DEBRIS_FRACTION = 0.2

Bridge = tuple[complex, complex]  # the nearest points of two fragments


@dataclass
class FragmentGroup:
    """Fragments that belong to one core.

    Attributes:
        labels: The fragments' connected-component labels.
        bridges: Segments across the gaps, which connect all the fragments.
        hull: The vertices of the convex hull.
        centroid: The centre of mass.
        area_mm2: The area of the fragments.
    """

    labels: list[int]
    bridges: list[Bridge]
    hull: np.ndarray
    centroid: complex
    area_mm2: float

    def find_ends(self) -> tuple[complex, complex]:
        """Return the two points that are farthest apart."""
        distances = np.abs(self.hull[:, None] - self.hull)
        first, second = divmod(int(distances.argmax()), len(self.hull))
        return self.hull[first], self.hull[second]

    def absorb_group(self, other: "FragmentGroup", bridge: Bridge) -> None:
        """Add the fragments of `other`, which `bridge` connects to this group."""
        self.labels += other.labels
        self.bridges += [*other.bridges, bridge]
        self.hull = _compute_hull(np.concatenate([self.hull, other.hull]))
        self.area_mm2 += other.area_mm2
        self.centroid += (other.centroid - self.centroid) * other.area_mm2 / self.area_mm2


def group_fragments(labels: np.ndarray, pixel_mm: float) -> list[FragmentGroup]:
    """Return at least one group, joining the nearest fragments first and omitting debris.

    Args:
        labels: The connected components of a tissue mask, numbered from 1.
        pixel_mm: The side of one pixel of `labels`.
    """
    rows, columns = np.nonzero(labels)
    points = (columns + 0.5 + 1j * (rows + 0.5)) * pixel_mm
    points_by_label = split_by_label(points, labels[rows, columns] - 1)
    min_point_count = min(MIN_FRAGMENT_MM2 / pixel_mm**2, max(map(len, points_by_label)))
    groups = {
        label: FragmentGroup(
            labels=[label],
            bridges=[],
            hull=_compute_hull(fragment),
            centroid=fragment.mean(),
            area_mm2=len(fragment) * pixel_mm**2,
        )
        for label, fragment in enumerate(points_by_label, 1)
        if len(fragment) >= min_point_count
    }
    if len(groups) > 1:
        _join_neighbours(groups, np.where(np.isin(labels, list(groups)), labels, 0), pixel_mm)

    distinct_groups = [group for label, group in groups.items() if group.labels[0] == label]
    largest_mm2 = max(group.area_mm2 for group in distinct_groups)
    min_area_mm2 = min(MAX_DEBRIS_MM2, MAX_DEBRIS_FRACTION * largest_mm2)
    return [group for group in distinct_groups if group.area_mm2 >= min_area_mm2]


def split_by_label(values: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Return the values with label 0, those with label 1, and so on."""
    order = np.argsort(labels, kind="stable")
    return np.split(values[order], np.cumsum(np.bincount(labels))[:-1])


def _join_neighbours(groups: dict[int, FragmentGroup], labels: np.ndarray, pixel_mm: float) -> None:
    """Merge groups in place, so that the labels of one core map to the same group."""
    for first_label, second_label, bridge in _find_bridges(labels, pixel_mm):
        first = groups[first_label]
        second = groups[second_label]
        if first is second or not _can_join(first, second, bridge):
            continue
        if len(first.labels) < len(second.labels):
            first, second = second, first
        first.absorb_group(second, bridge)
        groups.update(dict.fromkeys(second.labels, first))


def _find_bridges(labels: np.ndarray, pixel_mm: float) -> list[tuple[int, int, Bridge]]:
    """Return the shortest bridge between each pair of nearby fragments, the shortest first.

    Such bridges cross the borders of the fragments' Voronoi regions, so time is linear in the area.
    """
    rows, columns = np.nonzero(labels)
    points = (columns + 0.5 + 1j * (rows + 0.5)) * pixel_mm
    point_labels = labels[rows, columns]
    nearest = find_nearest_indices(labels > 0)
    regions = point_labels[nearest]

    pairs = []
    for before, after in (np.s_[:-1], np.s_[1:]), (np.s_[:, :-1], np.s_[:, 1:]):
        is_border = regions[before] != regions[after]
        pairs.append(np.column_stack([nearest[before][is_border], nearest[after][is_border]]))
    ends = np.concatenate(pairs)
    gaps_mm = np.abs(points[ends[:, 0]] - points[ends[:, 1]])
    order = np.argsort(gaps_mm, kind="stable")
    ends = ends[order[gaps_mm[order] <= MAX_FRAGMENT_GAP_MM]]
    _, shortest = np.unique(np.sort(point_labels[ends], axis=1), axis=0, return_index=True)
    return [
        (int(point_labels[start]), int(point_labels[end]), (points[start], points[end]))
        for start, end in ends[np.sort(shortest)]
    ]


def _can_join(first: FragmentGroup, second: FragmentGroup, bridge: Bridge) -> bool:
    is_at_ends = True
    for group, contact in zip((first, second), bridge, strict=True):
        start, end = group.find_ends()
        if abs(end - start) < MIN_ORIENTED_LENGTH_MM:
            return True
        is_at_ends &= min(abs(contact - start), abs(contact - end)) <= MAX_CONTACT_TO_END_MM
    turn = (first.centroid - bridge[0]) * np.conj(second.centroid - bridge[1])
    return bool(is_at_ends and abs(np.angle(turn, deg=True)) >= MIN_JOINT_ANGLE_DEGREES)


def _compute_hull(points: np.ndarray) -> np.ndarray:
    coordinates = np.column_stack([points.real, points.imag]).astype(np.float32)
    return points[cv2.convexHull(coordinates, returnPoints=False).ravel().astype(np.intp)]
