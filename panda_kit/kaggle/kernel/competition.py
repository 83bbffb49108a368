"""The PANDA competition: its name, its slides and the form of a submission."""

from pathlib import Path

from panda_kit.errors import KitError
from panda_kit.tables import ID_COLUMN, read_rows

# kernel.py repeats these two, because it must work when the package does not.
COMPETITION = "prostate-cancer-grade-assessment"
PLACEHOLDER_GRADE = 2  # nearest to the training set's mean grade of 1.9, so it costs the least QWK

TEST_SLIDE_COUNT = 1000
MICRONS_PER_PIXEL = 0.486  # of level 0; both centres' slides lie between 0.45 and 0.50
SUBMISSION_FILE = "submission.csv"


def check_attached(competition: Path) -> None:
    """Raise a KitError unless the competition's directory is mounted."""
    if not (competition / "test.csv").is_file():
        raise KitError(f"the competition {COMPETITION} is not attached; add it as an input")


def is_hidden_run(competition: Path) -> bool:
    """Return whether this is the run that is scored, which alone has the test slides."""
    return (competition / "test_images").is_dir()


def read_test_ids(competition: Path) -> list[str]:
    """Return the id in each row of `test.csv`, repeats included."""
    return [row.cells[ID_COLUMN] for row in read_rows(competition / "test.csv", [[ID_COLUMN]])]
