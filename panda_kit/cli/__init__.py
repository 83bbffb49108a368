"""Argument parsing and printing. Each command is a module, imported only when it runs."""

import logging
import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from panda_kit import __version__
from panda_kit.errors import KitError

EXIT_ERROR = 2
EXIT_INTERRUPTED = 130
COMMANDS = {
    "grade": "grade slides and write submission.csv",
    "inspect": "show each slide's size, pixel size, tissue and quality without grading it",
    "features": "write each slide's tile features to an HDF5 file",
    "evaluate": "compare predicted grades with the ground truth",
    "analyse": "plot a bundle's tile features, or its predictions on spliced slides",
    "weights": "list, show, fetch, import, blend, calibrate or verify weight bundles",
    "kaggle": "stage the kit for Kaggle, or push it there",
    "demo": "grade a few synthetic slides and write a report",
    "doctor": "check the device, runtime, slide formats, bundle and Kaggle credentials",
}

logger = logging.getLogger(__name__)


class CommandParser(ArgumentParser):
    """A parser that takes `--verbose`, as do all of its subcommands' parsers."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.add_argument(
            "--verbose",
            action="store_true",
            default=SUPPRESS,  # so that a subcommand does not reset its parent's value
            help="log debugging details and tracebacks",
        )


class _ConsoleHandler(logging.Handler):
    """Writes above any progress bar, to whichever stream is `sys.stderr` at the time."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr)


_console_handler = _ConsoleHandler()


def main(argv: Sequence[str] | None = None) -> int:
    """Run `panda-kit` with `argv`, or with the process's arguments, and return the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = CommandParser(
        prog="panda-kit", description="Grade prostate biopsy slides. For research, not diagnosis."
    )
    parser.add_argument("--version", action="version", version=f"panda-kit {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    requested = next((argument for argument in argv if not argument.startswith("-")), None)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name == requested:
            module = import_module(f"panda_kit.cli.{name}")
            module.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    configure_logging("verbose" in arguments)
    return run_command(lambda: module.run(arguments))


def configure_logging(verbose: bool = False) -> None:
    """Show the kit's log on standard error: from DEBUG if `verbose`, and otherwise from INFO."""
    for name in "panda_kit", "train":
        package_logger = logging.getLogger(name)
        package_logger.setLevel(logging.DEBUG if verbose else logging.INFO)
        package_logger.addHandler(_console_handler)


def run_command(command: Callable[[], int]) -> int:
    """Return a command's exit status. Invalid input prints a message instead of a traceback."""
    try:
        return command()
    except (KitError, OSError) as error:
        logger.debug("The command failed", exc_info=True)
        print(f"error: {error}", file=sys.stderr)
        return EXIT_ERROR
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
