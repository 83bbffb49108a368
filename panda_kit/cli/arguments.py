"""Argument types and options that several commands share."""

import math
from argparse import ArgumentParser, ArgumentTypeError, _ActionsContainer
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from panda_kit.files import expand_path


def parse_file_path(text: str) -> Path:
    """Parse the path of a file, and reject one that ends in a slash."""
    if text.endswith("/"):
        raise ArgumentTypeError(f"expected a file, got the directory {text!r}")
    return expand_path(text)


def make_positive_parser(number_type: type) -> Callable[[str], float]:
    """Return a parser of finite, positive values of `number_type`, which is `int` or `float`."""
    expected = "a positive integer" if number_type is int else "a positive number"

    def parse_positive(text: str) -> float:
        with suppress(ValueError):
            value = number_type(text)
            if 0 < value < math.inf:
                return value
        raise ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse_positive


def add_overwrite_argument(parser: ArgumentParser) -> None:
    """Add `--overwrite`, which every command that writes files takes."""
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace output files even if panda-kit did not write them or they have changed",
    )


def add_mpp_policy_argument(parser: _ActionsContainer) -> None:
    """Add `--mpp-policy` to a parser or an argument group."""
    from panda_kit.slides import MPP_POLICIES  # commands that read no slides skip this import

    parser.add_argument(
        "--mpp-policy",
        default="check",
        choices=MPP_POLICIES,
        help="for a file that states another pixel size than --mpp: check rejects the file, "
        "fallback uses the file's value, and override uses --mpp (default: %(default)s)",
    )
