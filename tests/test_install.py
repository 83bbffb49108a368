"""The wheel, outside the checkout, and the ways in which people call it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from panda_kit import Grader

ROOT = Path(__file__).parents[1]
SOURCES = (
    "panda_kit",
    "train",
    "kernel.py",
    "pyproject.toml",
    "requirements.txt",
    "README.md",
    "weights/starter",
)


@pytest.fixture(scope="module")
def run_python(tmp_path_factory):
    """Run Python with the wheel's copy of the kit, in a directory of its own."""
    work_directory = tmp_path_factory.mktemp("wheel")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, work_directory / "source" / name, symlinks=True)
        else:
            shutil.copy(ROOT / name, work_directory / "source")
    pip = sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--no-deps"
    subprocess.run(
        [*pip, "--target", work_directory / "site", work_directory / "source"], check=True
    )
    shutil.rmtree(work_directory / "source")

    def run_python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(work_directory / "site")}
        process = subprocess.run(
            [sys.executable, *arguments],
            cwd=work_directory,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    assert str(work_directory / "site") in run_python("-m", "panda_kit", "weights", "show")
    return run_python


@pytest.fixture(scope="module")
def slide(cohort):
    return cohort / "s05.tiff"


@pytest.fixture(scope="module")
def score(slide):
    return Grader().grade(slide).score


def test_wheel_includes_weights_templates_and_recipes(run_python, slide):
    assert "Graded 1 of 1" in run_python(
        "-m", "panda_kit", "grade", "--input", slide, "--report", "report"
    )
    assert "train-grader" in run_python("-m", "train", "yaaggs", "--plan")


UNGUARDED_SCRIPT = """
import multiprocessing, sys
from panda_kit import Grader
from panda_kit.cli import main

multiprocessing.set_start_method("spawn")
main(["grade", "--input", sys.argv[1]])
print(Grader().grade(sys.argv[1]).score)
"""
POOL_SCRIPT = """
import multiprocessing, sys
from panda_kit import Grader

def grade_slide(path):
    return Grader().grade(path)

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(grade_slide, sys.argv[1:]).score)
"""


@pytest.mark.parametrize(
    "script", [UNGUARDED_SCRIPT, POOL_SCRIPT], ids=["no main guard", "a spawned pool"]
)
def test_grader_works_in_script(run_python, slide, score, tmp_path, script):
    (tmp_path / "script.py").write_text(script)
    assert float(run_python(tmp_path / "script.py", slide).split()[-1]) == pytest.approx(score)


def test_grader_works_in_notebook(slide, score, tmp_path):
    cells = [
        "from panda_kit import Grader; from panda_kit.cli import main",
        f"main(['grade', '--input', {str(slide)!r}, '--output', {str(tmp_path / 'a.csv')!r}])",
        f"Grader().grade({str(slide)!r}).score",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=120).execute()
    status, printed_score = (cell.outputs[-1].data["text/plain"] for cell in notebook.cells[1:])
    assert (status, float(printed_score)) == ("0", pytest.approx(score))


TORCH_FREE_SCRIPT = """
import sys
from panda_kit.cli import main
try:
    main(sys.argv[1:])
finally:
    assert "torch" not in sys.modules
"""


def test_light_commands_import_no_torch(run_python, slide, tmp_path):
    table = tmp_path / "a.csv"
    table.write_text("image_id,isup_grade\na,1\nb,2\n")
    for command in "grade", "analyse", "weights", "kaggle", "demo", "doctor":
        assert "usage" in run_python("-c", TORCH_FREE_SCRIPT, command, "--help")
    assert "tissue" in run_python("-c", TORCH_FREE_SCRIPT, "inspect", slide)
    assert "kappa" in run_python("-c", TORCH_FREE_SCRIPT, "evaluate", table, "--truth", table)
