"""`panda-kit weights verify`: compare `pnd` with the scores that its authors published."""

import sys
from argparse import ArgumentParser, Namespace
from typing import get_args

from panda_kit.bundle import open_bundle
from panda_kit.bundle.pnd_import import PUBLISHED_NAME
from panda_kit.errors import KitError
from panda_kit.files import expand_path
from panda_kit.inference.options import GradingOptions, Precision, RuntimeName


def add_arguments(parser: ArgumentParser) -> None:
    """Add the bundle, the slides' directory and the device options."""
    parser.add_argument(
        "bundle",
        nargs="?",
        default=PUBLISHED_NAME,
        metavar="BUNDLE",
        help="the directory or installed name of team PND's weights (default: %(default)s)",
    )
    parser.add_argument(
        "--input",
        type=expand_path,
        required=True,
        metavar="DIR",
        help="the PANDA competition's directory, or a directory with some of its training slides",
    )
    parser.add_argument(
        "--device", default="auto", help="where the networks run: auto, cpu, cuda or cuda:N"
    )
    parser.add_argument(
        "--runtime",
        default="auto",
        choices=get_args(RuntimeName),
        help="the library that runs the backbones",
    )
    parser.add_argument(
        "--precision",
        default="auto",
        choices=get_args(Precision),
        help="the backbones' number format",
    )


def run(arguments: Namespace) -> int:
    """Print the comparison. The exit status is 1 if a score is beyond the tolerance."""
    from panda_kit.kaggle.kernel import reference_scores

    bundle = open_bundle(arguments.bundle)
    slides = reference_scores.find_reference_slides(arguments.input)
    published_count = len(reference_scores.PUBLISHED_SCORES)
    if not slides:
        raise KitError(
            f"{arguments.input}: has none of the {published_count} slides with a published score, "
            "which are the first in PANDA's train.csv"
        )
    options = GradingOptions(arguments.device, arguments.runtime, arguments.precision)
    comparisons = reference_scores.compare_scores(bundle, slides, options)
    print(reference_scores.format_comparisons(comparisons))
    mismatch = reference_scores.find_mismatch(comparisons)
    if mismatch:
        print(f"error: {mismatch}", file=sys.stderr)
        return 1
    print(
        f"On {len(slides)} of the {published_count} slides, every score is within "
        f"{reference_scores.SCORE_TOLERANCE} of the published one."
    )
    return 0
