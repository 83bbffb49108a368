"""The same tissue, as other scanners and laboratories would deliver it."""

import cv2
import numpy as np

from panda_kit.slides import open_slide
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP
from testing.slide_files import (
    repeat_pixels,
    to_array,
    write_ome,
    write_raster,
    write_sparse,
    write_tiff,
    zoom_image,
)

PEN_COLOURS = {
    "blue": (30, 60, 170),
    "green": (30, 130, 90),
    "black": (25, 22, 28),
    "red": (215, 35, 50),
}
BACKGROUND_TINTS = {
    "grey": (222, 222, 222),
    "yellow": (244, 238, 214),
    "blue": (222, 232, 246),
    "pink": (244, 226, 236),
}
JPEG_OPTIONS = {"compression": "jpeg", "compressionargs": {"level": 85}}


def find_real_biopsies(data_directory):
    """Return the path and the pixel size to give for each of the six real biopsies, by id."""
    paths = [
        *(data_directory / "panda/train_images").glob("*.tiff"),
        *(data_directory / "biopsies").glob("*.png"),
    ]
    return {
        path.stem: (path, PANDA_LEVEL1_MPP if path.suffix == ".png" else None)
        for path in sorted(paths)
    }


def read_level1_pixels(path, mpp):
    """Return a slide's pixels at PANDA_LEVEL1_MPP."""
    return to_array(open_slide(path, mpp).read_image(PANDA_LEVEL1_MPP))


def pad_image(pixels, value, top=301, left=157):
    """Add margins of unequal widths in which every channel is `value`."""
    margins = top, 90, left, 411
    return cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_CONSTANT, value=(value,) * 4)


def add_alpha(pixels):
    """Add an opaque alpha channel."""
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA)


def tint_image(pixels, colour, noise=1.5):
    """Scale the channels so that white becomes `colour`, and add Gaussian noise of this sigma."""
    sensor_noise = np.random.default_rng(0).standard_normal(pixels.shape, np.float32) * noise
    return cv2.convertScaleAbs(pixels * (np.float32(colour) / 255) + sensor_noise)


def apply_ink(pixels, mask, colour):
    """Cover a uint8 mask with ink that transmits `colour` / 255 of the light."""
    opacity = cv2.GaussianBlur(mask, (0, 0), 3)[..., None] / np.float32(255)
    return np.rint(pixels * (1 - opacity * (1 - np.float32(colour) / 255))).astype(np.uint8)


def add_pen_marks(pixels, colour):
    """Draw dots 0.4 mm wide and strokes 0.2 mm wide, at least 0.15 mm from the tissue."""
    mask = np.zeros(pixels.shape[:2], np.uint8)
    height, width = mask.shape
    for x, y in (0, 0), (width, 0), (0, height), (width, height):
        cv2.circle(mask, (abs(x - 120), abs(y - 120)), 100, 255, -1)
    cv2.line(mask, (0, height // 3), (width, height // 2), 255, 100)
    cv2.line(mask, (width // 3, 0), (width // 2, height), 255, 100)
    tissue_mask = cv2.inRange(pixels[..., 1], 0, 225)
    mask[cv2.dilate(tissue_mask, np.ones((161, 161), np.uint8)) > 0] = 0
    return apply_ink(pixels, mask, colour)


def add_coverslip_edge(pixels):
    """Add white margins, and draw dark lines in the top and left ones."""
    pixels = pad_image(pixels, 255)
    mask = np.zeros(pixels.shape[:2], np.uint8)
    cv2.line(mask, (0, 40), (pixels.shape[1], 110), 255, 24)
    cv2.line(mask, (50, 0), (20, len(pixels)), 255, 24)
    return apply_ink(pixels, mask, (90, 90, 88))


def _make_writer(transform=np.asarray, *arguments, **options):
    """Return a function that writes `transform(pixels, *arguments)` as a TIFF with `options`."""
    return lambda path, pixels: write_tiff(path, transform(pixels, *arguments), **options)


def _add_transparent_margins(pixels):
    return pad_image(add_alpha(pixels), 0)


def _add_pen_on_yellow_background(pixels):
    return tint_image(add_pen_marks(pixels, PEN_COLOURS["green"]), BACKGROUND_TINTS["yellow"])


# Each writer takes a path and pixels at PANDA_LEVEL1_MPP. These keep every pixel, and the canvas.
LOSSLESS_VARIANTS = {
    "LZW strips": _make_writer(tile=None, compression="lzw", rowsperstrip=37),
    "OME-TIFF": write_ome,
    "PNG": write_raster,
    "16 bits": _make_writer(np.multiply, np.uint16(257)),
    "planar": _make_writer(np.moveaxis, 2, 0, planarconfig="separate"),
    "tiles without bytes": write_sparse,
    "twice the pixels": _make_writer(repeat_pixels, 2, mpp=PANDA_LEVEL1_MPP / 2),
    "twice the pixels, a pyramid": _make_writer(
        repeat_pixels, 2, mpp=PANDA_LEVEL1_MPP / 2, downsamples=(1, 2, 4)
    ),
    "black frame": _make_writer(pad_image, 0),
}
MARGIN_VARIANTS = {
    "white margins": _make_writer(pad_image, 255),
    "transparent margins": _make_writer(_add_transparent_margins, extrasamples=["unassalpha"]),
}
ARTEFACT_VARIANTS = {
    **{f"{name} pen": _make_writer(add_pen_marks, colour) for name, colour in PEN_COLOURS.items()},
    "coverslip edge": _make_writer(add_coverslip_edge),
}
LOSSY_VARIANTS = {
    "JPEG": _make_writer(**JPEG_OPTIONS),
    "JPEG 2000": _make_writer(compression="jpeg2000", compressionargs={"level": 45}),
    "black frame in JPEG": _make_writer(pad_image, 0, **JPEG_OPTIONS),
    **{
        f"{mpp} µm/px": _make_writer(zoom_image, PANDA_LEVEL1_MPP / mpp, mpp=mpp)
        for mpp in (1.0, 1.4, 2.1)
    },
    **{
        f"{name} background": _make_writer(tint_image, colour)
        for name, colour in BACKGROUND_TINTS.items()
    },
    "pen on yellow background in JPEG": _make_writer(_add_pen_on_yellow_background, **JPEG_OPTIONS),
}
VARIANTS = LOSSLESS_VARIANTS | MARGIN_VARIANTS | ARTEFACT_VARIANTS | LOSSY_VARIANTS


def write_variant(name, pixels, directory):
    """Write one of VARIANTS, and return its path and the pixel size to give with it."""
    path = directory / ("slide.png" if name == "PNG" else "slide.tiff")
    return VARIANTS[name](path, pixels), PANDA_LEVEL1_MPP if name == "PNG" else None
