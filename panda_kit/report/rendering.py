"""The Jinja environment of the pages, and the static files that they share."""

import math
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from panda_kit import __version__
from panda_kit.bundle import Bundle
from panda_kit.measurements.extent import MAX_GAP_MM

ASSET_NAMES = "style.css", "order.js", "cohort.js", "navigation.js", "viewer.js"
LEAFLET_ASSET_NAMES = "leaflet.css", "leaflet.js"


def render_template(name: str, bundle: Bundle, **variables: Any) -> str:
    """Render a page. Every variable is escaped, so that users' text stays text."""
    template = _create_environment().get_template(name)
    return template.render(variables, bundle=bundle, version=__version__, max_gap_mm=MAX_GAP_MM)


def read_assets() -> dict[str, str]:
    """Return the text of each static file, by its name in the report's `assets` directory."""
    paths = [files("panda_kit.report") / "templates" / name for name in ASSET_NAMES]
    paths += [files("xstatic.pkg.leaflet") / "data" / name for name in LEAFLET_ASSET_NAMES]
    return {path.name: path.read_text("utf-8") for path in paths}


def format_coverage(fraction: float) -> str:
    """Format a fraction as a percentage that is rounded down, so that 100% means all."""
    return f"{math.floor(round(1000 * fraction, 6)) / 10:g}%"


def format_area(area_mm2: float) -> str:
    """Format a positive area with its unit, never as zero."""
    return f"{area_mm2:.2f} mm²" if area_mm2 >= 0.01 else "under 0.01 mm²"


def _format_percent(fraction: float, digit_count: int = 3) -> str:
    return f"{100 * fraction:.{digit_count}f}%"


def _format_fixed(value: float | None, digit_count: int = 2) -> str:
    return "" if value is None else f"{value:.{digit_count}f}"


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("panda_kit.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "area": format_area,
        "coverage": format_coverage,
        "percent": _format_percent,
        "fixed": _format_fixed,
        "rgb": lambda colour: "rgb({}, {}, {})".format(*colour),
        "humanise": lambda name: name.replace("_", " "),
    }
    return environment
