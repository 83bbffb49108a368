"""Encodes a slide's label as a training target."""

from itertools import product

import numpy as np

from panda_kit.isup import GRADES, convert_gleason_to_grade, encode_ordinal_bins
from panda_kit.tables import Label
from train.engine.batches import Target
from train.specs import FitSpec

CANCER_PATTERNS = (3, 4, 5)


def create_slide_target(label: Label, grade: float, head_kind: str, fit: FitSpec) -> Target:
    """Build the target of a slide.

    Args:
        label: The slide's label, which the auxiliary tasks are trained on.
        grade: The grade that the head is trained on: the label's, or a fractional pseudo-label.
        head_kind: The `kind` of the network's head.
        fit: Supplies the auxiliary tasks and the per-centre losses.
    """
    if head_kind == "any_pattern":
        head_values = _encode_present_patterns(label)
    else:
        head_values = _encode_value(grade, head_kind)
    task_labels = _compute_task_labels(label)
    task_values = [_encode_value(task_labels[task.label], task.form) for task in fit.tasks]
    values = np.concatenate([head_values, *task_values], dtype=np.float32)
    return Target(values, grade, select_loss_weights(fit, label.centre))


def select_loss_weights(fit: FitSpec, centre: str | None) -> np.ndarray:
    """Return the one-hot vector over `fit.losses` that selects the loss of `centre`."""
    loss_indices = {name.casefold(): index for index, name in enumerate(fit.centres, start=1)}
    loss_index = loss_indices.get((centre or "").casefold(), 0)
    return np.eye(len(fit.losses), dtype=np.float32)[loss_index]


def _compute_task_labels(label: Label) -> dict[str, float]:
    """Return the value of each `AuxiliaryTaskSpec.label`, or NaN where it is unknown."""
    primary, secondary = label.gleason or ((0, 0) if label.isup_grade == 0 else (np.nan, np.nan))
    return {
        "grade": label.isup_grade,
        "primary": primary,
        "secondary": secondary,
        "gleason_sum": np.maximum(primary + secondary - 5, 0),  # Sums 6 to 10 become 1 to 5.
    }


def _encode_present_patterns(label: Label) -> np.ndarray:
    """Return presence flags for benign tissue (always 1) and for patterns 3, 4 and 5.

    Without a Gleason score, a flag is NaN unless the ISUP grade determines it.
    """
    gleason_scores = [
        gleason
        for gleason in product(CANCER_PATTERNS, repeat=2)
        if convert_gleason_to_grade(*gleason) == label.isup_grade
    ]
    if label.gleason in gleason_scores:
        gleason_scores = [label.gleason]
    flags = [1.0]
    for pattern in CANCER_PATTERNS:
        is_present = {pattern in gleason for gleason in gleason_scores}
        flags.append(np.nan if len(is_present) > 1 else float(any(is_present)))
    return np.array(flags)


def _encode_value(value: float, form: str) -> np.ndarray:
    """Encode a value from 0 to 5 for a head kind or task form."""
    match form:
        case "regression":
            return np.array([value])
        case "classes":  # A fractional value is split between its two neighbouring classes.
            return np.maximum(1 - abs(np.array(GRADES) - value), 0)
        case "any_cancer":
            return encode_ordinal_bins(value)[:1]
        case "reached":
            return np.append(1, encode_ordinal_bins(value))
        case _:
            return encode_ordinal_bins(value)
