"""A preview image of what was found on a slide."""

import struct
from pathlib import Path

import cv2
import numpy as np

from panda_kit.files import SOFTWARE_TAG
from panda_kit.outputs import write_output
from panda_kit.slides import Slide
from panda_kit.tiling.tiles import Tiles
from panda_kit.tissue.morphology import erode_mask
from panda_kit.tissue.segmentation import Tissue

MAX_SIDE_PX = 1600
MAX_ZOOM = 4  # preview pixels for each thumbnail pixel
TISSUE_COLOUR = (0, 158, 115)
ARTEFACT_COLOUR = (230, 159, 0)
UNUSABLE_COLOUR = (40, 40, 40)
TILE_COLOUR = (0, 60, 200)
HATCH_PERIOD_PX = 8
PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk


def render_preview(tissue: Tissue, is_unusable: np.ndarray, outlines: np.ndarray) -> np.ndarray:
    """Draw tissue in green, artefacts in orange, unusable regions hatched and tiles in blue.

    Args:
        tissue: The segmented slide.
        is_unusable: Booleans with the shape of the tissue's mask.
        outlines: The result of `compute_tile_outlines`.

    Returns:
        An 8-bit RGB image.
    """
    thumbnail = tissue.thumbnail
    zoom = min(MAX_SIDE_PX / max(tissue.mask.shape), thumbnail.downsample, MAX_ZOOM)
    size = [max(round(length * zoom), 1) for length in tissue.mask.shape[::-1]]
    interpolation = cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC
    pixels = cv2.resize(thumbnail.pixels, size, interpolation=interpolation)

    unusable = cv2.resize(is_unusable.view(np.uint8), size, interpolation=cv2.INTER_NEAREST)
    diagonals = np.add.outer(np.arange(size[1]), np.arange(size[0]))
    pixels[(unusable > 0) & (diagonals % HATCH_PERIOD_PX == 0)] = UNUSABLE_COLOUR
    for mask, colour in (tissue.artefact_mask, ARTEFACT_COLOUR), (tissue.mask, TISSUE_COLOUR):
        region = cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST)
        pixels[region > erode_mask(region, 1)] = colour

    corners = (outlines - (thumbnail.left, thumbnail.top)) * zoom / thumbnail.downsample
    return cv2.polylines(pixels, list(np.rint(corners).astype(np.int32)), True, TILE_COLOUR)


def compute_tile_outlines(tissue: Tissue, slide: Slide, tiles: Tiles) -> np.ndarray:
    """Return the corners of the real tiles in the pixels of the tissue's image, shape (n, 4, 2)."""
    scale = slide.microns_per_pixel / tissue.image.microns_per_pixel
    return tiles.compute_outlines()[tiles.is_real] * scale - tissue.offset


def save_preview(path: Path, pixels: np.ndarray, overwrite: bool = False) -> None:
    """Write a PNG with the kit's `Software` tag, which keeps it from being graded as a slide."""
    from PIL import Image, PngImagePlugin

    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", SOFTWARE_TAG)
    with write_output(path, overwrite, is_legacy_preview) as temporary_path:
        Image.fromarray(pixels).save(temporary_path, "PNG", pnginfo=metadata, compress_level=1)


def is_legacy_preview(path: Path) -> bool:
    """Recognise a preview of release 0.1.0: the tag, then at once pixels at compression level 1.

    An editor that keeps the tag adds chunks of its own or compresses at another level.
    """
    text = b"Software\0" + SOFTWARE_TAG.encode()
    text_chunk = struct.pack(">I4s", len(text), b"tEXt") + text
    pixel_chunk = b"IDAT\x78\x01"
    checksum_and_length_bytes = 8
    with path.open("rb") as file:
        file.seek(PNG_HEADER_BYTES)
        content = file.read(len(text_chunk) + checksum_and_length_bytes + len(pixel_chunk))
    return content.startswith(text_chunk) and content.endswith(pixel_chunk)
