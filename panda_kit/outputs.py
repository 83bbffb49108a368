"""The rule for writing: only an unchanged file that the kit wrote is replaced or deleted.

Each output's SHA-256 is recorded in a hidden directory beside it, so the record follows a
directory that is moved or copied.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from panda_kit.errors import KitError, OutputExistsError
from panda_kit.files import compute_sha256, write_atomically

RECORD_DIRECTORY = ".panda-kit"

# Recognises an unchanged output of release 0.1.0, which recorded no checksums.
LegacyCheck = Callable[[Path], bool]


def is_replaceable(path: Path, is_legacy_output: LegacyCheck | None = None) -> bool:
    """Return whether `path` is absent, or is a file that the kit wrote and nobody has changed."""
    if not path.exists():
        return True
    if not path.is_file():
        return False
    if checksums := _read_checksums(path):
        return compute_sha256(path) in checksums
    return is_legacy_output is not None and is_legacy_output(path)


def check_output(
    path: Path, overwrite: bool = False, is_legacy_output: LegacyCheck | None = None
) -> None:
    """Check that `write_output` may write `path`. Commands call this before their work begins.

    Raises:
        KitError: `path` exists and is not a regular file.
        OutputExistsError: `path` is not replaceable, and `overwrite` is false.
    """
    if path.exists() and not path.is_file():
        raise KitError(f"{path}: exists and is not a file; choose another output path")
    if overwrite or is_replaceable(path, is_legacy_output):
        return
    if _read_checksums(path):
        reason = "has changed since panda-kit wrote it"
    else:
        reason = "exists and is not an unchanged output of panda-kit"
    raise OutputExistsError(f"{path}: {reason}; choose another output path, or pass --overwrite")


@contextmanager
def write_output(
    path: Path, overwrite: bool = False, is_legacy_output: LegacyCheck | None = None
) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` atomically if the block succeeds.

    Missing parent directories are created. The arguments and errors are those of `check_output`.
    """
    check_output(path, overwrite, is_legacy_output)
    record_path = _get_record_path(path)
    record_path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        yield temporary_path
        check_output(path, overwrite, is_legacy_output)  # the block may have run for a long time
        checksum = compute_sha256(temporary_path)
        # Both versions count as the kit's until the rename, so that a crash locks nobody out.
        previous = [compute_sha256(path)] if path.exists() else []
        _write_checksums(record_path, [checksum, *previous])
    if previous:
        _write_checksums(record_path, [checksum])


def remove_output(path: Path, is_legacy_output: LegacyCheck | None = None) -> bool:
    """Delete `path` if it is replaceable, and return whether it is now absent."""
    if not is_replaceable(path, is_legacy_output):
        return False
    record_path = _get_record_path(path)
    path.unlink(missing_ok=True)
    record_path.unlink(missing_ok=True)
    with suppress(OSError):  # it holds other records
        record_path.parent.rmdir()
    return True


def _get_record_path(path: Path) -> Path:
    path = path.resolve()
    return path.parent / RECORD_DIRECTORY / f"{path.name}.sha256"


def _read_checksums(path: Path) -> list[str]:
    record_path = _get_record_path(path)
    return record_path.read_text("ascii", "replace").split() if record_path.is_file() else []


def _write_checksums(record_path: Path, checksums: list[str]) -> None:
    with write_atomically(record_path) as temporary_path:
        temporary_path.write_text("\n".join(checksums) + "\n")
