"""Renders model cards from Jinja templates."""

import json
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import PurePath
from typing import Any

import jinja2
from markupsafe import Markup

from panda_kit import __version__
from train.recipe_tables import is_local_path
from train.specs import BaseRecipe

LIBRARY_NAMES = ("torch", "timm", "albumentations", "numpy")
_MARKDOWN_SYNTAX_PATTERN = re.compile(r"([\\`*\[\]<>|&])")


def render_card(package: str, template_name: str, **context: Any) -> str:
    """Render `PACKAGE/templates/TEMPLATE_NAME.md.jinja`.

    Every `{{ value }}` is escaped, unless it is marked `|safe`. Templates can call `format_table`,
    `dump_recipe` and `describe_versions`.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        finalize=escape_markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    helpers = {
        "format_table": format_table,
        "dump_recipe": dump_recipe,
        "describe_versions": describe_versions,
    }
    return environment.get_template(f"{template_name}.md.jinja", globals=helpers).render(context)


def escape_markdown(value: object) -> str:
    """Return a value as one line that Markdown shows literally. `Markup` is returned unchanged."""
    if isinstance(value, Markup):
        return value
    return _MARKDOWN_SYNTAX_PATTERN.sub(r"\\\1", " ".join(str(value).split()))


def format_table(header: Sequence[object], rows: Iterable[Iterable[object]]) -> Markup:
    """Return a Markdown table whose cells are escaped."""
    lines = [header, ["---"] * len(header), *rows]
    return Markup("\n".join(f"| {' | '.join(map(escape_markdown, line))} |" for line in lines))


def dump_recipe(recipe: BaseRecipe) -> Markup:
    """Return a recipe as JSON. Local paths are cut to their last part, since cards are shared."""
    table = _shorten_paths(recipe.model_dump(mode="json", exclude_none=True))
    return Markup(json.dumps(table, indent=1, ensure_ascii=False))


def describe_versions() -> str:
    """Return the versions of the kit, of Python and of the libraries that affect training."""
    versions = {"panda-kit": __version__, "Python": platform.python_version()}
    versions |= {name: version(name) for name in LIBRARY_NAMES}
    return ", ".join(f"{name} {number}" for name, number in versions.items())


def _shorten_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shorten_paths(child) for key, child in value.items()}
    return PurePath(value).name if is_local_path(value) else value
