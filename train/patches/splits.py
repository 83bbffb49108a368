"""Assigns patches to cross-validation folds."""

from collections.abc import Sequence

import numpy as np

from panda_kit.errors import KitError
from panda_kit.slides.patches import Patch
from train.engine.folds import assign_folds, assign_groups
from train.patches.spec import PatchDataSpec

NO_FOLD = -1  # the fold of a patch that is never held out


def assign_patch_folds(patches: Sequence[Patch], data: PatchDataSpec, seed: int) -> np.ndarray:
    """Return the index of the fold that holds out each patch.

    A fold holds out whole slides, and the sources of `data.left_out` that fall to it. Patches
    without a slide may share a patient, so they are held out with their whole source or never.

    Raises:
        KitError: The patches cannot be cross-validated as `data` specifies.
    """
    folds_by_source = {source: index % data.folds for index, source in enumerate(data.left_out)}
    unknown_sources = folds_by_source.keys() - {patch.source for patch in patches}
    if unknown_sources:
        raise KitError(
            f"data.left_out: no patch has the source {', '.join(sorted(unknown_sources))}"
        )
    folds = np.array([folds_by_source.get(patch.source, NO_FOLD) for patch in patches])
    indices = [
        index for index, patch in enumerate(patches) if patch.slide and folds[index] == NO_FOLD
    ]
    if indices:
        slides = [patches[index].group_key for index in indices]
        strata = [(patches[index].source, patches[index].label) for index in indices]
        groups = assign_groups(slides, data.serial_sections)
        folds[indices] = assign_folds(strata, groups, data.folds, seed)
    _validate_folds(patches, folds, data.folds)
    return folds


def _validate_folds(patches: Sequence[Patch], folds: np.ndarray, fold_count: int) -> None:
    filled_fold_count = len(set(folds) - {NO_FOLD})
    if filled_fold_count < fold_count:
        raise KitError(
            f"data.folds is {fold_count}, but the slides and the sources of data.left_out fill "
            f"only {filled_fold_count}"
        )
    labels = {patch.label for patch, fold in zip(patches, folds, strict=True) if fold != NO_FOLD}
    requirement = "the patches that can be held out must include"
    found_labels = ", ".join(sorted(labels))
    if "benign" not in labels:
        raise KitError(f"{requirement} the label benign, got {found_labels}")
    if labels <= {"benign", "cancer"}:
        raise KitError(f"{requirement} pattern3, pattern4 or pattern5, got {found_labels}")
