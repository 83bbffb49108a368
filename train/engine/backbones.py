"""Resolves a recipe's backbones, and creates networks with their initial weights."""

from typing import Any

import timm
import torch
from huggingface_hub.errors import GatedRepoError
from timm.models import load_model_config_from_hf, parse_model_name
from timm.models._hub import load_model_config_from_path

from panda_kit.errors import KitError, summarise_error
from panda_kit.models.encoder import resolve_backbone_options
from panda_kit.models.network import Network
from panda_kit.models.presets import ENCODER_PRESETS
from panda_kit.models.spec import NetworkSpec
from train.recipe_tables import merge_tables

# timm does not adapt pretrained weights to these options, so the weights are loaded without them.
STRUCTURAL_OPTIONS = ("layers", "channels", "norm_layer", "depth", "depths", "output_stride")
UNRESOLVED_ARCHITECTURE = "unresolved"  # of a hub's backbone whose config was not downloaded


def resolve_backbone(learner_table: Any, download: bool) -> None:
    """Complete a learner's TOML table in place, so that its bundle loads without a hub.

    An `encoder` preset is expanded. A hub name is replaced by its architecture, and moves to
    `pretrained`. Unless the table sets the input normalisation, it gets that of the weights.

    Args:
        learner_table: The table, not yet validated.
        download: Whether a hub's config may be downloaded.
    """
    try:
        if "encoder" in learner_table:
            _apply_encoder_preset(learner_table)
        network_table = learner_table["network"]
        backbone_table = dict(network_table["backbone"])
        input_table = dict(network_table.get("input", {}))
        source, name = parse_model_name(backbone_table["name"])
    except (KeyError, TypeError, ValueError, AssertionError, AttributeError):
        return  # Validation reports the malformed key.
    pretrained = learner_table.get("pretrained", True)
    if source:
        config, architecture, hub_options = _load_hub_config(source, name, download)
        if pretrained is True:
            learner_table["pretrained"] = backbone_table["name"]
        hub_options.pop("num_classes", None)
        hub_options = _get_input_size_option(config, architecture) | hub_options
        backbone_table["name"] = architecture
        backbone_table["options"] = hub_options | backbone_table.get("options", {})
    elif timm.is_model(name):
        config = _load_timm_config(name) if pretrained else {}
    else:
        raise KitError(f"timm {timm.__version__} has no backbone named {name}")
    if not input_table.keys() & {"mean", "std", "invert"}:
        input_table |= {key: list(config[key]) for key in ("mean", "std") if key in config}
    learner_table["network"] = network_table | {"backbone": backbone_table, "input": input_table}


def create_network(
    spec: NetworkSpec, pretrained: bool | str, seed: int, feature_count: int = 0
) -> Network:
    """Return a network with its initial weights.

    Args:
        spec: The architecture.
        pretrained: True for the backbone's timm weights, a timm or hub name, or False.
        seed: Seeds the random initialisation.
        feature_count: The input width of a network that has no backbone.
    """
    torch.manual_seed(seed)
    try:
        network = Network(spec, feature_count=feature_count)
    except Exception as error:  # An invalid option can raise any exception in timm.
        raise KitError(f"timm cannot build {spec.backbone}: {summarise_error(error)}") from error
    if pretrained and spec.backbone and network.encoder:
        name = spec.backbone.name if pretrained is True else pretrained
        _load_pretrained_weights(network.encoder.backbone, name, spec.backbone.options)
    return network


def _apply_encoder_preset(learner_table: dict[str, Any]) -> None:
    """Supply the backbone, input and pooling of `encoder`. The table's own keys take precedence."""
    name = str(learner_table["encoder"])
    if name not in ENCODER_PRESETS:
        raise KitError(f"encoder must be one of {', '.join(ENCODER_PRESETS)}, got {name!r}")
    preset = ENCODER_PRESETS[name]
    preset_table = {
        "backbone": preset.backbone.model_dump(mode="json"),
        "input": preset.input.model_dump(mode="json"),
        "pooling": preset.pooling.model_dump(mode="json"),
    }
    network_table = learner_table.get("network", {})
    architecture = network_table.get("backbone", {}).get("name", preset.backbone.name)
    if architecture != preset.backbone.name:
        raise KitError(
            f"network.backbone.name must not be set together with encoder ({name}), "
            f"got {architecture!r}"
        )
    learner_table["network"] = merge_tables(preset_table, network_table)
    if learner_table.get("pretrained", True) is True:
        learner_table["pretrained"] = preset.pretrained


def _get_input_size_option(config: dict[str, Any], architecture: str) -> dict[str, int]:
    """Return `img_size` if a hub's config sets another fixed size than the architecture's own."""
    if not (config.get("fixed_input_size") and timm.is_model(architecture)):
        return {}
    input_size = config["input_size"][-1]
    is_default = input_size == _load_timm_config(architecture)["input_size"][-1]
    return {} if is_default else {"img_size": input_size}


def _explain_download_error(name: str, error: Exception) -> str:
    gated_names = [preset.pretrained for preset in ENCODER_PRESETS.values() if preset.is_gated]
    reason = summarise_error(error)
    if name in gated_names or isinstance(error, GatedRepoError):
        repository = name.removeprefix("hf-hub:")
        return (
            f"the model is gated: request access at https://huggingface.co/{repository}, and set "
            f"HF_TOKEN to a token of that account ({reason})"
        )
    return reason


def _load_timm_config(name: str) -> dict[str, Any]:
    try:
        return vars(timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg())
    except RuntimeError as error:
        raise KitError(f"backbone {name}: {error}") from None


def _load_hub_config(source: str, name: str, download: bool) -> tuple[dict, str, dict]:
    """Return a hub model's pretrained config, architecture and construction options."""
    if source == "hf-hub" and not download:
        return {}, UNRESOLVED_ARCHITECTURE, {}
    load_config = load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path
    try:
        return load_config(name)
    except Exception as error:  # The hub's client raises many types.
        reason = _explain_download_error(f"{source}:{name}", error)
        raise KitError(f"{source}:{name}: cannot read its timm config: {reason}") from error


def _load_pretrained_weights(backbone: torch.nn.Module, name: str, options: dict[str, Any]) -> None:
    options = {key: value for key, value in options.items() if key not in STRUCTURAL_OPTIONS}
    options = resolve_backbone_options(options)
    try:
        source_model = timm.create_model(name, pretrained=True, num_classes=0, **options)
        missing_keys, _ = backbone.load_state_dict(source_model.state_dict(), strict=False)
    except Exception as error:  # The hub's client raises many types.
        reason = _explain_download_error(name, error)
        raise KitError(f"{name}: cannot load the pretrained weights: {reason}") from error
    if missing_keys:
        raise KitError(f"{name}: the pretrained weights have no tensor {missing_keys[0]}")
