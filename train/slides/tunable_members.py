"""A bundle's ensemble members as networks that can be trained on slide grades."""

from dataclasses import dataclass

import torch
from torch import Tensor

from panda_kit.bundle import Bundle, Manifest, Step
from panda_kit.errors import KitError
from panda_kit.models.network import Network
from panda_kit.models.readout import Readout
from panda_kit.models.spec import IsupRuleSpec, LinearHeadSpec, OrdinalSpec
from panda_kit.specs import parse_spec
from train.specs import ModelSpec
from train.specs.finetune import FinetuneRecipe

DEFAULT_LOSS_KINDS = {"classes": "classes", "regression": "squared"}  # Other heads use `bins`.


@dataclass(frozen=True)
class TunableMember:
    """One member of the initial bundle.

    Attributes:
        backbone_step: The step whose weights are trained.
        rule_step: The parameter-free step that turns its tile logits into a grade, as in the
            starter. None if `backbone_step` grades the slide itself.
        model: Describes the input, target and loss to the datasets.
    """

    backbone_step: Step
    rule_step: Step | None
    model: ModelSpec


class TunableNetwork(Network):
    """A member's network with its initial weights. Its state dict is that of the backbone step."""

    def __init__(self, member: TunableMember, bundle: Bundle) -> None:
        step = member.backbone_step
        super().__init__(step.network)
        assert self.encoder
        bundle.load_weights(step, "encoder", self.encoder)
        bundle.load_weights(step, "readout", self.readout)
        self.requires_grad_(True)
        rule_step = member.rule_step
        self.rule = Readout(rule_step.network, rule_step.features) if rule_step else None
        head = member.model.network.head
        assert isinstance(head, LinearHeadSpec)
        self.output_count = head.output_count

    def forward_bags(self, items: Tensor, sizes: list[int]) -> Tensor:
        """Return each slide's logits, without the auxiliary outputs of the original training."""
        if self.rule is None:
            return super().forward_bags(items, sizes)[:, : self.output_count]
        tile_logits = super().forward_bags(items, [1] * len(items))
        with torch.autocast(items.device.type, enabled=False):
            return self.rule.forward_bags(tile_logits, sizes)


def list_tunable_members(bundle: Bundle, recipe: FinetuneRecipe) -> list[TunableMember]:
    """Return the members of `bundle`.

    Raises:
        KitError: A member has a structure that cannot be fine-tuned.
    """
    members = []
    for step in bundle.manifest.members:
        backbone_step = _find_backbone_step(bundle.manifest, step)
        if backbone_step is None:
            raise KitError(
                f"{bundle.directory}: cannot fine-tune the member {step.name}: it must read a "
                "tiling directly, or apply the ISUP rule to the tile logits of its own backbone"
            )
        rule_step = None if backbone_step is step else step
        members.append(
            TunableMember(backbone_step, rule_step, _create_model_spec(backbone_step, step, recipe))
        )
    return members


def _find_backbone_step(manifest: Manifest, member: Step) -> Step | None:
    head = member.network.head
    if not member.inputs:
        return member if isinstance(head, LinearHeadSpec) else None
    if not isinstance(head, IsupRuleSpec) or Readout(member.network, member.features).state_dict():
        return None
    if [step_input.output for step_input in member.inputs] != ["tile_logits"]:
        return None
    source = manifest.get_step(member.inputs[0].step)
    reader_count = sum(
        step_input.step == source.name for step in manifest.steps for step_input in step.inputs
    )
    is_exclusive = reader_count == 1 and not source.weight
    return source if is_exclusive and not source.inputs else None


def _create_model_spec(backbone_step: Step, member: Step, recipe: FinetuneRecipe) -> ModelSpec:
    # The ISUP rule outputs the same five logits as an ordinal head.
    head = OrdinalSpec() if isinstance(member.network.head, IsupRuleSpec) else member.network.head
    network = backbone_step.network
    fit_fields = recipe.fit.model_dump(exclude_unset=True)
    fit_fields.setdefault("loss", {"kind": DEFAULT_LOSS_KINDS.get(head.kind, "bins")})
    is_bag = network.input.layout == "bag"
    fields = {
        "network": {
            "input": network.input,
            "backbone": network.backbone,
            "head": {"kind": head.kind},
        },
        "tiling": backbone_step.tiling,
        "most_tiles": (backbone_step.sample or recipe.most_tiles) if is_bag else None,
        "augment": recipe.augment,
        "fit": fit_fields,
    }
    return parse_spec(ModelSpec, fields, f"{recipe.name}, for the member {member.name}")
