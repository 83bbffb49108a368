"""Sorting the entries of one directory into slides, subdirectories and skipped files."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from panda_kit.errors import FailureKind
from panda_kit.slides.backends.dicom_series import group_series
from panda_kit.slides.backends.ome_zarr import is_zarr_directory
from panda_kit.slides.backends.sidecar_files import (
    HAMAMATSU_SUFFIXES,
    MIRAX_INDEX_NAME,
    find_sidecar_files,
)
from panda_kit.slides.errors import MissingLibraryError
from panda_kit.slides.formats import DIRECTORY_SUFFIXES, SLIDE_SUFFIXES, Container, detect_container
from panda_kit.slides.reference import DiscoveryFailure, SlideRef

HIDDEN_PREFIXES = (".", "~$")
IGNORED_NAMES = {
    *("__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir"),
    *("Thumbs.db", "desktop.ini", "train_label_masks"),
}
TEXT_SUFFIXES = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".geojson", ".xml", ".html", ".md"}
# The directory that holds the data of an index file, given the file's stem.
DATA_DIRECTORY_PATTERNS = {".mrxs": "{}", ".vsi": "_{}_", ".dzi": "{}_files"}
ASSOCIATED_IMAGE_STEM = re.compile(
    r"(?:(?P<slide>.+)[ ._-])?(?:label|macro|thumb|thumbnail|overview|preview|mask)", re.IGNORECASE
)


@dataclass
class Listing:
    """The contents of one directory.

    Attributes:
        slides: One reference for each slide, whose id is its stem. Ids may repeat.
        subdirectories: The directories that are neither a slide nor part of one.
        skipped_paths: The files that are neither a slide nor part of one.
        dicom_file_count: How many DICOM files there are, images or not.
    """

    slides: list[SlideRef] = field(default_factory=list)
    subdirectories: list[Path] = field(default_factory=list)
    skipped_paths: list[Path] = field(default_factory=list)
    dicom_file_count: int = 0


def get_stem(path: Path) -> str:
    """Return a file name without its slide suffix. A DICOM file named by its UID has none."""
    return path.stem if path.suffix.lower() in SLIDE_SUFFIXES else path.name


def list_directory(directory: Path) -> Listing:
    """Return the contents of a directory, without hidden and system files."""
    with os.scandir(directory) as scan:
        entries = sorted(
            (entry.name, entry.is_dir())
            for entry in scan
            if not entry.name.startswith(HIDDEN_PREFIXES) and entry.name not in IGNORED_NAMES
        )
    files = [directory / name for name, is_directory in entries if not is_directory]
    part_names = {name for file in files for name in _get_part_names(file)}
    listing = Listing()
    slide_paths = []
    dicom_paths = []
    for name, is_directory in entries:
        path = directory / name
        if name in part_names:
            continue
        if is_directory:
            if is_slide_directory(path):
                slide_paths.append(path)
            elif os.path.isfile(path / MIRAX_INDEX_NAME):  # noqa: PTH113, which never raises
                listing.slides.append(_make_orphan_mirax_ref(path))
            else:
                listing.subdirectories.append(path)
            continue
        suffix = path.suffix.lower()
        container = None if suffix in SLIDE_SUFFIXES else _detect_container_by_content(path)
        if suffix == ".dcm" or container is Container.DICOM:
            dicom_paths.append(path)
        elif suffix in SLIDE_SUFFIXES or container or _is_zipped_slide(path):
            slide_paths.append(path)
        else:
            listing.skipped_paths.append(path)
    _add_slide_files(listing, slide_paths)
    _add_dicom_series(listing, dicom_paths)
    listing.slides.sort(key=lambda slide: slide.path.name)
    return listing


def is_slide_directory(path: Path) -> bool:
    """Return whether a directory is one slide, as an OME-Zarr is."""
    if path.suffix.lower() in DIRECTORY_SUFFIXES:
        return True
    return os.access(path, os.X_OK) and is_zarr_directory(path)


def _add_slide_files(listing: Listing, paths: list[Path]) -> None:
    """Add the slides. Skip `label.png`, and `a_macro.jpg` or `a.svs.png` beside `a.svs`."""
    names = {path.name for path in paths}
    names_and_stems = names | {get_stem(path) for path in paths}
    for path in paths:
        match = ASSOCIATED_IMAGE_STEM.fullmatch(get_stem(path))
        is_associated = match and (match["slide"] is None or match["slide"] in names_and_stems)
        is_derived = path.stem != path.name and path.stem in names
        if is_associated or is_derived:
            listing.skipped_paths.append(path)
        else:
            listing.slides.append(SlideRef(get_stem(path), path))


def _add_dicom_series(listing: Listing, paths: list[Path]) -> None:
    listing.dicom_file_count = len(paths)
    failure = None
    try:
        groups = group_series(paths)
    except MissingLibraryError as error:
        groups = [paths]
        if len(paths) > 1:  # they may be several slides
            failure = DiscoveryFailure(error.kind, str(error))
    for first, *others in groups:
        listing.slides.append(
            SlideRef(get_stem(first), first, failure=failure, series_paths=tuple(others))
        )
    grouped_paths = {path for group in groups for path in group}
    listing.skipped_paths.extend(path for path in paths if path not in grouped_paths)


def _get_part_names(file: Path) -> list[str]:
    """Return the names of the entries beside an index file that belong to its slide."""
    suffix = file.suffix.lower()
    if suffix in HAMAMATSU_SUFFIXES:
        return [path.name for path in find_sidecar_files(file)]
    if suffix in DATA_DIRECTORY_PATTERNS:
        return [DATA_DIRECTORY_PATTERNS[suffix].format(file.stem)]
    return []


def _detect_container_by_content(path: Path) -> Container | None:
    """Return the format of a file whose name does not tell it."""
    try:
        if path.suffix.lower() in TEXT_SUFFIXES or not path.is_file():
            return None
        return detect_container(path)
    except OSError:
        return None


def _is_zipped_slide(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and Path(path.stem).suffix.lower() in SLIDE_SUFFIXES


def _make_orphan_mirax_ref(directory: Path) -> SlideRef:
    path = directory.with_name(f"{directory.name}.mrxs")
    reason = f"no such slide: {path.name} is missing beside its data directory"
    return SlideRef(directory.name, path, failure=DiscoveryFailure(FailureKind.NOT_FOUND, reason))
