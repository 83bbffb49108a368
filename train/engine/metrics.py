"""The validation metrics that every pipeline reports after an epoch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from sklearn.metrics import average_precision_score

from train.engine.batches import TargetBatch
from train.specs import FitSpec


@dataclass(frozen=True)
class ValidationMetrics:
    """One epoch's metrics on the held-out fold. An undefined metric is NaN.

    Attributes:
        qwk: Quadratic weighted kappa, for `fit.watch = "qwk"`.
        pr_auc: Area under the precision-recall curve of cancer, for `fit.watch = "pr_auc"`.
        extra_columns: Further columns of `metrics.csv`.
    """

    qwk: float
    pr_auc: float
    extra_columns: Mapping[str, float] = field(default_factory=dict)

    def to_columns(self, fit: FitSpec) -> dict[str, float]:
        """Return the metrics under their column names in `metrics.csv` and in checkpoints."""
        columns = {"held_out_qwk": self.qwk}
        if fit.watch == "pr_auc":
            columns["held_out_pr_auc"] = self.pr_auc
        return columns | dict(self.extra_columns)


MetricFunction = Callable[[np.ndarray, TargetBatch], ValidationMetrics]  # of logits and targets


def compute_pr_auc(is_cancer: np.ndarray, scores: np.ndarray) -> float:
    """Return the average precision, or NaN if a class is missing or a score is not finite."""
    if is_cancer.all() or not is_cancer.any() or not np.isfinite(scores).all():
        return math.nan
    return float(average_precision_score(is_cancer, scores))
