"""One kernel run of a training that takes several: restore the run, train, and archive it.

The next kernel can mount only a kernel that exited with status 0, so a failed training does too.
"""

import logging
import shutil
import tarfile
import tempfile
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

from panda_kit.errors import KitError
from panda_kit.execution.subprocesses import run_module, wait_for_exit
from panda_kit.execution.time_budget import get_process_age
from panda_kit.kaggle.kernel.competition import check_attached
from panda_kit.kaggle.kernel.mounts import find_mount
from panda_kit.kaggle.kernel.records import (
    REPORT_FILE,
    VERSION_FILE,
    DatasetVersion,
    SessionReport,
    TrainingSession,
    TrainingState,
)
from panda_kit.kaggle.kernel.train_interface import describe_recipe

logger = logging.getLogger(__name__)

RECIPE_FILE = "recipe.toml"
ARCHIVE_FILE = "work.tar"
BUNDLE_DIRECTORY = "bundle"
OVERRUN_SECONDS = 600.0  # a training that has not paused this long after its budget is terminated
TERMINATION_GRACE_SECONDS = 60.0
MAX_OUTPUT_BYTES = 19e9  # of Kaggle's 20 GB
TAR_OVERHEAD_BYTES = 4 * tarfile.BLOCKSIZE  # the headers and padding of one file


def run_session(
    session: TrainingSession,
    input_directory: Path,
    competition: Path,
    output_directory: Path = Path(),
) -> None:
    """Train until the session's budget ends, and write the results and `session.json`.

    Args:
        session: The parameters from the script's first line.
        input_directory: Where Kaggle mounts the dataset and the previous session's output.
        competition: The competition's directory, which has the slides and labels.
        output_directory: The directory that Kaggle keeps as the kernel's output.

    Raises:
        KitError: An input is missing or has another version, or the output is too large.
    """
    check_attached(competition)
    recipe_path = _find_dataset(session, input_directory) / RECIPE_FILE
    layout = describe_recipe(recipe_path, session.overrides).run_layout
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        run_directory = work_directory / "run"
        if session.previous_session:
            _extract_archive(session.previous_session, input_directory, work_directory)
        progress_directories = [run_directory / name for name in layout.progress_directories]
        progress_directories.append(work_directory / "cache")
        initial_times = _get_modified_times(progress_directories)
        state_path = run_directory / layout.state_file
        state = _run_training(session, recipe_path, competition, work_directory, state_path)
        for name in layout.result_files:
            if (run_directory / name).is_file():
                shutil.copyfile(run_directory / name, output_directory / name)
        if state.state == "finished":
            bundle_directory = run_directory / layout.bundle_directory
            shutil.copytree(bundle_directory, output_directory / BUNDLE_DIRECTORY)
        else:
            archived_files = _write_archive(work_directory, output_directory)
            final_times = _get_modified_times(progress_directories)
            has_progress = any(
                final_times.get(path) not in (None, initial_times.get(path))
                for path in archived_files
            )
            if state.state == "paused" and not has_progress:
                state = state.mark_failed("the session was too short to make any progress")
    report = SessionReport(
        **state.model_dump(by_alias=True), dataset=session.dataset_reference, number=session.number
    )
    (output_directory / REPORT_FILE).write_text(report.to_json(), encoding="utf-8")


def _find_dataset(session: TrainingSession, input_directory: Path) -> Path:
    directory = find_mount(input_directory, "datasets", session.dataset_reference)
    if directory is None:
        raise KitError(f"the dataset {session.dataset_reference} is not attached")
    version = DatasetVersion.read_file(directory / VERSION_FILE)
    if version is None or version.content_digest != session.content_digest:
        raise KitError(
            f"the dataset {session.dataset_reference} is not attached in the version that was "
            f"pushed ({session.content_digest})"
        )
    return directory


def _extract_archive(session: TrainingSession, input_directory: Path, work_directory: Path) -> None:
    """Restore the work of `session`. The mounted kernel may have run another session since."""
    directory = find_mount(input_directory, "notebooks", session.kernel_reference)
    report = SessionReport.read_file(directory / REPORT_FILE) if directory else None
    if (
        directory is None
        or report is None
        or report.dataset_reference != session.dataset_reference
        or report.number != session.number
    ):
        raise KitError(
            f"the output of session {session.number} ({session.kernel_reference}) is not mounted"
        )
    with tarfile.open(directory / ARCHIVE_FILE) as archive:
        archive.extractall(work_directory, filter="data")


def _run_training(
    session: TrainingSession,
    recipe_path: Path,
    data_directory: Path,
    work_directory: Path,
    state_path: Path,
) -> TrainingState:
    """Run `train` under torchrun, and return a state that is finished, paused or failed."""
    remaining_seconds = max(1.0, session.budget_seconds - get_process_age())
    arguments = [
        "--standalone",
        f"--nproc-per-node={'gpu' if session.use_gpu else 1}",
        *("-m", "train", recipe_path),
        *("--data", data_directory),
        *("--output", work_directory / "run"),
        *("--cache", work_directory / "cache"),
        f"--budget={remaining_seconds:.0f}s",
        f"--device={'cuda' if session.use_gpu else 'cpu'}",
        *(f"--set={override}" for override in session.overrides),
    ]
    previous_time = _get_modified_time(state_path)
    with run_module("torch.distributed.run", arguments, TERMINATION_GRACE_SECONDS) as process:
        has_exited = wait_for_exit(process, remaining_seconds + OVERRUN_SECONDS)
    state = TrainingState(state="running")
    if _get_modified_time(state_path) != previous_time:  # otherwise it is the previous session's
        state = TrainingState.read_file(state_path) or state
    if not has_exited:
        return state.mark_failed("training did not pause in time, and was terminated")
    if state.state == "running" or (process.returncode and state.state != "failed"):
        return state.mark_failed(f"exit status {process.returncode}")
    return state


def _write_archive(work_directory: Path, output_directory: Path) -> list[Path]:
    """Archive the run, and as much of the cache as fits, and return the archived files.

    They go into one archive because Kaggle keeps only about 500 output files.
    """
    run_files = _list_files(work_directory / "run")
    cache_files = _list_files(work_directory / "cache")
    required_bytes = sum(map(_get_archived_size, [*run_files, *_list_files(output_directory)]))
    if required_bytes > MAX_OUTPUT_BYTES:
        raise KitError(
            f"the run's weights and checkpoints take {required_bytes / 1e9:.1f} GB, and at most "
            f"{MAX_OUTPUT_BYTES / 1e9:.0f} GB fit in a Kaggle kernel's output"
        )
    cumulative_bytes = list(accumulate(map(_get_archived_size, cache_files)))
    kept_count = bisect_right(cumulative_bytes, MAX_OUTPUT_BYTES - required_bytes)
    if kept_count < len(cache_files):
        dropped_count = len(cache_files) - kept_count
        logger.info("%d cached files do not fit in the output, and will be rebuilt.", dropped_count)
    archived_files = run_files + cache_files[:kept_count]
    with tarfile.open(output_directory / ARCHIVE_FILE, "w") as archive:
        for path in archived_files:
            archive.add(path, path.relative_to(work_directory))
    return archived_files


def _get_modified_times(directories: list[Path]) -> dict[Path, int | None]:
    paths = (path for directory in directories for path in _list_files(directory))
    return {path: _get_modified_time(path) for path in paths}


def _list_files(directory: Path) -> list[Path]:
    return sorted(filter(Path.is_file, directory.rglob("*")))


def _get_archived_size(path: Path) -> int:
    return path.stat().st_size + TAR_OVERHEAD_BYTES


def _get_modified_time(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None
