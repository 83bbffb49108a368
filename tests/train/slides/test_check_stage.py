"""The stages before training: check, quality, folds, trial and tiles."""

import json
import shutil
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter

from panda_kit.errors import FailureKind, KitError
from panda_kit.slides import SlideRef
from panda_kit.slides.synthetic import SyntheticSlide
from panda_kit.tables import Label
from testing.synthetic_cohort import MINIMAL_RECIPE
from tests.train.slides.fault_injection import crash_on_s003
from train.recipe import load_recipe
from train.slides.caches.masks import MaskCache
from train.slides.caches.tiles import TileCache, run_tiles_stage
from train.slides.check_stage import check_slides
from train.slides.cohort import LabelledSlide
from train.slides.quality_stage import check_quality
from train.slides.reader_pool import ReaderPool
from train.slides.reader_tasks import compute_image_hash
from train.slides.resource_estimate import estimate_resources
from train.slides.splits import group_serial_sections, split_cohort
from train.specs import DataSpec


def load_minimal_recipe(*overrides):
    return load_recipe(MINIMAL_RECIPE, overrides)


def read_findings(run):
    return pd.read_csv(run.output_directory / "check.csv").fillna("")


@pytest.fixture
def check_directory(run, reader_pool):
    """Return a function that runs the stage `check`, with overrides of the minimal recipe."""

    def run_check(directory, *overrides):
        spec = load_minimal_recipe(*overrides).data
        return check_slides(spec, 3.9, directory, run, reader_pool)

    return run_check


@pytest.fixture
def run_trial(panda_directory, check_directory, run, reader_pool):
    def estimate_with_overrides(*overrides):
        recipe = load_minimal_recipe(*overrides)
        tile_cache = TileCache(run, reader_pool, recipe.tilings, "jpeg")
        estimate_resources(recipe, check_directory(panda_directory).slides, tile_cache, MaskCache())

    return estimate_with_overrides


def test_check_reports_missing_slides_and_contradiction_of_real_table(
    shared, check_directory, run, caplog
):
    cohort = check_directory(shared / "data/panda", "data.tolerance=1")
    assert len(cohort.slides) == 2
    assert len(cohort.excluded) == 10_614
    counts = read_findings(run).finding.value_counts().to_dict()
    assert counts == {"left out": 10_614, "contradiction": 1}
    assert "has Gleason 4+3 but ISUP grade 2" in caplog.text


def test_bad_slides_are_excluded_individually(
    data_directory, check_directory, run, reader_pool, monkeypatch
):
    monkeypatch.setattr("train.slides.caches.tiles.extract_encoded_tiles", crash_on_s003)
    images = data_directory / "train_images"
    (images / "s000.tiff").unlink()
    (images / "s001.tiff").write_bytes((images / "s001.tiff").read_bytes()[:3000])
    (images / "s002.tiff").unlink()
    Image.new("RGB", (300, 300), "white").save(images / "s002.png")
    cohort = check_directory(data_directory, "data.tolerance=0.2", "data.microns_per_pixel=1.94")
    tile_cache = TileCache(run, reader_pool, load_minimal_recipe().tilings, "png")
    cohort = run_tiles_stage(cohort, tile_cache)
    assert [slide.image_id for slide in cohort.slides] == [f"s{index:03}" for index in range(4, 24)]
    expected_reasons = ["no such slide", "corrupt", "no H&E tissue", "SIGKILL"]
    for expected, reason in zip(expected_reasons, read_findings(run).cause, strict=True):
        assert expected in reason


def test_reader_timeout_is_typed_failure(monkeypatch):
    monkeypatch.setattr("train.slides.reader_pool.DEFAULT_TIMEOUT_SECONDS", 0.3)
    with ReaderPool(1) as reader_pool:
        assert reader_pool.try_read(time.sleep, 600).kind == FailureKind.READER_FAILED


def test_too_many_bad_slides_stop_run_until_fixed(
    data_directory, panda_directory, check_directory, run
):
    for path in sorted(data_directory.glob("train_images/*.tiff"))[:3]:
        path.write_bytes(b"")
    with pytest.raises(KitError, match="3 of its 24 slides cannot be used"):
        check_directory(data_directory)
    assert list(read_findings(run).image_id) == ["s000", "s001", "s002"]
    shutil.copytree(panda_directory, data_directory, dirs_exist_ok=True)
    assert len(check_directory(data_directory).slides) == 24
    assert read_findings(run).empty


def test_slide_that_goes_missing_stops_run(data_directory, check_directory):
    check_directory(data_directory)
    (data_directory / "train_images/s005.tiff").unlink()
    for _ in range(2):
        with pytest.raises(KitError, match="s005: no such slide, but this run has read it before"):
            check_directory(data_directory)


def test_mpp_policy_resolves_contradicting_pixel_size(panda_directory, check_directory):
    with pytest.raises(KitError, match="24 of its 24 slides cannot be used"):
        check_directory(panda_directory, "data.microns_per_pixel=0.97")
    slides = {}
    for policy in ("fallback", "override"):
        overrides = ["data.microns_per_pixel=0.97", f"data.mpp_policy={policy}"]
        slides[policy] = check_directory(panda_directory, *overrides).slides[0]
    assert slides["fallback"].reference.open().microns_per_pixel == pytest.approx(1.94, abs=0.01)
    assert slides["override"].reference.open().microns_per_pixel == 0.97
    assert slides["fallback"].key != slides["override"].key


@pytest.mark.parametrize(("policy", "finding"), [("keep", "low quality"), ("exclude", "left out")])
def test_quality_stage_reports_blurred_biopsy(
    shared, tmp_path, check_directory, run, reader_pool, policy, finding
):
    clean_image = Image.open(sorted(shared.glob("data/biopsies/*.png"))[0])
    clean_image.save(tmp_path / "clean.png", compress_level=1)
    clean_image.filter(ImageFilter.GaussianBlur(4)).save(tmp_path / "blurred.png", compress_level=1)
    (tmp_path / "train.csv").write_text("image_id,isup_grade,mpp\nclean,1,1.94\nblurred,1,1.94\n")
    spec = DataSpec() if policy == "keep" else DataSpec(low_quality=policy)
    cohort = check_quality(check_directory(tmp_path), spec, run, reader_pool)
    assert len(cohort.slides) == (2 if policy == "keep" else 1)
    [row] = read_findings(run).itertuples()
    assert (row.finding, row.image_id) == (finding, "blurred")
    assert "blur" in row.cause


def test_split_keeps_patients_and_serial_sections_in_one_fold(data_directory, check_directory):
    images = data_directory / "train_images"
    for name in ("cut1", "cut2"):
        SyntheticSlide(2, 50, 900, 300, 800).write(images / f"{name}.tiff", with_level0=False)
    rows = [f"s{index:03}.tiff;3 + 4;{'Pp'[index % 2]}{index // 3}" for index in range(24)]
    rows += ["cut1;3+4;", "cut2;4+3=7;"]
    (images / "custom.csv").write_text("\r\n".join(["Slide;Gleason score;Patient ID", *rows]))
    cohort = check_directory(images, "data.labels=custom.csv")
    cut1, cut2, *slides = split_cohort(cohort, load_minimal_recipe("folds.count=3"), images).slides
    assert (cut1.group, cut1.fold) == (cut2.group, cut2.fold)
    assert cut2.label.isup_grade == 3
    folds_by_patient = np.array([slide.fold for slide in slides]).reshape(8, 3)
    assert (folds_by_patient == folds_by_patient[:, :1]).all()
    assert set(folds_by_patient.flat) == {0, 1, 2}


def test_real_biopsy_is_grouped_only_with_its_faded_shifted_copy(shared, tmp_path):
    slides = []
    for path in sorted(shared.glob("data/biopsies/*.png")):
        copy_path = tmp_path / path.name
        shifted = Image.open(path).rotate(0.3, translate=(6, -4), fillcolor="white")
        shifted.point(lambda value: 51 + 0.8 * value).save(copy_path, compress_level=1)
        for slide_path in (path, copy_path):
            reference = SlideRef(str(slide_path), slide_path, 1.94)
            image_hash = compute_image_hash(reference, 1.94)
            slides.append(
                LabelledSlide(Label(str(slide_path), 0), reference, image_hash=image_hash)
            )
    groups, _ = group_serial_sections(slides, 0.9)
    assert groups.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_split_does_not_depend_on_row_order(data_directory, check_directory):
    recipe = load_minimal_recipe()
    expected = split_cohort(check_directory(data_directory), recipe, data_directory)
    labels_path = data_directory / "train.csv"
    pd.read_csv(labels_path)[::-1].to_csv(labels_path, index=False)
    cohort = split_cohort(check_directory(data_directory), recipe, data_directory)
    assert cohort.slides == expected.slides


def test_split_rejects_more_folds_than_groups(panda_directory, check_directory):
    recipe = load_minimal_recipe("folds.count=30")
    with pytest.raises(KitError, match=r"folds.count \(30\) must not exceed"):
        split_cohort(check_directory(panda_directory), recipe, panda_directory)


def test_serial_section_threshold_rises_until_chain_breaks(panda_directory, check_directory):
    # Identical pairs, each 20 bits from the next.
    hashes = [f"{2 ** (20 * (index // 2)) - 1:064x}" for index in range(24)]
    slides = [
        replace(slide, image_hash=image_hash)
        for slide, image_hash in zip(check_directory(panda_directory).slides, hashes, strict=True)
    ]
    groups, similarity = group_serial_sections(slides, 0.9)
    assert groups.tolist() == [index // 2 for index in range(24)]
    assert similarity == 0.94


def set_free_disk_space(monkeypatch, free_bytes):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(
        "train.slides.resource_estimate.shutil.disk_usage",
        lambda _: usage._replace(free=free_bytes),
    )


def test_trial_rejects_small_disk(run_trial, monkeypatch):
    set_free_disk_space(monkeypatch, 10**6)
    with pytest.raises(KitError, match=r"needs \d+ MB on this disk, which has 1 MB free"):
        run_trial()


def test_trial_counts_cache_when_it_is_the_output_directory(run_trial, run, monkeypatch):
    run.cache_directory = run.output_directory
    run_trial()
    estimate = json.loads((run.output_directory / "stages/trial.json").read_text())["result"]
    set_free_disk_space(monkeypatch, estimate["weights"] + 1)
    with pytest.raises(KitError, match="on this disk"):
        run_trial()


def test_trial_rejects_backbone_that_cannot_take_tiles(run_trial):
    backbone = '{ name = "vit_tiny_patch16_224", options.depth = 1 }'
    with pytest.raises(KitError, match=r"models\.bag: the backbone cannot take its tiles"):
        run_trial(f"models.bag.network.backbone={backbone}")
