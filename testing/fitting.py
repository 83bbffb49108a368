"""Making an untrained network's scores depend on its input, in one forward pass."""

import torch
from torch import nn

LOGITS_PER_GRADE = 2.0


@torch.no_grad()
def fit_linear_head(model, linear, images, grades, ridge=0.03):
    """Set the batch norms' statistics from `images`, and ridge-regress `linear` on `grades`."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train()
            module.momentum = 1.0
    head_inputs = []
    hook = linear.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0]))
    model(images)
    hook.remove()
    model.eval()

    mean_features = head_inputs[0].mean(0)
    centred_features = head_inputs[0] - mean_features
    grades = torch.tensor(grades).float()
    gram = centred_features @ centred_features.T
    gram += ridge * gram.diagonal().mean() * torch.eye(len(gram))
    direction = centred_features.T @ torch.linalg.solve(gram, grades - grades.mean())
    intercept = grades.mean() - mean_features @ direction
    linear.weight[:5] = LOGITS_PER_GRADE * direction
    linear.bias[:5] = LOGITS_PER_GRADE * (intercept - torch.arange(0.5, 5))
