"""Reads a recipe: its file, its `base`, `like` entries and `--set` overrides."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from panda_kit.errors import KitError
from panda_kit.files import expand_path
from panda_kit.specs import parse_spec
from train.kinds import DEFAULT_KIND, get_recipe_type
from train.recipe_tables import Table, apply_override, merge_tables, remove_keys

RECIPE_DIRECTORY = Path(__file__).parent / "recipes"
LEARNER_SECTIONS = ("models", "members")
PATCH_LEARNER_KEY = "tiles"


def list_shipped_recipes() -> list[str]:
    """Return the names of the recipes in the package."""
    return sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.toml"))


def load_recipe(name: str | Path, overrides: Sequence[str] = (), download: bool = True) -> Any:
    """Return a validated recipe, of the `BaseRecipe` subclass that its `kind` names.

    Args:
        name: The name of a shipped recipe, or the path of a TOML file.
        overrides: Assignments of the form `dotted.key=value`.
        download: Whether a hub's config may be downloaded. If not, its backbone stays unresolved.
    """
    # These import timm and albumentations, which take seconds.
    from train.engine.augmentation import validate_augmentation
    from train.engine.backbones import resolve_backbone

    table = resolve_recipe_table(name, overrides)
    for learner_table in _find_learner_tables(table):
        resolve_backbone(learner_table, download)
    recipe = parse_spec(get_recipe_type(table.get("kind", DEFAULT_KIND), name), table, name)
    for learner_name, learner in recipe.learners.items():
        validate_augmentation(learner.augment, f"{name}: {learner_name}.augment")
    return recipe


def resolve_recipe_table(name: str | Path, overrides: Sequence[str] = ()) -> Table:
    """Return a recipe's TOML table, with `base`, `like` and the overrides applied."""
    table: Table = {}
    for path, source_table in reversed(read_source_tables(name)):
        base = source_table.pop("base", None)
        if base is not None:
            remove_keys(table, source_table.pop("without", []), f"{path}: without: {base}")
        table = merge_tables(table, source_table)
        _expand_likes(table, path)
    for override in overrides:
        table = apply_override(table, override)
    return table


def read_source_tables(name: str | Path) -> list[tuple[Path, Table]]:
    """Return the path and unmodified content of a recipe's file, of its base, and so on."""
    shipped_names = list_shipped_recipes()
    path = RECIPE_DIRECTORY / f"{name}.toml" if name in shipped_names else expand_path(name)
    if not path.is_file():
        raise KitError(f"{name}: not a TOML file, nor one of: {', '.join(shipped_names)}")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise KitError(f"{path}: not a TOML file in UTF-8: {error}") from None
    if "base" not in table:
        return [(path, table)]
    if table["base"] not in shipped_names:
        raise KitError(
            f"{path}: base must be one of {', '.join(shipped_names)}, got {table['base']!r}"
        )
    return [(path, table), *read_source_tables(table["base"])]


def _find_learner_tables(table: Table) -> list[Any]:
    learner_tables = [table.get(PATCH_LEARNER_KEY)]
    for section in LEARNER_SECTIONS:
        if isinstance(table.get(section), dict):
            learner_tables += table[section].values()
    return learner_tables


def _expand_likes(table: Table, source: Path) -> None:
    """Replace each entry that has `like` by the named earlier entry with its own keys on top."""
    for section in ("tilings", *LEARNER_SECTIONS):
        entries = table.get(section)
        if not isinstance(entries, dict):
            continue
        earlier_entries = {}
        if section == "members" and PATCH_LEARNER_KEY in table:
            earlier_entries[PATCH_LEARNER_KEY] = table[PATCH_LEARNER_KEY]
        for name, entry in entries.items():
            if isinstance(entry, dict) and "like" in entry:
                like = str(entry.pop("like"))
                if like not in earlier_entries:
                    raise KitError(
                        f"{source}: {section}.{name}.like must name an earlier entry of "
                        f"{section}, got {like!r}"
                    )
                entries[name] = merge_tables(earlier_entries[like], entry)
            earlier_entries[name] = entries[name]
