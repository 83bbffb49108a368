"""`--init-from`, on small bundles with the structures of pnd and of the starter."""

import numpy as np
import pandas as pd
import pytest
import torch

from panda_kit import Grader
from panda_kit.bundle import Manifest, open_bundle, write_bundle
from panda_kit.evaluation import compute_quadratic_kappa
from panda_kit.models.network import Network
from testing.synthetic_cohort import write_panda_directory
from train.__main__ import main
from train.recipe import load_recipe
from train.slides.tunable_members import TunableNetwork, list_tunable_members

BACKBONE = {"name": "test_resnet"}
MOSAIC_STEPS = [
    {
        "name": "mosaic",
        "tiling": "tiles",
        "network": {
            "input": {"layout": "rows", "invert": True},
            "backbone": BACKBONE,
            "head": {"kind": "ordinal", "auxiliary": 5},
        },
    }
]
RULE_STEPS = [
    {
        "name": "tiles",
        "tiling": "tiles",
        "weight": 0,
        "network": {"backbone": BACKBONE, "input": {"invert": True}, "head": {"kind": "patterns"}},
    },
    {
        "name": "slide",
        "inputs": [{"step": "tiles", "output": "tile_logits"}],
        "network": {"bag_pooling": {"kind": "pattern_counts"}, "head": {"kind": "isup_rule"}},
    },
]
STACKED_STEPS = [
    MOSAIC_STEPS[0] | {"weight": 0},
    {"name": "stack", "inputs": [{"step": "mosaic", "output": "score"}], "network": {}},
]


def write_initial_bundle(directory, steps):
    tiling = {"microns_per_pixel": 3.9, "tile_size": 32, "select": {"kind": "darkest", "count": 9}}
    manifest = Manifest(
        name="initial", licence="MIT", training_data="noise", tilings={"tiles": tiling}, steps=steps
    )
    torch.manual_seed(0)
    feature_count = 1 if steps is STACKED_STEPS else 4
    networks = {
        step.name: Network(step.network, feature_count=feature_count) for step in manifest.steps
    }
    return write_bundle(directory, manifest, networks).directory


@pytest.fixture(scope="module")
def cohort_directory(tmp_path_factory):
    return write_panda_directory(tmp_path_factory.mktemp("panda"), 12)


def run_finetune(bundle_directory, data_directory, run_directory):
    overrides = ["folds.count=2", "fit.epochs=2", "fit.precision=fp32", "setting.test=0.25"]
    options = [f"--data={data_directory}", f"--output={run_directory}"]
    options += [f"--set={override}" for override in overrides]
    return main(["finetune", f"--init-from={bundle_directory}", *options])


def grade_slides(bundle_directory, data_directory, image_ids):
    grader = Grader(bundle_directory, runtime="torch")
    return [grader.grade(data_directory / f"train_images/{name}.tiff").score for name in image_ids]


@pytest.mark.parametrize("steps", [MOSAIC_STEPS, RULE_STEPS], ids=["mosaic", "rule"])
def test_finetune_keeps_structure_and_reports_both_qwks(steps, cohort_directory, tmp_path, capsys):
    initial_directory = write_initial_bundle(tmp_path / "initial", steps)
    run_directory = tmp_path / "run"
    assert run_finetune(initial_directory, cohort_directory, run_directory) == 0

    initial_manifest = open_bundle(initial_directory).manifest
    manifest = open_bundle(run_directory / "bundle").manifest
    assert manifest.licence == "MIT"
    assert manifest.steps[0].sha256 != initial_manifest.steps[0].sha256
    for step, initial_step in zip(manifest.steps, initial_manifest.steps, strict=True):
        assert step.model_dump(exclude={"sha256"}) == initial_step.model_dump(exclude={"sha256"})

    table = pd.read_csv(run_directory / "out-of-fold.csv")
    initial_scores = grade_slides(initial_directory, cohort_directory, table.image_id)
    np.testing.assert_allclose(table.initial_score, initial_scores, rtol=0, atol=1e-5)
    assert (table.score != table.initial_score).all()
    test_table = pd.read_csv(run_directory / "test-grades.csv")
    test_scores = grade_slides(run_directory / "bundle", cohort_directory, test_table.image_id)
    np.testing.assert_allclose(test_table.score, test_scores, rtol=0, atol=1e-5)

    before = compute_quadratic_kappa(table.label, table.initial_isup_grade)
    after = compute_quadratic_kappa(table.label, table.isup_grade)
    assert f"QWK: {before:.3f} before fine-tuning, {after:.3f} after" in capsys.readouterr().err
    card = (run_directory / "bundle/README.md").read_text()
    assert f"| out-of-fold | {before:.3f} | {after:.3f} |" in card
    assert str(tmp_path) not in card

    assert run_finetune(initial_directory, cohort_directory, run_directory) == 0
    assert ": epoch " not in capsys.readouterr().err


def test_starter_members_have_finite_gradients():
    bundle = open_bundle()
    for member in list_tunable_members(bundle, load_recipe("finetune")):
        network = TunableNetwork(member, bundle)
        side = bundle.manifest.get_image_size(member.backbone_step)
        tiles = torch.randint(256, (3, side, side, 3), generator=torch.Generator().manual_seed(0))
        network.forward_bags(tiles, [3]).sum().backward()
        gradient = next(network.readout.head.parameters()).grad
        assert gradient.isfinite().all()
        assert gradient.any()


def test_finetune_rejects_unsupported_member(cohort_directory, tmp_path, capsys):
    initial_directory = write_initial_bundle(tmp_path / "initial", STACKED_STEPS)
    assert run_finetune(initial_directory, cohort_directory, tmp_path / "run") == 2
    assert "cannot fine-tune the member stack" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["finetune"], "name the bundle to fine-tune with --init-from"),
        (["pnd", "--init-from=starter"], "--init-from needs the recipe finetune"),
    ],
)
def test_init_from_and_finetune_require_each_other(arguments, message, capsys):
    assert main([*arguments, "--plan"]) == 2
    assert message in capsys.readouterr().err
