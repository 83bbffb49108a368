"""Copying a bundle to a command's `--output` directory, under the kit's rule for outputs."""

import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from panda_kit.bundle.locations import MANIFEST_FILE, MODEL_CARD_FILE
from panda_kit.bundle.serialisation import serialise_manifest
from panda_kit.bundle.storage import Bundle, read_manifest
from panda_kit.errors import KitError
from panda_kit.outputs import LegacyCheck, check_output, is_replaceable, remove_output, write_output


def check_bundle_output(
    directory: Path,
    overwrite: bool = False,
    *,
    sources: Iterable[Path] = (),
    is_legacy_output: LegacyCheck | None = None,
) -> None:
    """Check, before any work, that a bundle may be written to `directory`.

    Args:
        directory: The output directory.
        overwrite: Whether files that the kit did not write, or that changed, may be replaced.
        sources: The directories of the input bundles, which are never replaced.
        is_legacy_output: See `panda_kit.outputs.check_output`.
    """
    if directory.exists() and not directory.is_dir():
        raise KitError(f"{directory}: --output must be a directory, got a file")
    for source in sources:
        if directory.exists() and directory.samefile(source):
            raise KitError(f"{directory}: --output must differ from the input bundles")
    for name in (MANIFEST_FILE, MODEL_CARD_FILE):
        check_output(directory / name, overwrite, is_legacy_output)


def export_bundle(
    bundle: Bundle,
    directory: Path,
    model_card: str,
    overwrite: bool = False,
    is_legacy_output: LegacyCheck | None = None,
) -> Bundle:
    """Write a self-contained copy of `bundle`, replacing the kit's earlier output in `directory`.

    No file is replaced until all have been checked and copied.

    Args:
        bundle: The bundle, which may be a blend that exists only in memory.
        directory: The output directory.
        model_card: The Markdown of `README.md`.
        overwrite: Whether files that the kit did not write, or that changed, may be replaced.
        is_legacy_output: See `panda_kit.outputs.check_output`.
    """
    steps = bundle.manifest.steps
    names = [MANIFEST_FILE, MODEL_CARD_FILE, *(step.file_name for step in steps)]
    for name in names:
        check_output(directory / name, overwrite, is_legacy_output)
    obsolete_paths = [
        path
        for path in _list_weights_files(directory)
        if path.name not in names and is_replaceable(path, is_legacy_output)
    ]
    with ExitStack() as stack:  # It commits in reverse order, so the manifest is replaced last.
        temporary_paths = {
            name: stack.enter_context(write_output(directory / name, overwrite, is_legacy_output))
            for name in names
        }
        temporary_paths[MANIFEST_FILE].write_bytes(serialise_manifest(bundle.manifest))
        temporary_paths[MODEL_CARD_FILE].write_text(model_card, encoding="utf-8")
        for step in steps:
            shutil.copyfile(bundle.get_weights_path(step), temporary_paths[step.file_name])
    for path in obsolete_paths:
        # The legacy check needs the earlier manifest, so it ran before that was replaced.
        remove_output(path, is_legacy_output=lambda _: True)
    return Bundle(directory, bundle.manifest)


def _list_weights_files(directory: Path) -> list[Path]:
    """Return the files that an existing, valid manifest in `directory` names."""
    try:
        manifest = read_manifest(directory / MANIFEST_FILE)
    except (KitError, FileNotFoundError):
        return []
    return [directory / step.file_name for step in manifest.steps]
