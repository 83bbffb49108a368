"""A run's per-slide results: the tables `out-of-fold.csv` and `test-grades.csv`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from panda_kit.bundle.rules import MeanRule, Rule
from panda_kit.evaluation.thresholds import compute_cross_fitted_grades, fit_thresholds
from panda_kit.inference.decision_rules import apply_rule
from panda_kit.inference.member_predictions import compute_weighted_mean
from train.engine import layout
from train.engine.run_directory import Run
from train.slides.cohort import Cohort, LabelledSlide
from train.slides.scoring import Predictions

DECIMAL_COUNT = 6


@dataclass(frozen=True)
class TrainingResults:
    """Tables with one row per slide. `isup_grade` is the prediction, and `label` the ground truth.

    Attributes:
        out_of_fold: The cross-validation slides.
        test: The test slides.
        rule: The bundle's rule, with the fitted thresholds if the recipe asks for them.
    """

    out_of_fold: pd.DataFrame
    test: pd.DataFrame
    rule: Rule

    @property
    def scored_slides(self) -> pd.DataFrame:
        """The rows of `out_of_fold` that at least one weighted member held out."""
        return self.out_of_fold[self.out_of_fold.score.notna()]

    def write_tables(self, run: Run) -> None:
        """Write both tables to the run directory, and remove the file of an empty one."""
        tables = {layout.OUT_OF_FOLD_FILE: self.out_of_fold, layout.TEST_GRADES_FILE: self.test}
        for name, table in tables.items():
            if table.empty:
                run.remove_result(name)
                continue
            cells = table.round(DECIMAL_COUNT).astype(object).where(table.notna(), None)
            run.write_table(name, list(cells.columns), cells.itertuples(index=False))


def collect_results(
    cohort: Cohort,
    predictions: Predictions,
    test_predictions: Predictions,
    extra_columns: Mapping[str, Mapping[str, float]],
    rule: Rule,
    should_fit_thresholds: bool = False,
) -> TrainingResults:
    """Grade each slide by `rule`, from the members that did not train on it.

    Args:
        cohort: The slides and their folds.
        predictions: The out-of-fold predictions of the weighted members.
        test_predictions: All weighted members' predictions on the test slides.
        extra_columns: Further columns of the out-of-fold table, each by image id.
        rule: Turns a slide's predictions into a grade.
        should_fit_thresholds: Replace `rule` by thresholds fitted to the out-of-fold scores.
    """
    table = _create_table(cohort.cross_validation_slides, predictions)
    for name, values in extra_columns.items():
        table[name] = pd.to_numeric(table.image_id.map(values))
    scored = table[table.score.notna()]
    if should_fit_thresholds:
        labels = scored.label.to_numpy()
        scores = scored.score.to_numpy()
        rule = MeanRule(thresholds=fit_thresholds(labels, scores))
        grades = compute_cross_fitted_grades(labels, scores, scored.group.to_numpy())
    else:
        grades = _compute_grades(scored, predictions, rule)
    table.insert(1, "isup_grade", pd.Series(grades, scored.index, "Int64"))

    test_table = _create_table(cohort.test_slides, test_predictions).drop(columns="fold")
    test_table.insert(1, "isup_grade", _compute_grades(test_table, test_predictions, rule))
    return TrainingResults(table, test_table, rule)


def _create_table(slides: Sequence[LabelledSlide], predictions: Predictions) -> pd.DataFrame:
    rows = [
        (slide.image_id, slide.label.isup_grade, slide.label.centre, slide.group, slide.fold)
        for slide in slides
    ]
    table = pd.DataFrame(rows, columns=["image_id", "label", "centre", "group", "fold"])
    scores = {}
    probabilities = {}
    for image_id, member_predictions in predictions.items():
        scores[image_id] = compute_weighted_mean(member_predictions, "score")
        probabilities[image_id] = compute_weighted_mean(member_predictions, "cancer_probability")
    table.insert(1, "score", table.image_id.map(scores).astype(float))
    table.insert(2, "cancer_probability", table.image_id.map(probabilities).astype(float))
    return table


def _compute_grades(table: pd.DataFrame, predictions: Predictions, rule: Rule) -> np.ndarray:
    grades = [apply_rule(rule, predictions[image_id]).grade for image_id in table.image_id]
    return np.array(grades, int)
