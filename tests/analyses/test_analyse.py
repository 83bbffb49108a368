import shutil
from pathlib import Path

import numpy as np
import pytest

from panda_kit.analyses.splice import (
    Candidate,
    crop_tissue_interval,
    match_pairs,
    write_spliced_slide,
)
from panda_kit.cli import main
from panda_kit.slides import SlideRef, open_array, open_slide
from panda_kit.slides.synthetic import SyntheticSlide
from panda_kit.tables import write_table
from panda_kit.tissue.segmentation import segment_tissue


@pytest.fixture
def run_analyse(cohort, minimal_bundle, tmp_path, capsys):
    """Run `panda-kit analyse` on the cohort, and return its exit status, stdout and stderr."""
    slides = shutil.copytree(cohort, tmp_path / "slides")
    rows = [(f"s{index:02}", index % 6) for index in range(20)]  # more than the cohort has
    write_table(tmp_path / "truth.csv", ["image_id", "isup_grade"], rows)

    def run_command(action, *options):
        inputs = f"--input={slides}", f"--truth={tmp_path}/truth.csv", f"--weights={minimal_bundle}"
        status = main(["analyse", action, *inputs, f"--plot={tmp_path}/plot.png", *options])
        return status, *capsys.readouterr()

    return run_command


def create_candidates(**areas_mm2):
    return [Candidate(SlideRef(name, Path(name)), area) for name, area in areas_mm2.items()]


@pytest.mark.parametrize("shape", [(1500, 600), (600, 1500)])
def test_spliced_slide_has_requested_tissue_fractions(tmp_path, shape):
    first = segment_tissue(SyntheticSlide(1, 1, *shape, 1400).render_image())
    second = segment_tissue(SyntheticSlide(4, 4, *shape, 1400).render_image())
    for boundary in 1, 0.8, 0.4, 0:
        parts = [
            crop_tissue_interval(first, 0, boundary),
            crop_tissue_interval(second, boundary, 1),
        ]
        write_spliced_slide(tmp_path / "a.tiff", parts)
        area_mm2 = segment_tissue(open_slide(tmp_path / "a.tiff").read_image(1.94)).area_mm2
        expected_mm2 = boundary * first.area_mm2 + (1 - boundary) * second.area_mm2
        assert area_mm2 == pytest.approx(expected_mm2, rel=0.03)


def test_spliced_slide_may_start_with_blank_tile(tmp_path):
    pixels = np.full((600, 1100, 3), 255, np.uint8)
    pixels[520:, 1030:] = 180, 90, 160
    write_spliced_slide(tmp_path / "a.tiff", [open_array(pixels, 2.0).read_image(2.0)])
    image = open_slide(tmp_path / "a.tiff").read_image(2.0)
    np.testing.assert_array_equal(image.crop(0, 0, 1100, 600), pixels)


def test_match_pairs_orders_disjoint_pairs_by_cancer_area():
    pairs = match_pairs(create_candidates(a=1, b=5, c=0), create_candidates(x=5.1, y=0, z=1.5, w=9))
    image_ids = [(first.image_id, second.image_id) for first, second in pairs]
    assert image_ids == [("b", "x"), ("a", "z"), ("c", "y")]


def test_splice_expected_grade_rises_with_pattern_4(run_analyse, tmp_path):
    status, output, _ = run_analyse("splice")
    lines = output.splitlines()
    assert status == 0 and "2 pairs" in lines[0] and (tmp_path / "plot.png").is_file()
    means = np.array([line[9:].split()[::3] for line in lines[2:9]], float)
    np.testing.assert_allclose(means[:6].sum(0), 1, atol=0.03)
    assert means[6, -1] > means[6, 0]


def test_splice_excludes_and_names_corrupt_slide(run_analyse, tmp_path):
    (tmp_path / "slides/s01.tiff").write_bytes(b"")
    status, output, errors = run_analyse("splice")
    assert status == 1 and "1 pairs" in output
    assert f"excluded: {tmp_path}/slides/s01.tiff: " in errors
    (tmp_path / "slides/s07.tiff").unlink()
    assert "no readable pair" in run_analyse("splice")[2]


def test_tsne_samples_single_pattern_slides(run_analyse):
    status, output, _ = run_analyse("tsne", "--step=bag")
    counts = {line[:11].strip(): int(line[11:17]) for line in output.splitlines()[1:-1]}
    assert status == 0
    assert counts["Benign"] == 18 and counts["Gleason 4"] and "Gleason 5" not in counts
    assert "(rows, bag), got 'x'" in run_analyse("tsne", "--step=x")[2]


def test_tsne_separates_real_patches_with_starter(shared, tmp_path, capsys):
    arguments = f"--input={shared}/data/patches", f"--plot={tmp_path}/a.svg", "--tiles=20"
    assert main(["analyse", "tsne", *arguments]) == 0
    assert "Gleason 5 (20)" in (tmp_path / "a.svg").read_text()
    lines = capsys.readouterr().out.splitlines()[1:5]
    recalls = [int(line.split()[-1].removesuffix("%")) for line in lines]
    assert np.mean(recalls) > 50  # chance is 25


@pytest.mark.parametrize("arguments", [("splice", "--pairs=1"), ("tsne", "--tiles=5")])
def test_analyse_needs_overwrite_for_user_file(run_analyse, tmp_path, arguments):
    (tmp_path / "plot.png").write_text("mine")
    status, _, errors = run_analyse(*arguments)
    assert status == 2 and "--overwrite" in errors
    assert (tmp_path / "plot.png").read_text() == "mine"
    assert run_analyse(*arguments, "--overwrite")[0] == 0
