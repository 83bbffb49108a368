"""Runs the tests that use the real `kaggle` client, in a network namespace with only loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kaggle.mock_inputs import REPOSITORY_ROOT

IN_NAMESPACE = [
    *("unshare", "--map-root-user", "--net"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
]
OFFLINE_DIRECTORY = Path(__file__).with_name("offline")
KAGGLE_ENVIRONMENT = REPOSITORY_ROOT / ".venv-kaggle"


def skip_outside_ci(requirement):
    stop_test = pytest.fail if os.environ.get("CI") else pytest.skip
    stop_test(f"this needs {requirement}")


@pytest.mark.parametrize("file_name", sorted(p.name for p in OFFLINE_DIRECTORY.glob("test_*")))
def test_offline_suite_passes(file_name, minimal_bundle, cohort, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*IN_NAMESPACE, "true"]).returncode:
        skip_outside_ci("Linux's unshare and ip, and permission to create a network namespace")
    is_built = (KAGGLE_ENVIRONMENT / ".built").exists()
    if os.environ.get("CI") and not is_built:
        pytest.fail("this needs the environment that .ci/kaggle-image builds")
    variables = {
        "KAGGLE_API_ENVIRONMENT": "LOCALHOST",
        "OFFLINE_BUNDLE": str(minimal_bundle),
        "OFFLINE_COHORT": str(cohort),
        "OFFLINE_PYTHON": str(KAGGLE_ENVIRONMENT / "bin/python") if is_built else sys.executable,
    }
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}"]
    command = [*IN_NAMESPACE, sys.executable, "-m", "pytest", *options]
    process = subprocess.run(
        [*command, OFFLINE_DIRECTORY / file_name], env=os.environ | variables, cwd=REPOSITORY_ROOT
    )
    assert process.returncode == 0
