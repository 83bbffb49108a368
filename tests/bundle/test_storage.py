import json

import pytest

from panda_kit import Grader, KitError
from panda_kit.bundle import BackboneStep, ReadoutStep, open_bundle, write_bundle
from panda_kit.models.network import Network

TILE_SCORES_OF_BAG = [{"step": "bag", "output": "tile_scores"}]
TILE_SCORES_OF_ROWS = [{"step": "rows", "output": "tile_scores"}]
READOUT_OF_ROWS = {"name": "b", "network": {}, "inputs": [{"step": "rows", "output": "logits"}]}


def edit_manifest(directory, changes):
    """Set each value at its dotted key, in which a number is a list index."""
    path = directory / "manifest.json"
    manifest = json.loads(path.read_text())
    for dotted_key, value in changes.items():
        *parent_keys, key = (int(key) if key.isdigit() else key for key in dotted_key.split("."))
        parent = manifest
        for parent_key in parent_keys:
            parent = parent[parent_key]
        parent[key] = value
    path.write_text(json.dumps(manifest))


def test_write_bundle_writes_only_manifest_and_safetensors(minimal_bundle):
    names = {path.name for path in minimal_bundle.iterdir()}
    assert names == {"manifest.json", "rows.safetensors", "bag.safetensors"}


def test_write_bundle_never_replaces_or_leaves_partial_output(bundle_directory, tmp_path):
    bundle = open_bundle(bundle_directory)
    networks = {"rows": Network(bundle.manifest.steps[0].network)}
    with pytest.raises(KitError, match="already exists"):
        write_bundle(bundle_directory, bundle.manifest, networks)
    with pytest.raises(KeyError):
        write_bundle(tmp_path / "new", bundle.manifest, networks)
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]
    assert open_bundle(bundle_directory) == bundle


def test_open_bundle_detects_changed_byte(bundle_directory):
    path = bundle_directory / "bag.safetensors"
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    with pytest.raises(KitError, match=r"bag\.safetensors: corrupt"):
        open_bundle(bundle_directory)


@pytest.mark.parametrize(
    ("name", "message"),
    [("rows.safetensors", "incomplete: rows.safetensors"), ("manifest.json", "no manifest.json")],
)
def test_open_bundle_names_missing_file(bundle_directory, name, message):
    (bundle_directory / name).unlink()
    with pytest.raises(KitError, match=message):
        open_bundle(bundle_directory)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1, "na', "not JSON"),
        ("[]", "no format number"),
        ('{"format": 2, "anything": "new"}', "newer.*upgrade"),
    ],
)
def test_open_bundle_rejects_unreadable_manifest(bundle_directory, text, message):
    (bundle_directory / "manifest.json").write_text(text)
    with pytest.raises(KitError, match=message):
        open_bundle(bundle_directory)


def test_open_bundle_accepts_byte_order_mark_and_crlf(bundle_directory, minimal_bundle):
    path = bundle_directory / "manifest.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert open_bundle(bundle_directory).digest == open_bundle(minimal_bundle).digest


def test_open_bundle_gives_each_step_its_type(bundle_directory):
    path = bundle_directory / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["steps"][1] = READOUT_OF_ROWS | {
        "name": "bag",
        "tiling": None,
        "sha256": manifest["steps"][1]["sha256"],
    }
    path.write_text(json.dumps(manifest))
    steps = open_bundle(bundle_directory).manifest.steps
    assert [type(step) for step in steps] == [BackboneStep, ReadoutStep]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps.1.wieght": 1}, r"steps\.1\.wieght: unknown key"),
        ({"steps.0.name": "../rows"}, r"steps\.0\.name"),
        ({"steps.0.name": "BAG"}, 'must be unique.*"bag" twice'),
        ({"steps.0.tiling": "u"}, r"steps.rows.tiling must be one of \['t'\], got \"u\""),
        ({"steps.0.tiling": None}, "tiling is required when network.backbone is set"),
        ({"steps.0.views": {"turn45": 1}}, "turn45"),
        ({"steps.1.views": {"shuffled": 1}}, 'needs network.input.layout "rows" or "columns"'),
        ({"tilings.t.select.count": 8}, "square number of tiles for its mosaic, got 8"),
        ({"steps.0.weight": 0, "steps.1.weight": 0}, "must have a weight above 0"),
        ({"combine.thresholds": [1, 0, 2, 3, 4]}, "thresholds must be in ascending order"),
        ({"steps.0.network.backbone": None}, "network.backbone is required when tiling is set"),
        ({"steps.0.network.backbone.name": "hf-hub:a/b"}, r"backbone\.name"),
        ({"steps.0.network.backbone.options": {"checkpoint_path": "x"}}, "checkpoint_path"),
        ({"steps.0.network.backbone.name": "resnet1"}, "resnet1"),
        ({"steps.0.features": 7}, "does not fit the network"),
        ({"steps.0.keep": 4}, "keep needs exactly one input"),
        ({"steps.1.inputs": TILE_SCORES_OF_ROWS}, "keep is required"),
        ({"steps.0.keep": 4, "steps.0.inputs": TILE_SCORES_OF_BAG}, "not an earlier step"),
        ({"steps.1.keep": 4, "steps.1.inputs": TILE_SCORES_OF_ROWS}, "other tiles"),
        ({"steps.1": READOUT_OF_ROWS | {"inputs": []}}, "inputs must not be empty"),
        ({"steps.1": READOUT_OF_ROWS | {"sample": 4}}, "sample is not allowed .* got 4"),
        ({"combine": {"kind": "panel", "by": "mean", "seats": []}}, "must list each of the steps"),
    ],
)
def test_grader_rejects_invalid_manifest(bundle_directory, changes, message):
    edit_manifest(bundle_directory, changes)
    with pytest.raises(KitError, match=message):
        Grader(bundle_directory, runtime="torch")
