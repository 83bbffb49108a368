"""Grouping DICOM files into slides by their headers, with pydicom."""

import functools
import logging
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from panda_kit.slides.errors import CorruptFileError, import_library

logger = logging.getLogger(__name__)

INSTALL_COMMAND = "pip install pydicom wsidicom imagecodecs"
MAGIC = b"DICM"
MAGIC_OFFSET = 128
WHOLE_SLIDE_CLASS_UID = "1.2.840.10008.5.1.4.1.1.77.1.6"
DIRECTORY_CLASS_UID = "1.2.840.10008.1.3.10"
SERIES_UID_TAG = 0x0020000E
SEQUENCE_DELIMITER = b"\xfe\xff\xdd\xe0\0\0\0\0"  # ends compressed pixel data
UNDEFINED_LENGTH = 0xFFFFFFFF


@dataclass(frozen=True)
class DicomHeader:
    """What identifies a DICOM file.

    Attributes:
        class_name: The name of its SOP class.
        is_image: False for annotations, segmentations, reports and a DICOMDIR.
        is_whole_slide: Whether it is a VL Whole Slide Microscopy Image.
        is_level: Whether it is a pyramid level, not a label, overview or thumbnail.
        study_uid: Its StudyInstanceUID.
        series_uid: Its SeriesInstanceUID.
        instance_uid: Its SOPInstanceUID.
    """

    class_name: str
    is_image: bool
    is_whole_slide: bool = False
    is_level: bool = False
    study_uid: str = ""
    series_uid: str = ""
    instance_uid: str = ""


def is_dicom_file(path: Path) -> bool:
    """Return whether a file has the suffix `.dcm` or the DICOM magic number."""
    if path.suffix.lower() == ".dcm":
        return True
    try:
        with path.open("rb") as file:
            return file.read(MAGIC_OFFSET + len(MAGIC))[MAGIC_OFFSET:] == MAGIC
    except OSError:
        return False


def read_header(path: Path) -> DicomHeader | None:
    """Return a file's header, or None if it cannot be parsed."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return _read_header(path.absolute(), stat.st_size, stat.st_mtime_ns)


def group_series(paths: Iterable[Path]) -> list[list[Path]]:
    """Group the image files by series. A file that cannot be parsed is a group by itself.

    Other objects are omitted, and so is a series of only the label or overview of another.
    """
    headers = {path: read_header(path) for path in paths}
    levels = [header for header in headers.values() if header and header.is_level]
    level_series_uids = {header.series_uid for header in levels}
    level_study_uids = {header.study_uid for header in levels}
    groups: dict[str | Path, list[Path]] = {}
    for path, header in headers.items():
        if header is None:
            groups[path] = [path]
            continue
        is_detached_label = (
            header.is_whole_slide
            and header.series_uid not in level_series_uids
            and header.study_uid in level_study_uids
        )
        if header.is_image and not is_detached_label:
            groups.setdefault(header.series_uid, []).append(path)
    return list(groups.values())


def check_pixel_data_end(path: Path) -> None:
    """Raise CorruptFileError if a file ends inside its frames, which decoders may not notice."""
    pydicom = import_library("pydicom", INSTALL_COMMAND)
    with path.open("rb") as file:
        file.seek(-len(SEQUENCE_DELIMITER), os.SEEK_END)
        if file.read() == SEQUENCE_DELIMITER:
            return
        file.seek(0)
        dataset = pydicom.dcmread(file, stop_before_pixels=True)
        is_implicit_vr, _ = dataset.original_encoding
        # The element's header ends in its length, and so does the header of each fragment.
        (length,) = struct.unpack("<I", file.read(8 if is_implicit_vr else 12)[-4:].ljust(4))
        if length == UNDEFINED_LENGTH:
            _, fragment_offsets = pydicom.encaps.parse_fragments(file)
            file.seek(max(fragment_offsets, default=file.tell()))
            (length,) = struct.unpack("<I", file.read(8)[-4:].ljust(4))
            length += len(SEQUENCE_DELIMITER)
        if file.tell() + length > path.stat().st_size:
            raise CorruptFileError(f"{path.name} is truncated")


@functools.lru_cache(maxsize=100_000)
def _read_header(path: Path, _size: int, _mtime_ns: int) -> DicomHeader | None:
    """Parse a file up to its series UID. The size and time only invalidate the cache."""
    pydicom = import_library("pydicom", INSTALL_COMMAND)
    try:
        if (
            pydicom.filereader.read_file_meta_info(path).get("MediaStorageSOPClassUID")
            == DIRECTORY_CLASS_UID
        ):
            return DicomHeader("DICOMDIR", is_image=False)
        with path.open("rb") as file:
            dataset = pydicom.filereader.read_partial(file, lambda tag, *_: tag > SERIES_UID_TAG)
        class_uid = dataset.SOPClassUID
        is_whole_slide = class_uid == WHOLE_SLIDE_CLASS_UID
        return DicomHeader(
            class_name=class_uid.name,
            is_image="Image Storage" in class_uid.name,
            is_whole_slide=is_whole_slide,
            is_level=is_whole_slide and "VOLUME" in dataset.get("ImageType", ()),
            study_uid=str(dataset.get("StudyInstanceUID", "")),
            series_uid=str(dataset.SeriesInstanceUID),
            instance_uid=str(dataset.get("SOPInstanceUID", "")),
        )
    except Exception:  # pydicom raises any type on invalid data; opening the slide reports it
        logger.debug("cannot parse %s", path, exc_info=True)
        return None
