"""`panda-kit features`: write each slide's tile features to an HDF5 file."""

from argparse import ArgumentParser, Namespace

from panda_kit.analyses.feature_export import SUMMARY_FILE, export_features
from panda_kit.analyses.tile_encoder import build_encoder_bundle, select_backbone_step
from panda_kit.bundle import open_bundle
from panda_kit.cli.arguments import add_overwrite_argument
from panda_kit.cli.grade import add_device_arguments, add_input_arguments
from panda_kit.execution.signals import treat_sigterm_as_interrupt
from panda_kit.execution.time_budget import format_duration, get_process_age
from panda_kit.files import expand_path
from panda_kit.grading.summary import describe_skipped_files
from panda_kit.inference.options import GradingOptions
from panda_kit.slides import discover_slides

MAX_LISTED_FAILURES = 50


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments. Those for slides and devices are the same as `grade`'s."""
    parser.add_argument(
        "--output",
        type=expand_path,
        required=True,
        metavar="DIR",
        help=f"the directory that receives ID.h5 for each slide, and {SUMMARY_FILE}",
    )
    parser.add_argument(
        "--weights",
        metavar="NAME|DIR",
        help="a weight bundle, by installed name or directory (default: starter)",
    )
    parser.add_argument(
        "--step",
        metavar="NAME",
        help="the bundle step whose backbone is used (default: the first with a backbone)",
    )
    add_overwrite_argument(parser)
    add_input_arguments(parser)
    add_device_arguments(parser)


def run(arguments: Namespace) -> int:
    """Export the features. The exit status is 1 if a slide has none."""
    bundle = open_bundle(arguments.weights)
    step = select_backbone_step(bundle, arguments.step)
    discovery = discover_slides(arguments.input, arguments.ids, arguments.mpp, arguments.mpp_policy)
    options = GradingOptions(
        device=arguments.device,
        runtime=arguments.runtime,
        precision=arguments.precision,
        quality_control=arguments.quality_control == "on",
    )
    with treat_sigterm_as_interrupt():
        results = export_features(
            discovery.slides,
            build_encoder_bundle(bundle, step),
            arguments.output,
            options,
            worker_count=arguments.workers,
            scheduler_address=arguments.scheduler,
            overwrite=arguments.overwrite,
        )
    if discovery.skipped_paths:
        print(describe_skipped_files(discovery.skipped_paths))
    failures = [result for result in results if result.failure_kind]
    for result in failures[:MAX_LISTED_FAILURES]:
        print(f"{result.image_id}: {result.reason}")
    if len(failures) > MAX_LISTED_FAILURES:
        print(f"... and {len(failures) - MAX_LISTED_FAILURES} more, in {SUMMARY_FILE}")
    resumed_count = sum(result.is_resumed for result in results)
    print(
        f"{arguments.output} has the features of {len(results) - len(failures)} of {len(results)} "
        f"slides ({resumed_count} from an earlier run), by the step {step.name} of "
        f"{bundle.label}. This took {format_duration(get_process_age())}."
    )
    return 1 if failures else 0
