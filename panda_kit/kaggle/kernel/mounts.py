"""Finding bundles and datasets among a kernel's inputs, without walking any of them."""

import logging
from pathlib import Path
from typing import Literal

from panda_kit.bundle import open_bundle
from panda_kit.errors import KitError

logger = logging.getLogger(__name__)


def find_bundles(search_directories: list[Path]) -> list[Path]:
    """Return the directories that are bundles or, if there are none, a checkout's starter."""
    bundles = [directory for directory in search_directories if _is_bundle(directory)]
    if not bundles:
        starters = (directory / "weights/starter" for directory in search_directories)
        bundles = list(filter(Path.is_dir, starters))[:1]
    return list(dict.fromkeys(directory.resolve() for directory in bundles))


def find_mount(
    input_directory: Path, kind: Literal["datasets", "notebooks"], reference: str
) -> Path | None:
    """Return the directory at which `owner/slug` is mounted, in either layout, or None."""
    slug = reference.partition("/")[2]
    candidates = [input_directory / kind / reference, input_directory / slug]
    return next(filter(Path.is_dir, candidates), None)


def _is_bundle(directory: Path) -> bool:
    return (directory / "manifest.json").is_file() and any(directory.glob("*.safetensors"))


def select_ensemble(directories: list[Path]) -> list[Path]:
    """Return the bundles with which the hidden run grades when several are attached.

    It cannot ask the user, so it averages all distinct bundles that load. The starter is left out
    beside any other, since it would only lower the score.
    """
    if len(directories) < 2:
        return directories
    bundles = []
    for directory in directories:
        try:
            bundles.append(open_bundle(directory))
        except (KitError, OSError) as error:
            logger.warning("Ignoring an attached bundle: %s", error)
    trained_bundles = [bundle for bundle in bundles if bundle.manifest.name != "starter"]
    distinct_bundles = dict.fromkeys(trained_bundles or bundles)
    return [bundle.directory for bundle in distinct_bundles] or directories
