"""A slide model's validation metrics after each epoch."""

import numpy as np

from panda_kit.bundle.rules import ArgmaxRule, Rule
from panda_kit.evaluation import compute_quadratic_kappa
from panda_kit.isup import compute_grade_probabilities, threshold_score
from panda_kit.models.spec import BinnedHeadSpec, ScalarHeadSpec
from train.engine.batches import TargetBatch
from train.engine.metrics import MetricFunction, ValidationMetrics, compute_pr_auc
from train.specs import ModelSpec


def create_metric_function(model: ModelSpec, rule: Rule) -> MetricFunction:
    """Return a model's metrics. If it predicts no grade, its QWK is of cancer against benign."""
    head = model.network.head

    def predict_classes(logits: np.ndarray) -> np.ndarray:
        if not model.predicts_grade:
            return head.compute_cancer_probability(logits) > 0.5
        if isinstance(rule, ArgmaxRule) and isinstance(head, BinnedHeadSpec):
            return compute_grade_probabilities(head.compute_bins(logits)).argmax(-1)
        return threshold_score(head.compute_score(logits))

    def compute_cancer_scores(logits: np.ndarray) -> np.ndarray:
        if isinstance(head, ScalarHeadSpec):
            return head.compute_score(logits)
        return head.compute_cancer_probability(logits)

    def compute_metrics(logits: np.ndarray, targets: TargetBatch) -> ValidationMetrics:
        grades = targets.grades.numpy()
        is_cancer = targets.values[:, 0].numpy() == 0 if model.trains_on_masks else grades > 0
        true_classes = grades if model.predicts_grade else is_cancer
        return ValidationMetrics(
            qwk=compute_quadratic_kappa(true_classes, predict_classes(logits)),
            pr_auc=compute_pr_auc(is_cancer, compute_cancer_scores(logits)),
        )

    return compute_metrics
