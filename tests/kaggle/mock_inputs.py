"""A Kaggle kernel's directories, and running kernel.py in them."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from panda_kit.kaggle.kernel.competition import COMPETITION
from panda_kit.kaggle.kernel.hidden_run import RETRY_SECONDS_VARIABLE

REPOSITORY_ROOT = Path(__file__).parents[2]
TEST_IDS = ["s00", "s05", "corrupt", "missing", "s03", "s00"]


def write_competition(directory, cohort, is_hidden=False):
    """Write three training slides, and the test set of the visible or the hidden run."""
    (directory / "train_images").mkdir(parents=True)
    for name in "s01", "s02", "s04":
        shutil.copy(cohort / f"{name}.tiff", directory / "train_images")
    write_test_set(directory, cohort if is_hidden else None)
    return directory


def write_test_set(directory, cohort=None):
    """With a cohort, write `TEST_IDS`: intact slides, a corrupt one, a missing one and a repeat."""
    image_ids = TEST_IDS if cohort else ["a", "b", "c"]
    rows = "".join(f"{image_id},radboud\n" for image_id in image_ids)
    (directory / "test.csv").write_text("image_id,data_provider\n" + rows)
    if cohort:
        (directory / "test_images").mkdir()
        for name in "s00", "s03", "s05":
            shutil.copy(cohort / f"{name}.tiff", directory / "test_images")
        truncated = (cohort / "s00.tiff").read_bytes()[:200]
        (directory / "test_images/corrupt.tiff").write_bytes(truncated)


def copy_bundle(source, destination, **changes):
    manifest_path = shutil.copytree(source, destination) / "manifest.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | changes))
    return destination


def get_competition_path(input_directory, old_layout=False):
    if old_layout:
        return input_directory / COMPETITION
    return input_directory / "competitions" / COMPETITION


def start_kernel(root, *arguments, script=None, python=(sys.executable,), **variables):
    """Start a copy of kernel.py in ROOT/working, with ROOT/input as its inputs and no retries."""
    (root / "working").mkdir(exist_ok=True)
    (root / "src").mkdir(exist_ok=True)
    (root / "src/script.py").write_text(script or (REPOSITORY_ROOT / "kernel.py").read_text())
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("KAGGLE", "PYTHONPATH"))
    }
    environment |= {"PANDA_KIT_KAGGLE_INPUT": str(root / "input"), RETRY_SECONDS_VARIABLE: "0"}
    return subprocess.Popen(
        [*python, root / "src/script.py", *arguments],
        cwd=root / "working",
        env=environment | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_kernel(root, *arguments, **options):
    """Return the exit status and the log of `start_kernel`'s process."""
    process = start_kernel(root, *arguments, **options)
    log, _ = process.communicate()
    return process.returncode, log


def run_checkout_kernel(root, *arguments, **options):
    """Run the kernel with this checkout on its path, instead of in a mounted dataset."""
    return run_kernel(root, *arguments, PYTHONPATH=str(REPOSITORY_ROOT), **options)


def read_submission(path):
    """Assert that Kaggle would accept the file, and return its rows."""
    header, *rows = csv.reader(path.read_text().splitlines())
    assert header == ["image_id", "isup_grade"]
    assert all(grade in set("012345") for _, grade in rows)
    return [(image_id, int(grade)) for image_id, grade in rows]


def read_details(path):
    """Return the rows of a details table by id."""
    with path.open() as table:
        return {row["image_id"]: row for row in csv.DictReader(table)}
