"""Downloading a file and verifying its checksum."""

import hashlib
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from panda_kit.errors import KitError
from panda_kit.files import compute_sha256, write_atomically
from panda_kit.progress import create_progress_bar

TIMEOUT_SECONDS = 60
CHUNK_BYTES = 1 << 20
DEFAULT_MAX_BYTES = 1 << 30
PROGRESS_LABEL_LENGTH = 24


def compute_git_blob_id(path: Path) -> str:
    """Return the SHA-1 by which git identifies a file's content."""
    header = b"blob %d\0" % path.stat().st_size
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha1(header)).hexdigest()


def download_file(
    url: str,
    path: Path,
    expected_checksum: str,
    *,
    compute_checksum: Callable[[Path], str] = compute_sha256,
    max_bytes: int = DEFAULT_MAX_BYTES,
    show_progress: bool = True,
) -> None:
    """Download `url` to `path` atomically, unless `path` already has the expected checksum.

    Args:
        url: The file's URL.
        path: The destination. Its directory is created if it is missing.
        expected_checksum: What `compute_checksum` must return for the file.
        compute_checksum: The hash function; SHA-256 by default.
        max_bytes: The size at which the download is abandoned.
        show_progress: Whether to show a progress bar on standard error.

    Raises:
        KitError: If the download fails, is too large or has another checksum. Nothing is kept.
    """
    if path.is_file() and compute_checksum(path) == expected_checksum:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        label = path.name[-PROGRESS_LABEL_LENGTH:]
        try:
            _copy_response(url, temporary_path, max_bytes, label if show_progress else None)
        except (OSError, HTTPException, ValueError) as error:
            raise KitError(
                f"{url}: the download failed ({error}); run the command again to continue"
            ) from error
        checksum = compute_checksum(temporary_path)
        if checksum != expected_checksum:
            raise KitError(
                f"{url}: truncated or not the published file: its checksum must be "
                f"{expected_checksum}, got {checksum}"
            )


def _copy_response(url: str, path: Path, max_bytes: int, label: str | None) -> None:
    """Copy the response's body to `path`, with a progress bar unless `label` is None."""
    with (
        urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        path.open("wb") as file,
        create_progress_bar(
            label or "", response.length, bool(label), unit="byte", unit_scale=True, delay=0
        ) as progress_bar,
    ):
        while chunk := response.read(CHUNK_BYTES):
            file.write(chunk)
            progress_bar.update(len(chunk))
            if file.tell() > max_bytes:
                raise KitError(f"{url}: the file exceeds the limit of {max_bytes:,} bytes")
