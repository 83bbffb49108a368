"""Small TIFF, PNG and JPEG slides as scanners and converters write them, and pixel helpers."""

import functools
import math
import zlib

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile

from panda_kit.errors import SlideError
from panda_kit.slides import open_slide
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP, SyntheticSlide

APERIO_HEADER = "Aperio Image Library v12.0.15\r\n"
LABEL_COLOUR = 0, 200, 0
TILE_SIZE = 256
HUGE_TILE_SIZE = 512
HUGE_DISTINCT_TILE_COUNT = 64


@functools.cache
def render_core():
    """Return a read-only synthetic core on white, 1024 × 512 px at PANDA_LEVEL1_MPP."""
    pixels = to_array(SyntheticSlide(3, 0, 1024, 512, 800).render_image())
    pixels.flags.writeable = False
    return pixels


def render_label():
    """Return a stand-in for a label or macro image. It is green, which no tissue is."""
    return np.full((256, 512, 3), LABEL_COLOUR, np.uint8)


def to_array(image):
    """Return a SparseImage as a dense array."""
    return image.crop(0, 0, image.width, image.height)


def read_level0(path, mpp=None):
    """Return the pixels of a slide's finest level."""
    return to_array(open_slide(path, mpp).read_level(0))


def get_rejection_reason(path, mpp=None):
    """Assert that a file cannot be read at PANDA_LEVEL1_MPP, and return the reason."""
    with pytest.raises(SlideError) as raised:
        open_slide(path, mpp).read_image(PANDA_LEVEL1_MPP)
    assert str(path) in str(raised.value)
    return raised.value.reason


def compute_mean_difference(pixels, expected):
    """Assert that two images have one shape, and return their mean absolute difference."""
    assert pixels.shape == expected.shape
    return cv2.absdiff(pixels, expected).mean()


def zoom_image(pixels, zoom):
    """Resize an image by a factor."""
    if zoom == 1:
        return pixels
    interpolation = cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC
    return cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=interpolation)


def repeat_pixels(pixels, factor):
    """Enlarge an image so that downsampling by `factor` restores it exactly."""
    return cv2.resize(pixels, None, fx=factor, fy=factor, interpolation=cv2.INTER_NEAREST)


def split_into_tiles(pixels):
    """Return an image's tiles of TILE_SIZE px in row-major order, padded at the edges."""
    padding = [(0, -side % TILE_SIZE) for side in pixels.shape[:2]]
    padded = np.pad(pixels, [*padding, (0, 0)], "edge")
    rows = np.vsplit(padded, len(padded) // TILE_SIZE)
    return [tile for row in rows for tile in np.hsplit(row, row.shape[1] // TILE_SIZE)]


def get_resolution_tags(mpp):
    """Return tifffile's arguments for a pixel size, or none if `mpp` is None."""
    return {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "centimeter"} if mpp else {}


def write_tiff(path, pixels, mpp=PANDA_LEVEL1_MPP, downsamples=(1,), writer=None, **options):
    """Write a pyramid. `writer` holds TiffWriter's arguments, and `options` those of a page."""
    options = {"tile": (TILE_SIZE,) * 2, "photometric": "rgb", "metadata": None} | options
    with tifffile.TiffWriter(path, **writer or {}) as tiff:
        for downsample in downsamples:
            page_options = get_resolution_tags(mpp and mpp * downsample) | options
            level = zoom_image(pixels, 1 / downsample)
            tiff.write(level, subfiletype=int(downsample > 1), **page_options)
    return path


def write_ome(path, pixels, size=PANDA_LEVEL1_MPP, unit="µm", axes="YXS", **options):
    """Write an OME-TIFF whose pixels are `size` units a side."""
    metadata = {"axes": axes}
    for axis in "XY":
        metadata |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": unit}
    return write_tiff(path, pixels, None, writer={"ome": True}, metadata=metadata, **options)


def write_raster(path, pixels):
    """Write an RGB or RGBA image in the format that the path's suffix names."""
    conversion = cv2.COLOR_RGBA2BGRA if pixels.shape[2] == 4 else cv2.COLOR_RGB2BGR
    assert cv2.imwrite(str(path), cv2.cvtColor(pixels, conversion))
    return path


def write_sparse(path, pixels):
    """Write a TIFF of lossless tiles, of which the white ones have no bytes."""
    tiles = (
        zlib.compress(tile.tobytes(), 1) if tile.min() < 255 else b""
        for tile in split_into_tiles(pixels)
    )
    tifffile.imwrite(
        path,
        tiles,
        shape=pixels.shape,
        dtype=np.uint8,
        photometric="rgb",
        tile=(TILE_SIZE, TILE_SIZE),
        compression="zlib",
        **get_resolution_tags(PANDA_LEVEL1_MPP),
    )
    return path


def overwrite_tags(path, page=0, **tags):
    """Change tags of a TIFF page in place."""
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        for name, value in tags.items():
            tiff.pages[page].tags[name].overwrite(value)
    return path


def find_largest_tile(path):
    """Return the offset and byte count of the first page's largest tile."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        spans = zip(page.dataoffsets, page.databytecounts, strict=True)
        return max(spans, key=lambda span: span[1])


def overwrite_bytes(path, offset, data):
    """Change bytes of a file in place."""
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    return path


def render_huge_tiles(mpp, background):
    """Return distinct tiles of tissue at a pixel size, followed by one of background."""
    tissue = render_core()[192:320, 448:576]
    side = round(len(tissue) * PANDA_LEVEL1_MPP / mpp)
    repeat_count = math.ceil((HUGE_TILE_SIZE + HUGE_DISTINCT_TILE_COUNT) / side)
    pattern = np.tile(cv2.resize(tissue, (side, side)), (repeat_count, repeat_count, 1))
    blank = np.full((HUGE_TILE_SIZE, HUGE_TILE_SIZE, 3), background, np.uint8)
    crops = (
        pattern[offset:, offset:][:HUGE_TILE_SIZE, :HUGE_TILE_SIZE]
        for offset in range(HUGE_DISTINCT_TILE_COUNT)
    )
    return [*(cv2.multiply(crop, blank, scale=1 / 255) for crop in crops), blank]


def iter_huge_tile_indices(width, height, downsample, core_count, mpp):
    """Yield each tile's index in `render_huge_tiles`, in row-major order.

    The slide has vertical cores that are 1 mm wide and span 80% of its height.
    """
    pitch = HUGE_TILE_SIZE * downsample
    core_pitch = width / core_count
    for y in range(0, height // downsample * downsample, pitch):
        for x in range(0, width // downsample * downsample, pitch):
            is_tissue = (x - core_pitch / 4) % core_pitch < 1000 / mpp and 0.1 < y / height < 0.9
            yield (x + 7 * y) // pitch % HUGE_DISTINCT_TILE_COUNT if is_tissue else -1


def write_huge(path, width, height, downsamples, core_count, mpp=0.25, background=(255, 255, 255)):
    """Write a JPEG pyramid that is too large to hold in memory, from a few repeated tiles."""
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for downsample in downsamples:
            tiles = render_huge_tiles(mpp * downsample, background)
            encoded_tiles = [imagecodecs.jpeg8_encode(tile, 70) for tile in tiles]
            indices = iter_huge_tile_indices(width, height, downsample, core_count, mpp)
            tiff.write(
                (encoded_tiles[index] for index in indices),
                shape=(height // downsample, width // downsample, 3),
                dtype=np.uint8,
                tile=(HUGE_TILE_SIZE, HUGE_TILE_SIZE),
                compression="jpeg",
                subfiletype=int(downsample > 1),
                metadata=None,
                **get_resolution_tags(mpp * downsample),
            )
    return path
