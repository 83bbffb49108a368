"""Operations on a recipe's TOML tables, before they are validated."""

import tomllib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from panda_kit.errors import KitError

Table = dict[str, Any]


def merge_tables(old: Any, new: Any) -> Any:
    """Return a deep copy of `old` with `new` on top. A table of another `kind` is replaced."""
    if not isinstance(new, dict):
        return new
    if not isinstance(old, dict) or (
        "kind" in old and "kind" in new and old["kind"] != new["kind"]
    ):
        old = {}
    return {key: merge_tables(old.get(key), value) for key, value in (old | new).items()}


def remove_keys(table: Table, dotted_keys: Any, error_prefix: str) -> None:
    """Delete one dotted key, or a list of them, in place."""
    for dotted_key in dotted_keys if isinstance(dotted_keys, list) else [dotted_keys]:
        *parent_keys, last_key = str(dotted_key).split(".")
        try:
            parent = table
            for key in parent_keys:
                parent = parent[key]
            del parent[last_key]
        except (KeyError, TypeError):
            raise KitError(f"{error_prefix} has no key {dotted_key}") from None


def apply_override(table: Table, override: str) -> Table:
    """Return a copy of `table` with a `--set` assignment applied."""
    key, separator, text = (part.strip() for part in override.partition("="))
    if not (key and separator):
        raise KitError(f"--set expects key=value, such as folds.count=3, got {override!r}")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # A string needs no quotes.
    return _set_value(table, key.split("."), value)


def is_local_path(value: object) -> bool:
    """Return whether a recipe's value is a path that leads outside the data directory."""
    if not isinstance(value, str):
        return False
    path = PurePath(value)
    return path.is_absolute() or ".." in path.parts or value.startswith(("~/", "local-dir:"))


def find_local_path_keys(table: Table) -> Iterator[str]:
    """Yield the dotted key of each value for which `is_local_path` holds."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from (f"{key}.{child_key}" for child_key in find_local_path_keys(value))
        elif is_local_path(value):
            yield key


def _set_value(table: Any, keys: list[str], value: Any) -> Table:
    """Return a copy of `table` with a nested key set. The key `*` matches every existing key."""
    table = table if isinstance(table, dict) else {}
    key, *child_keys = keys
    if key == "*" and not table:
        raise KitError("--set: * matches the keys of a table, but there are none at its position")
    if key == "kind" and table.get("kind", value) != value:
        table = {}
    updated_table = dict(table)
    for name in table if key == "*" else [key]:
        updated_table[name] = (
            _set_value(table.get(name), child_keys, value) if child_keys else value
        )
    return updated_table
