"""Loss functions. Each returns one loss per row of logits."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from panda_kit.isup import GRADES
from train.engine.batches import TargetBatch
from train.specs.fit import (
    BinLossSpec,
    ClassLossSpec,
    FitSpec,
    LossSpec,
    PatternLossSpec,
    ScoreLossSpec,
)

MIN_KAPPA_DENOMINATOR = 1e-6


def compute_total_loss(fit: FitSpec, logits: Tensor, targets: TargetBatch) -> Tensor:
    """Return the sum of the head's, the auxiliary tasks' and the tile-level loss of each row.

    Args:
        fit: The losses and their weights.
        logits: (rows, outputs): the head's logits, then each task's, then the clustered tiles'.
        targets: The targets of the head and the tasks.
    """
    slide_width = targets.values.shape[-1]
    slide_logits, tile_logits = logits.tensor_split([slide_width], dim=-1)
    widths = [slide_width - fit.task_output_count, *(task.output_count for task in fit.tasks)]
    head_logits, *task_logits = slide_logits.split(widths, dim=-1)
    head_values, *task_values = targets.values.split(widths, dim=-1)

    # The weights select each centre's loss. After mixup, two losses can have a nonzero weight.
    total = logits.new_zeros(len(logits))
    for loss, weights in zip(fit.losses, targets.loss_weights.T, strict=False):
        total = total + weights * compute_loss(loss, head_logits, head_values)
    for task, predicted, expected in zip(fit.tasks, task_logits, task_values, strict=True):
        task_loss = BinLossSpec() if task.form == "bins" else ClassLossSpec()
        total = total + task.weight * compute_loss(task_loss, predicted, expected)
    if not fit.clustering:
        return total
    class_targets = (1 - (targets.grades[:, None] - logits.new_tensor(GRADES)).abs()).clamp(min=0)
    return total.lerp(compute_clustering_loss(tile_logits, class_targets), fit.clustering)


def compute_loss(spec: LossSpec, logits: Tensor, targets: Tensor) -> Tensor:
    """Return one loss per row. `logits` and `targets` are (rows, outputs); NaN is ignored."""
    is_known = targets.isfinite()
    targets = targets.nan_to_num()
    match spec:
        case BinLossSpec():
            losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
            return (is_known * losses).mean(-1)
        case ClassLossSpec():
            return is_known.all(-1) * _compute_class_loss(spec, logits, targets)
        case ScoreLossSpec():
            return _compute_score_loss(spec, logits[:, 0], targets[:, 0])
        case PatternLossSpec():  # A target is the degree to which each class satisfies the label.
            log_probabilities = logits.log_softmax(-1)
            log_likelihood = (log_probabilities + targets.log()).logsumexp(-1)
            smoothing_term = spec.smoothing * log_probabilities.mean(-1)
            return -(1 - spec.smoothing) * log_likelihood - smoothing_term


def compute_clustering_loss(logits: Tensor, class_targets: Tensor) -> Tensor:
    """Return CLAM's smooth hinge loss on the tiles with the highest and lowest attention.

    The highest-attention tiles belong to the slide's class and to no other; the lowest-attention
    tiles do not belong to the slide's class (Lu et al. 2021).

    Args:
        logits: (slides, 2 * tiles * 6): class logits of the top tiles, then of the bottom tiles.
        class_targets: (slides, 6), one-hot.
    """
    top_logits, bottom_logits = logits.unflatten(-1, (2, -1, len(GRADES))).unbind(1)
    in_class_hinges = functional.softplus(1 - top_logits) + functional.softplus(1 + bottom_logits)
    in_class_loss = in_class_hinges.mean(1) / 2
    out_of_class_loss = functional.softplus(1 + top_logits).mean(1)
    return out_of_class_loss.lerp(in_class_loss, class_targets).mean(-1)


def compute_consistency_loss(fit: FitSpec, first_logits: Tensor, second_logits: Tensor) -> Tensor:
    """Return the KL divergence, or for regression the squared difference, between two views.

    Only `second_logits` receives a gradient.
    """
    head_width = first_logits.shape[-1] - fit.task_output_count
    first = first_logits[:, :head_width].detach()
    second = second_logits[:, :head_width]
    if isinstance(fit.loss, ScoreLossSpec):
        return (first - second)[:, 0] ** 2
    if isinstance(fit.loss, BinLossSpec):  # Each bin is a two-class distribution.
        first = functional.pad(first[..., None], (0, 1))
        second = functional.pad(second[..., None], (0, 1))
    first = first.log_softmax(-1)
    second = second.log_softmax(-1)
    return (first.exp() * (first - second)).flatten(1).sum(-1)


def zero_largest_losses(losses: Tensor, count: int) -> Tensor:
    """Zero the `count` largest losses, keeping at least one. A non-finite loss stays non-finite."""
    largest_indices = losses.detach().topk(min(count, len(losses) - 1)).indices
    return losses * torch.ones_like(losses).index_fill(0, largest_indices, 0)


def _compute_class_loss(spec: ClassLossSpec, logits: Tensor, targets: Tensor) -> Tensor:
    grades = logits.new_tensor(GRADES)
    probabilities = logits.softmax(-1)
    expected_grade = probabilities @ grades
    class_weights = logits.new_tensor(spec.weights)
    cross_entropy = functional.cross_entropy(logits, targets, class_weights, reduction="none")
    mean_loss = spec.mean * (expected_grade - targets @ grades) ** 2 / 2
    variance_loss = spec.variance * (probabilities @ grades**2 - expected_grade**2)
    return cross_entropy + mean_loss + variance_loss


def _compute_score_loss(spec: ScoreLossSpec, scores: Tensor, grades: Tensor) -> Tensor:
    errors = scores - grades
    match spec.kind:
        case "squared":
            return errors**2
        case "huber":
            return functional.huber_loss(scores, grades, reduction="none")
        case "log_cosh":
            return torch.logaddexp(errors, -errors) - math.log(2)
        case "kappa":
            # Vaughn and Justice 2015. Centred on the labels' mean, the denominator is the squared
            # error expected by chance, so the batch's mean loss is exactly 1 - QWK.
            mean_grade = grades.mean()
            baseline_error = ((scores - mean_grade) ** 2 + (grades - mean_grade) ** 2).mean()
            return errors**2 / baseline_error.clamp(min=MIN_KAPPA_DENOMINATOR)
