"""The recipe `foundation`, on slides and on HDF5 features, with a one-block random encoder."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from panda_kit import Grader
from panda_kit.analyses.feature_files import read_feature_file, write_feature_file
from panda_kit.bundle import open_bundle
from panda_kit.cli import main as run_panda_kit
from panda_kit.inference.runtimes.torch_runtime import BackboneReplica
from panda_kit.tiling import tile_slide
from testing.minimal_recipes import get_minimal_overrides
from testing.synthetic_cohort import write_panda_directory
from train.__main__ import main

SLIDE_COUNT = 12


def train_foundation(data_directory, run_directory, *overrides):
    options = [f"--set={override}" for override in ("setting.test=0.25", *overrides)]
    directories = [f"--data={data_directory}", f"--output={run_directory}"]
    return main([*get_minimal_overrides("foundation", 3), *options, *directories])


def assert_bundle_reproduces_test_scores(run_directory, slide_directory):
    grader = Grader(run_directory / "bundle", runtime="torch")
    table = pd.read_csv(run_directory / "test-grades.csv")
    scores = [
        grader.grade(slide_directory / f"{image_id}.tiff").score for image_id in table.image_id
    ]
    assert len(set(scores)) > 1
    np.testing.assert_allclose(scores, table.score, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def cohort_directory(tmp_path_factory):
    return write_panda_directory(tmp_path_factory.mktemp("panda"), SLIDE_COUNT)


@pytest.fixture(scope="module")
def slide_run(cohort_directory, tmp_path_factory):
    """The run directory, and the number of tiles that the encoder processed after the trial."""
    run_directory = tmp_path_factory.mktemp("run")
    image_counts = []
    embed_images = BackboneReplica.embed_images

    def count_images(replica, images, *arguments):
        if (run_directory / "stages/trial.json").exists():
            image_counts.append(len(images))
        return embed_images(replica, images, *arguments)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(BackboneReplica, "embed_images", count_images)
        assert train_foundation(cohort_directory, run_directory) == 0
    return run_directory, sum(image_counts)


@pytest.fixture(scope="module")
def feature_directory(cohort_directory, slide_run, tmp_path_factory):
    """A data directory with the label table and feature files, but no slides."""
    directory = tmp_path_factory.mktemp("features")
    shutil.copy(cohort_directory / "train.csv", directory)
    options = [f"--input={cohort_directory}/train_images", f"--output={directory}/h5"]
    assert run_panda_kit(["features", *options, f"--weights={slide_run[0]}/bundle"]) == 0
    return directory


def test_foundation_encodes_each_tile_once(slide_run, cohort_directory):
    run_directory, encoded_count = slide_run
    tilings = open_bundle(run_directory / "bundle").manifest.tilings
    paths = cohort_directory.glob("train_images/*.tiff")
    assert encoded_count == sum(len(tile_slide(path, tilings).tiles["tissue"][0]) for path in paths)
    assert not list(run_directory.glob("cache/tiles-*"))
    assert_bundle_reproduces_test_scores(run_directory, cohort_directory / "train_images")


def test_foundation_card_states_encoder_licence(slide_run):
    card = (slide_run[0] / "bundle/README.md").read_text()
    assert "encoder dinov2-s are licensed under Apache-2.0" in card


def test_foundation_trains_on_feature_files(feature_directory, cohort_directory, tmp_path):
    directory = shutil.copytree(feature_directory, tmp_path / "data")
    (directory / "h5/s000.h5").write_bytes(b"corrupt")
    assert train_foundation(directory, tmp_path / "run", "data.features=h5") == 0
    assert list(pd.read_csv(tmp_path / "run/check.csv").image_id) == ["s000"]
    assert_bundle_reproduces_test_scores(tmp_path / "run", cohort_directory / "train_images")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"attributes": {"patch_size": 256, "target_magnification": 40}},
            "--set tilings.tissue.tile_size=256 --set tilings.tissue.microns_per_pixel=0.25",
        ),
        ({"feature_attributes": {"encoder": "uni_v2"}}, "models.*.encoder=uni2-h"),
        (
            {"features": np.zeros((1, 7), np.float32), "coordinates": np.zeros((1, 2), int)},
            "has 7 features per tile, but the recipe's encoder gives 24",
        ),
    ],
)
def test_feature_files_of_other_encoder_or_tiling_are_rejected(
    feature_directory, tmp_path, capsys, changes, message
):
    directory = shutil.copytree(feature_directory, tmp_path / "data")
    path = directory / "h5/s001.h5"
    write_feature_file(path, replace(read_feature_file(path), **changes))
    assert train_foundation(directory, tmp_path / "run", "data.features=h5") == 2
    assert message in capsys.readouterr().err
