"""The tissue that the viewer zooms into, read again from the slide's finer levels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from panda_kit.execution.worker_server import send_heartbeat
from panda_kit.report.images import JPEG_QUALITY, encode_jpeg
from panda_kit.slides import Slide, SparseImage
from panda_kit.slides.slide import is_within_mpp_tolerance
from panda_kit.tissue.report_thumbnail import ReportThumbnail

ReportDetail = Literal["full", "light"]

DETAIL_MPP = 1.0
LIGHT_CROP_MPP = 2.0
CROP_JPEG_QUALITY = 70
DETAIL_TILE_SIZE_PX = 512
# About 500 mm² at DETAIL_MPP. More tissue is shown at half the resolution, so that the page,
# which holds every tile, stays small enough for a browser.
MAX_DETAIL_TILE_COUNT = 2000
READ_BATCH_SIZE = 256


@dataclass(frozen=True)
class TissueImages:
    """JPEG data URLs.

    Attributes:
        detail_tiles: By "column,row" on a grid that starts at the slide's origin. Only tiles with
            tissue are present.
        detail_downsample: Level-0 pixels for each pixel of a detail tile.
        crops: One for each requested box.
        crop_mpp: The crops' µm/px.
    """

    detail_tiles: dict[str, str]
    detail_downsample: float
    crops: list[str]
    crop_mpp: float


def read_tissue_images(
    slide: Slide,
    thumbnail: ReportThumbnail,
    crop_boxes: Sequence[Sequence[int]],
    detail: ReportDetail,
) -> TissueImages:
    """Read the crops and, for `detail` "full", tiles that cover all the tissue.

    Args:
        slide: The opened slide.
        thumbnail: Its tissue mask.
        crop_boxes: x, y, width and height in level-0 pixels.
        detail: "full" reads the crops at level 0, and "light" at about `LIGHT_CROP_MPP`.

    Raises:
        SlideError: The level cannot be read.
    """
    base_mpp = slide.microns_per_pixel
    crop_mpp = base_mpp if detail == "full" else _select_mpp(slide, LIGHT_CROP_MPP)
    crops = _read_boxes(slide, crop_boxes, crop_mpp, CROP_JPEG_QUALITY)
    if detail == "light":
        return TissueImages({}, crop_mpp / base_mpp, crops, crop_mpp)

    detail_mpp = _select_mpp(slide, DETAIL_MPP)
    boxes = _list_detail_boxes(thumbnail, detail_mpp / base_mpp)
    while len(boxes) > MAX_DETAIL_TILE_COUNT:
        detail_mpp = _select_mpp(slide, 2 * detail_mpp)
        boxes = _list_detail_boxes(thumbnail, detail_mpp / base_mpp)
    tiles = dict(zip(boxes, _read_boxes(slide, list(boxes.values()), detail_mpp), strict=True))
    return TissueImages(tiles, detail_mpp / base_mpp, crops, crop_mpp)


def _select_mpp(slide: Slide, target_mpp: float) -> float:
    """Return the µm/px of a level that is near `target_mpp`, or else `target_mpp` itself."""
    target_mpp = max(target_mpp, slide.microns_per_pixel)
    level, downsample = slide.select_level(target_mpp)
    level_mpp = slide.microns_per_pixel * slide.levels[level].downsample * downsample
    return level_mpp if is_within_mpp_tolerance(level_mpp, target_mpp) else target_mpp


def _list_detail_boxes(thumbnail: ReportThumbnail, downsample: float) -> dict[str, list[float]]:
    """Return the level-0 box of each grid tile that holds tissue, by "column,row"."""
    side = DETAIL_TILE_SIZE_PX * downsample
    mask = cv2.dilate(thumbnail.tissue_mask.astype(np.uint8), np.ones((3, 3), np.uint8))
    rows, columns = np.nonzero(mask)
    x = thumbnail.left + (columns + 0.5) * thumbnail.mask_pixel_size
    y = thumbnail.top + (rows + 0.5) * thumbnail.mask_pixel_size
    tile_columns = (x.clip(min=0) // side).astype(int)
    tile_rows = (y.clip(min=0) // side).astype(int)
    has_tissue = np.zeros((tile_rows.max() + 1, tile_columns.max() + 1), bool)
    has_tissue[tile_rows, tile_columns] = True
    return {
        f"{column},{row}": [column * side, row * side, side, side]
        for row, column in np.argwhere(has_tissue).tolist()
    }


def _read_boxes(
    slide: Slide, boxes: Sequence[Sequence[float]], mpp: float, quality: int = JPEG_QUALITY
) -> list[str]:
    """Return a JPEG data URL at `mpp` for each level-0 box. Batches bound the memory."""
    urls = []
    for start in range(0, len(boxes), READ_BATCH_SIZE):
        batch = np.array(boxes[start : start + READ_BATCH_SIZE])
        image = slide.read_level(*slide.select_level(mpp), boxes=batch)
        for box_microns in batch * slide.microns_per_pixel:
            urls.append(encode_jpeg(_crop_image(image, box_microns, mpp), quality))
        send_heartbeat()
    return urls


def _crop_image(image: SparseImage, box_microns: np.ndarray, mpp: float) -> np.ndarray:
    pixels = image.crop(*np.rint(box_microns / image.microns_per_pixel).astype(int).tolist())
    width, height = np.rint(box_microns[2:] / mpp).astype(int).tolist()
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
