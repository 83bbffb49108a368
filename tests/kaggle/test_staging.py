import json
import shutil
import zipfile
from dataclasses import replace

import nbformat
import pytest

from panda_kit import cli
from panda_kit.bundle import open_bundle
from panda_kit.errors import KitError
from panda_kit.files import compute_sha256
from panda_kit.kaggle.deploy import staging
from panda_kit.kaggle.deploy.licences import identify_licence
from panda_kit.kaggle.deploy.smoke_test import run_grading_smoke_test
from tests.kaggle.mock_inputs import REPOSITORY_ROOT, copy_bundle


@pytest.fixture
def run_stage(tmp_path, minimal_bundle, monkeypatch, capsys):
    """Run `panda-kit kaggle stage` into tmp_path/staged, with no client and no smoke test."""

    def fail_to_sign_in():
        raise KitError("there are no Kaggle credentials")

    monkeypatch.setattr("panda_kit.cli.kaggle.run_grading_smoke_test", lambda _: None)
    monkeypatch.setattr("panda_kit.cli.kaggle.KaggleClient", fail_to_sign_in)

    def run_command(*options, weights=(minimal_bundle,), user="alice"):
        arguments = [f"--output={tmp_path / 'staged'}", *(f"--weights={path}" for path in weights)]
        if user:
            arguments += ["--user", user]
        status = cli.main(["kaggle", "stage", *arguments, *options])
        return status, "".join(capsys.readouterr())

    return run_command


def list_files(directory):
    return {path.name for path in directory.iterdir() if path.is_file()}


def test_stage_matches_checkout_files(run_stage, tmp_path):
    kernel_directory = tmp_path / "staged/kernel"
    assert run_stage(user="Your-Name")[0] == 0
    for name in "kernel.py", "kernel-metadata.json":
        assert (kernel_directory / name).read_text() == (REPOSITORY_ROOT / name).read_text()
    assert run_stage("--notebook")[0] == 0
    assert list_files(kernel_directory) == {"kernel.ipynb", "kernel-metadata.json"}
    notebook = (kernel_directory / "kernel.ipynb").read_text()
    assert notebook == (REPOSITORY_ROOT / "kernel.ipynb").read_text()
    nbformat.validate(nbformat.reads(notebook, as_version=4))


@pytest.mark.parametrize("user", [None, "me@example.org", "alice/kit", "Alice Smith"])
def test_stage_requires_valid_user_name(run_stage, tmp_path, user):
    status, output = run_stage(user=user)
    assert status == 2 and ("must be a Kaggle user name" if user else "--user NAME") in output
    assert not any(tmp_path.iterdir())


def test_stage_copies_only_bundle_files_and_sources(
    run_stage, tmp_path, minimal_bundle, monkeypatch
):
    weights = shutil.copytree(minimal_bundle, tmp_path / "weights")
    package = tmp_path / "checkout/panda_kit"
    package.mkdir(parents=True)
    for name in "kaggle.json", "access_token", ".env", ".secrets.toml":
        (weights / name).touch()
        (package / name).touch()
    (package / "__init__.py").touch()
    monkeypatch.setattr(staging, "PACKAGE_ROOT", package.parent)
    assert run_stage(weights=[weights])[0] == 0
    dataset = tmp_path / "staged/dataset"
    added_files = list_files(dataset) - list_files(minimal_bundle)
    assert added_files == {"dataset-metadata.json", "kit.json", "panda_kit.pyz"}
    names = zipfile.ZipFile(dataset / "panda_kit.pyz").namelist()
    leaflet_names = [f"xstatic/pkg/leaflet/{name}" for name in staging.LEAFLET_FILES]
    assert sorted(names) == sorted(["panda_kit/__init__.py", *leaflet_names])


def test_source_suffixes_cover_package_files():
    paths = [
        path for name in ("panda_kit", "train") for path in (REPOSITORY_ROOT / name).rglob("*")
    ]
    suffixes = {
        path.suffix
        for path in paths
        if not {"starter", "__pycache__"} & set(path.relative_to(REPOSITORY_ROOT).parts)
    }
    assert suffixes - {""} <= staging.SOURCE_SUFFIXES


def test_stage_blends_several_bundles(run_stage, tmp_path, minimal_bundle):
    other = copy_bundle(minimal_bundle, tmp_path / "other", name="other")
    assert run_stage(weights=[minimal_bundle, other])[0] == 0
    shutil.rmtree(other)
    manifest = open_bundle(tmp_path / "staged/dataset").manifest
    assert (manifest.name, len(manifest.steps)) == ("mean of tiny + other", 4)


def test_stage_defaults_to_installed_pnd(run_stage, tmp_path, minimal_bundle, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    assert "This is the STARTER bundle" in run_stage(weights=[])[1]
    copy_bundle(minimal_bundle, tmp_path / "data/panda-kit/weights/pnd", name="pnd")
    assert "STARTER" not in run_stage(weights=[])[1]
    staged = open_bundle(tmp_path / "staged/dataset")
    assert staged.manifest.name == "pnd"
    weights_files = {path.name for path in staged.directory.glob("*.safetensors")}
    assert weights_files == {step.file_name for step in staged.manifest.steps}
    assert "This is the STARTER bundle" in run_stage(weights=["starter"])[1]


def test_stage_removes_local_paths_from_model_card(run_stage, tmp_path, minimal_bundle):
    weights = shutil.copytree(minimal_bundle, tmp_path / "weights")
    paths = ["/home/jo/labels.csv", '~/private/"jo"/slides', "local-dir:/home/jo/encoder"]
    recipe = dict(enumerate([*paths, "train_images/part", "hf-hub:timm/resnet18"]))
    (weights / "README.md").write_text(f"# Card\n\n```json\n{json.dumps(recipe, indent=1)}\n```\n")
    assert run_stage(weights=[weights])[0] == 0
    card = (tmp_path / "staged/dataset/README.md").read_text()
    assert "jo" not in card and "train_images/part" in card and "hf-hub:timm/resnet18" in card
    staged_files = filter(lambda path: path.is_file(), (tmp_path / "staged").rglob("*"))
    assert not any(bytes(tmp_path) in path.read_bytes() for path in staged_files)


@pytest.mark.parametrize(
    ("licence", "expected"),
    [("CC-BY-NC-4.0", "CC-BY-NC-4.0"), ("Apache-2.0", "apache-2.0"), ("In-house only", "other")],
)
def test_dataset_carries_bundle_licence(tmp_path, minimal_bundle, licence, expected):
    bundle = open_bundle(minimal_bundle)
    bundle = replace(bundle, manifest=bundle.manifest.model_copy(update={"licence": licence}))
    dataset, _ = staging.stage_grading(tmp_path, "alice", bundle)
    metadata = json.loads((dataset.directory / "dataset-metadata.json").read_text())
    assert metadata["licenses"] == [{"name": expected}] and licence in metadata["description"]


@pytest.mark.parametrize(
    ("display_name", "expected"),
    [
        ("CC-BY-NC-4.0", "CC-BY-NC-4.0"),
        ("Attribution-NonCommercial 4.0 International (CC BY-NC 4.0)", "CC-BY-NC-4.0"),
        ("CC BY-NC-SA 4.0", "CC-BY-NC-SA-4.0"),
        ("CC0: Public Domain", "CC0-1.0"),
        ("Apache 2.0", "apache-2.0"),
        ("GPL 2", "GPL-2.0"),
        ("Other (specified in description)", "other"),
        ("A name that is new", None),
    ],
)
def test_identify_licence_parses_display_names(display_name, expected):
    assert identify_licence(display_name) == expected


@pytest.mark.parametrize("name", ["dataset/notes.txt", "kernel/kernel-metadata.json"])
def test_stage_preserves_user_files(run_stage, tmp_path, name):
    assert run_stage()[0] == 0
    (tmp_path / "staged/notes.txt").write_text("mine")
    assert run_stage(user="bob")[0] == 0
    assert "bob/" in (tmp_path / "staged/kernel/kernel-metadata.json").read_text()
    (tmp_path / "staged" / name).write_text("mine")
    status, output = run_stage()
    assert status == 2 and "--overwrite" in output
    assert (tmp_path / "staged" / name).read_text() == "mine"
    assert run_stage("--overwrite")[0] == 0
    assert "alice/" in (tmp_path / "staged/kernel/kernel-metadata.json").read_text()
    assert all(path.read_text() == "mine" for path in tmp_path.glob("staged/**/notes.txt"))


def test_stage_replaces_unchanged_legacy_staging(run_stage, tmp_path):
    staged = tmp_path / "staged"
    names = ["dataset/kit.json", "dataset/old.safetensors", "kernel/kernel.py"]
    for name in names:
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).write_text("release 0.1.0")
    inventory = {name: compute_sha256(staged / name) for name in names}
    (staged / ".staged.json").write_text(json.dumps(inventory))
    (staged / "kernel/kernel.py").write_text("edited")
    assert run_stage()[0] == 2
    (staged / "kernel/kernel.py").write_text("release 0.1.0")
    assert run_stage()[0] == 0
    assert not (staged / "dataset/old.safetensors").exists()


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import imagecodecs", "imagecodecs"),
        ("import socket; socket.create_connection(('localhost', 9))", "has no internet"),
        ("raise SystemExit", "wrote no valid submission.csv"),
    ],
)
def test_smoke_test_runs_staged_code_as_kaggle_does(tmp_path, minimal_bundle, source, reason):
    dataset, _ = staging.stage_grading(tmp_path, "alice", open_bundle(minimal_bundle))
    with zipfile.ZipFile(dataset.directory / staging.ARCHIVE_FILE, "w") as archive:
        archive.writestr("panda_kit/__init__.py", source)
    with pytest.raises(KitError, match=f"(?s)smoke test failed.*{reason}"):
        run_grading_smoke_test(dataset)
