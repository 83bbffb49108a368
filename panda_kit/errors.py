"""Errors that are messages for the user, as opposed to bugs."""

from enum import StrEnum
from pathlib import Path

MAX_SUMMARY_LENGTH = 300


class FailureKind(StrEnum):
    """Why a slide has no grade or an incomplete result. The values are stored and public."""

    NOT_FOUND = "not_found"
    AMBIGUOUS_ID = "ambiguous_id"
    UNREADABLE = "unreadable"  # an I/O error, or a corrupt or truncated file
    UNSUPPORTED_FORMAT = "unsupported_format"
    MISSING_LIBRARY = "missing_library"
    PIXEL_SIZE = "pixel_size"  # unknown, contradictory or too coarse
    TOO_LARGE = "too_large"
    NOT_H_AND_E = "not_h_and_e"
    NO_TISSUE = "no_tissue"
    LOW_QUALITY = "low_quality"
    READER_FAILED = "reader_failed"  # the reader process crashed, timed out or ran out of memory
    INFERENCE_FAILED = "inference_failed"
    NOT_REACHED = "not_reached"  # the run ended before it reached the slide
    INCOMPLETE = "incomplete"  # graded, with fewer passes than planned
    REPORT_FAILED = "report_failed"  # graded, but a page or prediction table is missing


class KitError(Exception):
    """Invalid input. The message names the file and the cause."""


class OutputExistsError(KitError):
    """An output path holds a file that the kit did not write, or that has changed since."""


class SlideError(KitError):
    """One slide cannot be graded; the others are unaffected.

    Attributes:
        path: The slide's file.
        reason: The cause, without the path.
        kind: The cause's category. Code branches on this, never on `reason`.
    """

    default_kind = FailureKind.UNREADABLE

    def __init__(self, path: Path | str, reason: str, kind: FailureKind | None = None) -> None:
        super().__init__(path, reason, kind)
        self.path = Path(path)
        self.reason = reason
        self.kind = kind or self.default_kind

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


class NoTissueError(SlideError):
    """The slide is readable, but has no tissue."""

    default_kind = FailureKind.NO_TISSUE


class LowQualityError(SlideError):
    """Quality control found too much of the tissue unusable for a reliable grade."""

    default_kind = FailureKind.LOW_QUALITY


def summarise_error(error: BaseException) -> str:
    """Return the message as one short line, or the type's name if there is no message."""
    return " ".join(str(error).split())[:MAX_SUMMARY_LENGTH] or type(error).__name__
