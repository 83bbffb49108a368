"""The optimisers that a recipe can name."""

from typing import Any

import torch
from timm.optim import Lookahead
from torch import nn

from train.specs import FitSpec

MAX_WEIGHT_NORM = 10


class Ralamb(torch.optim.RAdam):
    """RAdam with LARS-style scaling of each tensor's step.

    The scale is the tensor's norm before the step, capped at `MAX_WEIGHT_NORM`, divided by its
    norm after the step.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        parameters = [
            parameter
            for group in self.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        previous_values = [parameter.clone() for parameter in parameters]
        super().step()
        for parameter, previous_value in zip(parameters, previous_values, strict=True):
            previous_norm = previous_value.norm().clamp(max=MAX_WEIGHT_NORM)
            new_norm = parameter.norm()
            trust_ratio = torch.where(previous_norm * new_norm > 0, previous_norm / new_norm, 1)
            parameter.lerp_(previous_value, 1 - trust_ratio)


def create_optimiser(spec: FitSpec, network: nn.Module) -> torch.optim.Optimizer:
    """Return the optimiser of `spec`. Biases and normalisation layers get no weight decay."""
    matrices = [parameter for parameter in network.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in network.parameters() if parameter.ndim <= 1]
    groups: list[dict[str, Any]] = [  # Checkpoints depend on this order.
        {"params": matrices, "weight_decay": spec.weight_decay},
        {"params": vectors, "weight_decay": 0.0},
    ]
    options: dict[str, Any] = {"lr": spec.learning_rate, "foreach": True}
    match spec.optimiser:
        case "adam":
            return torch.optim.AdamW(groups, **options)
        case "radam":
            return torch.optim.RAdam(groups, decoupled_weight_decay=True, **options)
        case "rmsprop":
            return torch.optim.RMSprop(groups, alpha=0.9, **options)
        case "sgd":
            return torch.optim.SGD(groups, momentum=0.9, **options)
        case "over9000":
            return Lookahead(Ralamb(groups, decoupled_weight_decay=True, **options))
