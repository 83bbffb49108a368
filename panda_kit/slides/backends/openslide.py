"""Scanners' own formats, read with OpenSlide."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import COMPRESSION, TiffFile

from panda_kit.slides.backends.base import Backend, Blocks, Boxes, Level, check_image_size
from panda_kit.slides.backends.decoding import iter_regions
from panda_kit.slides.backends.tiff_file import get_text_tag, is_aperio_file
from panda_kit.slides.colour import composite_on_white
from panda_kit.slides.errors import CorruptFileError, TooLargeError, import_library
from panda_kit.slides.pixel_size import make_pixel_size

INSTALL_COMMAND = "pip install openslide-python openslide-bin"
APERIO_JPEG_2000 = (COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB)
FORMAT_NAMES = {"dicom": "DICOM", "mirax": "MIRAX"}
MAX_CANVAS_SIDE = 2_000_000  # px; the other size limits apply to the scanned area


def needs_openslide(tiff: TiffFile) -> bool:
    """Return whether a TIFF's tiles are padded, overlap, or otherwise differ from its tags."""
    first_page = tiff.pages.first
    is_ventana = "<iScan" in get_text_tag(first_page, "XMP")
    is_trestle = get_text_tag(first_page, "Software").startswith("MedScan")
    is_aperio_jpeg_2000 = is_aperio_file(tiff) and first_page.compression in APERIO_JPEG_2000
    return tiff.is_ndpi or tiff.is_philips or is_ventana or is_trestle or is_aperio_jpeg_2000


class OpenSlideBackend(Backend):
    """A slide in any format that OpenSlide reads."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with _open_with_openslide(path) as slide:
            width, height = slide.dimensions
            sizes = zip(slide.level_dimensions, slide.level_downsamples, strict=True)
            self.levels = [Level(size[0], size[1], downsample) for size, downsample in sizes]
            properties = dict(slide.properties)
            if slide.color_profile is not None:
                self.icc_profile = slide.color_profile.tobytes()
        vendor = properties["openslide.vendor"]
        self.format = FORMAT_NAMES.get(vendor, vendor.title())
        self.pixel_size = make_pixel_size(
            float(properties.get("openslide.mpp-x", 0)),
            float(properties.get("openslide.mpp-y", 0)),
            f"the {self.format} metadata",
        )
        self.scanned_box = (
            int(properties.get("openslide.bounds-x", 0)),
            int(properties.get("openslide.bounds-y", 0)),
            int(properties.get("openslide.bounds-width", width)),
            int(properties.get("openslide.bounds-height", height)),
        )
        check_image_size(*self.scanned_box[2:])
        if max(width, height) > MAX_CANVAS_SIDE:
            raise TooLargeError(
                f"its canvas is {width:,} × {height:,} px; the limit is {MAX_CANVAS_SIDE:,} a side"
            )

    def iter_blocks(self, level: int, downsample: int, boxes: Boxes) -> Blocks:
        """Yield the regions of a level that lie in the scanned area."""
        size = self.levels[level]

        def read_region(x: int, y: int, width: int, height: int) -> np.ndarray:
            corner = round(x * size.downsample), round(y * size.downsample)
            return composite_on_white(np.asarray(slide.read_region(corner, level, (width, height))))

        with _open_with_openslide(self._path) as slide:
            scanned_boxes = np.array([self.bounds])
            yield from iter_regions(
                read_region, size, downsample, boxes, scanned_boxes=scanned_boxes
            )


@contextmanager
def _open_with_openslide(path: Path) -> Iterator[Any]:
    openslide = import_library("openslide", INSTALL_COMMAND)
    try:
        with openslide.OpenSlide(path) as slide:
            yield slide
    except openslide.OpenSlideUnsupportedFormatError:
        raise CorruptFileError(
            "its format is not recognised. If it is intact, export it as OME-TIFF"
        ) from None
    except openslide.OpenSlideError as error:
        detail = str(error).replace(f"Reading {path}: ", "")
        raise CorruptFileError(
            f"OpenSlide cannot read it ({detail}). If it is intact, export it as OME-TIFF"
        ) from None
