"""Paths, checksums and atomic writes."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SOFTWARE_TAG = "panda-kit"  # marks the kit's own images, so that none is taken for a slide


def expand_path(text: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`, which a shell leaves in `--output=~/a` and inside quotes."""
    return Path(os.path.expanduser(text))  # noqa: PTH111, which raises on a name like `~old.tiff`


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds.

    An existing file's mode is kept. For a path that a user names, use `outputs.write_output`.
    """
    path = path.resolve()  # write through a symbolic link, not over it
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:12]}.partial{path.suffix}")
    try:
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 of a file's content in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_cache_directory() -> Path:
    """Return the directory for files that the kit can regenerate."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "panda-kit"
