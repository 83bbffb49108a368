"""A wrapper of the `kaggle` client that adds timeouts and raises a KitError for every failure.

The client reports many failures inside a successful response, so each response is checked.
"""

import io
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from http import HTTPStatus
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from panda_kit.errors import KitError
from panda_kit.kaggle.deploy.credentials import SIGN_IN_INSTRUCTIONS, find_credentials
from panda_kit.kaggle.deploy.staging import StagedDataset, StagedKernel
from panda_kit.kaggle.kernel.competition import COMPETITION, SUBMISSION_FILE
from panda_kit.kaggle.kernel.records import StoredRecord

Record = TypeVar("Record", bound=StoredRecord)

SITE_URL = "https://www.kaggle.com"
COMPETITION_URL = f"{SITE_URL}/competitions/{COMPETITION}"
ACCEPT_RULES = f"accept the competition's rules at {COMPETITION_URL}/rules"
RERUN_COMMAND = "run the same command again"
REQUEST_TIMEOUT_SECONDS = 60.0  # to connect, and between two bytes of a response


class UnreachableError(KitError):
    """The connection or the service is down or timed out, which may be temporary."""


class AccessDeniedError(KitError):
    """The resource does not exist or is forbidden. Kaggle answers 403 in both cases."""


@dataclass(frozen=True)
class KernelVersion:
    """One version of the kernel `owner/slug`. Kaggle runs each version once."""

    kernel_reference: str
    number: int

    def __str__(self) -> str:
        return f"{self.kernel_reference}/{self.number}"

    @property
    def url(self) -> str:
        """The kernel's page."""
        return f"{SITE_URL}/code/{self.kernel_reference}"


class KernelStatus(NamedTuple):
    """A run's state, such as `queued`, `running`, `complete` or `error`, and Kaggle's message."""

    state: str
    failure_message: str


class DatasetStatus(NamedTuple):
    """A dataset's latest version and its state, such as `ready`. Version 0 is `absent`."""

    version_number: int
    state: str


class GpuQuota(NamedTuple):
    """The GPU time that is left this week, and when it is renewed."""

    remaining_seconds: float
    renewal_time: str


class KaggleClient:
    """An authenticated connection to the Kaggle API.

    Attributes:
        username: The account's name, in lower case.

    Raises:
        KitError: The client is not installed, or no credentials work.
    """

    def __init__(self) -> None:
        if not (find_spec("kaggle") and find_spec("six")):
            raise KitError("the Kaggle client is missing: pip install 'kaggle>=2.2.5' six")
        for name in "VERBOSE", "VERBOSE_OUTPUT":  # with either, the client prints credentials
            os.environ.pop(name, None)
        with redirect_stdout(io.StringIO()), _apply_request_timeout():  # the import signs in
            self._api = import_module("kaggle").KaggleApi()
        self._call_api("signing in", self._authenticate)
        self.username: str = self._api.get_config_value("username").lower()

    def check_rules_accepted(self) -> None:
        """Raise a KitError unless the account has accepted the competition's rules."""
        with tempfile.TemporaryDirectory() as directory:
            try:  # Kaggle serves the competition's files only after the rules are accepted
                self._call_api(
                    "reading the competition",
                    self._api.competition_download_file,
                    COMPETITION,
                    "test.csv",
                    directory,
                    force=True,
                    quiet=True,
                )
            except AccessDeniedError as error:
                raise KitError(f"{error}; {ACCEPT_RULES}, and {RERUN_COMMAND}") from None

    def has_submissions_disabled(self) -> bool:
        """Return whether Kaggle says that the competition takes no submissions."""
        types = import_module("kagglesdk.competitions.types.competition_api_service")
        request = types.ApiGetCompetitionRequest()
        request.competition_name = COMPETITION

        def send_request() -> Any:
            with self._api.build_kaggle_client() as client:
                return client.competitions.competition_api_client.get_competition(request)

        try:
            return self._call_api("reading the competition", send_request).submissions_disabled
        except AccessDeniedError:
            return False

    def get_gpu_quota(self) -> GpuQuota | None:
        """Return this week's GPU quota, or None if Kaggle does not report one."""
        try:
            response = self._call_api("reading the quota", self._api.quota_view)
        except AccessDeniedError:
            return None
        quota = response.gpu_quota
        if not (quota and quota.total_time_allowed):
            return None
        spent_seconds = sum(
            time.total_seconds() for time in (quota.time_used, quota.time_reserved) if time
        )
        renewal_time = "the end of the week"
        if response.quota_refresh_time:
            renewal_time = f"{response.quota_refresh_time:%Y-%m-%d %H:%M} UTC"
        return GpuQuota(quota.total_time_allowed.total_seconds() - spent_seconds, renewal_time)

    def get_dataset_status(self, reference: str) -> DatasetStatus:
        """Return the latest version of the dataset `owner/slug`, and its state."""
        try:
            text = self._call_api(
                f"reading {reference}", self._api.dataset_status, reference, "json"
            )
        except AccessDeniedError:
            return DatasetStatus(0, "absent")
        response = json.loads(text)
        return DatasetStatus(response["current_version_number"] or 0, response["status"])

    def get_dataset_settings(self, reference: str) -> dict[str, Any]:
        """Return the dataset's settings, with the keys of `dataset-metadata.json`."""
        with tempfile.TemporaryDirectory() as directory:
            path = self._call_api(
                f"reading {reference}", self._api.dataset_metadata, reference, directory
            )
            settings = json.loads(Path(path).read_bytes())
        return settings.get("info", settings)

    def update_dataset_settings(self, reference: str, settings: dict[str, Any]) -> None:
        """Replace all of the dataset's settings."""
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "dataset-metadata.json").write_text(json.dumps(settings))
            self._call_api(
                f"updating {reference}", self._api.dataset_metadata_update, reference, directory
            )

    def upload_dataset(self, dataset: StagedDataset, exists: bool) -> None:
        """Create the dataset or, if it `exists`, add a version to it."""
        action = f"uploading {dataset.reference}"
        directory = str(dataset.directory)
        if exists:
            response = self._call_api(
                action, self._api.dataset_create_version, directory, dataset.content_digest
            )
        else:
            response = self._call_api(action, self._api.dataset_create_new, directory)
        if response.error or response.status.lower() != "ok":
            raise _build_rejection(action, response.error or response.status)

    def push_kernel(self, kernel: StagedKernel) -> KernelVersion:
        """Push a new version of the kernel, which Kaggle then runs."""
        action = f"pushing {kernel.reference}"
        response = self._call_api(action, self._api.kernels_push, str(kernel.directory))
        if response.error or not response.version_number:
            raise _build_rejection(action, response.error or "Kaggle made no new version")
        if response.invalid_competition_sources:
            raise KitError(f"{action}: the competition was not attached; {ACCEPT_RULES}")
        invalid_sources = [*response.invalid_dataset_sources, *response.invalid_kernel_sources]
        if invalid_sources:
            names = ", ".join(invalid_sources)
            raise KitError(f"{action}: Kaggle did not attach {names}; {RERUN_COMMAND}")
        return KernelVersion(kernel.reference, response.version_number)

    def get_latest_kernel(self, reference: str) -> tuple[KernelVersion, str] | None:
        """Return a kernel's latest version and its script, or None if it does not exist."""
        request = import_module("kagglesdk.kernels.types.kernels_api_service").ApiGetKernelRequest()
        request.user_name, request.kernel_slug = reference.split("/")

        def send_request() -> Any:
            with self._api.build_kaggle_client() as client:
                return client.kernels.kernels_api_client.get_kernel(request)

        try:
            response = self._call_api(f"reading {reference}", send_request)
        except AccessDeniedError:
            return None
        version = KernelVersion(reference, response.metadata.current_version_number)
        return version, response.blob.source

    def get_kernel_status(self, version: KernelVersion) -> KernelStatus:
        """Return the state of the version's run."""
        response = self._call_api(f"polling {version}", self._api.kernels_status, str(version))
        return KernelStatus(response.status.name.lower(), response.failure_message or "")

    def read_log(self, version: KernelVersion) -> str:
        """Return the text that the version's run printed."""
        text = self._call_api(f"reading the log of {version}", self._api.kernels_logs, str(version))
        with suppress(ValueError, TypeError, KeyError):  # a killed run's JSON may be truncated
            return "".join(event["data"] for event in json.loads(text))
        return text

    def download_output(self, version: KernelVersion, name_pattern: str, directory: Path) -> None:
        """Download the output files whose names match a regular expression."""
        self._call_api(
            f"downloading from {version}",
            self._api.kernels_output,
            str(version),
            str(directory),
            name_pattern,
            force=True,
        )

    def read_output_record(
        self, version: KernelVersion, name: str, record_type: type[Record]
    ) -> Record | None:
        """Return the record in the output file `name`, or None if there is no such file."""
        with tempfile.TemporaryDirectory() as directory:
            self.download_output(version, f"^{re.escape(name)}$", Path(directory))
            path = Path(directory, name)
            if not path.exists():
                return None
            return record_type.parse_json(path.read_bytes(), f"{name} of {version}")

    def submit_kernel(self, version: KernelVersion, message: str) -> None:
        """Submit the version to the competition, which starts the hidden run."""
        response = self._call_api(
            "submitting",
            self._api.competition_submit_code,
            SUBMISSION_FILE,
            message,
            COMPETITION,
            version.kernel_reference,
            version.number,
        )
        if not response.ref:
            raise KitError(f"submitting failed: {response.message or 'Kaggle gave no reason'}")

    def _authenticate(self) -> None:
        with redirect_stdout(io.StringIO()):
            try:
                self._api.authenticate()
            except SystemExit:
                raise _build_credentials_error() from None

    def _call_api(
        self, action: str, function: Callable[..., Any], *arguments: object, **keywords: object
    ) -> Any:
        """Call a function of the client. `action` starts the message of any error."""
        try:
            with _apply_request_timeout():
                try:
                    return function(*arguments, **keywords)
                except (OSError, ValueError) as error:
                    if _parse_http_error(error)[0] != HTTPStatus.UNAUTHORIZED:
                        raise
                self._authenticate()  # a token of `kaggle auth login` expires during a training
                return function(*arguments, **keywords)
        except SystemExit:
            raise KitError(f"{action} failed; the reason is above") from None
        except KitError:
            raise
        except Exception as error:  # the client also raises plain Exception
            raise _convert_error(action, error) from None


@contextmanager
def _apply_request_timeout() -> Iterator[None]:
    """Give every HTTP request a timeout.

    The client sets none and has no option for one, and `requests` overrides the socket default.
    """
    adapter_type = import_module("requests.adapters").HTTPAdapter
    original_send = adapter_type.send

    def send_with_timeout(adapter: Any, request: Any, **keywords: Any) -> Any:
        # The client resumes an upload itself; urllib3's retries would multiply the timeout.
        adapter.max_retries = adapter.max_retries.new(read=False)
        return original_send(adapter, request, **keywords | {"timeout": REQUEST_TIMEOUT_SECONDS})

    adapter_type.send = send_with_timeout
    try:
        yield
    finally:
        adapter_type.send = original_send


def _build_credentials_error() -> KitError:
    sources = find_credentials()
    if sources is None:
        return KitError(f"there are no Kaggle credentials: {SIGN_IN_INSTRUCTIONS}")
    return KitError(f"Kaggle rejected the credentials in {sources}: {SIGN_IN_INSTRUCTIONS}")


def _build_rejection(action: str, reason: str) -> KitError:
    return KitError(f"{action} failed: {reason}; fix that, and {RERUN_COMMAND}")


def _convert_error(action: str, error: Exception) -> KitError:
    status, reason = _parse_http_error(error)
    if status == HTTPStatus.UNAUTHORIZED:
        return _build_credentials_error()
    if status in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        return AccessDeniedError(f"{action} was denied: {reason}")
    is_client_error = HTTPStatus.BAD_REQUEST <= status < HTTPStatus.INTERNAL_SERVER_ERROR
    if is_client_error and status != HTTPStatus.TOO_MANY_REQUESTS:
        return _build_rejection(action, reason)
    return UnreachableError(f"{action} failed: {reason}; check the connection, and {RERUN_COMMAND}")


def _parse_http_error(error: BaseException) -> tuple[int, str]:
    """Return the HTTP status behind an error, or 0, and its message without any URL signature."""
    for exception in error, error.__context__:
        response = getattr(exception, "response", None)
        if response is not None:
            with suppress(ValueError, TypeError, KeyError):
                body = response.json()
                body = body.get("error", body) if isinstance(body, dict) else {}
                return int(body["code"]), str(body["message"]).rstrip(".")
            return response.status_code, f"HTTP {response.status_code} {response.reason}"
    return 0, re.sub(r"\?\S+", "", str(error))
