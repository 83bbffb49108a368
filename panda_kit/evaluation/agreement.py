"""Confusion matrices and Cohen's kappa."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from panda_kit.isup import GRADES

Weighting = Literal["quadratic", "linear", "plain"]


def compute_confusion_matrix(
    labels: ArrayLike, predictions: ArrayLike, class_count: int = len(GRADES)
) -> np.ndarray:
    """Count each pair of true and predicted class.

    Args:
        labels: The true classes, of shape (n,).
        predictions: The predicted classes, of shape (n,).
        class_count: The number of classes.

    Returns:
        Counts of shape (true class, predicted class).
    """
    shape = (class_count, class_count)
    flat_indices = np.ravel_multi_index(
        (np.asarray(labels, int), np.asarray(predictions, int)), shape
    )
    return np.bincount(flat_indices, minlength=class_count**2).reshape(shape)


def compute_kappa(matrices: np.ndarray, weighting: Weighting = "quadratic") -> np.ndarray:
    """Compute Cohen's kappa.

    Args:
        matrices: Confusion matrices of shape (..., classes, classes).
        weighting: How the penalty grows with the distance between two classes.

    Returns:
        Kappas of shape (...). One is NaN if both raters always give the same single class.
    """
    classes = np.arange(matrices.shape[-1])
    distances = abs(classes[:, None] - classes)
    penalties = {"quadratic": distances**2, "linear": distances, "plain": distances > 0}[weighting]
    counts = matrices.astype(float)
    marginal_products = counts.sum(-1, keepdims=True) * counts.sum(-2, keepdims=True)
    observed_penalty = (penalties * counts).sum((-2, -1))
    expected_penalty = (penalties * marginal_products).sum((-2, -1))
    with np.errstate(invalid="ignore"):
        return 1 - counts.sum((-2, -1)) * observed_penalty / expected_penalty


def compute_quadratic_kappa(
    labels: ArrayLike, predictions: ArrayLike, class_count: int = len(GRADES)
) -> float:
    """Compute the challenge's metric, the quadratic weighted kappa (QWK).

    The arguments are those of `compute_confusion_matrix`. A class that never occurs still counts
    in the distances between classes.
    """
    return float(compute_kappa(compute_confusion_matrix(labels, predictions, class_count)))
