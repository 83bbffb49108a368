import shutil
from argparse import Namespace
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest

from panda_kit.cli import demo, main
from panda_kit.outputs import write_output

LEGACY_OUTPUTS = Path(__file__).parents[1] / "stored/format-1/outputs"


class ChecksPassedError(Exception):
    """Ends a run at its first write."""


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def write_file(name, text="my file"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)


def write_own_submission():
    with write_output(Path("submission.csv")) as temporary_path:
        temporary_path.write_text("image_id,isup_grade\nbiopsy,2\n")


PROJECTS = {
    "labels": lambda: write_file("submission.csv"),
    "own submission": write_own_submission,
    "details": lambda: write_file("submission.details.csv"),
    "slides": lambda: write_file("slides/biopsy.tiff"),
    "slide with a demo name": lambda: write_file("slides/generated-2.tiff"),
    "site": lambda: write_file("report/index.html"),
    "own report": lambda: shutil.copytree(LEGACY_OUTPUTS / "report", "report"),
}


@pytest.mark.parametrize("create_project", PROJECTS.values(), ids=PROJECTS)
def test_demo_changes_nothing_in_project_directory(create_project, capsys):
    create_project()
    files = read_files()
    assert main(["demo", "--output", "."]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert read_files() == files


def test_demo_grades_its_slides_and_reruns_without_overwrite(capsys, monkeypatch):
    write_file("demo/submission.csv")
    assert main(["demo", "--overwrite"]) == 0
    assert "Graded 4 of 4" in capsys.readouterr().out
    assert pd.read_csv("demo/submission.csv").isup_grade.between(0, 5).sum() == 4
    assert len(list(Path("demo/report/pages").glob("*.html"))) == 4

    # A rerun passes every check, also on slides without checksums, as release 0.1.0 left them.
    shutil.rmtree("demo/slides/.panda-kit")
    monkeypatch.setattr(demo, "write_output", Mock(side_effect=ChecksPassedError))
    with pytest.raises(ChecksPassedError):
        demo.run(Namespace(output=Path("demo"), overwrite=False))
