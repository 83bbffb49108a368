import os
from pathlib import Path

import pytest
from hypothesis import settings

if "PYTEST_XDIST_WORKER" in os.environ:  # threads that wait for a busy core spin
    os.environ["OMP_NUM_THREADS"] = "1"

# A timeout of more than about 24 days overflows poll() in the hub's HTTP client.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "3600"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The reference data, which lies beside the checkout. CI must have it."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not directory.is_dir():
        abort_test = pytest.fail if os.environ.get("CI") else pytest.skip
        abort_test("the reference data (../shared) is absent")
    return directory


@pytest.fixture(scope="session")
def real_slides(shared):
    return sorted((shared / "data/panda/train_images").glob("*.tiff"))


@pytest.fixture(scope="session", autouse=True)
def isolated_user_directories(tmp_path_factory):
    """Keep compiled models and installed bundles out of the user's directories."""
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """A directory of 12 small synthetic slides, s00.tiff to s11.tiff. Do not change it."""
    from testing.minimal_bundle import write_cohort

    return write_cohort(tmp_path_factory.mktemp("cohort"), 12)


@pytest.fixture(scope="session")
def minimal_bundle(tmp_path_factory, cohort):
    """The directory of a bundle of 16 quick passes. Do not change it."""
    from testing.minimal_bundle import write_minimal_bundle

    return write_minimal_bundle(tmp_path_factory.mktemp("tiny"), cohort).directory


@pytest.fixture(scope="session")
def winner_checkpoints(tmp_path_factory):
    """Fake checkpoints like the winner's, fitted to tiles an eighth of the size."""
    from testing.fake_checkpoints import write_fake_checkpoints

    return write_fake_checkpoints(tmp_path_factory.mktemp("checkpoints"), downsample_factor=8)


@pytest.fixture(scope="session")
def winner_bundle(tmp_path_factory, winner_checkpoints):
    """Those checkpoints as a Bundle, with tiles an eighth of the size."""
    from testing.fake_checkpoints import import_downsampled_bundle

    return import_downsampled_bundle(
        winner_checkpoints, tmp_path_factory.mktemp("pnd"), downsample_factor=8
    )
