"""Fits a stack: boosted trees on slide features, or a linear blend of scores."""

from collections.abc import Sequence

import numpy as np
import torch

from panda_kit.bundle import Step
from panda_kit.models.heads import RegressionHead, TreesHead
from panda_kit.models.network import Network
from train.slides.boosted_trees import fit_booster, load_booster_weights
from train.slides.caches.step_outputs import StepOutputCache
from train.slides.cohort import LabelledSlide
from train.slides.label_cleaning import OutOfFoldScores
from train.specs.slides import BoostedTreesSpec

BLEND_RCOND = 1e-3  # Smaller singular values are cut off, since the inputs are nearly collinear.


def fit_tree_head(
    step: Step,
    spec: BoostedTreesSpec,
    slides: Sequence[LabelledSlide],
    output_cache: StepOutputCache,
    seed: int,
) -> Network:
    """Return the network of `step`, with trees fitted on one sample per slide and grid."""
    grid_count = output_cache.grid_count
    features = np.concatenate(
        [output_cache.read_outputs(slide, index) for slide in slides for index in range(grid_count)]
    )
    grades = np.repeat([slide.label.isup_grade for slide in slides], grid_count)
    network = Network(step.network, feature_count=features.shape[1])
    assert isinstance(network.readout.head, TreesHead)
    booster = fit_booster(spec, features, grades, seed)
    load_booster_weights(network.readout.head, spec, booster, float(grades.mean()))
    return network


@torch.no_grad()
def fit_blend(
    step: Step, input_names: Sequence[str], slides: Sequence[LabelledSlide], scores: OutOfFoldScores
) -> Network:
    """Return the network of `step`, fitted by least squares.

    It uses out-of-fold scores, since trees fit their own training slides almost perfectly.
    """
    design_matrix = [
        [*(scores[name][slide.image_id] for name in input_names), 1] for slide in slides
    ]
    grades = [slide.label.isup_grade for slide in slides]
    *weights, bias = np.linalg.lstsq(design_matrix, grades, rcond=BLEND_RCOND)[0]
    network = Network(step.network, feature_count=len(input_names))
    assert isinstance(network.readout.head, RegressionHead)
    network.readout.head.linear.weight[0] = torch.tensor(weights)
    network.readout.head.linear.bias[0] = bias
    return network
