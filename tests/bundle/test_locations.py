import shutil
from pathlib import Path

import pytest

from panda_kit import KitError
from panda_kit.bundle import (
    get_starter_directory,
    get_starter_hint,
    locations,
    open_bundle,
    storage,
)


@pytest.fixture(autouse=True)
def install_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "data/panda-kit/weights"


@pytest.mark.parametrize("reference_type", [str, Path])
def test_open_bundle_finds_installed_name(install_directory, minimal_bundle, reference_type):
    shutil.copytree(minimal_bundle, install_directory / "pnd")
    assert open_bundle(reference_type("pnd")).directory == install_directory / "pnd"
    assert open_bundle(reference_type("starter")).directory == get_starter_directory()


def test_open_bundle_prefers_path_to_name(minimal_bundle):
    shutil.copytree(minimal_bundle, "starter")
    assert open_bundle("starter").manifest.name == "tiny"


def test_open_bundle_does_not_mistake_run_directory_for_name(minimal_bundle):
    shutil.copytree(minimal_bundle, "starter/bundle")
    with pytest.raises(KitError, match="starter/bundle is one"):
        open_bundle("starter")


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("pnd", "not installed; run: panda-kit weights fetch pnd"),
        ("pdn", "no such directory, and the installed bundles are starter"),
        ("fold0.pth", "is a file.*panda-kit weights import checkpoint fold0.pth"),
        ("bundle/manifest.json", "one file of a bundle; name its directory, bundle"),
        ("bundle/bag.safetensors", "one file of a bundle; name its directory, bundle"),
    ],
)
def test_open_bundle_gives_remedy_for_missing_bundle(bundle_directory, reference, message):
    Path("fold0.pth").touch()
    with pytest.raises(KitError, match=message):
        open_bundle(reference)


def test_starter_hint_depends_on_bundle_and_installation(install_directory, minimal_bundle):
    assert get_starter_hint(open_bundle(minimal_bundle)) is None
    assert "panda-kit weights fetch pnd" in get_starter_hint(open_bundle())
    shutil.copytree(minimal_bundle, install_directory / "pnd")
    assert get_starter_hint(open_bundle()).endswith("weights, add: --weights pnd")


def test_starter_is_optional_as_in_staged_kit(minimal_bundle, tmp_path, monkeypatch):
    for module in (locations, storage):
        monkeypatch.setattr(module, "get_starter_directory", lambda: tmp_path / "absent")
    assert get_starter_hint(open_bundle(minimal_bundle)) is None
    assert locations.find_installed_bundles() == {}
