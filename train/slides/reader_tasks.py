"""The functions that run in reader processes. Nothing here imports torch, so they start quickly."""

import io
from collections.abc import Mapping, Sequence
from typing import Literal

import cv2
import imagehash
import numpy as np
from PIL import Image

from panda_kit.quality.result import format_fraction
from panda_kit.slides import SlideRef
from panda_kit.tiling import TiledSlide, Tiles, TilingSpec, tile_slide

Codec = Literal["jpeg", "png", "none"]
JPEG_QUALITY = 90
HASH_THUMBNAIL_MPP = 31.0
HASH_THUMBNAIL_SIZE_PX = 64

_JPEG_OPTIONS = [
    *(cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY),
    *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
]
_HASH_FUNCTIONS = (imagehash.average_hash, imagehash.phash, imagehash.dhash, imagehash.whash)

cv2.setNumThreads(1)  # There is already one reader process or loader thread per CPU.


def compute_image_hash(reference: SlideRef, finest_mpp: float) -> str:
    """Return four concatenated perceptual hashes of a slide's thumbnail, in hexadecimal.

    Raises:
        SlideError: The slide is unreadable, or coarser than `finest_mpp` µm/px.
    """
    slide = reference.open()
    slide.select_level(finest_mpp)
    image = slide.read_level(*slide.select_level(max(finest_mpp, HASH_THUMBNAIL_MPP)))
    pixels = image.crop(0, 0, image.width, image.height)
    size = (HASH_THUMBNAIL_SIZE_PX, HASH_THUMBNAIL_SIZE_PX)
    thumbnail = Image.fromarray(pixels).convert("L").resize(size, Image.Resampling.LANCZOS)
    return "".join(str(hash_function(thumbnail)) for hash_function in _HASH_FUNCTIONS)


def extract_tiles(reference: SlideRef, tilings: Mapping[str, TilingSpec]) -> TiledSlide:
    """Tile a slide as grading does with `--quality-control off`: no tissue is erased."""
    return tile_slide(reference.open(), tilings, quality_control=False, with_cores=False)


def describe_quality_problem(reference: SlideRef) -> str | None:
    """Return what is wrong with a slide, if grading would withhold any grade for its quality."""
    quality = extract_tiles(reference, {}).quality
    if quality.get_rejection_reason(isup_grade=0) is None:  # Benign has the strictest limit.
        return None
    descriptions = " and ".join(flag.description for flag in quality.flags)
    return (
        f"{descriptions}: {format_fraction(quality.usable_tissue_fraction)} of the tissue is usable"
    )


def extract_encoded_tiles(
    reference: SlideRef, tilings: Mapping[str, TilingSpec], codec: Codec
) -> list[bytes]:
    """Return the content of a slide's cache file for each tiling."""
    tiled_slide = extract_tiles(reference, tilings)
    return [_encode_grids(grids, codec) for grids in tiled_slide.tiles.values()]


def _encode_grids(grids: Sequence[Tiles], codec: Codec) -> bytes:
    """Encode each tile separately, so that a subsampled bag decodes only the tiles that it uses."""
    suffix, options = (".jpg", _JPEG_OPTIONS) if codec == "jpeg" else (".png", [])
    arrays = {}
    for grid_index, tiles in enumerate(grids):
        encoded_tiles = [
            cv2.imencode(suffix, cv2.cvtColor(tile, cv2.COLOR_RGB2BGR), options)[1]
            for tile in tiles.pixels
        ]
        arrays[f"images{grid_index}"] = np.concatenate(encoded_tiles)
        arrays[f"ends{grid_index}"] = np.cumsum([len(tile) for tile in encoded_tiles])
        arrays[f"boxes{grid_index}"] = tiles.boxes
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()
