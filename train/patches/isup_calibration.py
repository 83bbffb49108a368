"""Fits the ISUP rule, which maps a slide's tile logits to its ordinal bins."""

import numpy as np
import torch
from scipy.optimize import minimize

from panda_kit.isup import encode_ordinal_bins
from panda_kit.models.readout import Readout
from panda_kit.models.spec import PATTERNS, BinnedHeadSpec, NetworkSpec
from train.patches.synthetic_biopsies import SyntheticBiopsies

BIN_WEIGHTS = (3, 1, 1, 1, 1)  # the first bin is the detection of cancer
# The slopes are not fitted: a fit would make them so steep that a rescan could change the grade.
PARAMETER_BOUNDS = {
    "confidence": (0.5, 0.95),
    "pattern4_offset": (-1.5, 1.5),
    "pattern5_offset": (-1.5, 1.5),
    "false_share": (0.01, 0.2),
    "minor_share": (0.05, 0.3),
}
OPTIMISER_OPTIONS = {"xtol": 0.005, "ftol": 0.001}


def fit_rule(initial_rule: NetworkSpec, biopsies: SyntheticBiopsies) -> NetworkSpec:
    """Minimise the weighted squared error of the ensemble's bins. All members share the rule.

    Args:
        initial_rule: Supplies the values that are not in `PARAMETER_BOUNDS`.
        biopsies: The tile logits and the grades to fit.
    """
    expected_bins = encode_ordinal_bins(biopsies.grades)

    def compute_loss(parameters: np.ndarray) -> float:
        bins = compute_rule_bins(_replace_parameters(initial_rule, parameters), biopsies.logits)
        return float(((bins - expected_bins) ** 2 @ BIN_WEIGHTS).mean())

    bounds = list(PARAMETER_BOUNDS.values())
    midpoints = np.mean(bounds, axis=1)
    result = minimize(
        compute_loss, midpoints, method="Powell", bounds=bounds, options=OPTIMISER_OPTIONS
    )
    return _replace_parameters(initial_rule, result.x.round(3))


@torch.inference_mode()
def compute_rule_bins(rule: NetworkSpec, tile_logits: np.ndarray) -> np.ndarray:
    """Map (members, ..., tiles, 4) to the members' mean bins (..., 5), as grading does."""
    logits = Readout(rule, len(PATTERNS))(torch.from_numpy(tile_logits).float())
    return BinnedHeadSpec().compute_bins(logits.numpy()).mean(0)


def _replace_parameters(rule: NetworkSpec, parameters: np.ndarray) -> NetworkSpec:
    confidence, pattern4_offset, pattern5_offset, false_share, minor_share = parameters.tolist()
    bag_pooling = rule.bag_pooling.model_copy(
        update={"confidence": confidence, "offsets": (0.0, pattern4_offset, pattern5_offset)}
    )
    head = rule.head.model_copy(update={"false_share": false_share, "minor_share": minor_share})
    return rule.model_copy(update={"bag_pooling": bag_pooling, "head": head})
