import csv
import shutil

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from panda_kit.analyses.feature_files import read_feature_file
from panda_kit.bundle import open_bundle
from panda_kit.cli import main
from panda_kit.models.network import Network
from panda_kit.slides.synthetic import SyntheticSlide


@pytest.fixture
def slide_directory(tmp_path, cohort):
    (tmp_path / "slides/site").mkdir(parents=True)
    shutil.copy(cohort / "s01.tiff", tmp_path / "slides")
    shutil.copy(cohort / "s04.tiff", tmp_path / "slides/site")
    return tmp_path / "slides"


@pytest.fixture
def run_features(tmp_path, slide_directory, minimal_bundle, capsys):
    """Run `panda-kit features` into tmp_path/features, and return its status and output."""

    def run_command(*options):
        paths = f"--input={slide_directory}", f"--output={tmp_path / 'features'}"
        status = main(
            ["features", *paths, f"--weights={minimal_bundle}", "--runtime=torch", *options]
        )
        return status, "".join(capsys.readouterr())

    return run_command


@torch.no_grad()
def encode_directly(bundle, pixels):
    step = bundle.manifest.steps[0]
    network = Network(step.network)
    bundle.load_weights(step, "encoder", network.encoder)
    return network.encoder(torch.from_numpy(pixels)).mean(1).numpy()


def test_features_match_backbone_at_stored_coordinates(
    run_features, slide_directory, minimal_bundle, tmp_path
):
    import openslide

    path = SyntheticSlide(3, 1, 1024, 512, 800).write(slide_directory / "full.tiff")
    (slide_directory / "corrupt.tiff").write_bytes(b"II*\0truncated")
    Image.new("RGB", (600, 600), "white").save(slide_directory / "blank.tiff", dpi=(13093, 13093))
    status, output = run_features()
    assert status == 1 and "features of 3 of 5 slides" in output
    with (tmp_path / "features/features.csv").open() as table:
        statuses = {row["image_id"]: row["status"] for row in csv.DictReader(table)}
    expected = {"blank": "no_tissue", "corrupt": "failed"}
    assert statuses == expected | dict.fromkeys(["full", "s01", "site/s04"], "ok")
    assert (tmp_path / "features/site/s04.h5").is_file()

    with h5py.File(tmp_path / "features/full.h5") as file:  # as TRIDENT and CLAM read it
        features = file["features"][:]
        coordinates = file["coords"][:]
        attributes = dict(file["coords"].attrs)
    assert (attributes["patch_size"], attributes["patch_size_level0"]) == (64, 256)
    assert attributes["level0_magnification"] / attributes["target_magnification"] == 4
    assert len(features) > 9  # all tissue tiles, not the nine of the bundle's mosaic
    slide = openslide.OpenSlide(path)
    tiles = np.stack([slide.read_region(corner, 1, (64, 64)) for corner in coordinates])
    tiles[tiles[..., 3] == 0] = 255  # OpenSlide is transparent beyond the slide's edge
    expected_features = encode_directly(open_bundle(minimal_bundle), tiles[..., :3])
    np.testing.assert_allclose(features, expected_features, atol=1e-3)


def test_features_resume_and_follow_output_rule(run_features, slide_directory, cohort, tmp_path):
    assert run_features()[0] == 0
    status, output = run_features()
    assert status == 0 and "(2 from an earlier run)" in output
    (tmp_path / "features/s01.h5").write_text("mine")
    status, output = run_features()
    assert status == 2 and "s01.h5: has changed" in output
    assert (tmp_path / "features/s01.h5").read_text() == "mine"
    shutil.copy(cohort / "s01.tiff", slide_directory / "site/s04.tiff")
    status, output = run_features("--overwrite")
    assert status == 0 and "(0 from an earlier run)" in output
    first, second = (read_feature_file(path) for path in tmp_path.glob("features/**/*.h5"))
    np.testing.assert_array_equal(first.features, second.features)


def test_features_run_on_dask_cluster(run_features, slide_directory, tmp_path):
    import distributed

    (slide_directory / "corrupt.tiff").write_bytes(b"II*\0truncated")
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster:
        status, output = run_features("--scheduler", cluster.scheduler_address, "--step=bag")
    assert status == 1 and "features of 2 of 3 slides" in output
    loaded = read_feature_file(tmp_path / "features/s01.h5")
    assert loaded.feature_attributes["encoder"] == "tiny: bag"
    assert loaded.tile_size_level0 == 64
