"""Running the staged files before any upload, in processes that lack what Kaggle lacks."""

import csv
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from panda_kit.errors import KitError
from panda_kit.execution.resources import get_cpu_count
from panda_kit.execution.subprocesses import build_environment
from panda_kit.isup import GRADES
from panda_kit.kaggle.deploy.staging import ARCHIVE_FILE, SCRIPT_FILE, SCRIPT_PATH, StagedDataset
from panda_kit.kaggle.kernel.competition import COMPETITION, PLACEHOLDER_GRADE, SUBMISSION_FILE
from panda_kit.kaggle.kernel.hidden_run import RETRY_SECONDS_VARIABLE
from panda_kit.kaggle.kernel.records import VERSION_FILE
from panda_kit.slides.synthetic import SyntheticSlide
from panda_kit.tables import write_table

TEST_IDS = ("intact", "corrupt", "missing")
# This machine's speed says nothing about Kaggle's, so the budget is unlimited and is not checked.
# Without test-time augmentation, each network runs exactly once.
GRADE_ARGUMENTS = ("--budget", "1000d", "--tta", "none")
TRUNCATED_BYTE_COUNT = 100
MAX_LOG_LENGTH = 4000  # characters
SITE_CUSTOMISATION = """\
import socket, sys

sys.modules.update(dict.fromkeys(["imagecodecs", "openvino", "onnxruntime", "kaggle"]))

def block_network(event, arguments):
    if event == "socket.getaddrinfo" or (
        event == "socket.connect" and arguments[0].family != socket.AF_UNIX
    ):
        raise OSError("a submitted kernel has no internet")

sys.addaudithook(block_network)
"""


def run_grading_smoke_test(dataset: StagedDataset) -> None:
    """Do the visible and the hidden run from the staged files, concurrently.

    Raises:
        KitError: A run failed or wrote an invalid submission. The message ends with its log.
    """
    with tempfile.TemporaryDirectory() as temporary_directory, ThreadPoolExecutor() as executor:
        root = Path(temporary_directory)
        slide_path = SyntheticSlide(3, 1, 1024, 512, 800).write(root / "intact.tiff")
        futures = [
            executor.submit(_check_visible_run, root / "visible", dataset, slide_path),
            executor.submit(_check_hidden_run, root / "hidden", dataset, slide_path),
        ]
        for future in futures:
            future.result()


def run_training_smoke_test(
    dataset: StagedDataset, recipe_path: Path, overrides: Sequence[str]
) -> str:
    """Return the plan that the staged code makes of a recipe."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory, "plan")
        shutil.unpack_archive(dataset.directory / ARCHIVE_FILE, root, "zip")
        arguments = ["-m", "train", recipe_path.resolve(), "--plan"]
        return _run_python([*arguments, *(f"--set={override}" for override in overrides)], root)


def _check_visible_run(root: Path, dataset: StagedDataset, slide_path: Path) -> None:
    _create_inputs(root, dataset, slide_path, "train_images")
    log = _run_kernel(root)
    if not (root / "working" / VERSION_FILE).is_file():
        raise _build_error("the visible run did not use the staged bundle", log)


def _check_hidden_run(root: Path, dataset: StagedDataset, slide_path: Path) -> None:
    slide_directory = _create_inputs(root, dataset, slide_path, "test_images")
    (slide_directory / "corrupt.tiff").write_bytes(slide_path.read_bytes()[:TRUNCATED_BYTE_COUNT])
    log = _run_kernel(root)
    statuses = [row["status"] for row in _read_rows(root / "working/submission.details.csv")]
    if statuses != ["ok", "failed", "failed"]:
        raise _build_error(f"the hidden run gave {TEST_IDS} the statuses {statuses}", log)


def _create_inputs(root: Path, dataset: StagedDataset, slide_path: Path, subdirectory: str) -> Path:
    """Mount the dataset and a competition under `root`, and return the slides' directory."""
    mount = root / "input/datasets" / dataset.reference
    mount.parent.mkdir(parents=True)
    mount.symlink_to(dataset.directory.resolve())
    slide_directory = root / "input/competitions" / COMPETITION / subdirectory
    slide_directory.mkdir(parents=True)
    shutil.copy(slide_path, slide_directory)
    rows = [[image_id] for image_id in TEST_IDS]
    write_table(slide_directory.with_name("test.csv"), ["image_id"], rows)
    return slide_directory


def _run_kernel(root: Path) -> str:
    """Run a copy of the script, check its submission, and return its log."""
    (root / "src").mkdir()
    script_path = shutil.copyfile(SCRIPT_PATH, root / "src" / SCRIPT_FILE)
    log = _run_python([script_path, *GRADE_ARGUMENTS], root)
    rows = _read_rows(root / "working" / SUBMISSION_FILE)
    image_ids = tuple(row.get("image_id") for row in rows)
    grades = [row.get("isup_grade") for row in rows]
    is_valid = (
        image_ids == TEST_IDS
        and grades[0] in [str(grade) for grade in GRADES]
        and set(grades[1:]) == {str(PLACEHOLDER_GRADE)}
    )
    if not is_valid:
        raise _build_error(f"the {root.name} run wrote no valid {SUBMISSION_FILE}", log)
    return log


def _run_python(arguments: Sequence[object], root: Path) -> str:
    """Run Python in `root/working`, with `root` on its path, and return what it printed."""
    (root / "working").mkdir()
    (root / "sitecustomize.py").write_text(SITE_CUSTOMISATION)
    environment = {
        name: value
        for name, value in build_environment(root).items()
        if not name.startswith("KAGGLE")
    }
    environment["PANDA_KIT_KAGGLE_INPUT"] = str(root / "input")
    environment[RETRY_SECONDS_VARIABLE] = "0"
    environment["OMP_NUM_THREADS"] = str(max(1, get_cpu_count() // 2))  # two runs share the cores
    process = subprocess.run(
        [sys.executable, "-u", *map(str, arguments)],
        cwd=root / "working",
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if process.returncode:
        reason = f"the {root.name} run exited with status {process.returncode}"
        raise _build_error(reason, process.stdout)
    return process.stdout


def _read_rows(path: Path) -> list[dict[str, str]]:
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return list(csv.DictReader(text.splitlines()))


def _build_error(reason: str, log: str) -> KitError:
    return KitError(
        f"the smoke test failed, so nothing is uploaded: {reason}\n{log[-MAX_LOG_LENGTH:]}"
    )
