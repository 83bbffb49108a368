"""What kernel.py does: `panda-kit grade` or, on Kaggle, a visible, hidden or training run."""

import logging
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from panda_kit import cli
from panda_kit.cli import grade
from panda_kit.errors import KitError, OutputExistsError
from panda_kit.execution.time_budget import KAGGLE_LIMIT_SECONDS, parse_duration
from panda_kit.files import expand_path
from panda_kit.kaggle.kernel.competition import (
    MICRONS_PER_PIXEL,
    SUBMISSION_FILE,
    check_attached,
    is_hidden_run,
)
from panda_kit.kaggle.kernel.hidden_run import grade_test_set
from panda_kit.kaggle.kernel.mounts import find_bundles, select_ensemble
from panda_kit.kaggle.kernel.records import SESSION_VARIABLE, TrainingSession
from panda_kit.kaggle.kernel.training_session import run_session
from panda_kit.kaggle.kernel.visible_run import run_visible_checks

logger = logging.getLogger(__name__)

DEFAULT_BUDGET = f"{KAGGLE_LIMIT_SECONDS:.0f}s"
# PANDA's pixel size is known, so a slide that does not state it is still graded.
COMPETITION_DEFAULTS = ["--mpp", str(MICRONS_PER_PIXEL), "--mpp-policy", "fallback"]
# A withheld grade would become the placeholder, so the model's grade is always used.
COMPETITION_OVERRIDES = ["--quality-control", "off"]


def main(
    argv: list[str], input_directory: Path, competition: Path, search_directories: list[Path]
) -> int:
    """Choose the kind of run, and return its exit status. Pasted copies of kernel.py call this.

    They pass the arguments by position, so their order must not change.

    Args:
        argv: Arguments of `panda-kit grade`.
        input_directory: The directory in which Kaggle mounts a kernel's inputs.
        competition: The directory at which it would mount the competition.
        search_directories: The directories that may be bundles.
    """
    options = _parse_routing_options(argv)
    cli.configure_logging(options.verbose)
    bundles = [] if options.weights else find_bundles(search_directories)
    is_on_kaggle = any(input_directory.glob("*"))  # Colab has the directory, with nothing in it
    if not is_on_kaggle:
        return cli.main(["grade", *_format_weights(bundles), *argv])
    if os.environ.get(SESSION_VARIABLE):
        return cli.run_command(lambda: _run_training(input_directory, competition))
    arguments = ["--input", str(competition), "--budget", DEFAULT_BUDGET]
    if not _is_test_set_requested(competition, options):
        return cli.run_command(lambda: _run_grade([*arguments, *argv], bundles))
    arguments += [*COMPETITION_DEFAULTS, *argv, *COMPETITION_OVERRIDES]
    if is_hidden_run(competition):
        return _run_hidden(competition, arguments, bundles, options)
    return cli.run_command(lambda: _run_visible(competition, arguments, bundles))


def _parse_routing_options(argv: list[str]) -> Namespace:
    """Parse the few arguments of `grade` that decide which kind of run this is."""
    parser = ArgumentParser(prog="kernel.py", add_help=False)
    for name in "--input", "--ids", "--weights":
        parser.add_argument(name, type=expand_path)
    parser.add_argument("--output", type=expand_path, default=Path(SUBMISSION_FILE))
    parser.add_argument("--budget", default=DEFAULT_BUDGET)
    parser.add_argument("--overwrite", action="store_true")
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("--dry-run", "--help", "-h", dest="writes_nothing", action="store_true")
    return parser.parse_known_args(argv)[0]


def _is_test_set_requested(competition: Path, options: Namespace) -> bool:
    """Return whether the arguments ask for the test set's grades, or name no slides."""

    def is_absent_or_one_of(path: Path | None, *names: str) -> bool:
        return path is None or path.resolve() in [(competition / name).resolve() for name in names]

    return (
        is_absent_or_one_of(options.input, "", "test_images")
        and is_absent_or_one_of(options.ids, "test.csv", "sample_submission.csv")
        and not options.writes_nothing
    )


def _format_weights(bundles: list[Path]) -> list[str]:
    return [f"--weights={directory}" for directory in bundles]


def _check_single_bundle(bundles: list[Path]) -> None:
    if len(bundles) > 1:
        names = " and ".join(map(str, bundles))
        raise KitError(f"{names} are all bundles; choose one with --weights, or detach some")


def _run_training(input_directory: Path, competition: Path) -> int:
    session = TrainingSession.parse_json(os.environ[SESSION_VARIABLE], SESSION_VARIABLE)
    run_session(session, input_directory, competition)
    return 0


def _run_grade(arguments: list[str], bundles: list[Path]) -> int:
    _check_single_bundle(bundles)
    return cli.main(["grade", *_format_weights(bundles), *arguments])


def _run_hidden(
    competition: Path, arguments: list[str], bundles: list[Path], options: Namespace
) -> int:
    """Grade the test set. kernel.py catches any exception, and writes placeholders."""
    try:
        grade_test_set(
            competition,
            [*_format_weights(select_ensemble(bundles)), *arguments],
            options.output,
            parse_duration(options.budget),
            options.overwrite,
        )
    except OutputExistsError as error:  # only for an --output that Kaggle does not score
        logger.error("error: %s", error)
        return cli.EXIT_ERROR
    return 0


def _run_visible(competition: Path, arguments: list[str], bundles: list[Path]) -> int:
    _check_single_bundle(bundles)
    check_attached(competition)
    arguments = [*_format_weights(bundles), *arguments]
    parser = cli.CommandParser(prog="kernel.py")
    grade.add_arguments(parser)
    options = parser.parse_args(arguments)
    options.input = competition / "train_images"
    options.ids = None
    job = grade.build_job(options)
    run_visible_checks(
        competition,
        job.slides,
        job.bundle,
        job.options,
        arguments=arguments,
        output_path=options.output,
        budget_seconds=parse_duration(options.budget),
        worker_count=options.workers,
        overwrite=options.overwrite,
    )
    return 0
