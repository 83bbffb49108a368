"""Offline ISUP grading of prostate biopsy slides. For research, not diagnosis."""

from typing import TYPE_CHECKING, Any

from panda_kit.errors import KitError, LowQualityError, NoTissueError, SlideError

if TYPE_CHECKING:
    from panda_kit.api.grader import Grader

__version__ = "0.2.0"
__all__ = ["Grader", "KitError", "LowQualityError", "NoTissueError", "SlideError"]


def __getattr__(name: str) -> Any:
    """Import `Grader` on first use, because it imports torch."""
    if name == "Grader":
        from panda_kit.api.grader import Grader

        return Grader
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
