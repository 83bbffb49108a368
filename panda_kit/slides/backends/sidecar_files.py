"""The data files that a MIRAX or Hamamatsu index file refers to."""

import configparser
import re
from pathlib import Path

from panda_kit.slides.errors import CorruptFileError

MIRAX_INDEX_NAME = "Slidedat.ini"
HAMAMATSU_SUFFIXES = (".vms", ".vmu")
MAX_REPORTED_FILE_COUNT = 5


def find_sidecar_files(path: Path) -> list[Path]:
    """Return the other files that an index file names, whether or not they exist."""
    if path.suffix.lower() == ".mrxs":
        index_path = path.with_suffix("") / MIRAX_INDEX_NAME
        return [index_path, *_read_file_names(index_path, r"file_\d+|indexfile")]
    if path.suffix.lower() in HAMAMATSU_SUFFIXES:
        return _read_file_names(path, r"imagefile.*|mapfile|optimisationfile|macroimage")
    return []


def check_sidecar_files(path: Path) -> None:
    """Raise CorruptFileError if a file that an index file names is missing."""
    missing_names = [
        file.relative_to(path.parent).as_posix()
        for file in find_sidecar_files(path)
        if not file.exists()
    ]
    if missing_names:
        names = ", ".join(missing_names[:MAX_REPORTED_FILE_COUNT])
        raise CorruptFileError(f"its data directory or other files are missing: {names}")


def _read_file_names(index_path: Path, key_pattern: str) -> list[Path]:
    parser = configparser.ConfigParser(interpolation=None, strict=False, allow_no_value=True)
    try:
        parser.read_string(index_path.read_text("utf-8-sig", "surrogateescape"))
    except (OSError, configparser.Error):
        return []
    return [
        index_path.parent / Path(name).name
        for section in parser.values()
        for key, name in section.items()
        if name and re.fullmatch(key_pattern, key)
    ]
