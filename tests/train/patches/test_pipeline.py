import csv
import shutil

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from panda_kit import Grader
from panda_kit.errors import KitError
from panda_kit.tables import write_table
from tests.train.patches.synthetic_patches import TABLE_HEADER, write_patches, write_region
from train.__main__ import main
from train.engine.schedules import rank_epochs
from train.recipe import load_recipe

MARKDOWN_SOURCE = "<b>|[c](d)"
MINIMAL_RECIPE = """
base = "starter"
without = ["data", "tiles.network", "tiles.augment"]
weights_dtype = "float16"
data = { folds = 2, left_out = ["b"], regions = "regions.csv" }
tiling.tile_size = 32

[tiles]
network = { backbone.name = "test_resnet", input.standardise = true, head.kind = "patterns" }
pretrained = false
recolour = 0
fit = { epochs = 8, batch_size = 8, learning_rate = 1e-2, precision = "fp32" }
final_epochs = 5

[members.second]
like = "tiles"
fit.epochs = 4
"""


def run_training(directory, *options):
    paths = [f"--data={directory / 'data'}", f"--output={directory / 'run'}"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("train.patches.pipeline.SYNTHETIC_BIOPSY_COUNT", 50)
        return main([str(directory / "recipe.toml"), *paths, *options])


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("patches")
    data_directory = write_patches(directory / "data")
    write_region(data_directory / "region.png", "pattern4", 80)
    region_row = ["region.png", "pattern4", 1.94, MARKDOWN_SOURCE, None]
    write_table(data_directory / "regions.csv", TABLE_HEADER, [region_row])
    (directory / "recipe.toml").write_text(MINIMAL_RECIPE)
    assert run_training(directory) == 0
    return directory


def read_model_card(directory):
    return (directory / "run/bundle/README.md").read_text(encoding="utf-8")


def test_trained_bundle_grades_similar_tissue(trained_directory, tmp_path):
    grader = Grader(trained_directory / "run/bundle", runtime="torch", quality_control=False)
    benign_grade, pattern4_grade = (
        grader.grade(write_region(tmp_path / f"{label}.png", label, 320), mpp=1.94).isup_grade
        for label in ("benign", "pattern4")
    )
    assert benign_grade == 0
    assert pattern4_grade >= 3


def test_bundle_stores_each_member_in_requested_dtype(trained_directory):
    bundle_directory = trained_directory / "run/bundle"
    step_names = {path.stem for path in bundle_directory.glob("*.safetensors")}
    assert step_names == {"tiles", "slide", "second-tiles", "second-slide"}
    tensors = load_file(bundle_directory / "second-tiles.safetensors")
    assert tensors["readout.head.linear.weight"].dtype == torch.float16


def test_out_of_fold_table_has_each_held_out_patch_once(trained_directory):
    lines = (trained_directory / "run/out-of-fold.csv").read_text().splitlines()
    rows = list(csv.DictReader(lines))
    assert len({row["file"] for row in rows}) == len(rows) == 64
    assert len({(row["slide"], row["fold"]) for row in rows}) == 9


def test_model_card_labels_selection_scores(trained_directory):
    model_card = read_model_card(trained_directory)
    assert "## Selection scores" in model_card
    assert "| b, left out | 8 |" in model_card


def test_model_card_escapes_source_names(trained_directory):
    model_card = read_model_card(trained_directory)
    assert MARKDOWN_SOURCE not in model_card
    assert model_card.count(r"| \<b\>\|\[c\](d) |") == 2  # the data and the colour transfer


def test_watch_qwk_ranks_epochs_by_pattern_qwk(trained_directory):
    table = pd.read_csv(trained_directory / "run/metrics.csv").query("network == 'fold0'")
    table["held_out_loss"] = table.pattern_qwk  # the loss alone would select the worst epoch
    fit = load_recipe(trained_directory / "recipe.toml").tiles.fit
    best_epoch = rank_epochs(fit, table.to_dict("records"))[0]
    assert table.pattern_qwk.iloc[best_epoch] == table.pattern_qwk.max() > table.pattern_qwk.min()


def test_moved_run_repeats_no_stage(trained_directory, tmp_path, capsys):
    assert run_training(shutil.copytree(trained_directory, tmp_path / "moved")) == 0
    assert capsys.readouterr().err.count("already done") == 12


def test_finished_bundle_is_not_replaced_after_labels_change(trained_directory, tmp_path, capsys):
    directory = shutil.copytree(trained_directory, tmp_path / "relabelled")
    labels_path = directory / "data/labels.csv"
    labels_path.write_text(labels_path.read_text().replace("pattern4", "pattern5"))
    assert run_training(directory) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert read_model_card(directory) == read_model_card(trained_directory)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["tiles.fit.keep_best=3", "tiles.final_epochs=2"],
            r"fit.keep_best \(3\) must not exceed final_epochs \(2\)",
        ),
        (["tiles.augment.mixup=0.5"], "augment.mixup must be 0 for patches, got 0.5"),
        (["tiles.network.input.layout=rows"], 'input.layout must be "bag" .* got "rows"'),
        (["rule.head.kind=ordinal"], 'rule.head.kind must be "isup_rule" .* got "ordinal"'),
        (["data={region_addresses='a.csv'}"], "regions must name a table"),
    ],
)
def test_patch_recipe_rejects_invalid_values(overrides, message):
    with pytest.raises(KitError, match=message):
        load_recipe("starter", overrides)
