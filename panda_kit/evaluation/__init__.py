"""Agreement between predicted grades and the ground truth. Nothing here imports torch."""

from panda_kit.evaluation.agreement import (
    compute_confusion_matrix,
    compute_kappa,
    compute_quadratic_kappa,
)

__all__ = ["compute_confusion_matrix", "compute_kappa", "compute_quadratic_kappa"]
