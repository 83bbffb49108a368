"""The command `panda-kit grade`."""

import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, get_args

from panda_kit.bundle import Bundle, get_starter_hint, open_bundles
from panda_kit.bundle.rules import CombineMethod
from panda_kit.cli import EXIT_INTERRUPTED
from panda_kit.cli.arguments import (
    add_mpp_policy_argument,
    add_overwrite_argument,
    make_positive_parser,
    parse_file_path,
)
from panda_kit.errors import FailureKind, KitError
from panda_kit.execution.signals import treat_sigterm_as_interrupt
from panda_kit.execution.time_budget import KAGGLE_LIMIT_SECONDS, parse_duration
from panda_kit.files import expand_path
from panda_kit.grading.dry_run import estimate_run
from panda_kit.grading.prediction_tables import PredictionTables
from panda_kit.grading.run import RunSummary, grade_slides
from panda_kit.grading.slide_writer import SlideWriter
from panda_kit.grading.summary import describe_estimate, describe_run, describe_skipped_files
from panda_kit.inference.options import GradingOptions, Precision, RuntimeName
from panda_kit.inference.tta_selection import TtaMode, select_tta
from panda_kit.slides import SlideRef, discover_slides

if TYPE_CHECKING:
    from panda_kit.report import Report


class GradingJob(NamedTuple):
    """What the arguments ask to grade, and how. `skipped_paths` are files that are not slides."""

    slides: list[SlideRef]
    bundle: Bundle
    options: GradingOptions
    skipped_paths: tuple[Path, ...]


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's options, in five groups."""
    add_input_arguments(parser)
    _add_model_arguments(parser)
    _add_output_arguments(parser)
    _add_budget_arguments(parser)
    add_device_arguments(parser)


def add_input_arguments(parser: ArgumentParser) -> None:
    """Add the options that select slides and say how to read them."""
    group = parser.add_argument_group("input")
    group.add_argument(
        "--input",
        type=expand_path,
        required=True,
        metavar="PATH",
        help="a directory of slides, a competition directory or one slide",
    )
    group.add_argument(
        "--ids",
        type=expand_path,
        metavar="TABLE",
        help="process only the slides in this table, in its order; it may have a patient_id column",
    )
    group.add_argument(
        "--mpp", type=make_positive_parser(float), help="the slides' pixel size in µm per pixel"
    )
    add_mpp_policy_argument(group)
    group.add_argument(
        "--quality-control",
        default="on",
        choices=("on", "off"),
        help="leave out blurred, faded or otherwise unusable tissue, and withhold an unreliable "
        "grade "
        "(default: %(default)s)",
    )


def _add_model_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--weights",
        metavar="NAME|DIR",
        nargs="+",
        action="extend",
        help="one or more weight bundles, by installed name or directory (default: starter)",
    )
    group.add_argument(
        "--combine",
        default="mean",
        choices=get_args(CombineMethod),
        help="combine several bundles by their mean score or a majority vote "
        "(default: %(default)s)",
    )
    group.add_argument(
        "--tta",
        choices=get_args(TtaMode),
        help="test-time augmentation: one view on one tile grid, the four flips, or all eight "
        "flips and rotations (default: the bundle's own views)",
    )
    group.add_argument(
        "--per-core",
        action="store_true",
        help="also grade each core separately; a bundle with a tile model always does",
    )
    group.add_argument(
        "--fast",
        action="store_true",
        help="skip a slide's remaining passes once they are unlikely to change its grade",
    )


def _add_output_arguments(parser: ArgumentParser) -> None:
    add_overwrite_argument(parser)
    group = parser.add_argument_group("output")
    group.add_argument(
        "--output",
        type=parse_file_path,
        default=Path("submission.csv"),
        metavar="FILE",
        help="the CSV of grades; the other tables are written beside it (default: %(default)s)",
    )
    group.add_argument(
        "--report",
        type=expand_path,
        metavar="DIR",
        help="also write an HTML report with heatmaps, and GeoJSON for QuPath, to this directory",
    )
    group.add_argument(
        "--report-detail",
        default="full",
        choices=("full", "light"),
        help="full zooms to 1 µm per pixel; light has only an overview of each slide "
        "(default: %(default)s)",
    )
    group.add_argument(
        "--save-predictions",
        action="store_true",
        help="also write tables of each member's, pass's and tile's logits",
    )


def _add_budget_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("time budget")
    group.add_argument(
        "--budget", metavar="TIME", help="end the run within this time, such as 6h or 90m"
    )
    group.add_argument(
        "--dry-run",
        action="store_true",
        help="grade a sample and print the whole run's projected time and memory; write nothing",
    )
    group.add_argument(
        "--slide-count",
        type=make_positive_parser(int),
        metavar="N",
        help="project the dry run to this many slides (default: the number in --input)",
    )


def add_device_arguments(parser: ArgumentParser) -> None:
    """Add the options that choose the hardware and the runtime."""
    group = parser.add_argument_group("hardware")
    group.add_argument(
        "--device",
        default="auto",
        help="where the networks run: auto, cpu, cuda (every GPU) or cuda:N (default: %(default)s)",
    )
    group.add_argument(
        "--runtime",
        default="auto",
        choices=get_args(RuntimeName),
        help="the library that runs the backbones; auto is torch on a GPU, and OpenVINO on a CPU "
        "if it is installed",
    )
    group.add_argument(
        "--precision",
        default="auto",
        choices=get_args(Precision),
        help="the backbones' number format; auto is fp16 on a GPU and fp32 on a CPU, and bf16 is "
        "faster but less exact on CPUs that have it",
    )
    group.add_argument(
        "--workers",
        type=make_positive_parser(int),
        metavar="N",
        help="the number of processes that read slides (default: 2 to 4)",
    )
    group.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="run on the Dask cluster with this scheduler, such as tcp://host:8786",
    )


def build_options(arguments: Namespace) -> GradingOptions:
    """Return the grading options that the parsed arguments select."""
    return GradingOptions(
        device=arguments.device,
        runtime=arguments.runtime,
        precision=arguments.precision,
        fast=arguments.fast,
        quality_control=arguments.quality_control == "on",
        per_core=arguments.per_core,
    )


def build_job(arguments: Namespace) -> GradingJob:
    """Open the bundles and find the slides that the parsed arguments name."""
    bundle = select_tta(open_bundles(arguments.weights, arguments.combine), arguments.tta)
    discovery = discover_slides(arguments.input, arguments.ids, arguments.mpp, arguments.mpp_policy)
    return GradingJob(discovery.slides, bundle, build_options(arguments), discovery.skipped_paths)


def run(arguments: Namespace) -> int:
    """Grade the slides, or project the run, and return the exit status."""
    _validate_arguments(arguments)
    budget_seconds = None if arguments.budget is None else parse_duration(arguments.budget)
    job = build_job(arguments)
    if arguments.dry_run:
        return _run_dry(arguments, job, budget_seconds or KAGGLE_LIMIT_SECONDS)

    report = _create_report(arguments.report, job.bundle, arguments) if arguments.report else None
    with treat_sigterm_as_interrupt():
        summary = grade_slides(
            job.slides,
            job.bundle,
            arguments.output,
            job.options,
            budget_seconds=budget_seconds,
            worker_count=arguments.workers,
            report=report,
            scheduler_address=arguments.scheduler,
            overwrite=arguments.overwrite,
            save_predictions=arguments.save_predictions,
        )
    if job.skipped_paths:
        print(describe_skipped_files(job.skipped_paths))
    written = f"{arguments.output} and {report.index_path}" if report else arguments.output
    print(describe_run(summary, job.bundle), f"Wrote {written}." if summary.is_saved else "")
    if hint := get_starter_hint(job.bundle):
        print(hint)
    if summary.stopped_by:
        reason = str(summary.stopped_by) or "interrupted"
        print(f"Stopped early: {reason}. The same command resumes.", file=sys.stderr)
    return _get_exit_status(summary)


def _validate_arguments(arguments: Namespace) -> None:
    if arguments.dry_run and arguments.scheduler:
        raise KitError("--dry-run times this machine alone: leave out --scheduler")
    if arguments.slide_count and not arguments.dry_run:
        raise KitError(f"--slide-count {arguments.slide_count} needs --dry-run")
    paths_exist = arguments.ids and arguments.ids.exists() and arguments.output.exists()
    if paths_exist and not arguments.dry_run and arguments.output.samefile(arguments.ids):
        raise KitError(f"{arguments.output}: is the --ids table; choose another --output")


def _run_dry(arguments: Namespace, job: GradingJob, budget_seconds: float) -> int:
    with tempfile.TemporaryDirectory() as temporary_name:
        directory = Path(temporary_name)
        writers: list[SlideWriter] = []
        if arguments.report:
            writers.append(_create_report(directory, job.bundle, arguments))
        if arguments.save_predictions:
            writers.append(PredictionTables(directory / arguments.output.name, job.bundle))
        estimate = estimate_run(
            job.slides,
            job.bundle,
            job.options,
            worker_count=arguments.workers,
            slide_count=arguments.slide_count,
            writers=writers,
        )
    print(describe_estimate(estimate, job.bundle, budget_seconds))
    return 0 if estimate.is_within_limits(budget_seconds) else 1


def _create_report(directory: Path, bundle: Bundle, arguments: Namespace) -> "Report":
    from panda_kit.report import Report

    return Report(directory.absolute(), bundle, arguments.overwrite, arguments.report_detail)


def _get_exit_status(summary: RunSummary) -> int:
    if isinstance(summary.stopped_by, KeyboardInterrupt):
        return EXIT_INTERRUPTED
    is_complete = all(
        result.prediction and result.failure_kind != FailureKind.REPORT_FAILED
        for result in summary.results
    )
    return 0 if is_complete and not summary.stopped_by else 1
