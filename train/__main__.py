"""The command `panda-train`, or `python -m train`. It also runs under torchrun."""

import json
import math
import sys
from argparse import Namespace
from collections.abc import Sequence

from panda_kit.cli import EXIT_INTERRUPTED, CommandParser, configure_logging, run_command
from panda_kit.cli.arguments import add_overwrite_argument, make_positive_parser
from panda_kit.errors import KitError
from panda_kit.execution.signals import handle_interrupts, treat_sigterm_as_interrupt
from panda_kit.execution.time_budget import parse_duration
from panda_kit.files import expand_path
from panda_kit.slides import MPP_POLICIES
from train.engine import layout
from train.engine.interruptible_budget import InterruptibleBudget
from train.kinds import DEFAULT_KIND, create_pipeline
from train.recipe import (
    list_shipped_recipes,
    load_recipe,
    read_source_tables,
    resolve_recipe_table,
)
from train.recipe_tables import find_local_path_keys

DESCRIPTION_FORMAT_VERSION = 1


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with `argv`, or with the process's arguments, and return the exit status."""
    parser = create_parser()
    arguments = parser.parse_args(argv)
    configure_logging("verbose" in arguments)
    if arguments.describe:
        command = print_description
    elif arguments.plan:
        command = print_plan
    elif arguments.data and arguments.output:
        command = run_training
    else:
        parser.error("--data and --output are required, unless --plan or --describe is given")
    with treat_sigterm_as_interrupt():
        return run_command(lambda: command(arguments))


def create_parser() -> CommandParser:
    """Return the parser of the command's arguments."""
    parser = CommandParser(
        prog="panda-train",
        description="Train a weight bundle. Run the same command again to resume a run.",
    )
    parser.add_argument(
        "recipe", help=f"a TOML file, or a shipped recipe: {', '.join(list_shipped_recipes())}"
    )
    parser.add_argument(
        "--data",
        type=expand_path,
        metavar="DIR",
        help="directory of slides with train.csv, or of patches with labels.csv",
    )
    parser.add_argument(
        "--output",
        type=expand_path,
        metavar="DIR",
        help="run directory; the trained bundle is written to DIR/bundle",
    )
    parser.add_argument(
        "--cache",
        type=expand_path,
        metavar="DIR",
        help="directory for cached tiles and features (default: OUTPUT/cache)",
    )
    parser.add_argument(
        "--init-from",
        metavar="BUNDLE",
        help="directory or name of the bundle that the recipe finetune adapts to the data",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a recipe key, such as folds.count=3; may be repeated",
    )
    parser.add_argument(
        "--mpp",
        type=make_positive_parser(float),
        metavar="X",
        help="pixel size of the slides in µm/px, applied according to --mpp-policy",
    )
    parser.add_argument(
        "--mpp-policy",
        choices=MPP_POLICIES,
        help="for a slide that states a different pixel size than --mpp or the mpp column: reject "
        "it (check, the default), use its own (fallback), or use the given one (override)",
    )
    parser.add_argument(
        "--budget",
        metavar="DURATION",
        help="save a checkpoint and pause before this much time has passed, such as 11h30m",
    )
    parser.add_argument(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="device to train on (default: auto, which uses a GPU if there is a usable one)",
    )
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="read and tile the slides on this Dask cluster"
    )
    parser.add_argument(
        "--plan", action="store_true", help="print the stages and networks without training"
    )
    parser.add_argument(
        "--describe",
        action="store_true",
        help="print the recipe's source tables and the run directory's layout as JSON",
    )
    add_overwrite_argument(parser)
    return parser


def collect_overrides(arguments: Namespace) -> list[str]:
    """Return the `--set` overrides, followed by the options that are shorthands for one."""
    overrides = list(arguments.set)
    if arguments.mpp is not None:
        overrides.append(f"data.microns_per_pixel={arguments.mpp}")
    if arguments.mpp_policy is not None:
        overrides.append(f"data.mpp_policy={arguments.mpp_policy}")
    if arguments.init_from is not None:
        kind = resolve_recipe_table(arguments.recipe, overrides).get("kind", DEFAULT_KIND)
        if kind != "finetune":
            raise KitError(
                f"--init-from needs the recipe finetune, or one based on it, got {arguments.recipe}"
            )
        overrides.append(f"init_from={json.dumps(arguments.init_from, ensure_ascii=False)}")
    return overrides


def print_description(arguments: Namespace) -> int:
    """Print what `panda-kit kaggle` must know of a training, as it cannot import this package."""
    sources = read_source_tables(arguments.recipe)
    table = resolve_recipe_table(arguments.recipe, collect_overrides(arguments))
    description = {
        "format": DESCRIPTION_FORMAT_VERSION,
        "kind": table.get("kind", DEFAULT_KIND),
        "name": table.get("name"),
        "recipe_file": sources[0][0].absolute(),
        "source_tables": [source_table for _, source_table in sources],
        "local_path_keys": list(find_local_path_keys(table)),
        "run_layout": {
            "state_file": layout.STATE_FILE,
            "bundle_directory": layout.BUNDLE_DIRECTORY,
            "result_files": layout.RESULT_FILES,
            "progress_directories": [layout.STAGES_DIRECTORY, layout.WEIGHTS_DIRECTORY],
        },
    }
    print(json.dumps(description, default=str))
    return 0


def print_plan(arguments: Namespace) -> int:
    """Print the recipe's stages and networks."""
    from train.plan import describe_plan

    recipe = load_recipe(arguments.recipe, collect_overrides(arguments), download=False)
    print(describe_plan(recipe))
    return 0


def run_training(arguments: Namespace) -> int:
    """Start or resume a run. SIGINT and SIGTERM pause it at the next checkpoint."""
    budget_seconds = math.inf if arguments.budget is None else parse_duration(arguments.budget)
    time_budget = InterruptibleBudget(budget_seconds)

    # These import torch, which `--help` and `--describe` do not need.
    from train.engine.distributed import join_process_group
    from train.engine.pipeline import TrainingOptions
    from train.engine.run_directory import Run, open_run

    recipe = load_recipe(arguments.recipe, collect_overrides(arguments))
    pipeline = create_pipeline(recipe)
    options = TrainingOptions(arguments.data, arguments.scheduler)
    pipeline.check_options(options)
    with join_process_group(arguments.device) as process_group:
        run = Run(
            output_directory=arguments.output,
            cache_directory=arguments.cache or arguments.output / layout.CACHE_DIRECTORY,
            process_group=process_group,
            time_budget=time_budget,
            overwrite=arguments.overwrite,
        )
        with handle_interrupts(time_budget.interrupt), open_run(run, recipe.name):
            pipeline.train(options, run)
            return 0
    return EXIT_INTERRUPTED if time_budget.is_interrupted else 0


if __name__ == "__main__":
    sys.exit(main())
