"""Assigns each slide to a group of related slides, and to a fold or the test set."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import compress
from pathlib import Path

import numpy as np

from panda_kit.errors import KitError
from train.engine.fingerprints import compute_digest
from train.engine.folds import (
    assign_folds,
    assign_groups,
    find_near_duplicates,
    link_by_value,
    read_group_links,
)
from train.slides.cohort import TEST_FOLD, UNUSED_FOLD, Cohort, LabelledSlide
from train.specs import CohortRecipe, FoldsSpec
from train.specs.slides import Fold

logger = logging.getLogger(__name__)

# A group of serial sections that exceeds both limits is a chain of chance similarities.
MAX_SECTION_COUNT = 12
MAX_SECTION_FRACTION = 0.05
SIMILARITY_INCREMENT = 0.02
MAX_TEST_DENOMINATOR = 100  # The test fraction is rounded to a ratio of whole stratified parts.


def split_cohort(cohort: Cohort, recipe: CohortRecipe, data_directory: Path) -> Cohort:
    """Return the cohort with each slide's `group` and `fold` set."""
    groups = _group_slides(cohort.slides, recipe.folds, data_directory)
    is_test = select_test_slides(cohort, groups, recipe)
    is_in_folds = ~np.isin(groups, groups[is_test])
    group_sizes = np.unique_counts(groups[is_in_folds]).counts
    fold_count = recipe.folds.count
    if len(group_sizes) < fold_count:
        raise KitError(
            f"{cohort.labels_path}: folds.count ({fold_count}) must not exceed the number of "
            f"patients or groups of serial sections ({len(group_sizes)})"
        )

    folds = np.where(is_test, TEST_FOLD, UNUSED_FOLD)
    strata = _get_strata(compress(cohort.slides, is_in_folds))
    contiguous_groups = np.unique_inverse(groups[is_in_folds]).inverse_indices
    folds[is_in_folds] = assign_folds(strata, contiguous_groups, fold_count, recipe.seed)
    _log_split(folds, group_sizes)
    slides = [
        replace(slide, group=group, fold=fold)
        for slide, group, fold in zip(cohort.slides, groups.tolist(), folds.tolist(), strict=True)
    ]
    return replace(cohort, slides=slides)


def select_test_slides(cohort: Cohort, groups: np.ndarray, recipe: CohortRecipe) -> np.ndarray:
    """Return a mask of the test slides.

    It does not depend on the models or the fold count, so recipes can be compared on it.
    """
    test = recipe.setting.test
    if isinstance(test, tuple):
        return _select_centres(cohort, test)
    if not test:
        return np.zeros(len(groups), bool)
    fraction = Fraction(test).limit_denominator(MAX_TEST_DENOMINATOR)
    fraction = max(fraction, Fraction(1, MAX_TEST_DENOMINATOR))
    parts = assign_folds(_get_strata(cohort.slides), groups, fraction.denominator, recipe.seed)
    return parts < fraction.numerator


def select_training_ids(
    slides: Sequence[LabelledSlide], fold: Fold, recipe: CohortRecipe
) -> set[str]:
    """Return the ids that the member of `fold` may train on.

    A smaller `setting.training_slides` selects a subset of a larger one's slides.
    """
    image_ids = [slide.image_id for slide in slides if slide.fold != fold]
    image_ids.sort(key=lambda image_id: compute_digest(recipe.seed, image_id))
    return set(image_ids[: recipe.setting.training_slides])


def check_slide_counts(
    name: str,
    fold: Fold,
    training_slides: Sequence[LabelledSlide],
    held_out_slides: Sequence[LabelledSlide],
    process_count: int,
) -> None:
    """Raise `KitError` if a process would have no training slide, or `fold` has no slide."""
    if len(training_slides) < process_count:
        raise KitError(
            f"{name}: needs at least {process_count} training slides, got {len(training_slides)}"
        )
    if fold is not None and not held_out_slides:
        raise KitError(f"{name}: the fold {fold} has no usable slide; lower folds.count")


def group_serial_sections(
    slides: Sequence[LabelledSlide], similarity: float
) -> tuple[np.ndarray, float]:
    """Return each slide's group by image hash, and the similarity threshold that was used.

    If many cores have the same shape and position, chance similarities chain them into one large
    group. The threshold is then raised until the chain breaks.
    """
    image_ids = [slide.image_id for slide in slides]
    hashes = [slide.image_hash for slide in slides]
    max_group_size = max(MAX_SECTION_COUNT, MAX_SECTION_FRACTION * len(slides))
    while True:
        groups = assign_groups(image_ids, find_near_duplicates(image_ids, hashes, similarity))
        if similarity == 1 or np.bincount(groups).max() <= max_group_size:
            return groups, similarity
        similarity = min(1.0, round(similarity + SIMILARITY_INCREMENT, 6))


def _group_slides(
    slides: Sequence[LabelledSlide], spec: FoldsSpec, data_directory: Path
) -> np.ndarray:
    image_ids = [slide.image_id for slide in slides]
    links = link_by_value(image_ids, [slide.label.patient for slide in slides])
    if spec.groups:
        links += read_group_links(data_directory / spec.groups, image_ids)
    has_image_hashes = all(slide.image_hash for slide in slides)  # Feature files have none.
    if spec.similarity is not False and has_image_hashes:
        section_groups, similarity = group_serial_sections(slides, spec.similarity)
        links += link_by_value(image_ids, section_groups.tolist())
        if similarity != spec.similarity:
            logger.info(
                "  many slides are similar, so folds.similarity is raised to %g", similarity
            )
    return assign_groups(image_ids, links)


def _select_centres(cohort: Cohort, names: Sequence[str]) -> np.ndarray:
    centres = [(slide.label.centre or "").casefold() for slide in cohort.slides]
    for name in names:
        if name.casefold() not in centres:
            known_centres = ", ".join(sorted(set(centres) - {""})) or "none"
            raise KitError(
                f"{cohort.labels_path}: setting.test names the centre {name}, "
                f"but its centres are: {known_centres}"
            )
    return np.isin(centres, [name.casefold() for name in names])


def _get_strata(slides: Iterable[LabelledSlide]) -> list[tuple[str | None, int]]:
    return [(slide.label.centre, slide.label.isup_grade) for slide in slides]


def _log_split(folds: np.ndarray, group_sizes: np.ndarray) -> None:
    logger.info(
        "folds: %s slides; %d are in groups, the largest of %d",
        ", ".join(map(str, np.bincount(folds[folds >= 0]))),
        group_sizes[group_sizes > 1].sum(),
        group_sizes.max(),
    )
    test_count = np.count_nonzero(folds == TEST_FOLD)
    unused_count = np.count_nonzero(folds == UNUSED_FOLD)
    if test_count:
        logger.info("test: %d slides are held out", test_count)
    if unused_count:
        logger.info("  %d more share a patient or group with them, and are unused", unused_count)
