"""The pinned digests were computed by release 0.1.0."""

import json
from pathlib import Path
from typing import Literal

import pytest

from panda_kit.bundle import Bundle, Manifest, open_bundle
from panda_kit.bundle.merging import merge_bundles
from panda_kit.bundle.rules import MeanRule
from panda_kit.bundle.serialisation import compute_manifest_digest, serialise_manifest
from panda_kit.specs import Spec

EVERY_SPEC = json.loads(Path(__file__).with_name("every_spec.json").read_text())
STORED_BUNDLE = Path(__file__).parents[1] / "stored/format-1/bundle"


def make_bundle(**changes):
    return Bundle(Path(), Manifest.model_validate(EVERY_SPEC | changes))


def test_digest_is_stable_for_every_spec():
    expected = "d2a1ed877583c3a4da9db063b0e15049af30c1e7bc034d60dcc580e744793799"
    assert make_bundle().digest == expected


def test_digest_is_stable_for_stored_bundle():
    expected = "0ac79d88f6185db3a1f6e4d1d324ee9d2bb8ae7d7f8543c15cdafd3b4dae3e8c"
    assert open_bundle(STORED_BUNDLE).digest == expected


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("mean", "bf3d87277758c53c85bedfb95ff65ca43b764f06ff4005eb7c3c60cbf5ce8408"),
        ("vote", "6ce306d52704e6a314b92b2eae9f49ce103e8867840ae407011a3a0c2e9f9154"),
    ],
)
def test_digest_is_stable_for_equal_blend(method, expected):
    bundles = [
        make_bundle(steps=EVERY_SPEC["steps"][:3], combine={"kind": kind})
        for kind in ("mean", "vote", "highest_bin", "likeliest")
    ]
    assert merge_bundles(bundles, method).digest == expected


def test_digest_includes_new_key_only_when_not_default():
    class ExtendedRule(MeanRule, digest_tag="Mean"):
        offset: float = 0.0

    manifest = make_bundle().manifest
    with_default = manifest.model_copy(update={"combine": ExtendedRule()})
    with_value = manifest.model_copy(update={"combine": ExtendedRule(offset=1)})
    assert compute_manifest_digest(with_default) == compute_manifest_digest(manifest)
    assert serialise_manifest(with_default) == serialise_manifest(manifest)
    assert compute_manifest_digest(with_value) != compute_manifest_digest(manifest)


def test_serialise_manifest_keeps_kind_of_new_spec():
    class NewRule(Spec, digest_tag="NewRule"):
        kind: Literal["new"] = "new"
        offset: float = 0.0

    manifest = make_bundle().manifest.model_copy(update={"combine": NewRule()})
    assert json.loads(serialise_manifest(manifest))["combine"] == {"kind": "new"}


def test_serialise_manifest_reproduces_stored_file():
    manifest = open_bundle(STORED_BUNDLE).manifest
    expected = json.loads((STORED_BUNDLE / "manifest.json").read_text())
    assert json.loads(serialise_manifest(manifest)) == expected


def test_serialise_manifest_round_trips_every_spec():
    manifest = make_bundle().manifest
    assert Manifest.model_validate_json(serialise_manifest(manifest)) == manifest
