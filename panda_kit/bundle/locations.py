"""Resolving a bundle's name or path to its directory. Nothing here downloads."""

import os
from pathlib import Path

from panda_kit.errors import KitError
from panda_kit.files import expand_path

MANIFEST_FILE = "manifest.json"
MODEL_CARD_FILE = "README.md"
STARTER_NAME = "starter"
FETCHABLE_NAMES = ("pnd",)
MAX_SUGGESTION_COUNT = 3

BundleReference = str | os.PathLike[str]


def get_starter_directory() -> Path:
    """Return the default bundle's directory, which is a symbolic link in a checkout."""
    return (Path(__file__).parents[1] / "starter").resolve()


def get_install_directory() -> Path:
    """Return the directory in which each subdirectory is a bundle that can be opened by name."""
    data_home = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share"
    return Path(data_home) / "panda-kit" / "weights"


def find_installed_bundles() -> dict[str, Path]:
    """Return the directory of each installed bundle by name, the starter's first."""
    directories = {}
    if (get_starter_directory() / MANIFEST_FILE).is_file():  # the kit staged for Kaggle omits it
        directories[STARTER_NAME] = get_starter_directory()
    for directory in _find_nested_bundles(get_install_directory()):
        directories.setdefault(directory.name, directory)
    return directories


def resolve_bundle_directory(reference: BundleReference) -> Path:
    """Return the directory of the bundle with this path or name. A path takes precedence.

    Raises:
        KitError: If there is no such bundle. The message gives the remedy.
    """
    path = expand_path(reference)
    if (path / MANIFEST_FILE).is_file():
        return path
    nested_bundles = _find_nested_bundles(path)[:MAX_SUGGESTION_COUNT]
    if nested_bundles:
        suggestions = "".join(f"; {directory} is one" for directory in nested_bundles)
        raise KitError(f"{path}: not a weight bundle: it has no {MANIFEST_FILE}{suggestions}")
    installed_bundles = find_installed_bundles()
    if str(path) in installed_bundles:
        return installed_bundles[str(path)]
    if str(path) in FETCHABLE_NAMES:
        raise KitError(f"the weights {path} are not installed; run: panda-kit weights fetch {path}")
    if path.is_dir():
        raise KitError(f"{path}: not a weight bundle: it has no {MANIFEST_FILE}")
    if path.is_file() and (path.parent / MANIFEST_FILE).is_file() and _is_bundle_file(path):
        raise KitError(f"{path}: is one file of a bundle; name its directory, {path.parent}")
    if path.is_file():
        raise KitError(
            f"{path}: is a file, but a weight bundle is a directory. To convert a checkpoint, run: "
            f"panda-kit weights import checkpoint {path} --backbone NAME --output DIR"
        )
    raise KitError(
        f"{path}: not a weight bundle: there is no such directory, and the installed bundles are "
        f"{', '.join(installed_bundles) or 'none'}"
    )


def _find_nested_bundles(directory: Path) -> list[Path]:
    return sorted(manifest.parent for manifest in directory.glob(f"*/{MANIFEST_FILE}"))


def _is_bundle_file(path: Path) -> bool:
    return path.name == MANIFEST_FILE or path.suffix == ".safetensors"
