import json
import socket
import tomllib

import pytest
import timm
from safetensors.torch import save_file

from panda_kit.bundle import pnd_import
from panda_kit.errors import KitError
from panda_kit.models.presets import ENCODER_PRESETS
from testing.synthetic_cohort import MINIMAL_RECIPE
from tests.train.helpers import run_python
from train.__main__ import main
from train.engine.backbones import create_network
from train.recipe import RECIPE_DIRECTORY, list_shipped_recipes, load_recipe


def test_pnd_recipe_matches_winner_bundle():
    recipe = load_recipe("pnd")
    assert recipe.tilings == pnd_import.TILINGS
    training_only_fields = {"backbone": {"name", "options"}, "head": {"dropout"}}
    for name, family in {"b0": pnd_import.B0, "b1": pnd_import.B1}.items():
        model = recipe.models[name]
        expected_network = family.network.model_dump(exclude=training_only_fields)
        assert model.network.model_dump(exclude=training_only_fields) == expected_network
        assert model.network.backbone.name.split(".")[0] == family.network.backbone.name
        assert model.tiling == family.tiling
        assert model.views == pnd_import.VIEW_WEIGHTS
    weights = [*recipe.models["b0"].weight, *[recipe.models["b1"].weight] * 3]
    assert weights == [checkpoint.weight for checkpoint in pnd_import.CHECKPOINTS]


@pytest.fixture
def get_plan(capsys, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("--plan used the network"))

    def run_plan(*arguments):
        assert main([*arguments, "--plan"]) == 0
        return capsys.readouterr().out

    return run_plan


@pytest.mark.parametrize("name", [name for name in list_shipped_recipes() if name != "finetune"])
def test_shipped_recipe_has_plan(get_plan, name):
    plan = get_plan(name)
    assert all(word in plan for word in ("check", "export", "parameters"))


def test_plan_counts_parameters_with_and_without_pooling(get_plan):
    plan = get_plan("pnd")
    assert "6,937,035 (6,937,034 without pooling)" in plan
    assert "4,013,953\n" in plan


def test_plan_downloads_nothing_for_hub_backbone(get_plan):
    plan = get_plan("panda", "--set", "models.b0.network.backbone.name=hf-hub:someone/encoder")
    assert "hf-hub:someone/encoder" in plan


def test_describe_prints_sources_and_local_paths_without_torch():
    options = ["--describe", "--set=data.labels=/private/a.csv", "--set=data.slides=images"]
    process = run_python("-X", "importtime", "-m", "train", "clam", *options)
    description = json.loads(process.stdout)
    paths = [RECIPE_DIRECTORY / "clam.toml", RECIPE_DIRECTORY / "yaaggs.toml"]
    assert description["source_tables"] == [tomllib.loads(path.read_text()) for path in paths]
    assert description["kind"] == "slides"
    assert description["local_path_keys"] == ["data.labels"]
    assert " torch\n" not in process.stderr


def test_overrides_accept_toml_values_bare_strings_and_wildcards():
    overrides = ["name=my run", "models.*.fit.epochs=7", "models.b0.folds=[1, 2]"]
    recipe = load_recipe("panda", overrides)
    assert recipe.name == "my run"
    assert recipe.models["b0"].folds == (1, 2)
    assert {model.fit.epochs for model in recipe.models.values()} == {7}


def test_recipe_inherits_from_base_and_like(tmp_path):
    path = tmp_path / "custom.toml"
    path.write_text(
        'base = "panda"\n[models.extra]\nlike = "b0"\nfit.epochs = 3\n'
        'network.bag_pooling.kind = "maximum"\n',
        encoding="utf-8-sig",
    )
    models = load_recipe(path).models
    assert models["extra"].clean == models["b0"].clean
    assert [models[name].fit.epochs for name in ("extra", "b0")] == [3, 16]
    poolings = [models[name].network.bag_pooling.kind for name in ("extra", "b0")]
    assert poolings == ["maximum", "attention"]


def test_input_normalisation_defaults_to_pretrained_config():
    assert load_recipe("panda").models["b0"].network.input.mean == (0.485, 0.456, 0.406)
    assert load_recipe("pnd").models["b0"].network.input.mean == (0, 0, 0)


@pytest.mark.parametrize("name", list_shipped_recipes())
def test_shipped_backbones_name_their_pretrained_tag(name):
    """Without a tag, timm chooses the weights, and its choice can change between versions."""
    for learner in load_recipe(name, download=False).learners.values():
        _, tag = timm.models.split_model_name_tag(learner.network.backbone.name)
        assert tag or learner.encoder


def test_hub_transformer_keeps_configured_input_size(tmp_path):
    options = {"img_size": 32, "depth": 1}
    source = timm.create_model("vit_tiny_patch16_224", num_classes=0, **options)
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    config = {
        "architecture": "vit_tiny_patch16_224",
        "num_classes": 0,
        "model_args": {"depth": 1},
        "pretrained_cfg": {"input_size": [3, 32, 32], "fixed_input_size": True},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    override = f"models.b0.network.backbone={{ name = 'local-dir:{tmp_path}' }}"
    model = load_recipe("panda", [override]).models["b0"]
    assert model.network.backbone.options == options
    network = create_network(model.network, model.pretrained, seed=0)
    assert network.encoder.backbone.pos_embed.equal(source.pos_embed)


@pytest.mark.parametrize("name", ENCODER_PRESETS)
def test_encoder_key_expands_preset(name):
    model = load_recipe("foundation", [f"models.mil.encoder={name}"]).models["mil"]
    preset = ENCODER_PRESETS[name]
    assert model.network.backbone == preset.backbone
    assert model.network.input == preset.input
    assert model.network.pooling == preset.pooling
    assert model.pretrained == preset.pretrained


def test_gated_encoder_error_says_how_to_get_access(monkeypatch):
    def reject_download(*arguments, **options):
        raise OSError("401 Client Error")

    monkeypatch.setattr("timm.models._factory.load_model_config_from_hf", reject_download)
    overrides = ["models.mil.encoder=uni", "models.mil.network.backbone.options.depth=1"]
    model = load_recipe("foundation", overrides).models["mil"]
    with pytest.raises(KitError, match=r"gated: request access at .*MahmoodLab/uni.*HF_TOKEN"):
        create_network(model.network, model.pretrained, seed=0)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("models.bag.fit.epoch=3", "models.bag.fit.epoch: unknown key"),
        ("folds.count", "key=value"),
        ("kind=tiles", "kind must be one of slides, patches"),
        ("models.bag.tiling=none", "no tiling named none"),
        ("models.bag.folds=[2]", r"models.bag.folds must be from 0 to 1, got \[2\]"),
        ("models.bag.weight=0", "at least one model or stack must have a weight above 0"),
        ("models.scout.folds=[0]", "models.bag needs scout to be trained on every fold"),
        ("models.scout.tiling=all", "square number of tiles"),
        ("models.bag.fit.keep_best=4", r"keep_best \(4\) must not exceed epochs \(3\)"),
        ("models.bag.encoder=dino", "encoder must be one of uni, .* got 'dino'"),
        ("models.bag.encoder=uni", "backbone.name must not be set together with encoder"),
        ("models.bag.network.backbone.name=resnet19", "no backbone named resnet19"),
        ('models.bag.augment.tile=[{name="Flop"}]', "no transform named Flop"),
        ('models.bag.augment.tile=[{name="D4", q=1}]', "D4 has no argument named q"),
        ("models.bag.fit.learning_rate=nan", "learning_rate"),
        ("setting.test=12.5", "setting.test: Input should be less than or equal to 0.5, or"),
    ],
)
def test_invalid_recipe_error_names_key(override, message):
    with pytest.raises(KitError, match=message):
        load_recipe(MINIMAL_RECIPE, [override])
