"""The needle cores of a slide: their outlines, centre lines and lengths."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike

from panda_kit.tissue.centre_line import compute_path_distances, trace_centre_line
from panda_kit.tissue.core_grouping import FragmentGroup, group_fragments, split_by_label
from panda_kit.tissue.morphology import dilate_mask, erode_mask, find_nearest_indices
from panda_kit.tissue.segmentation import Tissue
from panda_kit.tissue.serial_sections import compute_profile, group_serial_sections
from panda_kit.tissue.slide_mask import EMPTY_MASK, SlideMask
from panda_kit.tissue.stains import OPTICAL_DENSITY

CLOSING_RADIUS_PX = 2  # mask pixels; narrower tears do not separate fragments
MIN_GAP_MM = 0.1  # a shorter stretch without tissue, such as a lumen, counts towards the length
OUTLINE_TOLERANCE_PX = 1.0  # mask pixels
MAX_LOCATE_DISTANCE_MM = 0.25


@dataclass(frozen=True)
class Core:
    """One section of one needle core. Coordinates are x and y in level-0 pixels.

    Attributes:
        index: Its index on the slide, from top to bottom.
        box: The bounding box: x, y, width and height.
        outlines: One polygon of shape (n, 2) for each fragment.
        centre_lines: One polyline of shape (n, 2) for each unbroken stretch, in order.
        length_mm: The length along the centre line, without the gaps between fragments.
        area_mm2: The area of its tissue.
        section_group: The lowest index among the serial sections of the same core. It equals
            `index` if no earlier section was recognised.
    """

    index: int
    box: tuple[int, int, int, int]
    outlines: tuple[np.ndarray, ...]
    centre_lines: tuple[np.ndarray, ...]
    length_mm: float
    area_mm2: float
    section_group: int


@dataclass(frozen=True)
class CoreMap:
    """A slide's cores, and two maps on one grid that assign every tissue pixel to a core.

    Debris that is too small to be a core takes the values of the nearest core's nearest pixel.

    Attributes:
        cores: The cores, in the order of their indices.
        labels: The core's index plus 1 on tissue, and 0 elsewhere.
        positions_mm: The position along the core's centre line, from 0 to its `length_mm`.
        pixel_mm: The side of one pixel of the maps.
    """

    cores: tuple[Core, ...] = ()
    labels: SlideMask = EMPTY_MASK
    positions_mm: SlideMask = EMPTY_MASK
    pixel_mm: float = 1.0

    def locate_points(self, x: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the core index and the position in mm of the tissue nearest to level-0 points.

        The index is -1 for a point more than 0.25 mm from any tissue.
        """
        x, y = np.broadcast_arrays(x, y)
        if not self.cores:
            return np.full(x.shape, -1), np.zeros(x.shape)
        labels = self.labels
        is_tissue = labels.values > 0
        point_rows = (y - labels.top) / labels.pixel_size
        point_columns = (x - labels.left) / labels.pixel_size
        nearest = find_nearest_indices(is_tissue)[
            point_rows.clip(0, is_tissue.shape[0] - 1).astype(np.intp),
            point_columns.clip(0, is_tissue.shape[1] - 1).astype(np.intp),
        ]
        rows, columns = (indices[nearest] for indices in np.nonzero(is_tissue))
        distances_px = np.hypot(rows + 0.5 - point_rows, columns + 0.5 - point_columns)
        is_near = distances_px * self.pixel_mm <= MAX_LOCATE_DISTANCE_MM
        indices = np.where(is_near, labels.values[rows, columns].astype(int) - 1, -1)
        return indices, np.where(is_near, self.positions_mm.values[rows, columns], 0)


def find_cores(tissue: Tissue, level0_microns_per_pixel: float) -> CoreMap:
    """Group segmented tissue, of which there must be some, into cores and measure them."""
    x, y, width, height = cv2.boundingRect(tissue.mask)
    box = np.s_[y : y + height, x : x + width]
    whole = tissue.build_slide_mask(tissue.mask, level0_microns_per_pixel)
    corner = complex(whole.left, whole.top) + complex(x, y) * whole.pixel_size
    pixel_mm = tissue.mask_pixel_mm

    is_tissue = tissue.mask[box] > 0
    closed = erode_mask(dilate_mask(tissue.mask, CLOSING_RADIUS_PX), CLOSING_RADIUS_PX)[box]
    fragment_count, fragment_labels = cv2.connectedComponents(closed)
    groups = group_fragments(fragment_labels, pixel_mm)
    groups.sort(key=lambda group: (group.hull.imag.min(), group.hull.real.min()))
    core_labels = np.zeros(fragment_count, np.min_scalar_type(len(groups)))
    for index, group in enumerate(groups):
        core_labels[group.labels] = index + 1
    labels = core_labels[np.asarray(fragment_labels, np.int32)]

    pixels = np.argwhere(labels)
    pixels_by_core = split_by_label(pixels, labels[labels > 0] - 1)
    green = tissue.thumbnail.pixels[box][..., 1]
    positions_mm = np.zeros(labels.shape, np.float32)
    measurements = []
    profiles = []
    for group, core_pixels in zip(groups, pixels_by_core, strict=True):
        rows, columns = core_pixels.T
        positions, lines, length_mm = _measure_core(core_pixels, group, pixel_mm)
        positions_mm[rows, columns] = positions
        measurements.append((lines, length_mm))
        profiles.append(compute_profile(positions, OPTICAL_DENSITY[green[rows, columns]]))

    def convert_points(points: np.ndarray) -> np.ndarray:
        level0_points = corner + points * whole.pixel_size
        return np.column_stack([level0_points.real, level0_points.imag])

    cores = []
    for index, section_group in enumerate(group_serial_sections(profiles)):
        core_pixels = pixels_by_core[index]
        lines, length_mm = measurements[index]
        edges = np.array([core_pixels.min(axis=0), core_pixels.max(axis=0) + 1]) @ [1j, 1]
        (left, top), (right, bottom) = np.rint(convert_points(edges)).astype(int).tolist()
        core = Core(
            index=index,
            box=(left, top, right - left, bottom - top),
            outlines=tuple(map(convert_points, _trace_outlines(core_pixels))),
            centre_lines=tuple(convert_points(line / pixel_mm) for line in lines),
            length_mm=length_mm,
            area_mm2=np.count_nonzero(is_tissue[tuple(core_pixels.T)]) * pixel_mm**2,
            section_group=section_group,
        )
        cores.append(core)

    is_debris = is_tissue & (labels == 0)
    if is_debris.any():
        nearest = tuple(pixels[find_nearest_indices(labels > 0)[is_debris]].T)
        labels[is_debris] = labels[nearest]
        positions_mm[is_debris] = positions_mm[nearest]
    return CoreMap(
        cores=tuple(cores),
        labels=SlideMask(labels * is_tissue, corner.real, corner.imag, whole.pixel_size),
        positions_mm=SlideMask(positions_mm, corner.real, corner.imag, whole.pixel_size),
        pixel_mm=pixel_mm,
    )


def _measure_core(
    pixels: np.ndarray, group: FragmentGroup, pixel_mm: float
) -> tuple[np.ndarray, list[np.ndarray], float]:
    """Return each pixel's position without gaps, the unbroken centre lines and the length, in mm.

    `pixels` holds a row and a column for each of the core's pixels.
    """
    points = (pixels + 0.5) @ [1j, 1] * pixel_mm
    vertices, positions = trace_centre_line(points, group.bridges, group.area_mm2)

    ordered = np.sort(positions)
    gap_indices = np.flatnonzero(np.diff(ordered) > MIN_GAP_MM)
    starts = np.concatenate([ordered[:1], ordered[gap_indices + 1]])
    ends = np.concatenate([ordered[gap_indices], ordered[-1:]])
    lengths = ends - starts + pixel_mm  # from pixel centres to pixel edges
    stretches = np.searchsorted(starts, positions, side="right") - 1
    shifts = np.cumsum(lengths) - lengths - starts + pixel_mm / 2

    distances = compute_path_distances(vertices)
    lines = []
    for start, end in zip(starts, ends, strict=True):
        inner_distances = distances[(distances > start) & (distances < end)]
        lines.append(np.interp([start, *inner_distances, end], distances, vertices))
    return positions + shifts[stretches], lines, float(lengths.sum())


def _trace_outlines(pixels: np.ndarray) -> list[np.ndarray]:
    """Return the outer contour of each fragment, as complex points in mask pixels."""
    top_left = pixels.min(axis=0) - 1
    mask = np.zeros(pixels.max(axis=0) - top_left + 2, np.uint8)
    mask[tuple((pixels - top_left).T)] = 255
    # Contours pass through pixel centres. Growing down and right by one pixel puts them on edges.
    mask = cv2.dilate(mask, np.ones((2, 2), np.uint8))
    outlines = []
    for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        polygon = cv2.approxPolyDP(contour, OUTLINE_TOLERANCE_PX, closed=True)
        vertices = polygon if len(polygon) >= 3 else contour
        outlines.append((vertices[:, 0] + top_left[::-1]) @ [1, 1j])
    return outlines
