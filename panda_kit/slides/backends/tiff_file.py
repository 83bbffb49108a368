"""Opening a TIFF file, checking that it is complete, and reading its pages' tags."""

import itertools
import logging
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tifffile import TiffFile, TiffPage, TiffPages

from panda_kit.slides.backends.base import check_image_size
from panda_kit.slides.errors import CorruptFileError, UnreadableFileError
from panda_kit.slides.pixel_size import (
    UNSTATED,
    PixelSize,
    parse_aperio_pixel_size,
    parse_resolution,
    select_credible,
)

MAX_PAGE_COUNT = 1000
RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "µm"}
INTEGER_ATTRIBUTES = (
    *("imagewidth", "imagelength", "tilewidth", "tilelength", "rowsperstrip", "subfiletype"),
    *("samplesperpixel", "bitspersample", "compression", "photometric", "planarconfig"),
)


@contextmanager
def open_tiff(path: Path) -> Iterator[tuple[TiffFile, list[TiffPage]]]:
    """Yield the file and all its pages, SubIFDs included. Reject a truncated or corrupt file."""
    with _capture_logged_errors() as errors, TiffFile(path, _multifile=False) as tiff:
        pages = list(itertools.islice(_iter_pages(tiff), MAX_PAGE_COUNT + 1))
        if len(pages) > MAX_PAGE_COUNT:
            raise UnreadableFileError(f"not a slide: it has more than {MAX_PAGE_COUNT} pages")
        for page in pages:
            _check_tag_types(page)
            check_image_size(page.imagewidth, page.imagelength)
        if not pages or _has_unreadable_next_page(tiff) or any(map(_exceeds_file_size, pages)):
            raise CorruptFileError("the file is truncated")
        if errors:
            raise CorruptFileError(errors[0])
        yield tiff, pages


def get_text_tag(page: TiffPage, name: str | int) -> str:
    """Return a tag as text. tifffile gives bytes if it is not UTF-8, and no `description`."""
    value = page.tags.valueof(name, "")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def is_aperio_file(tiff: TiffFile) -> bool:
    """Return whether the file is an Aperio SVS, in any text encoding."""
    return get_text_tag(tiff.pages.first, "ImageDescription").startswith("Aperio ")


def read_pixel_size(tiff: TiffFile, page: TiffPage) -> PixelSize:
    """Return the pixel size in a page's Aperio description, or else in its resolution tags."""
    in_description = parse_aperio_pixel_size(get_text_tag(page, "ImageDescription"))
    return select_credible(in_description, _read_resolution_tags(tiff, page))


def _read_resolution_tags(tiff: TiffFile, page: TiffPage) -> PixelSize:
    unit = RESOLUTION_UNITS.get(page.resolutionunit, "")
    if tiff.is_imagej:
        unit = str((tiff.imagej_metadata or {}).get("unit", unit))
    x_fraction = page.tags.valueof("XResolution")
    y_fraction = page.tags.valueof("YResolution", x_fraction)
    match x_fraction, y_fraction:
        case (x_pixels, x_units), (y_pixels, y_units) if x_units and y_units:
            return parse_resolution(x_pixels / x_units, y_pixels / y_units, unit)
    return UNSTATED


def _iter_pages(tiff: TiffFile) -> Iterator[TiffPage]:
    for listed_page in tiff.pages:
        page = listed_page.aspage()
        yield page
        if page.subifds:
            yield from (child.aspage() for child in TiffPages(page))


def _check_tag_types(page: TiffPage) -> None:
    for name in INTEGER_ATTRIBUTES:
        if not isinstance(getattr(page, name), int):
            raise CorruptFileError(f"its {name} tag is not an integer")
    for values in page.dataoffsets, page.databytecounts:
        if not isinstance(values, tuple) or not all(isinstance(v, int) for v in values[:1]):
            raise CorruptFileError("its tile or strip offsets are not integers")
    if not isinstance(page.jpegtables, bytes | None):
        raise CorruptFileError("its JPEG tables are not bytes")


def _has_unreadable_next_page(tiff: TiffFile) -> bool:
    """Return whether the last page that could be read points to another."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    pointer = tiff.filehandle.read(tiff.tiff.offsetsize)
    if len(pointer) < tiff.tiff.offsetsize:
        return True
    return bool(struct.unpack(tiff.tiff.offsetformat, pointer)[0])


def _exceeds_file_size(page: TiffPage) -> bool:
    spans = zip(page.dataoffsets, page.databytecounts, strict=True)
    end = max((offset + byte_count for offset, byte_count in spans), default=0)
    return end > page.parent.filehandle.size


@contextmanager
def _capture_logged_errors() -> Iterator[list[str]]:
    """Collect this thread's tifffile errors. tifffile logs what it cannot parse and skips it."""
    errors: list[str] = []
    thread_id = threading.get_ident()

    def filter_record(record: logging.LogRecord) -> bool:
        if record.thread == thread_id and record.levelno >= logging.ERROR:
            errors.append(re.sub(r"<[^>]*> ", "", record.getMessage()))
        return record.thread != thread_id

    tifffile_logger = logging.getLogger("tifffile")
    tifffile_logger.addFilter(filter_record)
    try:
        yield errors
    finally:
        tifffile_logger.removeFilter(filter_record)
