"""Reduce the logits of each ensemble member's passes to that member's prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import numpy as np

from panda_kit.bundle import Manifest, Step
from panda_kit.inference.pass_plan import Pass
from panda_kit.models.spec import BinnedHeadSpec, DetectorHeadSpec

# For each pass, the logits of the step's head, followed by its detector's if it has one.
PassLogits = Mapping[Pass, Sequence[float]]


@dataclass(frozen=True)
class MemberPrediction:
    """One ensemble member's prediction for one slide.

    Attributes:
        step: The member's name.
        weight: Its weight in the ensemble.
        score: The continuous grade, from 0 to 5.
        cancer_probability: None if the head does not predict one.
        bins: The probabilities of a grade of at least 1 to 5; None if the head has no bins.
        pass_scores: The score of each pass by itself.
    """

    step: str
    weight: float
    score: float
    cancer_probability: float | None
    bins: list[float] | None
    pass_scores: list[float]


def compute_member_predictions(manifest: Manifest, logits: PassLogits) -> list[MemberPrediction]:
    """Return the prediction of each member that has at least one pass in `logits`."""
    sorted_passes = sorted(logits)  # so that rounding does not depend on the order of running
    predictions = []
    for step in manifest.members:
        step_logits = {key: logits[key] for key in sorted_passes if key.step == step.name}
        if step_logits:
            predictions.append(_compute_prediction(step, manifest.find_detector(step), step_logits))
    return predictions


def compute_weighted_mean(
    member_predictions: Sequence[MemberPrediction],
    field: Literal["score", "cancer_probability", "bins"],
) -> Any:
    """Return the weighted mean of `field` over the members that have it, or None if none has."""
    members = [member for member in member_predictions if getattr(member, field) is not None]
    if not members:
        return None
    values = [getattr(member, field) for member in members]
    weights = [member.weight for member in members]
    return np.average(values, axis=0, weights=weights).tolist()


def _compute_prediction(step: Step, detector: Step | None, logits: PassLogits) -> MemberPrediction:
    """Average logits over views, and then scores and probabilities over grids."""
    head = step.network.head
    grid_logits = _average_views(step, logits)
    probability_head = detector.network.head if detector else head
    probability_logits = grid_logits
    if isinstance(probability_head, DetectorHeadSpec):
        probability_logits = grid_logits[:, -probability_head.output_count :]
    probability = float(probability_head.compute_cancer_probability(probability_logits).mean())
    bins = None
    if isinstance(head, BinnedHeadSpec):
        bins = head.compute_bins(grid_logits).mean(0).tolist()
    return MemberPrediction(
        step=step.name,
        weight=step.weight,
        score=float(head.compute_score(grid_logits).mean()),
        cancer_probability=None if np.isnan(probability) else probability,
        bins=bins,
        pass_scores=head.compute_score(np.array(list(logits.values()))).tolist(),
    )


def _average_views(step: Step, logits: PassLogits) -> np.ndarray:
    """Return the (grids, outputs) weighted mean of `logits`, whose keys are sorted."""
    grid_logits = []
    for _, group in groupby(logits, key=lambda step_pass: step_pass.grid):
        grid_passes = list(group)
        values = [logits[step_pass] for step_pass in grid_passes]
        weights = [step.views[step_pass.view] for step_pass in grid_passes]
        grid_logits.append(np.average(values, axis=0, weights=weights))
    return np.array(grid_logits)
