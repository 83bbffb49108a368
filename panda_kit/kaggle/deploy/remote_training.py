"""Training on Kaggle, in a chain of kernel runs. All state is there, so any machine can resume.

The dataset and the two kernels are named by a digest of the recipe, so recipes never collide.
"""

import ast
import hashlib
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from panda_kit.bundle import Bundle, open_bundle
from panda_kit.errors import KitError, OutputExistsError
from panda_kit.execution.time_budget import format_duration
from panda_kit.files import get_cache_directory
from panda_kit.kaggle.deploy.client import RERUN_COMMAND, KaggleClient, KernelVersion
from panda_kit.kaggle.deploy.push import (
    KernelRunError,
    read_log_tail,
    upload_dataset,
    wait_for_kernel,
)
from panda_kit.kaggle.deploy.smoke_test import run_training_smoke_test
from panda_kit.kaggle.deploy.staging import StagedDataset, stage_dataset, stage_kernel
from panda_kit.kaggle.kernel.records import (
    MAX_SESSION_SECONDS,
    REPORT_FILE,
    SESSION_VARIABLE,
    SessionReport,
    TrainingSession,
)
from panda_kit.kaggle.kernel.train_interface import describe_recipe
from panda_kit.kaggle.kernel.training_session import (
    BUNDLE_DIRECTORY,
    OVERRUN_SECONDS,
    RECIPE_FILE,
)
from panda_kit.outputs import RECORD_DIRECTORY, check_output, write_output

logger = logging.getLogger(__name__)

MIN_SESSION_SECONDS = 3600.0  # with less GPU quota than this, no session is started
FIRST_LINE_PREFIX = f"import os; os.environ[{SESSION_VARIABLE!r}] = "


@dataclass(frozen=True)
class TrainingJob:
    """A recipe to train on Kaggle.

    Attributes:
        recipe_path: The recipe's TOML file.
        overrides: Its `--set` values.
        slug: Names the dataset and the kernels. It changes with any value of the recipe, and not
            with its comments.
    """

    recipe_path: Path
    overrides: tuple[str, ...]
    slug: str


def create_job(recipe: str, overrides: Sequence[str]) -> TrainingJob:
    """Check that a shipped recipe or a TOML file can be trained on Kaggle, and name its job."""
    description = describe_recipe(recipe, overrides)
    if description.kind == "patches":
        raise KitError(f"{recipe}: trains on patches, and the competition has slides")
    if description.kind != "slides":
        raise KitError(f'{recipe}: kind must be "slides" on Kaggle, got "{description.kind}"')
    local_path_keys = description.local_path_keys
    if overrides:  # the file is uploaded as it is, even with a path that --set replaces
        local_path_keys += describe_recipe(recipe, ()).local_path_keys
    if local_path_keys:
        raise KitError(
            f"{recipe}: {local_path_keys[0]} is a path on this machine, which would be uploaded "
            "and does not exist on Kaggle; it must be relative to the competition's directory"
        )
    identity = json.dumps([description.source_tables, list(overrides)])
    digest = hashlib.sha256(identity.encode()).hexdigest()
    return TrainingJob(description.recipe_file, tuple(overrides), f"panda-kit-train-{digest[:10]}")


def train_on_kaggle(
    client: KaggleClient,
    job: TrainingJob,
    output_directory: Path,
    *,
    session_seconds: float,
    use_gpu: bool,
    overwrite: bool = False,
) -> Bundle:
    """Start or resume a training, wait for its end, and download its results.

    Args:
        client: The signed-in client.
        job: The recipe to train.
        output_directory: Receives the bundle, the metrics and the out-of-fold scores.
        session_seconds: The time budget of each kernel run.
        use_gpu: Whether the kernels get GPUs.
        overwrite: Whether results may replace files in `output_directory`.

    Raises:
        KernelRunError: A session failed, or the GPU quota is used up.
    """
    if session_seconds > MAX_SESSION_SECONDS:
        raise KitError(
            f"--budget must be at most {format_duration(MAX_SESSION_SECONDS)}, "
            f"got {format_duration(session_seconds)}"
        )
    if output_directory.is_file():
        raise KitError(f"{output_directory}: --output must be a directory, got a file")
    reference = f"{client.username}/{job.slug}"
    if not overwrite:
        if _has_results(output_directory, reference):
            return open_bundle(output_directory / BUNDLE_DIRECTORY)
        _check_output_directory(output_directory)
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    try:
        with (
            FileLock(get_cache_directory() / f"{job.slug}.lock", timeout=0),
            tempfile.TemporaryDirectory() as temporary_directory,
        ):
            dataset = stage_dataset(
                Path(temporary_directory, "dataset"),
                reference,
                packages=["panda_kit", "train"],
                files={RECIPE_FILE: job.recipe_path.read_bytes()},
                licence="Apache-2.0",
                summary="a recipe",
            )
            logger.info("%s", run_training_smoke_test(dataset, job.recipe_path, job.overrides))
            first_session = TrainingSession(
                dataset=reference,
                content=dataset.content_digest,
                settings=job.overrides,
                seconds=session_seconds,
                gpu=use_gpu,
            )
            version = _run_sessions(client, dataset, first_session)
            return _download_results(client, version, output_directory, overwrite)
    except Timeout:
        raise KitError("another command on this machine is running this training") from None


def _has_results(output_directory: Path, dataset_reference: str) -> bool:
    with suppress(KitError):  # the user's own session.json
        report = SessionReport.read_file(output_directory / REPORT_FILE)
        return report is not None and report.dataset_reference == dataset_reference
    return False


def _check_output_directory(output_directory: Path) -> None:
    """Accept a directory with only the kit's own files, as an interrupted download leaves.

    Every file is checked now, because the results' names are known only after the training.
    """
    if (output_directory / REPORT_FILE).exists():
        raise OutputExistsError(
            f"{output_directory}: already has the {REPORT_FILE} of another training; "
            "choose another --output, or pass --overwrite"
        )
    for path in output_directory.rglob("*"):
        if path.is_file() and path.parent.name != RECORD_DIRECTORY:
            check_output(path)


def _run_sessions(
    client: KaggleClient, dataset: StagedDataset, first_session: TrainingSession
) -> KernelVersion:
    """Run sessions until one finishes, and return its kernel version.

    A failure stops the chain, unless it happened before this call: then it is retried.
    """
    number, version = _find_last_session(client, first_session) or (1, None)
    had_ended = False
    if version is not None:
        had_ended = client.get_kernel_status(version).state not in ("queued", "running")
    while True:
        if version is None:
            version = _start_session(client, dataset, first_session.replace_number(number))
        logger.info("Session %d: %s (if you exit, the same command resumes)", number, version.url)
        failure_reason = wait_for_kernel(client, version)
        report = None
        if not failure_reason:
            report = client.read_output_record(version, REPORT_FILE, SessionReport)
            failure_reason = report.failure_reason if report else f"it wrote no {REPORT_FILE}"
        if report and report.state == "finished":
            return version
        if report and report.state == "paused":
            logger.info("Session %d paused in the stage %s.", number, report.stage)
        else:
            message = f"session {number} failed: {failure_reason}\n{read_log_tail(client, version)}"
            if not had_ended:
                raise KernelRunError(
                    f"{message}\nTo resume from the last saved work, {RERUN_COMMAND}."
                )
            logger.info("Earlier, %s", message)
        if report:  # a session without a report left nothing to mount, so it is repeated
            number += 1
        version = None
        had_ended = False


def _find_last_session(
    client: KaggleClient, first_session: TrainingSession
) -> tuple[int, KernelVersion] | None:
    """Return the number and the kernel version of the latest session that was pushed."""
    versions = {}
    for session in first_session, first_session.replace_number(2):
        kernel = client.get_latest_kernel(session.kernel_reference)
        if kernel is None:
            continue
        version, script = kernel
        match = re.match(f"{re.escape(FIRST_LINE_PREFIX)}(.*)", script)
        if not match:
            raise KitError(f"{version.url} was edited; delete it, and {RERUN_COMMAND}")
        pushed_session = TrainingSession.parse_json(ast.literal_eval(match[1]), version.url)
        versions[pushed_session.number] = version
    return (max(versions), versions[max(versions)]) if versions else None


def _start_session(
    client: KaggleClient, dataset: StagedDataset, session: TrainingSession
) -> KernelVersion:
    if session.use_gpu:
        session = _fit_to_quota(client, session)
    upload_dataset(client, dataset)
    previous_session = session.previous_session
    kernel = stage_kernel(
        dataset.directory.with_name("kernel"),
        session.kernel_reference,
        dataset.reference,
        first_line=f"{FIRST_LINE_PREFIX}{session.to_json()!a}\n",
        use_gpu=session.use_gpu,
        use_internet=True,  # for pretrained backbones
        kernel_sources=[previous_session.kernel_reference] if previous_session else [],
    )
    return client.push_kernel(kernel)


def _fit_to_quota(client: KaggleClient, session: TrainingSession) -> TrainingSession:
    """Shorten a session to the GPU quota that is left."""
    quota = client.get_gpu_quota()
    if quota is None:
        return session
    usable_seconds = quota.remaining_seconds - 2 * OVERRUN_SECONDS
    if usable_seconds < min(MIN_SESSION_SECONDS, session.budget_seconds):
        raise KernelRunError(
            f"the GPU quota is down to {format_duration(max(0, quota.remaining_seconds))}; "
            f"after {quota.renewal_time}, {RERUN_COMMAND}"
        )
    budget_seconds = min(session.budget_seconds, usable_seconds)
    return session.model_copy(update={"budget_seconds": budget_seconds})


def _download_results(
    client: KaggleClient, version: KernelVersion, output_directory: Path, overwrite: bool
) -> Bundle:
    """Download and verify everything before a file enters `output_directory`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        download_directory = Path(temporary_directory)
        client.download_output(version, "", download_directory)
        open_bundle(download_directory / BUNDLE_DIRECTORY)
        paths = sorted(filter(Path.is_file, download_directory.rglob("*")))
        paths.sort(key=lambda path: path.name == REPORT_FILE)  # it marks the download as complete
        for path in paths:
            destination = output_directory / path.relative_to(download_directory)
            destination.parent.mkdir(parents=True, exist_ok=True)
            with write_output(destination, overwrite) as temporary_path:
                shutil.copyfile(path, temporary_path)
    return open_bundle(output_directory / BUNDLE_DIRECTORY)
