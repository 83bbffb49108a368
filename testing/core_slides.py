"""Slides with several cores of known length, assembled from images of single cores."""

from dataclasses import dataclass

import cv2
import numpy as np

MICRONS_PER_PIXEL = 1.94
WHITE = (255, 255, 255)
CONTACT_DOWNSAMPLE = 16  # of the masks with which cores are pushed together


@dataclass(frozen=True)
class StraightCore:
    """A core whose centre line is its image's middle row, and its length without gaps."""

    pixels: np.ndarray
    length_mm: float


def convert_to_pixels(length_mm):
    return round(1000 * length_mm / MICRONS_PER_PIXEL)


def find_tissue_pixels(pixels):
    """Return a mask of pink pixels, by a rule that is independent of the kit's segmentation."""
    red, green, blue = cv2.split(pixels)
    return cv2.medianBlur(cv2.inRange(cv2.subtract(cv2.min(red, blue), green), 8, 255), 5)


def straighten_core(pixels, half_width_mm=0.75, smoothing_mm=0.5):
    """Resample a roughly straight biopsy along the path of its cross-sections' centroids."""
    rows, columns = np.nonzero(find_tissue_pixels(pixels))
    points = columns + 1j * rows
    centroid = points.mean()
    axis = np.exp(0.5j * np.angle(np.mean((points - centroid) ** 2)))
    points = (points - centroid) / axis
    steps = (points.real - points.real.min()).astype(int)
    sums = np.column_stack([np.bincount(steps, points.imag), np.bincount(steps)])
    sums = cv2.GaussianBlur(sums, (1, 0), sigmaX=0, sigmaY=convert_to_pixels(smoothing_mm))
    path = points.real.min() + np.arange(len(sums)) + 1j * sums[:, 0] / sums[:, 1]
    distances = np.cumsum(np.abs(np.diff(path, prepend=path[0])))
    path = centroid + axis * np.interp(np.arange(int(distances[-1])), distances, path)

    half_width = convert_to_pixels(half_width_mm)
    samples = path + 1j * np.gradient(path) * np.arange(-half_width, half_width)[:, None]
    straight = _sample_image(pixels, samples)
    mask = find_tissue_pixels(straight)
    straight[cv2.dilate(mask, np.ones((15, 15), np.uint8)) == 0] = WHITE
    length_px = np.count_nonzero(np.count_nonzero(mask, axis=0) >= convert_to_pixels(0.02))
    return StraightCore(straight, length_px * MICRONS_PER_PIXEL / 1000)


def break_core(core, rng, break_count):
    """Insert gaps of 0.15 to 0.7 mm where the core is whole, which leaves its length unchanged."""
    has_tissue = np.count_nonzero(find_tissue_pixels(core.pixels), axis=0) >= convert_to_pixels(0.1)
    margin = convert_to_pixels(0.4)
    is_interior = np.convolve(has_tissue, np.ones(2 * margin), "same") == 2 * margin
    columns = np.sort(rng.choice(np.flatnonzero(is_interior), break_count))
    columns = columns[np.diff(columns, prepend=-margin) >= margin]
    pieces = []
    for piece in np.split(core.pixels, columns, axis=1):
        gap_px = convert_to_pixels(rng.uniform(0.15, 0.7))
        pieces.append(cv2.copyMakeBorder(piece, 0, 0, 0, gap_px, cv2.BORDER_CONSTANT, value=WHITE))
    return StraightCore(np.hstack(pieces), core.length_mm)


def bend_core(core, bend_degrees, rotation_degrees):
    """Return the core on a circular arc of `bend_degrees`, rotated. Its length is unchanged."""
    height, width = core.pixels.shape[:2]
    radius = width / np.radians(bend_degrees)
    rotor = np.exp(1j * np.radians(rotation_degrees))
    arc = rotor * 1j * radius * (1 - np.exp(1j * np.linspace(-0.5, 0.5, 50) * width / radius))
    corner = complex(arc.real.min(), arc.imag.min()) - height * (0.5 + 0.5j)
    xs = np.arange(np.ptp(arc.real) + height, dtype=np.float32)
    ys = np.arange(np.ptp(arc.imag) + height, dtype=np.float32)
    points = xs + 1j * ys[:, None] + np.complex64(corner)
    relative = 1 - points / np.complex64(rotor * 1j * radius)
    along = np.angle(relative) * np.float32(radius) + width / 2
    across = (1 - np.abs(relative)) * np.float32(radius) + height / 2
    return _sample_image(core.pixels, along + 1j * across)


def simulate_serial_section(core, rng):
    """Return another section of the core: trimmed, stretched, deformed, restained and flipped."""
    height, width = core.pixels.shape[:2]
    stretch = rng.uniform(0.96, 1.04)
    start, end = rng.uniform(0, 0.06, 2) * width
    xs = np.arange(start, width - end, 1 / stretch, dtype=np.float32)
    points = xs + 1j * np.arange(height, dtype=np.float32)[:, None]
    node_spacing = convert_to_pixels(0.3)
    shape = (height // node_spacing + 2, len(xs) // node_spacing + 2, 2)
    shifts = rng.normal(0, convert_to_pixels(0.03), shape).astype(np.float32)
    shifts = cv2.resize(shifts, (len(xs), height), interpolation=cv2.INTER_CUBIC)
    pixels = _sample_image(core.pixels, points + shifts[..., 0] + 1j * shifts[..., 1])
    pixels = 255 - cv2.convertScaleAbs(255 - pixels, alpha=rng.uniform(0.8, 1.1))
    length_mm = core.length_mm * len(xs) / width
    return StraightCore(pixels[:, :: rng.choice([-1, 1])].copy(), length_mm)


def assemble_slide(images, gap_mm):
    """Stack images downwards, each raised until its tissue is `gap_mm` from the tissue above.

    Returns the slide's pixels and the row at which each image starts.
    """
    scale = CONTACT_DOWNSAMPLE
    column_count = max(image.shape[1] for image in images) // scale + 1
    radius = int(np.ceil(convert_to_pixels(gap_mm) / scale))
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1, 2 * radius + 1))
    first_free_rows = np.zeros(column_count, int)
    tops = []
    for image in images:
        mask = np.zeros((len(image) // scale + 1 + radius, column_count), np.uint8)
        mask[tuple(np.argwhere(find_tissue_pixels(image)).T // scale)] = 1
        top = max((first_free_rows - mask.argmax(axis=0))[mask.any(axis=0)].max(), 0)
        reserved = cv2.dilate(mask, kernel)
        bottoms = np.where(reserved.any(axis=0), top + len(mask) - reserved[::-1].argmax(axis=0), 0)
        first_free_rows = np.maximum(first_free_rows, bottoms)
        tops.append(top * scale)

    height = max(top + len(image) for top, image in zip(tops, images, strict=True))
    slide = np.full((height, column_count * scale, 3), 255, np.uint8)
    for top, image in zip(tops, images, strict=True):
        region = slide[top : top + len(image), : image.shape[1]]
        np.minimum(region, image, out=region)
    return slide, tops


def _sample_image(pixels, points):
    xs = points.real.astype(np.float32)
    ys = points.imag.astype(np.float32)
    return cv2.remap(pixels, xs, ys, cv2.INTER_LINEAR, borderValue=WHITE)
