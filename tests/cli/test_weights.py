import dataclasses
import json
import re
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import load_file, save_file

from panda_kit.bundle import open_bundle, pnd_import
from panda_kit.cli import main
from panda_kit.files import compute_sha256


@pytest.fixture(autouse=True)
def private_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


@pytest.fixture
def mirror(winner_checkpoints, monkeypatch):
    """Serve the fake checkpoints on loopback; yield the URL and the list of requested paths."""
    requested_paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requested_paths.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(Handler, directory=winner_checkpoints)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}", requested_paths
        server.shutdown()


def run_weights(*arguments):
    return main(["weights", *map(str, arguments)])


def test_fetch_installs_verified_bundle_and_downloads_once(
    mirror, winner_checkpoints, tmp_path, monkeypatch, capsys
):
    checkpoints = []
    for checkpoint in pnd_import.CHECKPOINTS:
        command = ["git", "hash-object", winner_checkpoints / checkpoint.file_name]
        blob_id = subprocess.check_output(command, text=True).strip()
        checkpoints.append(dataclasses.replace(checkpoint, blob_id=blob_id))
    monkeypatch.setattr(pnd_import, "CHECKPOINTS", checkpoints)
    url, requested_paths = mirror

    assert run_weights("fetch", "pnd", "--mirror", url) == 0
    output = capsys.readouterr()
    assert "CC BY-NC 4.0" in output.out
    assert "QWK 0.939 on PANDA's private test set, as published by team PND" in output.out
    assert output.out.endswith("--weights pnd\n")
    assert re.search(r"fold0\.pth: (\S+) of \1 bytes", output.err)
    installed = open_bundle("pnd")
    assert installed.directory == tmp_path / "data/panda-kit/weights/pnd"
    assert installed.manifest.name == "pnd"
    assert run_weights("list") == 0
    assert f"pnd: installed in {installed.directory}" in capsys.readouterr().out

    # Release 0.1.0 wrote the same files without checksum records.
    legacy_directory = tmp_path / "legacy"
    shutil.copytree(installed.directory, legacy_directory, ignore=shutil.ignore_patterns(".*"))
    assert run_weights("fetch", "pnd", "--mirror", url, "--output", legacy_directory) == 0
    assert open_bundle(legacy_directory) == installed
    assert len(requested_paths) == 8


@pytest.mark.parametrize(("path", "message"), [("", "not the published file"), ("/gone", "404")])
def test_fetch_keeps_no_unverified_file(mirror, tmp_path, capsys, path, message):
    url, _ = mirror
    assert run_weights("fetch", "pnd", "--mirror", url + path) == 2
    assert re.search(rf"fold0\.pth: .*{message}", capsys.readouterr().err)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("edited_name", ["manifest.json", "README.md"])
def test_fetch_preserves_edited_legacy_bundle(mirror, winner_bundle, tmp_path, capsys, edited_name):
    url, requested_paths = mirror
    directory = tmp_path / "legacy"
    directory.mkdir()
    text = (winner_bundle.directory / edited_name).read_text().replace("pnd-unverified", "my-pnd")
    (directory / edited_name).write_text(text)
    assert run_weights("fetch", "pnd", "--mirror", url, "--output", directory) == 2
    assert re.search(f"{edited_name}: .*--overwrite", capsys.readouterr().err)
    assert (directory / edited_name).read_text() == text
    assert not requested_paths


def test_pinned_blob_ids_match_published_ones(shared):
    published_ids = re.findall(r"`([0-9a-f]{40})`", (shared / "winner.md").read_text())
    blob_ids = [checkpoint.blob_id for checkpoint in pnd_import.CHECKPOINTS]
    assert published_ids == [pnd_import.COMMIT, *blob_ids]


def test_list_shows_installed_and_available_bundles(minimal_bundle, tmp_path, capsys):
    install_directory = tmp_path / "data/panda-kit/weights"
    shutil.copytree(minimal_bundle, install_directory / "custom")
    (install_directory / "corrupt").mkdir()
    (install_directory / "corrupt/manifest.json").write_text("{")
    assert run_weights("list") == 0
    starter, corrupt, custom, pnd, _ = capsys.readouterr().out.split("\n\n")
    assert starter.startswith("starter: installed")
    assert corrupt.startswith("corrupt: unusable")
    assert custom.startswith("custom: installed") and "CC0-1.0" in custom
    assert "panda-kit weights fetch pnd" in pnd
    assert "CC-BY-NC-4.0" in pnd and "QWK 0.939" in pnd


def test_show_omits_published_score_for_unverified_files(winner_bundle, capsys):
    assert run_weights("show", winner_bundle.directory) == 0
    output = capsys.readouterr().out
    assert "pnd-unverified" in output
    assert "0.939" not in output
    assert "b1-fold4: 64x192 as columns -> tf_efficientnet_b1 -> ordinal; views: 8" in output


def test_show_accepts_starter(capsys):
    assert run_weights("show") == 0
    assert capsys.readouterr().out.startswith("starter: ")


@pytest.mark.parametrize("prefix", ["encoder.", "readout."])
def test_show_rejects_wrong_tensor_names(minimal_bundle, tmp_path, capsys, prefix):
    directory = shutil.copytree(minimal_bundle, tmp_path / "bundle")
    path = directory / "bag.safetensors"
    old_checksum = compute_sha256(path)
    tensors = {name.replace(prefix, "model."): value for name, value in load_file(path).items()}
    save_file(tensors, path)
    manifest_text = (directory / "manifest.json").read_text()
    (directory / "manifest.json").write_text(
        manifest_text.replace(old_checksum, compute_sha256(path))
    )
    assert run_weights("show", directory) == 2
    assert "bag.safetensors: does not fit the network" in capsys.readouterr().err


def test_import_pnd_names_missing_files_and_tensors(winner_checkpoints, tmp_path, capsys):
    first_name, *other_names = (checkpoint.file_name for checkpoint in pnd_import.CHECKPOINTS)
    (tmp_path / "final_models").mkdir()
    for name in other_names:
        (tmp_path / "final_models" / name).symlink_to(winner_checkpoints / name)
    arguments = ["import", "pnd", tmp_path, "--output", tmp_path / "out"]
    assert run_weights(*arguments) == 2
    assert f"missing: {first_name}\n" in capsys.readouterr().err
    torch.save({}, tmp_path / "final_models" / first_name)
    assert run_weights(*arguments) == 2
    assert "has no tensor basemodel._conv_stem.weight" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.fixture
def run_blend(minimal_bundle, tmp_path):
    """Blend the minimal bundle with a renamed copy, into `tmp_path / "blend"`."""
    other_directory = shutil.copytree(minimal_bundle, tmp_path / "other")
    manifest = json.loads((other_directory / "manifest.json").read_text())
    (other_directory / "manifest.json").write_text(json.dumps(manifest | {"name": "other"}))
    (other_directory / "README.md").write_text("Credit its authors.\n")
    return partial(
        run_weights, "blend", minimal_bundle, other_directory, "--output", tmp_path / "blend"
    )


def test_blend_writes_self_contained_bundle(run_blend, tmp_path, capsys):
    assert run_blend("--ratios", 7, 3) == 0
    shutil.rmtree(tmp_path / "other")
    assert run_weights("show", tmp_path / "blend") == 0
    output = capsys.readouterr().out
    assert "mean of 0.7 tiny + 0.3 other" in output
    assert "  other: ratio 0.3; mean, with thresholds 0.5, 1.5" in output
    assert "Credit its authors." in (tmp_path / "blend/README.md").read_text()


def test_blend_replaces_own_output_and_removes_obsolete_files(run_blend, minimal_bundle, tmp_path):
    output_directory = tmp_path / "blend"
    sources = [minimal_bundle, tmp_path / "other", "starter"]
    assert run_weights("blend", *sources, "--output", output_directory) == 0
    (output_directory / "notes.txt").write_text("a user's file")
    assert run_blend() == 0
    step_names = {step.file_name for step in open_bundle(output_directory).manifest.steps}
    names = {path.name for path in output_directory.glob("[!.]*")}
    assert len(step_names) == 4
    assert names == step_names | {"manifest.json", "README.md", "notes.txt"}


@pytest.mark.parametrize("edited_name", ["manifest.json", "README.md", "2.bag.safetensors"])
def test_blend_needs_overwrite_for_edited_output(run_blend, tmp_path, capsys, edited_name):
    assert run_blend() == 0
    (tmp_path / "blend" / edited_name).write_text("edited")
    paths = list((tmp_path / "blend").glob("[!.]*"))
    contents = [path.read_bytes() for path in paths]
    assert run_blend("--ratios", 1, 2) == 2
    assert f"{edited_name}: has changed" in capsys.readouterr().err
    assert [path.read_bytes() for path in paths] == contents
    assert run_blend("--ratios", 1, 2, "--overwrite") == 0
    assert open_bundle(tmp_path / "blend").manifest.combine.seats[1].ratio == 2


def test_blend_preserves_trained_bundle_and_inputs(run_blend, minimal_bundle, tmp_path, capsys):
    shutil.copytree(minimal_bundle, tmp_path / "blend")
    assert run_blend() == 2
    assert open_bundle(tmp_path / "blend") == open_bundle(minimal_bundle)
    assert run_blend("--output", tmp_path / "other", "--overwrite") == 2
    assert "--output must differ from the input bundles" in capsys.readouterr().err
