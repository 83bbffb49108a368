"""Calibrating a bundle: fitting its thresholds to labelled predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from panda_kit.bundle import Bundle, ReportedScore
from panda_kit.bundle.export import check_bundle_output, export_bundle
from panda_kit.bundle.rules import MeanRule, MultiBundleRule, ThresholdRule, Thresholds
from panda_kit.errors import KitError
from panda_kit.evaluation.bootstrap import Bootstrap
from panda_kit.evaluation.evaluator import Evaluator
from panda_kit.evaluation.submission import (
    Submission,
    check_truth_independent,
    match_image_ids,
    read_submission,
)
from panda_kit.evaluation.thresholds import FOLD_COUNT, compute_cross_fitted_grades, fit_thresholds
from panda_kit.isup import ROUNDING_THRESHOLDS
from panda_kit.tables import ID_COLUMN, Label, parse_number, read_labels, read_rows
from panda_kit.tables.columns import SCORE_COLUMN

MIN_SLIDE_COUNT = 20
FOLD_SEED = 0
NAME_SUFFIX = "-calibrated"
BUNDLE_COLUMN = ("bundle",)


@dataclass(frozen=True)
class Calibration:
    """Fitted thresholds, and their cross-validated effect.

    Attributes:
        thresholds: The thresholds fitted on all slides.
        slide_count: The number of slides that have both a prediction and a label.
        excluded_count: The number of ids in the predictions that lack either.
        original_qwk: The QWK of the grades in the predictions table.
        cross_validated_qwk: The QWK when each fold is graded by thresholds fitted on the others.
        gain_interval: The 95% paired bootstrap interval of the difference between the two.
    """

    thresholds: Thresholds
    slide_count: int
    excluded_count: int
    original_qwk: float
    cross_validated_qwk: float
    gain_interval: Sequence[float]

    @property
    def summary(self) -> str:
        """The thresholds and the cross-validated gain, in sentences."""
        thresholds = ", ".join(f"{threshold:g}" for threshold in self.thresholds)
        gain = self.cross_validated_qwk - self.original_qwk
        lower, upper = self.gain_interval
        lines = [
            f"Thresholds fitted on {self.slide_count:,} slides: {thresholds}.",
            f"QWK is {self.original_qwk:.4f} before calibration, and "
            f"{self.cross_validated_qwk:.4f} after it by {FOLD_COUNT}-fold cross-validation.",
            f"The cross-validated gain is {gain:+.4f} (95% interval {lower:+.4f} to {upper:+.4f}).",
        ]
        if self.excluded_count:
            lines.append(f"Excluded for lack of a grade or a label: {self.excluded_count:,}.")
        if lower <= 0:
            lines.append("These slides show no reliable gain; prefer the uncalibrated bundle.")
        return "\n".join(lines)


def calibrate_bundle(
    bundle: Bundle,
    predictions_path: Path,
    truth_path: Path,
    output_directory: Path,
    overwrite: bool = False,
) -> Calibration:
    """Fit thresholds to a bundle's scores, and write a copy of the bundle that uses them.

    Args:
        bundle: The bundle that made the predictions.
        predictions_path: Its details table, or another table with grades and a `score` column.
        truth_path: A label table. A patient's slides stay in one cross-validation fold.
        output_directory: Where to write the calibrated bundle.
        overwrite: Whether files that the kit did not write, or that changed, may be replaced.
    """
    check_bundle_output(output_directory, overwrite, sources=[bundle.directory])
    labels = read_labels(truth_path).labels
    check_truth_independent(truth_path, predictions_path, column_name=None)
    predictions = _read_predictions(predictions_path, bundle, labels)
    calibration = _fit_calibration(predictions, Evaluator(labels, Bootstrap()), truth_path)

    manifest = bundle.manifest
    rule: MeanRule | MultiBundleRule = MeanRule(thresholds=calibration.thresholds)
    if isinstance(manifest.combine, MultiBundleRule):
        rule = MultiBundleRule(
            by="mean", seats=manifest.combine.seats, thresholds=calibration.thresholds
        )
    # The source bundle's scores were measured with its own thresholds, so they are dropped.
    score = ReportedScore(
        measure="QWK",
        value=round(calibration.cross_validated_qwk, 4),
        data=f"{calibration.slide_count:,} calibration slides, with cross-validated thresholds",
    )
    name = manifest.name.removesuffix(NAME_SUFFIX) + NAME_SUFFIX
    manifest = manifest.model_copy(update={"name": name, "combine": rule, "scores": (score,)})
    model_card = (
        f"# Calibrated bundle\n\n{calibration.summary}\n\nThe model card of the source bundle "
        "follows. Its figures are for the original thresholds.\n\n---\n\n"
        f"{bundle.read_model_card()}"
    )
    export_bundle(replace(bundle, manifest=manifest), output_directory, model_card, overwrite)
    return calibration


def _read_predictions(path: Path, bundle: Bundle, labels: Sequence[Label]) -> Submission:
    """Read grades, with the continuous score in place of the cancer score."""
    rows = read_rows(path, [[ID_COLUMN], [SCORE_COLUMN]], [BUNDLE_COLUMN])
    known_ids = [label.image_id for label in labels]
    new_ids = match_image_ids({row.parse_id(ID_COLUMN) for row in rows}, known_ids)
    expected_name = bundle.manifest.name.removesuffix(NAME_SUFFIX)
    scores = {}
    for row in rows:
        bundle_name = row.parse_cell(BUNDLE_COLUMN, str) or expected_name
        if bundle_name.removesuffix(NAME_SUFFIX) != expected_name:
            raise row.make_error(
                f"the predictions must be those of the bundle {expected_name!r}, "
                f"got those of {bundle_name!r}"
            )
        score = row.parse_optional(SCORE_COLUMN, parse_number)
        if score is not None:
            scores[new_ids[row.parse_id(ID_COLUMN)]] = score
    submission = read_submission(path, known_ids=known_ids, thresholds=_get_thresholds(bundle))
    grades = {name: grade for name, grade in submission.grades.items() if name in scores}
    ungraded = sorted(submission.ids - grades.keys())
    return Submission(submission.name, grades, scores, ungraded=ungraded)


def _get_thresholds(bundle: Bundle) -> Thresholds:
    rule = bundle.manifest.combine
    return rule.thresholds if isinstance(rule, ThresholdRule) else ROUNDING_THRESHOLDS


def _fit_calibration(
    predictions: Submission, evaluator: Evaluator, truth_path: Path
) -> Calibration:
    ids = evaluator.find_shared_ids([predictions])
    true_grades = evaluator.get_true_grades(ids)
    scores = np.array([predictions.scores[image_id] for image_id in ids])
    groups = _assign_groups([evaluator.labels[image_id] for image_id in ids])
    if len(ids) < MIN_SLIDE_COUNT:
        raise KitError(
            f"{predictions.name}: calibration needs at least {MIN_SLIDE_COUNT} slides with a score "
            f"and a label, got {len(ids)}"
        )
    group_count = len(set(groups))
    if group_count < FOLD_COUNT:
        raise KitError(
            f"{truth_path}: calibration needs at least {FOLD_COUNT} patients, got {group_count}"
        )
    if len(set(true_grades)) < 2:
        raise KitError(
            f"{truth_path}: calibration needs 2 or more grades, got only {true_grades[0]}"
        )
    grades = compute_cross_fitted_grades(true_grades, scores, groups)
    cross_fitted = Submission("calibrated", dict(zip(ids, grades.tolist(), strict=True)))
    original = Submission("original", predictions.grades)
    return Calibration(
        thresholds=fit_thresholds(true_grades, scores),
        slide_count=len(ids),
        excluded_count=len(predictions.ids) - len(ids),
        original_qwk=evaluator.compute_metrics(original, ids)["qwk"],
        cross_validated_qwk=evaluator.compute_metrics(cross_fitted, ids)["qwk"],
        gain_interval=evaluator.compute_difference(cross_fitted, original)["intervals"]["qwk"],
    )


def _assign_groups(labels: Sequence[Label]) -> np.ndarray:
    """Number the patients, and the slides without one, in a seeded random order."""
    keys = [label.patient or (label.image_id,) for label in labels]
    unique_keys = list(dict.fromkeys(keys))
    numbers = np.random.default_rng(FOLD_SEED).permutation(len(unique_keys))
    numbers_by_key = dict(zip(unique_keys, numbers, strict=True))
    return np.array([numbers_by_key[key] for key in keys])
