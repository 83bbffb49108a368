"""Evaluating submissions against the ground truth: alone, by centre, in pairs and as a vote."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any, Final, Literal

import numpy as np

from panda_kit.errors import KitError
from panda_kit.evaluation.agreement import compute_confusion_matrix
from panda_kit.evaluation.bootstrap import Bootstrap, compute_interval
from panda_kit.evaluation.metrics import (
    GRADE_METRIC_LABELS,
    SCORE_METRIC_LABELS,
    MetricSamples,
    compute_detection_metrics,
    compute_grade_metrics,
    compute_score_metrics,
    find_best_f1_threshold,
)
from panda_kit.evaluation.submission import Submission
from panda_kit.isup import select_majority_grade
from panda_kit.tables import Label

Evaluation = dict[str, Any]  # a JSON object; docs/evaluation.md lists its keys
BEST_F1: Final = "best-f1"
CancerThreshold = float | Literal["best-f1"]
NO_CENTRE = "(no centre)"


class Evaluator:
    """Computes metrics with bootstrap intervals.

    The same slides always get the same resamples, so differences between submissions are paired.

    Args:
        labels: The ground truth.
        bootstrap: The number of resamples and their seed.
        cancer_threshold: The cancer score at or above which a slide counts as detected, or
            `BEST_F1` to choose it for each submission. None omits the detection metrics.
    """

    def __init__(
        self,
        labels: Iterable[Label],
        bootstrap: Bootstrap,
        cancer_threshold: CancerThreshold | None = None,
    ) -> None:
        self.labels = {label.image_id: label for label in labels}
        self.bootstrap = bootstrap
        self.cancer_threshold = cancer_threshold
        self._sample_cache: dict[tuple[Submission, tuple[str, ...]], MetricSamples] = {}
        self._threshold_cache: dict[Submission, float | None] = {}

    def evaluate_submission(self, submission: Submission) -> Evaluation:
        """Return a submission's metrics, overall and by centre, and the ids that were excluded."""
        ids = self.find_shared_ids([submission])
        ids_by_centre = defaultdict(list)
        for image_id in ids:
            ids_by_centre[self.labels[image_id].centre or NO_CENTRE].append(image_id)
        centres = [] if list(ids_by_centre) == [NO_CENTRE] else sorted(ids_by_centre)
        unscored_ids = [image_id for image_id in ids if image_id not in submission.scores]
        return {
            "submission": submission.name,
            **self.compute_metrics(submission, ids),
            "grade_thresholds": submission.thresholds,
            "score_column": submission.score_name,
            "cancer_threshold": self._resolve_threshold(submission),
            "by_centre": {
                centre: self.compute_metrics(submission, ids_by_centre[centre])
                for centre in centres
            },
            "missing": sorted(self.labels.keys() - submission.ids),
            "unknown": sorted(submission.ids - self.labels.keys()),
            "ungraded": submission.ungraded,
            "repeated": submission.repeated,
            "conflicting": submission.conflicting,
            "unscored": unscored_ids if submission.scores else [],
        }

    def compare_submissions(self, submissions: Sequence[Submission]) -> Evaluation:
        """Evaluate each submission, each pair's difference, and their majority vote."""
        name, count = Counter(submission.name for submission in submissions).most_common(1)[0]
        if count > 1:
            raise KitError(f"{name}: is given twice, and would vote twice")
        evaluations = [self.evaluate_submission(submission) for submission in submissions]
        ids = self.find_shared_ids(submissions)
        majority_grades = {
            image_id: select_majority_grade([member.grades[image_id] for member in submissions])
            for image_id in ids
        }
        return {
            "submissions": evaluations,
            "side_by_side": [
                {"submission": submission.name, **self.compute_metrics(submission, ids)}
                for submission in submissions
            ],
            "differences": [
                self.compute_difference(first, second)
                for first, second in combinations(submissions, 2)
            ],
            "majority_vote": self.evaluate_submission(Submission("majority vote", majority_grades)),
        }

    def compute_difference(self, first: Submission, second: Submission) -> Evaluation:
        """Return the metrics of `first` minus those of `second`, on the slides that they share."""
        ids = self.find_shared_ids([first, second])
        first_samples = self._sample_metrics(first, ids)
        second_samples = self._sample_metrics(second, ids)
        differences = {
            key: first_samples[key] - second_samples[key]
            for key in first_samples
            if key in second_samples
        }
        return {
            "first": first.name,
            "second": second.name,
            "slides": len(ids),
            **_summarise_samples(differences),
        }

    def compute_metrics(self, submission: Submission, ids: Sequence[str]) -> Evaluation:
        """Return a submission's metrics, their intervals and its confusion matrix on `ids`."""
        has_patients = any(self.labels[image_id].patient for image_id in ids)
        predictions = [submission.grades[image_id] for image_id in ids]
        return {
            "slides": len(ids),
            **_summarise_samples(self._sample_metrics(submission, ids)),
            "resampled_by": "patient" if has_patients else "slide",
            "confusion_matrix": compute_confusion_matrix(
                self.get_true_grades(ids), predictions
            ).tolist(),
        }

    def find_shared_ids(self, submissions: Sequence[Submission]) -> list[str]:
        """Return the sorted ids that the ground truth has and that every submission grades."""
        shared_ids = set(self.labels)
        for submission in submissions:
            shared_ids &= submission.grades.keys()
        if shared_ids:
            return sorted(shared_ids)
        names = " and ".join(submission.name for submission in submissions)
        predicted_id = next(iter(submissions[0].grades), "")
        true_id = next(iter(self.labels), "")
        raise KitError(
            f"{names}: no graded id in common with the ground truth (ids are like "
            f"{predicted_id!r} here, and like {true_id!r} there)"
        )

    def get_true_grades(self, ids: Sequence[str]) -> np.ndarray:
        """Return the true grades of `ids`, of shape (len(ids),)."""
        return np.array([self.labels[image_id].isup_grade for image_id in ids])

    def collect_cancer_scores(self, submission: Submission) -> tuple[np.ndarray, np.ndarray] | None:
        """Return whether each graded slide is cancer, and its score; None if a score is missing."""
        ids = self.find_shared_ids([submission])
        scores = _get_scores(submission, ids)
        return None if scores is None else (self.get_true_grades(ids) > 0, scores)

    def _resolve_threshold(self, submission: Submission) -> float | None:
        """Return one threshold for all of a submission's slides, or None if it has no scores."""
        if self.cancer_threshold is None:
            return None
        if submission not in self._threshold_cache:
            cancer_scores = self.collect_cancer_scores(submission)
            threshold = None
            if cancer_scores and self.cancer_threshold == BEST_F1:
                threshold = find_best_f1_threshold(*cancer_scores)
            elif cancer_scores:
                threshold = float(self.cancer_threshold)
            self._threshold_cache[submission] = threshold
        return self._threshold_cache[submission]

    def _sample_metrics(self, submission: Submission, ids: Sequence[str]) -> MetricSamples:
        """Return each metric on the original sample, followed by its value on each resample."""
        cache_key = (submission, tuple(ids))
        if cache_key in self._sample_cache:
            return self._sample_cache[cache_key]
        labels = self.get_true_grades(ids)
        predictions = np.array([submission.grades[image_id] for image_id in ids])
        scores = _get_scores(submission, ids)
        threshold = self._resolve_threshold(submission)
        # A tuple keeps a slide's id distinct from an equal patient id.
        group_keys = [self.labels[image_id].patient or (image_id,) for image_id in ids]
        chunks = []
        for weights in self.bootstrap.iter_weights(group_keys):
            chunk = compute_grade_metrics(labels, predictions, weights)
            if scores is not None:
                chunk |= compute_score_metrics(labels > 0, scores, weights)
            if scores is not None and threshold is not None:
                chunk |= compute_detection_metrics(labels > 0, scores >= threshold, weights)
            chunks.append(chunk)
        samples = {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}
        self._sample_cache[cache_key] = samples
        return samples


def _get_scores(submission: Submission, ids: Sequence[str]) -> np.ndarray | None:
    if not all(image_id in submission.scores for image_id in ids):
        return None
    return np.array([submission.scores[image_id] for image_id in ids])


def _summarise_samples(samples: MetricSamples) -> Evaluation:
    """Return each metric's value, which is None if undefined, and the defined ones' intervals."""
    summary: Evaluation = dict.fromkeys([*GRADE_METRIC_LABELS, *SCORE_METRIC_LABELS, *samples])
    intervals = {}
    for key, values in samples.items():
        if np.isfinite(values[0]):
            summary[key] = float(values[0])
            intervals[key] = compute_interval(values[1:])
    return summary | {"intervals": intervals}
