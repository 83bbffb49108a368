"""`panda-kit kaggle`: stage the kit for Kaggle, or push it there."""

import logging
import shlex
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from panda_kit.bundle import (
    Bundle,
    find_installed_bundles,
    get_starter_hint,
    open_bundle,
    pnd_import,
    write_blend,
)
from panda_kit.cli.arguments import add_overwrite_argument
from panda_kit.errors import KitError
from panda_kit.execution.time_budget import parse_duration
from panda_kit.files import expand_path
from panda_kit.kaggle.deploy import push, remote_training
from panda_kit.kaggle.deploy.client import COMPETITION_URL, KaggleClient
from panda_kit.kaggle.deploy.smoke_test import run_grading_smoke_test
from panda_kit.kaggle.deploy.staging import StagedDataset, StagedKernel, stage_grading
from panda_kit.kaggle.deploy.staging_output import check_staging_output, copy_staged_files
from panda_kit.kaggle.kernel.records import MAX_SESSION_SECONDS

logger = logging.getLogger(__name__)

STARTER_NOTICE = (
    "This is the STARTER bundle, a small model: expect a score well below the winner's."
)
SUBMISSIONS_DISABLED = f"Kaggle has disabled submissions to {COMPETITION_URL}"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the actions `stage` and `push`."""
    actions = parser.add_subparsers(dest="action", required=True)
    stage_parser = actions.add_parser(
        "stage", help="write the dataset and the kernel to a directory, and smoke-test them"
    )
    _add_common_arguments(stage_parser, "pnd if it is installed, or else the starter")
    stage_parser.add_argument(
        "--output",
        type=expand_path,
        required=True,
        metavar="DIR",
        help="the directory that receives dataset/ and kernel/",
    )
    stage_parser.add_argument(
        "--user", metavar="NAME", help="your Kaggle user name (default: that of your credentials)"
    )

    push_parser = actions.add_parser(
        "push", help="upload the dataset, run the kernel on Kaggle, and wait for its result"
    )
    _add_common_arguments(push_parser, "pnd, which is fetched if it is not installed")
    push_parser.add_argument(
        "--submit", action="store_true", help="submit the kernel if its visible run succeeds"
    )
    training = push_parser.add_argument_group("training on Kaggle")
    training.add_argument(
        "--train", metavar="RECIPE", help="start or resume training this recipe on Kaggle"
    )
    training.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a value of the recipe; may be repeated",
    )
    training.add_argument(
        "--budget",
        metavar="TIME",
        help="the duration of each training session (default and maximum: 11h30m)",
    )
    training.add_argument(
        "--output",
        type=expand_path,
        metavar="DIR",
        help="the directory for the trained bundle and its metrics (default: under runs/)",
    )


def run(arguments: Namespace) -> int:
    """Run the action. The exit status is 1 if a kernel's run or its submission failed."""
    run_action = _run_stage if arguments.action == "stage" else _run_push
    try:
        with tempfile.TemporaryDirectory() as work_directory:
            run_action(arguments, Path(work_directory))
    except push.KernelRunError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _add_common_arguments(parser: ArgumentParser, default_weights: str) -> None:
    parser.add_argument(
        "--weights",
        nargs="+",
        action="extend",
        metavar="BUNDLE",
        help="a bundle's directory or installed name; several are blended equally "
        f"(default: {default_weights})",
    )
    parser.add_argument(
        "--cpu", action="store_true", help="run the kernel without a GPU, which uses no quota"
    )
    parser.add_argument(
        "--notebook", action="store_true", help="use the notebook as the kernel, not the script"
    )
    add_overwrite_argument(parser)


def _run_stage(arguments: Namespace, work_directory: Path) -> None:
    check_staging_output(arguments.output, arguments.overwrite)
    if arguments.weights:
        bundle = _open_or_blend(arguments.weights, work_directory)
    else:
        bundle = _open_installed_pnd() or open_bundle("starter")
    username = arguments.user or _get_username()
    _stage_and_test(work_directory, username, bundle, arguments)
    copy_staged_files(work_directory, arguments.output, arguments.overwrite)
    dataset_directory = shlex.quote(str(arguments.output / "dataset"))
    kernel_directory = shlex.quote(str(arguments.output / "kernel"))
    print(f"Staged in {arguments.output}. To upload it yourself:")
    print(f"  kaggle datasets create -p {dataset_directory}   # later: datasets version -m NOTE")
    print(f"  kaggle kernels push -p {kernel_directory}   # once `datasets status` says ready")


def _run_push(arguments: Namespace, work_directory: Path) -> None:
    _check_push_arguments(arguments)
    if arguments.train is not None:
        client, bundle = _run_training(arguments)
        if not arguments.submit:
            weights = shlex.quote(str(bundle.directory))
            print(f"Next: panda-kit kaggle push --weights {weights} --submit")
            return
    elif arguments.weights:
        bundle = _open_or_blend(arguments.weights, work_directory)
        client = _create_client(arguments.submit)
    else:
        client = _create_client(arguments.submit)  # first, since the download is large
        bundle = _open_installed_pnd() or _fetch_pnd()
    dataset, kernel = _stage_and_test(work_directory, client.username, bundle, arguments)
    version = push.run_grading_kernel(client, dataset, kernel)
    if arguments.submit:
        push.submit_kernel(client, version, bundle)
    else:
        print(f"The visible run succeeded. To submit it:\n  {push.format_submit_command(version)}")


def _check_push_arguments(arguments: Namespace) -> None:
    if arguments.train is not None and arguments.weights:
        raise KitError("--weights cannot be given with --train, which pushes the trained bundle")
    for name in "set", "budget", "output":
        if arguments.train is None and getattr(arguments, name):
            raise KitError(f"--{name} requires --train")


def _run_training(arguments: Namespace) -> tuple[KaggleClient, Bundle]:
    session_seconds = MAX_SESSION_SECONDS
    if arguments.budget is not None:
        session_seconds = parse_duration(arguments.budget)
    job = remote_training.create_job(arguments.train, arguments.set)
    client = _create_client(arguments.submit)
    bundle = remote_training.train_on_kaggle(
        client,
        job,
        arguments.output or Path("runs", job.slug),
        session_seconds=session_seconds,
        use_gpu=not arguments.cpu,
        overwrite=arguments.overwrite,
    )
    print(f"Training has finished. The bundle and its model card are in {bundle.directory}.")
    return client, bundle


def _open_or_blend(references: list[str], work_directory: Path) -> Bundle:
    bundles = [open_bundle(reference) for reference in references]
    return write_blend(bundles, work_directory / "blend") if len(bundles) > 1 else bundles[0]


def _open_installed_pnd() -> Bundle | None:
    directory = find_installed_bundles().get(pnd_import.PUBLISHED_NAME)
    return open_bundle(directory) if directory else None


def _fetch_pnd() -> Bundle:
    print("Fetching pnd, the winner's weights. To push the starter instead: --weights starter")
    print(pnd_import.CREDIT, flush=True)
    return pnd_import.fetch_pnd_bundle()


def _get_username() -> str:
    try:
        return KaggleClient().username
    except KitError as error:
        raise KitError(f"{error}; or give your Kaggle user name with --user NAME") from None


def _create_client(will_submit: bool) -> KaggleClient:
    """Sign in, and find out before any upload or training whether a submission can succeed."""
    client = KaggleClient()
    client.check_rules_accepted()
    if client.has_submissions_disabled():
        if will_submit:
            raise KitError(f"{SUBMISSIONS_DISABLED}; without --submit the kernel can still run")
        logger.warning("%s, so this kernel can run but cannot be submitted.", SUBMISSIONS_DISABLED)
    return client


def _stage_and_test(
    directory: Path, username: str, bundle: Bundle, arguments: Namespace
) -> tuple[StagedDataset, StagedKernel]:
    print(f"Bundle: {bundle.label}, under {bundle.manifest.licence}.", flush=True)
    starter_hint = get_starter_hint(bundle)
    if starter_hint:
        print(STARTER_NOTICE, starter_hint, sep="\n", flush=True)
    dataset, kernel = stage_grading(
        directory, username, bundle, use_gpu=not arguments.cpu, as_notebook=arguments.notebook
    )
    logger.info("Smoke-testing the visible and the hidden run on a synthetic slide ...")
    run_grading_smoke_test(dataset)
    return dataset, kernel
