"""Copying a staged dataset and kernel to the user's directory, under the rule for outputs."""

import json
import logging
import shutil
from functools import partial
from pathlib import Path

from panda_kit.files import compute_sha256
from panda_kit.outputs import LegacyCheck, check_output, remove_output, write_output

logger = logging.getLogger(__name__)

SUBDIRECTORIES = ("dataset", "kernel")
LEGACY_INVENTORY_FILE = ".staged.json"  # release 0.1.0 kept each file's SHA-256 in it
IGNORED_FILES = (".DS_Store",)


def check_staging_output(output_directory: Path, overwrite: bool) -> None:
    """Check every file in the two subdirectories, since the client would upload any of them."""
    for path in _list_staged_files(output_directory):
        check_output(path, overwrite, _create_legacy_check(output_directory))


def copy_staged_files(source_directory: Path, output_directory: Path, overwrite: bool) -> None:
    """Replace an earlier staging in `output_directory` with the one in `source_directory`."""
    check_staging_output(output_directory, overwrite)
    is_legacy_output = _create_legacy_check(output_directory)
    stale_paths = set(_list_staged_files(output_directory))
    for source in _list_staged_files(source_directory):
        path = output_directory / source.relative_to(source_directory)
        stale_paths.discard(path)
        with write_output(path, overwrite, is_legacy_output) as temporary_path:
            shutil.copyfile(source, temporary_path)
    for path in sorted(stale_paths):
        if not remove_output(path, is_legacy_output):
            logger.warning("%s is not part of the kit, and the kaggle client will upload it.", path)


def _list_staged_files(directory: Path) -> list[Path]:
    paths = []
    for name in SUBDIRECTORIES:
        if (directory / name).exists():
            paths += sorted((directory / name).iterdir())
    return [path for path in paths if path.is_file() and path.name not in IGNORED_FILES]


def _create_legacy_check(output_directory: Path) -> LegacyCheck:
    return partial(_is_in_legacy_inventory, output_directory)


def _is_in_legacy_inventory(output_directory: Path, path: Path) -> bool:
    try:
        checksums = json.loads((output_directory / LEGACY_INVENTORY_FILE).read_bytes())
        return checksums[path.relative_to(output_directory).as_posix()] == compute_sha256(path)
    except (OSError, ValueError, KeyError, TypeError):
        return False
