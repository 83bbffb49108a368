import shutil

import pytest


@pytest.fixture
def bundle_directory(minimal_bundle, tmp_path):
    """A copy of the minimal bundle that a test may change."""
    return shutil.copytree(minimal_bundle, tmp_path / "bundle")
