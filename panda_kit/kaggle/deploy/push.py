"""Uploading a staged dataset, running a kernel on it, and submitting that kernel."""

import logging
import math
import time
from collections.abc import Callable, Collection
from time import sleep

from panda_kit.bundle import Bundle
from panda_kit.errors import KitError
from panda_kit.kaggle.deploy.client import (
    COMPETITION_URL,
    RERUN_COMMAND,
    SITE_URL,
    AccessDeniedError,
    KaggleClient,
    KernelVersion,
    UnreachableError,
)
from panda_kit.kaggle.deploy.licences import identify_licence
from panda_kit.kaggle.deploy.staging import StagedDataset, StagedKernel
from panda_kit.kaggle.kernel.competition import COMPETITION, SUBMISSION_FILE
from panda_kit.kaggle.kernel.records import VERSION_FILE, DatasetVersion

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 15.0
DATASET_TIMEOUT_SECONDS = 3600.0  # for Kaggle to process an upload
MAX_OUTAGE_SECONDS = 1800.0  # polling continues through failed requests for this long
FINAL_KERNEL_STATES = ("complete", "error", "cancel_acknowledged")
LOG_TAIL_LINE_COUNT = 60


class KernelRunError(KitError):
    """The kernel was pushed, but its run or its submission failed."""


def run_grading_kernel(
    client: KaggleClient, dataset: StagedDataset, kernel: StagedKernel
) -> KernelVersion:
    """Upload the dataset, push the kernel, and wait for its visible run.

    Raises:
        KernelRunError: The run failed, or it was given another version of the dataset.
    """
    upload_dataset(client, dataset)
    version = client.push_kernel(kernel)
    logger.info("Pushed version %d: %s", version.number, version.url)
    failure_reason = wait_for_kernel(client, version)
    if failure_reason:
        raise KernelRunError(f"{failure_reason}\n{read_log_tail(client, version)}")
    logger.info("%s", read_log_tail(client, version))
    used_dataset = client.read_output_record(version, VERSION_FILE, DatasetVersion)
    if used_dataset is None or used_dataset.content_digest != dataset.content_digest:
        raise KernelRunError(
            f"{version} ran with another version of {dataset.reference}; {RERUN_COMMAND}"
        )
    return version


def submit_kernel(client: KaggleClient, version: KernelVersion, bundle: Bundle) -> None:
    """Submit a kernel version once. A failure is not retried, which might submit it twice."""
    submissions_url = f"{COMPETITION_URL}/submissions"
    try:
        client.submit_kernel(
            version, f"panda-kit with {bundle.manifest.name} ({bundle.digest[:8]})"
        )
    except KitError as error:
        raise KernelRunError(
            f"{error}\nThe kernel is ready. Unless {submissions_url} lists it, submit it with:\n"
            f"  {format_submit_command(version)}"
        ) from None
    logger.info("Submitted. The score will be at %s", submissions_url)


def format_submit_command(version: KernelVersion) -> str:
    """Return the `kaggle` command that submits a kernel version."""
    options = f"-k {version.kernel_reference} -v {version.number} -f {SUBMISSION_FILE} -m panda-kit"
    return f"kaggle competitions submit {COMPETITION} {options}"


def upload_dataset(client: KaggleClient, dataset: StagedDataset) -> None:
    """Make the staged files the dataset's latest version, and wait until a kernel can mount it."""
    reference = dataset.reference
    url = f"{SITE_URL}/datasets/{reference}"
    expected_version, state = client.get_dataset_status(reference)
    exists = state != "absent"
    settings = client.get_dataset_settings(reference) if exists else {}
    if exists and not settings.get("isPrivate"):
        raise KitError(f"{url} is public; make it private, and {RERUN_COMMAND}")
    is_current = dataset.content_digest in settings.get("description", "") and state != "failed"
    if is_current:
        logger.info("The dataset %s already has these files.", reference)
    else:
        logger.info("Uploading the private dataset %s ...", reference)
        client.upload_dataset(dataset, exists)
        expected_version += 1

    def get_state() -> str:
        status = client.get_dataset_status(reference)
        # For a while after an upload, Kaggle reports the previous version's state.
        return status.state if status.version_number >= expected_version else "waiting"

    state = _poll_state(reference, get_state, ("ready", "failed"), DATASET_TIMEOUT_SECONDS)
    if state != "ready":
        raise KitError(f"{url} is not ready but {state}; {RERUN_COMMAND}")
    if exists:
        _update_licence(client, dataset, has_new_files=not is_current)


def wait_for_kernel(client: KaggleClient, version: KernelVersion) -> str | None:
    """Wait for the end of a kernel's run, and return why it failed, or None if it completed."""
    state = _poll_state(
        str(version), lambda: client.get_kernel_status(version).state, FINAL_KERNEL_STATES
    )
    if state == "complete":
        return None
    outcome = "ended in an error" if state == "error" else "was cancelled"
    message = client.get_kernel_status(version).failure_message
    return f"{version.url} {outcome}: {message}" if message else f"{version.url} {outcome}"


def read_log_tail(client: KaggleClient, version: KernelVersion) -> str:
    """Return the last lines of a run's log, or the reason why they cannot be read."""
    try:
        lines = client.read_log(version).splitlines()
    except KitError as error:
        return str(error)
    return "\n".join(f"  | {line}" for line in lines[-LOG_TAIL_LINE_COUNT:])


def _update_licence(client: KaggleClient, dataset: StagedDataset, has_new_files: bool) -> None:
    """Set the dataset's licence if it differs, since a new version keeps the previous one."""
    settings = client.get_dataset_settings(dataset.reference)
    licences = [identify_licence(licence["name"]) for licence in settings.get("licenses", [])]
    if licences == [dataset.licence]:
        return
    if licences == [None] and not has_new_files:  # an unknown spelling, set with these files
        return
    changes = {"licenses": [{"name": dataset.licence}], "isPrivate": True}
    client.update_dataset_settings(dataset.reference, settings | changes)


def _poll_state(
    name: str,
    get_state: Callable[[], str],
    final_states: Collection[str],
    timeout_seconds: float = math.inf,
) -> str:
    """Log each new state until a final one or the timeout, and return the last state."""
    state = "unknown"
    last_response_time = time.monotonic()
    deadline = last_response_time + timeout_seconds
    while True:
        try:
            new_state = get_state()
        except (UnreachableError, AccessDeniedError):  # a new resource may not be found yet
            if time.monotonic() > last_response_time + MAX_OUTAGE_SECONDS:
                raise
        else:
            if new_state != state:
                logger.info("%s %s: %s", time.strftime("%H:%M"), name, new_state.replace("_", " "))
            state = new_state
            last_response_time = time.monotonic()
        if state in final_states or time.monotonic() > deadline:
            return state
        sleep(POLL_INTERVAL_SECONDS)
