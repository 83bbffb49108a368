"""These tests exist only inside the namespace that ../test_offline.py makes."""

import os
import tempfile
from pathlib import Path

import psutil
import pytest

from panda_kit import cli
from panda_kit.kaggle.deploy import push
from tests.kaggle.mock_inputs import write_competition
from tests.kaggle.mock_service import KEY, TOKEN, USER, MockService, serve_mock

collect_ignore_glob = [] if "OFFLINE_BUNDLE" in os.environ else ["test_*"]


@pytest.fixture(scope="session")
def minimal_bundle():
    return Path(os.environ["OFFLINE_BUNDLE"])


@pytest.fixture(scope="session")
def cohort():
    return Path(os.environ["OFFLINE_COHORT"])


@pytest.fixture(autouse=True)
def service(tmp_path, cohort, monkeypatch):
    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]
    assert os.environ["KAGGLE_API_ENVIRONMENT"] == "LOCALHOST"
    for name in set(os.environ) - {"KAGGLE_API_ENVIRONMENT"}:
        if name.startswith(("KAGGLE", "XDG_DATA")) or "proxy" in name.lower():
            monkeypatch.delenv(name)
    for name in "home", "service", "current", "temporary":
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KAGGLE_USERNAME", USER)
    monkeypatch.setenv("KAGGLE_KEY", KEY)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(push, "POLL_INTERVAL_SECONDS", 0)
    monkeypatch.chdir(tmp_path / "current")
    competition = write_competition(tmp_path / "competition", cohort)
    with serve_mock(
        MockService(tmp_path / "service", competition, os.environ["OFFLINE_PYTHON"])
    ) as mock:
        yield mock


@pytest.fixture
def run_kaggle(capfd):
    """Run `panda-kit kaggle`, and return its exit status and all that it printed."""

    def run_command(*arguments):
        status = cli.main(["kaggle", *map(str, arguments)])
        output = "".join(capfd.readouterr())
        assert KEY not in output and TOKEN not in output
        return status, output

    return run_command
