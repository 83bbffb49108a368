"""The documented commands run as they are written, on small synthetic inputs."""

import argparse
import re
import shlex
import shutil
from pathlib import Path

import pytest

from panda_kit.cli import main as run_panda_kit
from testing.minimal_recipes import get_minimal_overrides
from testing.synthetic_cohort import write_panda_directory
from train.__main__ import main as run_training
from train.recipe import load_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# Each command's prefix, with the function that it runs and the arguments that it implies.
PROGRAMS = {
    "panda-kit ": (run_panda_kit, []),
    "python kernel.py ": (run_panda_kit, ["grade"]),
    "panda-train ": (run_training, []),
    "python -m train ": (run_training, []),
}
# These need Kaggle, GitHub, a cluster, special inputs or hours. Other tests run them on mocks.
PARSED_ONLY = re.compile(
    r"kaggle|weights (fetch|import|blend|calibrate|verify)|--panel|--scheduler|train starter"
)


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory, minimal_bundle):
    directory = tmp_path_factory.mktemp("docs")
    write_panda_directory(directory / "panda", 18)
    last_slides = shutil.ignore_patterns("s01*")
    shutil.copytree(directory / "panda/train_images", directory / "slides", ignore=last_slides)
    for name in "truth.csv", "a.csv", "b.csv":
        shutil.copy(directory / "panda/train.csv", directory / name)
    shutil.copy(directory / "slides/s004.tiff", directory / "slide.tiff")
    shutil.copytree(minimal_bundle, directory / "user-data/panda-kit/weights/pnd")
    return directory


def assert_arguments_parse(program, arguments):
    parse_args = argparse.ArgumentParser.parse_args

    def exit_after_parsing(parser, argv):
        parse_args(parser, argv)
        raise SystemExit(0)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(argparse.ArgumentParser, "parse_args", exit_after_parsing)
        program(arguments)
    assert exit_info.value.code == 0, arguments


def run_documented_command(line):
    for prefix, (program, implied_arguments) in PROGRAMS.items():
        if not line.startswith(prefix):
            continue
        arguments = [*implied_arguments, *shlex.split(line.removeprefix(prefix), comments=True)]
        if PARSED_ONLY.search(line):
            assert_arguments_parse(program, arguments)
            continue
        if program is run_training:
            arguments += get_minimal_overrides(arguments[0], 1)[1:]
        assert program(arguments) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run(page, input_directory, monkeypatch):
    monkeypatch.chdir(input_directory)
    monkeypatch.setenv("XDG_DATA_HOME", str(input_directory / "user-data"))
    monkeypatch.setattr("train.engine.fit_stage.plot_curves", lambda run: None)
    for line in "".join(find_code_blocks(page, "sh")).replace("\\\n", "").splitlines():
        run_documented_command(line)
    namespace = {}
    for code in find_code_blocks(page, "python"):
        compiled = compile(code, page, "exec")
        if "panda_kit" in code or namespace:  # other examples are for other programs
            exec(compiled, namespace)
    for recipe in find_code_blocks(page, "toml"):
        Path("recipe.toml").write_text(recipe)
        load_recipe("recipe.toml", download=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            slugs = [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
            assert anchor in slugs, f"{path}#{anchor}"
