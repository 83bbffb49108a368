"""kernel.py finds the kit, and the hidden run writes a valid submission even without it."""

import shutil
import signal
import sys
import time

import cv2
import pytest
import tifffile

from panda_kit.bundle import get_starter_directory
from panda_kit.kaggle.deploy import staging
from panda_kit.kaggle.kernel import competition
from panda_kit.kaggle.kernel.mounts import select_ensemble
from panda_kit.slides import open_slide
from tests.kaggle.mock_inputs import (
    REPOSITORY_ROOT,
    TEST_IDS,
    copy_bundle,
    get_competition_path,
    read_details,
    read_submission,
    run_checkout_kernel,
    run_kernel,
    start_kernel,
    write_competition,
)

ISOLATED_PYTHON = (sys.executable, "-S")  # with no installed package, this kit included
PLACEHOLDER_ROWS = [(image_id, competition.PLACEHOLDER_GRADE) for image_id in TEST_IDS]
ECHO_MAIN = "def main(argv, _, competition, paths): print(argv, competition, *paths, sep='\\n')"


def write_fake_kit(mount, source, is_zipped=False):
    (mount / "panda_kit/cli").mkdir(parents=True)
    (mount / "panda_kit/cli/kernel.py").write_text(source)
    if is_zipped:
        archive = shutil.make_archive(mount.with_name("kit"), "zip", mount)
        shutil.move(archive, mount / staging.ARCHIVE_FILE)
        shutil.rmtree(mount / "panda_kit")


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize("old_layout", [False, True])
@pytest.mark.parametrize("mount", ["datasets/alice/any-name", "any-name"])
def test_kernel_finds_kit_in_every_mount_layout(tmp_path, mount, old_layout, is_zipped):
    competition_path = get_competition_path(tmp_path / "input", old_layout)
    competition_path.mkdir(parents=True)
    write_fake_kit(tmp_path / "input" / mount, ECHO_MAIN, is_zipped)
    status, log = run_kernel(tmp_path, python=ISOLATED_PYTHON)
    assert status == 0, log
    assert log.splitlines()[:2] == ["[]", str(competition_path)]
    assert str(tmp_path / "input" / mount) in log.splitlines()


def test_kernel_ignores_jupyter_arguments(tmp_path):
    write_fake_kit(tmp_path / "input/kit", ECHO_MAIN)
    script = (REPOSITORY_ROOT / "kernel.py").read_text()
    cell = f"exec({script!r}, {{'__name__': '__main__'}}); print('next')"
    status, log = run_kernel(tmp_path, "-f", "connection.json", script=cell, python=ISOLATED_PYTHON)
    assert (status, log.split()[0], log.split()[-1]) == (0, "[]", "next")


@pytest.mark.parametrize("source", [None, "def main(:", "import no_such_library", "main = None"])
def test_kernel_without_working_kit_fails_only_visible_run(tmp_path, cohort, source):
    for name, is_hidden in ("visible", False), ("hidden", True):
        write_competition(get_competition_path(tmp_path / name / "input"), cohort, is_hidden)
        if source:
            write_fake_kit(tmp_path / name / "input/kit", source)
    assert run_kernel(tmp_path / "visible", python=ISOLATED_PYTHON)[0] == 1
    assert not (tmp_path / "visible/working/submission.csv").exists()
    assert run_kernel(tmp_path / "hidden", python=ISOLATED_PYTHON)[0] == 0
    assert read_submission(tmp_path / "hidden/working/submission.csv") == PLACEHOLDER_ROWS


def test_kernel_with_corrupt_bundle_fails_only_visible_run(tmp_path, cohort, minimal_bundle):
    for name, is_hidden in ("visible", False), ("hidden", True):
        input_directory = tmp_path / name / "input"
        write_competition(get_competition_path(input_directory, old_layout=True), cohort, is_hidden)
        shutil.copytree(minimal_bundle, input_directory / "weights")
        (input_directory / "weights/bag.safetensors").write_bytes(b"truncated")
    status, log = run_checkout_kernel(tmp_path / "visible")
    assert status == 2 and "bag.safetensors: corrupt" in log
    assert not (tmp_path / "visible/working/submission.csv").exists()
    assert run_checkout_kernel(tmp_path / "hidden")[0] == 0
    assert read_submission(tmp_path / "hidden/working/submission.csv") == PLACEHOLDER_ROWS


def test_hidden_run_exits_cleanly_on_sigterm(tmp_path, cohort, minimal_bundle):
    write_competition(get_competition_path(tmp_path / "input"), cohort, is_hidden=True)
    process = start_kernel(tmp_path, "--weights", minimal_bundle, PYTHONPATH=str(REPOSITORY_ROOT))
    assert any(line.startswith("Attempt 1") for line in process.stdout)
    time.sleep(0.2)
    process.send_signal(signal.SIGTERM)
    process.communicate()
    assert process.returncode == 0
    assert [row[0] for row in read_submission(tmp_path / "working/submission.csv")] == TEST_IDS


def test_hidden_run_grades_untagged_and_blurred_slides_with_all_bundles(
    tmp_path, cohort, minimal_bundle
):
    directory = get_competition_path(tmp_path / "input")
    (directory / "test_images").mkdir(parents=True)
    (directory / "test.csv").write_text("image_id\ntagged\nuntagged\nblurred\n")
    shutil.copy(cohort / "s05.tiff", directory / "test_images/tagged.tiff")
    image = open_slide(cohort / "s05.tiff").read_image(1.94)
    pixels = image.crop(0, 0, image.width, image.height)
    level0 = pixels.repeat(4, axis=0).repeat(4, axis=1)
    tifffile.imwrite(directory / "test_images/untagged.tiff", level0, tile=(512, 512))
    tifffile.imwrite(
        directory / "test_images/blurred.tiff",
        cv2.GaussianBlur(pixels, (0, 0), 6),
        resolution=(1e4 / 1.94,) * 2,
        resolutionunit="centimeter",
    )
    for name in "first", "second":
        copy_bundle(minimal_bundle, tmp_path / "input" / name, name=name)
    status, log = run_checkout_kernel(tmp_path, "--runtime=torch", "--quality-control=on")
    assert status == 0, log
    rows = read_details(tmp_path / "working/submission.details.csv")
    assert [row["status"] for row in rows.values()] == ["ok"] * 3
    assert float(rows["untagged"]["score"]) == pytest.approx(
        float(rows["tagged"]["score"]), abs=0.1
    )
    assert rows["tagged"]["bundle"] == "mean of first + second"


def test_select_ensemble_drops_starter_copies_and_corrupt_bundles(tmp_path, minimal_bundle):
    duplicate = shutil.copytree(minimal_bundle, tmp_path / "duplicate")
    corrupt = copy_bundle(minimal_bundle, tmp_path / "corrupt", name="corrupt")
    (corrupt / "bag.safetensors").write_bytes(b"truncated")
    directories = [corrupt, get_starter_directory(), minimal_bundle, duplicate]
    assert select_ensemble(directories) == [minimal_bundle]


def test_visible_run_rejects_missing_competition_and_two_bundles(tmp_path, minimal_bundle):
    shutil.copytree(minimal_bundle, tmp_path / "input/one")
    status, log = run_checkout_kernel(tmp_path)
    assert status == 2 and "is not attached; add it" in log
    shutil.copytree(minimal_bundle, tmp_path / "input/datasets/alice/two")
    status, log = run_checkout_kernel(tmp_path)
    assert status == 2 and "choose one with --weights" in log


def test_kernel_requires_input_outside_kaggle(tmp_path):
    status, log = run_checkout_kernel(tmp_path)
    assert status == 2 and "panda-kit grade: error" in log and "--input" in log


def test_kernel_constants_match_package():
    script = (REPOSITORY_ROOT / "kernel.py").read_text()
    assert f'COMPETITION = "{competition.COMPETITION}"\n' in script
    assert f"PLACEHOLDER_GRADE = {competition.PLACEHOLDER_GRADE}\n" in script
