"""Grade prostate biopsy slides: `python kernel.py --input DIR` is `panda-kit grade`.

On Kaggle, as a script or in a notebook cell, it needs no arguments. It imports only the standard
library until it has found the kit, so the hidden run writes a valid submission even without it.
"""

import atexit
import csv
import os
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

INPUT_DIRECTORY = Path(os.environ.get("PANDA_KIT_KAGGLE_INPUT", "/kaggle/input"))
COMPETITION = "prostate-cancer-grade-assessment"
PLACEHOLDER_GRADE = 2


def find_competition() -> Path:
    """Return the competition's directory, in Kaggle's current mount layout or the older one."""
    directory = INPUT_DIRECTORY / "competitions" / COMPETITION
    return directory if directory.exists() else INPUT_DIRECTORY / COMPETITION


def list_mounts() -> list[Path]:
    """Return the directory of each attached input, in both mount layouts."""
    return [*sorted(INPUT_DIRECTORY.glob("datasets/*/*")), *sorted(INPUT_DIRECTORY.glob("*"))]


def add_kit_to_path(search_directories: list[Path]) -> None:
    """Put the first checkout or staged archive of the kit at the front of `sys.path`."""
    for directory in search_directories:
        if (directory / "panda_kit").is_dir():
            sys.path.insert(0, str(directory))
            return
        if (directory / "panda_kit.pyz").is_file():
            unpacked_directory = tempfile.mkdtemp()
            atexit.register(shutil.rmtree, unpacked_directory, ignore_errors=True)
            shutil.unpack_archive(directory / "panda_kit.pyz", unpacked_directory, "zip")
            sys.path.insert(0, unpacked_directory)
            return
    print(f"No kit is beside this script or in a dataset in {INPUT_DIRECTORY}.", file=sys.stderr)


def write_placeholder_submission(competition: Path) -> None:
    """Write `submission.csv` with the placeholder grade for each row of `test.csv`."""
    with (competition / "test.csv").open(encoding="utf-8-sig") as table:
        rows = [f"{row['image_id']},{PLACEHOLDER_GRADE}\n" for row in csv.DictReader(table)]
    Path("submission.csv").write_text("image_id,isup_grade\n" + "".join(rows))


def main(script_path: str | None) -> int:
    """Run the kit and return the exit status. `script_path` is None in a notebook cell."""
    competition = find_competition()
    search_directories = list_mounts()
    arguments = []  # in a notebook, sys.argv belongs to Jupyter
    if script_path:
        search_directories.insert(0, Path(script_path).resolve().parent)
        arguments = sys.argv[1:]
    try:
        add_kit_to_path(search_directories)
        from panda_kit.cli.kernel import main as run_kernel

        return run_kernel(arguments, INPUT_DIRECTORY, competition, search_directories)
    except Exception:
        if not (competition / "test_images").is_dir():
            raise
        traceback.print_exc()  # the hidden run must exit with status 0, even without the kit
        if not Path("submission.csv").exists():
            write_placeholder_submission(competition)
        return 0


if __name__ == "__main__":
    exit_status = main(globals().get("__file__"))
    if exit_status:  # SystemExit would stop a notebook, even with status 0
        sys.exit(exit_status)
