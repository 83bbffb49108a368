"""Why a file cannot be read, and which exceptions mean that it is corrupt."""

import importlib
import logging
import struct
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import cv2

from panda_kit.errors import FailureKind, SlideError, summarise_error

logger = logging.getLogger(__name__)

# What compiled decoders and conversions of header values raise on invalid data.
DECODING_ERRORS = (ValueError, RuntimeError, SyntaxError, struct.error, zlib.error, cv2.error)
# These parsers raise exceptions of any type on invalid data.
PARSER_PACKAGES = {"tifffile", "PIL", "pydicom", "wsidicom", "zarr", "glymur", "pylibCZIrw"}


class UnreadableFileError(Exception):
    """A slide file cannot be read. `report_file_errors` adds its path."""

    kind = FailureKind.UNSUPPORTED_FORMAT


class CorruptFileError(UnreadableFileError):
    """The file is truncated, or its contents contradict its header."""

    kind = FailureKind.UNREADABLE

    def __str__(self) -> str:
        return f"corrupt: {self.args[0]}"


class TooLargeError(UnreadableFileError):
    """The slide exceeds a size limit."""

    kind = FailureKind.TOO_LARGE

    def __str__(self) -> str:
        return f"too large: {self.args[0]}"


class PixelSizeError(UnreadableFileError):
    """The pixel size is unknown, contradictory or too coarse."""

    kind = FailureKind.PIXEL_SIZE


class MissingLibraryError(UnreadableFileError):
    """The library that reads the format is not installed."""

    kind = FailureKind.MISSING_LIBRARY


def import_library(module_name: str, install_command: str) -> ModuleType:
    """Import an optional library, or raise MissingLibraryError with its install command."""
    try:
        return importlib.import_module(module_name)
    except (ImportError, OSError):  # OSError: the package cannot load its shared library
        raise MissingLibraryError(f"this format needs: {install_command}") from None


@contextmanager
def report_file_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions that a bad file causes to SlideError. Programming errors pass."""
    try:
        yield
    except UnreadableFileError as error:
        raise SlideError(path, str(error), error.kind) from None
    except MemoryError:
        raise
    except Exception as error:
        if not (isinstance(error, (OSError, *DECODING_ERRORS)) or _is_raised_by_parser(error)):
            raise
        logger.debug("cannot read %s", path, exc_info=True)
        reason = getattr(error, "strerror", None) or f"corrupt: {summarise_error(error)}"
        kind = FailureKind.UNREADABLE
        if "imagecodecs" in reason and "requires" in reason:  # tifffile has no type for this error
            reason = "its compression needs: pip install imagecodecs"
            kind = FailureKind.MISSING_LIBRARY
        raise SlideError(path, reason, kind) from error


def _is_raised_by_parser(error: Exception) -> bool:
    return any(
        frame.f_globals.get("__name__", "").partition(".")[0] in PARSER_PACKAGES
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )
