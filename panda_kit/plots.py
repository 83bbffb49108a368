"""Writing a matplotlib figure to an output file."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from PIL import Image

from panda_kit.errors import KitError
from panda_kit.files import SOFTWARE_TAG
from panda_kit.outputs import check_output, write_output

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
DOTS_PER_INCH = 110
MATPLOTLIB_SVG_HEADER = b'<?xml version="1.0" encoding="utf-8" standalone="no"?>\n<!DOCTYPE svg'
# One label from each kind of plot that release 0.1.0 wrote.
LEGACY_PLOT_LABELS = (b"given grade", b"Class means", b"expected grade, each pair and mean")


def check_plot_path(path: Path, overwrite: bool = False) -> None:
    """Raise `KitError` unless `path` has a supported suffix and may be written."""
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise KitError(f"{path}: a plot's name must end in .png, .svg or .pdf")
    check_output(path, overwrite, _is_legacy_plot)


@contextmanager
def write_plot(
    path: Path, width: float, height: float, overwrite: bool = False
) -> Iterator[Figure]:
    """Yield a figure, and save it when the block ends. Dollar signs in its text are not math.

    Args:
        path: The output file. Its suffix selects the format.
        width: The figure's width in inches.
        height: The figure's height in inches.
        overwrite: Whether a file that the kit did not write, or that changed, may be replaced.
    """
    check_plot_path(path, overwrite)
    image_format = path.suffix.lower().removeprefix(".")
    # The tag keeps slide discovery from treating a plot as a slide.
    metadata = {"Software": SOFTWARE_TAG} if image_format == "png" else None
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        with write_output(path, overwrite, _is_legacy_plot) as temporary_path:
            figure.savefig(
                temporary_path, format=image_format, dpi=DOTS_PER_INCH, metadata=metadata
            )


def _is_legacy_plot(path: Path) -> bool:
    """Recognise an unedited plot of release 0.1.0.

    A PNG has the kit's tag. An SVG or a PDF has one of the kit's labels, within matplotlib's own
    framing. Editors replace the tag and the framing when they save.
    """
    try:
        if path.suffix.lower() == ".png":
            with Image.open(path, formats=["PNG"]) as image:
                return image.info.get("Software") == SOFTWARE_TAG
        text = _extract_matplotlib_text(path.read_bytes())
    except (OSError, Image.DecompressionBombError, zlib.error):
        return False
    return any(label in text for label in LEGACY_PLOT_LABELS)


def _extract_matplotlib_text(content: bytes) -> bytes:
    """Return the text of an SVG or a PDF that matplotlib saved last, and otherwise nothing."""
    if content.startswith(MATPLOTLIB_SVG_HEADER) and content.endswith(b"</svg>\n"):
        return content
    if b"/Producer (Matplotlib pdf backend" not in content or content.count(b"%%EOF") != 1:
        return b""
    page_stream = re.search(rb"stream\n(.*?)\nendstream", content, re.DOTALL)
    operators = zlib.decompress(page_stream[1]) if page_stream else b""
    return b"".join(re.findall(rb"\(([^()]*)\)", operators))
