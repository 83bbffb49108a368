"""All that the kit knows of `train`, which it runs as a command and never imports."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from panda_kit.errors import KitError
from panda_kit.execution.subprocesses import PACKAGE_ROOT, build_environment


class RunLayout(BaseModel):
    """Where a run keeps its files, relative to its output directory.

    Attributes:
        state_file: Says how the run ended.
        bundle_directory: The bundle of a finished run.
        result_files: The tables and plots that a run may write for the user.
        progress_directories: Their files change only when the run does new work.
    """

    state_file: str
    bundle_directory: str
    result_files: tuple[str, ...]
    progress_directories: tuple[str, ...]


class RecipeDescription(BaseModel):
    """The output of `python -m train RECIPE --describe`.

    Attributes:
        kind: What the recipe trains on, such as `slides` or `patches`.
        recipe_file: The TOML file that the recipe's name stands for.
        source_tables: The parsed file, followed by each of its bases.
        local_path_keys: The keys whose paths lie outside the data directory.
        run_layout: The files of a run of this recipe.
    """

    kind: str
    recipe_file: Path
    source_tables: list[dict[str, Any]]
    local_path_keys: tuple[str, ...]
    run_layout: RunLayout


def describe_recipe(recipe: str | Path, overrides: Sequence[str]) -> RecipeDescription:
    """Ask `train` about a shipped recipe or a TOML file, with its `--set` overrides.

    Raises:
        KitError: `train` cannot read the recipe.
    """
    options = ["--describe", *(f"--set={override}" for override in overrides)]
    process = subprocess.run(
        [sys.executable, "-P", "-m", "train", *options, "--", recipe],  # -P ignores a ./train.py
        env=build_environment(PACKAGE_ROOT),
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise KitError(process.stderr.strip().removeprefix("error: "))
    return RecipeDescription.model_validate_json(process.stdout)
