"""Every slide recipe: its parameter counts, and a scaled-down run from slides to grades."""

import pandas as pd
import pytest

from panda_kit import Grader
from panda_kit.bundle import open_bundle
from panda_kit.cli import main as run_panda_kit
from panda_kit.inference.options import GradingOptions
from panda_kit.inference.predictor import Predictor
from panda_kit.tiling import tile_slide
from testing.minimal_recipes import SLIDE_RECIPES, get_minimal_overrides
from testing.synthetic_cohort import write_panda_directory
from train.__main__ import main
from train.engine import fit_stage, metrics_log
from train.kinds import create_pipeline
from train.plan import count_parameters, describe_plan
from train.recipe import load_recipe

PAPER_PARAMETER_COUNTS = {
    "ctrasd123": {"plain": 4_015_235, "sizes": 4_015_235},
    "grechka": {"thrice": 7_345_409},
    "iafoss": {"final": 25_082_183},
    "kiminya": {"small": 25_081_157, "large": 25_081_157},
    "kovalove": {"of25": 4_013_953},
    "ns-pathology": {
        "b5": 28_342_833,
        "b3": 10_697_770,
        "seresnext-64": 86_186_033,
        "seresnext-32": 46_908_465,
        "resnest": 46_228_065,
    },
    "pnd": {"b1": 6_937_034},
    "rahma": {"one": 25_081_157, "four": 25_081_670},
    "vanda": {"resnext": 25_081_670},
}
PAPER_PARAMETER_MILLIONS = {
    "aksell": {"dark-attention": 28.2, "chosen-plain": 25.5},
    "barelybears": {"denoised": 27.6, "deep": 49.0},
    "save-the-prostate": {
        "first-look": 28.6,
        "second-look": 4.6,
        "resnet-81": 21.8,
        "resnext": 25.1,
    },
}


@pytest.mark.parametrize("name", PAPER_PARAMETER_COUNTS)
def test_plan_shows_parameter_counts_of_paper(name):
    sections = describe_plan(load_recipe(name, download=False)).split("\n\nnetwork ")
    sections_by_model = {section.split()[0]: section for section in sections}
    for model_name, count in PAPER_PARAMETER_COUNTS[name].items():
        assert f"{count:,}" in sections_by_model[model_name]


@pytest.mark.parametrize("name", PAPER_PARAMETER_MILLIONS)
def test_parameter_counts_match_rounded_counts_of_paper(name):
    models = load_recipe(name, download=False).models
    for model_name, millions in PAPER_PARAMETER_MILLIONS[name].items():
        assert round(sum(count_parameters(models[model_name])) / 1e6, 1) == millions


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_panda_directory(tmp_path_factory.mktemp("panda"), 12)


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture
def train_recipe(data_directory, runs_directory, monkeypatch):
    """Return a function that trains a scaled-down recipe once, and returns its run directory."""
    monkeypatch.setattr(fit_stage, "plot_curves", lambda run: None)
    monkeypatch.setattr(metrics_log, "write_tensorboard_events", lambda *arguments: None)

    def train_once(name):
        run_directory = runs_directory / name
        if not (run_directory / "bundle").exists():
            options = [f"--data={data_directory}", f"--output={run_directory}"]
            options.append(f"--cache={runs_directory / 'cache'}")
            assert main([*get_minimal_overrides(name, 2), *options]) == 0
        return run_directory

    return train_once


def predict_slide(run_directory, data_directory, image_id):
    grader = Grader(run_directory / "bundle", runtime="torch")
    return grader.grade(data_directory / f"train_images/{image_id}.tiff")


def grade_with_report(run_directories, data_directory, output_directory, *options):
    arguments = [
        f"--input={data_directory}/train_images/s004.tiff",
        f"--output={output_directory}/grades.csv",
        f"--report={output_directory}",
        "--runtime=torch",
    ]
    bundles = [str(directory / "bundle") for directory in run_directories]
    return run_panda_kit(["grade", *arguments, *options, "--weights", *bundles])


@pytest.mark.parametrize("name", SLIDE_RECIPES)
def test_recipe_trains_bundle_that_grades(train_recipe, data_directory, name):
    run_directory = train_recipe(name)
    grader = Grader(run_directory / "bundle", runtime="torch")
    grades = [grader.grade(data_directory / f"train_images/s00{index}.tiff") for index in (1, 5)]
    assert all(0 <= grade.score <= 5 and grade.isup_grade in range(6) for grade in grades)
    assert grades[0].score != grades[1].score
    assert pd.read_csv(run_directory / "out-of-fold.csv").score.notna().any()


@pytest.mark.parametrize("name", SLIDE_RECIPES)
def test_plan_lists_every_stage_that_runs_in_order(train_recipe, name):
    recipe_name, *options = get_minimal_overrides(name, 2)
    recipe = load_recipe(recipe_name, [option.removeprefix("--set=") for option in options])
    planned_names = [stage.name for stage in create_pipeline(recipe).list_stages()]
    records = sorted(
        train_recipe(name).glob("stages/*.json"), key=lambda path: path.stat().st_mtime
    )
    executed_names = []
    for path in records:
        stage_name = path.stem.split("-fold")[0]
        if stage_name.endswith("-encoder"):
            stage_name = f"features-{stage_name.removesuffix('-encoder')}"
        if stage_name not in ("metrics", "labels", *executed_names):
            executed_names.append(stage_name)
    assert [stage for stage in planned_names if stage in executed_names] == executed_names
    assert {stage for stage in planned_names if stage.startswith(("train-", "score-"))} <= {
        *executed_names
    }


@pytest.mark.parametrize("name", ["aksell", "chienyichi", "save-the-prostate"])
def test_chained_members_reproduce_out_of_fold_scores(train_recipe, data_directory, name):
    run_directory = train_recipe(name)
    row = pd.read_csv(run_directory / "out-of-fold.csv").query("fold == 0").iloc[0]
    grade = predict_slide(run_directory, data_directory, row.image_id)
    assert grade.score == pytest.approx(row.score, abs=1e-5)
    assert grade.isup_grade == row.isup_grade


def test_bundles_contain_members_of_recipe(train_recipe):
    def read_manifest(name):
        return open_bundle(train_recipe(name) / "bundle").manifest

    assert len(read_manifest("vanda").members) == 2 * 3
    assert len({step.sha256 for step in read_manifest("vanda").members}) == 2 * 3
    assert [step.name for step in read_manifest("ucla").members] == ["blend-fold0", "blend-fold1"]
    assert "b0-48" in [step.name for step in read_manifest("campos").members]
    suffixes = {path.suffix for path in (train_recipe("ucla") / "bundle").iterdir()}
    assert suffixes == {".safetensors", ".json", ".md"}


def test_several_methods_grade_and_report_together(train_recipe, data_directory, tmp_path, capsys):
    names = ["ucla", "ns-pathology", "grechka", "ctrasd123", "save-the-prostate"]
    run_directories = [train_recipe(name) for name in names]
    assert grade_with_report(run_directories, data_directory, tmp_path, "--combine=vote") == 0
    assert "vote of ucla + ns-pathology" in capsys.readouterr().out
    assert len(list(tmp_path.glob("pages/[!.]*"))) == 2


@pytest.mark.parametrize("name", ["yaaggs", "yaaggs-multiclass"])
def test_detector_probability_is_maximum_over_patches(train_recipe, data_directory, name):
    run_directory = train_recipe(name)
    bundle = open_bundle(run_directory / "bundle")
    path = data_directory / "train_images/s003.tiff"
    tiled_slide = tile_slide(path, bundle.manifest.tilings, with_attribution=True)
    predictor = Predictor(bundle, GradingOptions(runtime="torch"))
    [patches] = predictor.predict(path, tiled_slide, with_attribution=True).regions
    head = bundle.manifest.get_step(patches.step).network.head
    probabilities = head.compute_cancer_probability(patches.logits)
    assert len(probabilities) == len(tiled_slide.tiles["patches"][0])
    assert probabilities.min() < probabilities.max()
    grade = predict_slide(run_directory, data_directory, "s003")
    assert grade.cancer_probability == pytest.approx(probabilities.max(), abs=1e-6)


def test_test_grades_match_bundle_and_can_be_compared(train_recipe, data_directory, capsys):
    run_directories = [train_recipe(name) for name in ("yaaggs", "yaaggs-imagenet", "clam")]
    for run_directory in run_directories:
        row = pd.read_csv(run_directory / "test-grades.csv").iloc[0]
        grade = predict_slide(run_directory, data_directory, row.image_id)
        expected = (row.isup_grade, row.score, row.cancer_probability)
        predicted = (grade.isup_grade, grade.score, grade.cancer_probability)
        assert predicted == pytest.approx(expected, abs=1e-5)
        assert row.image_id not in set(pd.read_csv(run_directory / "out-of-fold.csv").image_id)

    capsys.readouterr()
    paths = [str(run_directory / "test-grades.csv") for run_directory in run_directories]
    assert run_panda_kit(["evaluate", *paths, f"--truth={data_directory}/train.csv"]) == 0
    comparison = capsys.readouterr().out.split("side by side")[1].split("\n\n")[0]
    header, *rows = comparison.splitlines()
    assert " ".join(header.split()) == "shared slides accuracy plain kappa quadratic kappa"
    assert [row.split()[0] for row in rows] == paths


@pytest.mark.parametrize("name", ["yaaggs", "yaaggs-imagenet", "yaaggs-multiclass", "clam"])
def test_two_stage_bundles_write_report(train_recipe, data_directory, tmp_path, name):
    assert grade_with_report([train_recipe(name)], data_directory, tmp_path) == 0
    [page] = tmp_path.glob("pages/*.html")
    has_tile_grades = name != "yaaggs"  # Its detector predicts no grade.
    assert ('id="grade"' in page.read_text()) == has_tile_grades
