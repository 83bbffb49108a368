import io
import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from panda_kit import Grader, KitError, LowQualityError, NoTissueError, SlideError
from panda_kit.api import grader as grader_module
from panda_kit.bundle import open_bundle
from panda_kit.inference.pass_plan import build_pass_plan
from panda_kit.inference.tta_selection import select_tta
from panda_kit.slides import open_slide
from tests.grading import fault_injection


@pytest.fixture(scope="module")
def grader(minimal_bundle):
    return Grader(str(minimal_bundle))


def test_grade_is_independent_of_order_and_threads(grader, cohort):
    paths = sorted(cohort.iterdir())
    scores = [grader.grade(str(path)).score for path in paths]
    assert np.corrcoef(scores, np.arange(12) % 6)[0, 1] > 0.9
    with ThreadPoolExecutor(4) as pool:
        assert [grade.score for grade in pool.map(grader.grade, paths[::-1])] == scores[::-1]


def test_grade_accepts_name_with_leading_tilde(grader, cohort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~old.tiff").symlink_to(cohort / "s01.tiff")
    assert grader.grade("~old.tiff").score == grader.grade(cohort / "s01.tiff").score


def test_fast_saves_passes_and_keeps_grades(grader, minimal_bundle, cohort):
    fast = Grader(minimal_bundle, fast=True)
    pairs = [(grader.grade(path), fast.grade(path)) for path in cohort.iterdir()]
    assert all(full.isup_grade == early_exit.isup_grade for full, early_exit in pairs)
    assert sum(early_exit.passes for _, early_exit in pairs) < 0.85 * sum(
        full.passes for full, _ in pairs
    )


def test_grade_raises_for_missing_or_blank_slide(grader, tmp_path):
    with pytest.raises(SlideError, match=r"absent\.tiff"):
        grader.grade(tmp_path / "absent.tiff")
    tifffile.imwrite(tmp_path / "blank.tiff", np.full((600, 600, 3), 255, np.uint8))
    with pytest.raises(NoTissueError):
        grader.grade(tmp_path / "blank.tiff", mpp=2)


OFFLINE_SCRIPT = """
import os, sys
EVENTS = "socket.connect", "socket.getaddrinfo", "socket.sendto", "os.fork", "urllib.Request"
def reject_network_event(event, arguments):
    if event in EVENTS:
        os._exit(9)
sys.addaudithook(reject_network_event)
from panda_kit import Grader
print(Grader(sys.argv[1]).grade(sys.argv[2]).isup_grade)
assert not sys.modules.get("openvino_telemetry")
"""


def test_grader_makes_no_network_request(minimal_bundle, cohort, tmp_path):
    command = [sys.executable, "-c", OFFLINE_SCRIPT, minimal_bundle, cohort / "s05.tiff"]
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    assert int(subprocess.check_output(command, env=environment)) >= 4


def read_pixels(path):
    slide = open_slide(path)
    return slide.read_region(0, 0, slide.width, slide.height, slide.microns_per_pixel)


def test_grade_accepts_array(grader, cohort):
    path = cohort / "s03.tiff"
    mpp = open_slide(path).microns_per_pixel
    assert grader.grade(read_pixels(path), mpp).score == pytest.approx(grader.grade(path).score)
    with pytest.raises(KitError, match="mpp is required"):
        grader.grade(read_pixels(path))


def test_grade_reports_probabilities_members_and_tiles(grader, cohort):
    grade = grader.grade(cohort / "s03.tiff")
    assert sum(grade.probabilities) == pytest.approx(1)
    assert np.dot(grade.probabilities, range(6)) == pytest.approx(grade.score)
    members = grade.member_scores
    assert (2 * members["rows"] + members["bag"]) / 3 == pytest.approx(grade.score)
    assert len(grade.pass_logits) == grade.passes == 16
    tiles = grade.read_tiles()["t"][0]
    first_grid = grade.tiles.query("member == 'bag' and grid == 0")
    assert first_grid[["x", "y", "width", "height"]].to_numpy().tolist() == tiles.boxes.tolist()


def test_grade_is_small_and_serialisable(grader, cohort):
    grade = grader.grade(cohort / "s03.tiff")
    assert json.loads(json.dumps(asdict(grade)))["isup_grade"] == grade.isup_grade
    assert len(pickle.dumps(grade)) < 50_000
    assert pickle.loads(pickle.dumps(grade)).tiles.equals(grade.tiles)


def test_grade_displays_heatmap_unless_file_changed(grader, cohort, tmp_path):
    path = shutil.copy(cohort / "s03.tiff", tmp_path)
    grade = grader.grade(path)
    assert Image.open(io.BytesIO(grade._repr_png_())).width > 300
    shutil.copy(cohort / "s04.tiff", path)
    with pytest.raises(SlideError, match="has changed"):
        grade.render_heatmap()


def test_grade_withholds_blurred_slide(grader, minimal_bundle, shared):
    pixels = np.asarray(Image.open(next(shared.glob("data/biopsies/768098d5*.png"))))
    blurred = cv2.GaussianBlur(pixels, (0, 0), 4)
    with pytest.raises(LowQualityError, match="blur"):
        grader.grade(blurred, 1.94)
    grade = Grader(minimal_bundle, quality_control=False).grade(blurred, 1.94)
    assert "blur" in grade.quality_flags
    assert grade.usable_tissue_fraction < 0.3


def test_grade_survives_reader_crash(grader, cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(grader_module, "read_tiles", fault_injection.read_with_faults)
    with pytest.raises(SlideError, match="SIGSEGV"):
        grader.grade(shutil.copy(cohort / "s00.tiff", tmp_path / "crash.tiff"))
    assert grader.grade(cohort / "s05.tiff").isup_grade >= 4


def test_grade_many_returns_row_for_every_file(grader, cohort, tmp_path, monkeypatch):
    fault_injection.install(monkeypatch.setattr)
    paths = [
        cohort / "s05.tiff",
        shutil.copy(cohort / "s00.tiff", tmp_path / "crash.tiff"),
        shutil.copy(cohort / "s01.tiff", tmp_path / "s05.tiff"),
        tmp_path / "absent.tiff",
    ]
    table = grader.grade_many(paths)
    assert table.image_id.tolist() == ["s05", "crash", "s05", "absent"]
    assert table.status.tolist() == ["ok", "failed", "ok", "failed"]
    assert table.isup_grade.isna().tolist() == [False, True, False, True]
    expected = [grader.grade(path).score for path in paths[::2]]
    assert table.score.dropna().tolist() == pytest.approx(expected, abs=1e-6)


def test_grade_many_reads_directory_in_order_of_ids(grader, cohort, tmp_path):
    (tmp_path / "ids.csv").write_text("image_id,patient_id\ns02,p\ns01,q\n")
    table = grader.grade_many(cohort, ids=tmp_path / "ids.csv")
    assert table[["image_id", "patient_id"]].to_numpy().tolist() == [["s02", "p"], ["s01", "q"]]


@pytest.mark.parametrize(
    ("tta", "pass_count"), [(None, 16), ("none", 2), ("flips", 16), ("all", 32)]
)
def test_select_tta_sets_views_and_grids(minimal_bundle, tta, pass_count):
    bundle = select_tta(open_bundle(minimal_bundle), tta)
    assert len(build_pass_plan(bundle.manifest).passes) == pass_count


def test_tta_none_runs_identity_view_on_first_grid(grader, minimal_bundle, cohort):
    all_passes = grader.grade(cohort / "s03.tiff").pass_logits
    expected = all_passes.query("view == 'identity' and grid == 0").score
    grade = Grader(minimal_bundle, tta="none").grade(cohort / "s03.tiff")
    assert grade.pass_logits.score.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
