"""The command `panda-kit doctor`."""

from argparse import ArgumentParser, Namespace

from panda_kit.doctor import run_checks


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument(
        "--weights",
        metavar="BUNDLE",
        help="the name or directory of the bundle to load (default: the starter)",
    )


def run(arguments: Namespace) -> int:
    """Print one line for each check, and return 1 if a problem prevents grading."""
    is_broken = False
    for topic, state, message in run_checks(arguments.weights):
        print(f"{state:<8}{topic:<13}{message}", flush=True)
        is_broken |= state == "broken"
    return int(is_broken)
