"""The push, with mocked kernel runs. test_end_to_end.py runs them."""

import os
import shutil
import subprocess
import sys

import pytest

from panda_kit.bundle import open_bundle, pnd_import
from panda_kit.errors import KitError
from panda_kit.kaggle.deploy import client, push
from tests.kaggle.mock_inputs import REPOSITORY_ROOT, copy_bundle
from tests.kaggle.mock_service import DROP_CONNECTION, KEY, NEVER_RESPOND, TOKEN, USER, HttpError

DATASET = f"{USER}/panda-kit"


@pytest.fixture(autouse=True)
def mock_kernel_run(service, monkeypatch):
    def execute_mock_kernel(run):
        shutil.copy(next(run.root.glob("input/**/kit.json")), run.output)
        (run.output / "submission.csv").touch()
        return 0, "Projected time for 1,000 slides\n"

    service.execute = execute_mock_kernel
    monkeypatch.setattr("panda_kit.cli.kaggle.run_grading_smoke_test", lambda *_: None)


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(client, "REQUEST_TIMEOUT_SECONDS", 2)


@pytest.fixture
def run_push(run_kaggle, minimal_bundle):
    return lambda *options: run_kaggle("push", "--weights", minimal_bundle, *options)


def test_push_creates_private_offline_kernel_without_submitting(run_push, service):
    status, output = run_push()
    assert status == 0, output
    dataset, (run,) = service.datasets[DATASET], service.runs
    assert (dataset.is_private, dataset.licence) == (True, "CC0-1.0")
    assert run.request["isPrivate"] and not run.request.get("enableInternet")
    assert run.request["machineShape"] == "NvidiaTeslaT4"
    assert run.request["text"] == (REPOSITORY_ROOT / "kernel.py").read_text()
    assert "| Projected time" in output and "STARTER" not in output
    assert f"-k {USER}/panda-kit-grade -v 1 -f submission.csv" in output
    assert not service.submissions
    assert not any(KEY.encode() in data for _, data in service.blobs.values())


def test_push_skips_upload_of_unchanged_dataset(run_push, service):
    run_push()
    assert run_push("--submit", "--cpu")[0] == 0
    assert len(service.datasets[DATASET].versions) == 1
    assert service.submissions == [service.runs[1]]
    assert not service.runs[1].request.get("enableGpu")
    assert not service.runs[1].request.get("machineShape")


def test_push_waits_for_new_version_and_updates_licence(
    run_kaggle, run_push, service, minimal_bundle, tmp_path
):
    run_push()
    dataset = service.datasets[DATASET]
    dataset.collaborators = [{"username": "bob", "role": "READER"}]
    other = copy_bundle(minimal_bundle, tmp_path / "other", name="other", licence="CC-BY-NC-SA-4.0")
    status, output = run_kaggle("push", "--weights", other, "--submit")
    assert status == 0, output
    assert (len(dataset.versions), dataset.licence, dataset.is_private) == (
        2,
        "CC-BY-NC-SA-4.0",
        True,
    )
    assert [collaborator["username"] for collaborator in dataset.collaborators] == ["bob"]
    assert '"other"' in next(service.runs[1].root.glob("input/**/manifest.json")).read_text()


def test_push_does_not_submit_run_on_stale_dataset(
    run_kaggle, run_push, service, minimal_bundle, tmp_path
):
    run_push()
    service.injected_responses["GetDatasetStatus"] = [None, {"status": "READY"}]
    service.injected_responses["GetDataset"] = [None, {"currentVersionNumber": 2}]
    other = copy_bundle(minimal_bundle, tmp_path / "other", name="other")
    status, output = run_kaggle("push", "--weights", other, "--submit")
    assert status == 1 and "another version" in output
    assert not service.submissions


def test_push_rejects_public_dataset(run_kaggle, run_push, service, minimal_bundle, tmp_path):
    run_push()
    service.datasets[DATASET].is_private = False
    status, output = run_kaggle(
        "push", "--weights", copy_bundle(minimal_bundle, tmp_path / "b", name="other")
    )
    assert status == 2 and "is public; make it private" in output
    assert len(service.datasets[DATASET].versions) == 1


def test_push_uploads_nothing_after_failed_smoke_test(run_push, service, monkeypatch):
    def fail_smoke_test(*_):
        raise KitError("the smoke test failed")

    monkeypatch.setattr("panda_kit.cli.kaggle.run_grading_smoke_test", fail_smoke_test)
    assert run_push()[0] == 2
    assert not service.blobs and not service.runs


def test_push_checks_rules_before_upload(run_push, service):
    service.has_accepted_rules = False
    status, output = run_push()
    assert status == 2 and "prostate-cancer-grade-assessment/rules" in output
    assert not service.blobs


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "there are no Kaggle credentials"),
        (
            {"KAGGLE_USERNAME": USER, "KAGGLE_KEY": "wrong"},
            "rejected the credentials in KAGGLE_KEY",
        ),
        ({"KAGGLE_API_TOKEN": "wrong"}, "rejected the credentials in KAGGLE_API_TOKEN"),
    ],
)
def test_push_rejects_invalid_credentials(run_push, monkeypatch, variables, message):
    monkeypatch.delenv("KAGGLE_USERNAME")
    monkeypatch.delenv("KAGGLE_KEY")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    status, output = run_push()
    assert status == 2 and message in output and "kaggle auth login" in output
    assert "wrong" not in output


def test_client_gets_user_name_from_token(
    run_kaggle, run_push, service, monkeypatch, minimal_bundle, tmp_path
):
    monkeypatch.delenv("KAGGLE_USERNAME")
    monkeypatch.delenv("KAGGLE_KEY")
    monkeypatch.setenv("KAGGLE_API_TOKEN", TOKEN)
    assert run_push("--submit")[0] == 0 and len(service.submissions) == 1
    assert run_kaggle("stage", "--weights", minimal_bundle, "--output", tmp_path / "staged")[0] == 0
    assert f'"{DATASET}"' in (tmp_path / "staged/kernel/kernel-metadata.json").read_text()


def test_client_does_not_print_token_when_verbose(service):
    service.has_accepted_rules = False
    process = subprocess.run(
        [sys.executable, "-m", "panda_kit", "kaggle", "push", "--weights=starter", "--verbose"],
        env=os.environ | {"VERBOSE": "1", "KAGGLE_API_TOKEN": TOKEN},
        capture_output=True,
        text=True,
    )
    assert "/rules" in process.stderr and TOKEN not in process.stdout + process.stderr


@pytest.mark.parametrize(
    ("request_name", "response", "expected", "message"),
    [
        ("Put", HttpError(500, "no"), 2, "Upload unsuccessful"),
        (
            "StartBlobUpload",
            HttpError(400, "Private storage is full"),
            2,
            "Private storage is full",
        ),
        ("CreateDataset", {"status": "Error", "error": "Title in use"}, 2, "Title in use"),
        ("DownloadDataFile", HttpError(DROP_CONNECTION, ""), 2, "check the connection"),
        ("DownloadDataFile", HttpError(NEVER_RESPOND, ""), 2, "timed out"),
        ("SaveKernel", HttpError(NEVER_RESPOND, ""), 2, "timed out"),
        ("CreateCodeSubmission", HttpError(NEVER_RESPOND, ""), 1, "submissions lists it"),
        ("SaveKernel", {"error": "Maximum GPU session count"}, 2, "Maximum GPU session count"),
        ("SaveKernel", {"versionNumber": 1, "invalidDatasetSources": [DATASET]}, 2, "not attach"),
        ("SaveKernel", {"versionNumber": 1, "invalidCompetitionSources": ["x"]}, 2, "/rules"),
        ("CreateCodeSubmission", HttpError(403, "Daily limit reached"), 1, "Daily limit reached"),
        ("CreateCodeSubmission", {"message": "Could not submit"}, 1, "competitions submit"),
    ],
)
@pytest.mark.usefixtures("short_timeout")
def test_push_reports_api_error_and_succeeds_on_rerun(
    run_push, service, request_name, response, expected, message
):
    service.injected_responses[request_name] = [response]
    status, output = run_push("--submit")
    assert status == expected and message in output, output
    assert "Traceback" not in output and not service.submissions
    assert run_push("--submit")[0] == 0 and len(service.submissions) == 1


def test_push_uploads_again_after_failed_processing(run_push, service):
    service.injected_responses["GetDatasetStatus"] = [None, None, *[{"status": "FAILED"}] * 2]
    service.injected_responses["GetDataset"] = [{"currentVersionNumber": 1}] * 2
    status, output = run_push()
    assert status == 2 and "not ready but failed" in output and not service.runs
    assert run_push()[0] == 0 and len(service.datasets[DATASET].versions) == 2


def test_polling_survives_outage_and_expired_token(run_push, service):
    errors = (
        HttpError(404, "new"),
        HttpError(503, "down"),
        HttpError(DROP_CONNECTION, ""),
        HttpError(401, "expired"),
    )
    service.injected_responses["GetKernelSessionStatus"] = list(errors)
    assert run_push("--submit")[0] == 0 and len(service.runs) == len(service.submissions) == 1


def test_push_prints_log_of_failed_run_without_submitting(run_push, service):
    service.execute = lambda _: (2, "error: the trial failed\n")
    status, output = run_push("--submit")
    assert status == 1 and "ended in an error" in output and "| error: the trial" in output
    assert not service.submissions


def test_plain_client_accepts_staged_files_and_checkout(
    run_kaggle, service, minimal_bundle, tmp_path
):
    def run_client(*arguments):
        command = [sys.executable, "-m", "kaggle", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    assert run_kaggle("stage", "--weights", minimal_bundle, "--output", tmp_path / "staged")[0] == 0
    run_client("datasets", "create", "-p", tmp_path / "staged/dataset")
    service.datasets[DATASET].ready_version = 1
    checkout = tmp_path / "checkout"
    checkout.mkdir()
    for name in "kernel.py", "kernel-metadata.json":
        (checkout / name).write_text(
            (REPOSITORY_ROOT / name).read_text().replace("your-name", USER)
        )
    for directory in tmp_path / "staged/kernel", checkout:
        assert run_client("kernels", "push", "-p", directory).startswith("Kernel version")
    assert service.runs[0].request == service.runs[1].request
    assert service.datasets[DATASET].is_private


@pytest.mark.usefixtures("short_timeout")
def test_push_resumes_upload_after_timeout(run_push, service):
    service.injected_responses["Put"] = [HttpError(NEVER_RESPOND, "")]
    status, output = run_push()
    assert status == 0, output


@pytest.mark.usefixtures("short_timeout")
def test_polling_stops_after_long_outage(run_push, service, monkeypatch):
    monkeypatch.setattr(push, "MAX_OUTAGE_SECONDS", 1)
    service.injected_responses["GetKernelSessionStatus"] = [HttpError(NEVER_RESPOND, "")]
    status, output = run_push("--submit")
    assert status == 2 and "timed out" in output and not service.submissions


def test_push_checks_disabled_submissions_first(run_kaggle, run_push, service):
    service.submissions_disabled = True
    for status, output in run_push("--submit"), run_kaggle("push", "--train=panda", "--submit"):
        assert status == 2 and "disabled submissions" in output
    assert not service.blobs and not service.runs
    status, output = run_push()
    assert status == 0 and "cannot be submitted" in output


@pytest.mark.parametrize(
    ("display_name", "is_updated"),
    [("CC0: Public Domain", False), ("A name that is new", False), ("CC BY-SA 4.0", True)],
)
def test_push_updates_only_a_different_licence(run_push, service, display_name, is_updated):
    run_push()
    service.datasets[DATASET].licence = display_name
    assert run_push()[0] == 0
    assert ("UpdateDatasetMetadata" in service.calls) == is_updated


def test_push_fetches_pnd_once_by_default(
    run_kaggle, service, minimal_bundle, tmp_path, monkeypatch
):
    def install_mock_pnd():
        directory = tmp_path / "data/panda-kit/weights/pnd"
        return open_bundle(copy_bundle(minimal_bundle, directory, name="pnd"))

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr(pnd_import, "fetch_pnd_bundle", install_mock_pnd)
    status, output = run_kaggle("push")
    assert status == 0 and "Fetching pnd" in output and "Bundle: pnd" in output
    status, output = run_kaggle("push")
    assert status == 0 and "Fetching" not in output and "Bundle: pnd" in output
    assert "This is the STARTER bundle" in run_kaggle("push", "--weights", "starter")[1]


def test_push_blends_several_bundles(run_push, service, minimal_bundle, tmp_path):
    status, output = run_push(copy_bundle(minimal_bundle, tmp_path / "other", name="other"))
    assert status == 0, output
    assert (
        open_bundle(service.datasets[DATASET].versions[0]).manifest.name == "mean of tiny + other"
    )
