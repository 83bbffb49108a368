"""The model card of a bundle trained on slides, and the scores in its manifest."""

import math
from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from panda_kit.bundle import ReportedScore
from panda_kit.evaluation import compute_confusion_matrix, compute_quadratic_kappa
from panda_kit.isup import GRADES, threshold_score
from panda_kit.models.presets import ENCODER_PRESETS
from train.engine.model_card import format_table, render_card
from train.slides.cohort import Cohort
from train.slides.out_of_fold import TrainingResults
from train.specs import CohortRecipe, ModelSpec, SlideRecipe, StackSpec

MAX_NAMED_CENTRES = 4


def describe_data(results: TrainingResults) -> str:
    """Return the manifest's `training_data`, such as "10,616 slides from karolinska, radboud"."""
    description = f"{len(results.out_of_fold):,} slides"
    centres = sorted(results.out_of_fold.centre.dropna().unique())
    if len(centres) > MAX_NAMED_CENTRES:
        return f"{description} from {len(centres)} centres"
    return f"{description} from {', '.join(centres)}" if centres else description


def compute_scores(results: TrainingResults) -> tuple[ReportedScore, ...]:
    """Return the test and out-of-fold QWK, overall and by centre, wherever it is defined."""
    tables = {"held out for the test": results.test, "out of fold": results.scored_slides}
    scores = []
    for split_name, table in tables.items():
        for centre, rows in _split_by_centre(table):
            qwk = compute_quadratic_kappa(rows.label, rows.isup_grade) if len(rows) else math.nan
            if math.isfinite(qwk):
                data = f"{len(rows):,} slides of {centre}, {split_name}"
                scores.append(ReportedScore(measure="QWK", value=round(qwk, 4), data=data))
    return tuple(scores)


def render_model_card(recipe: SlideRecipe, cohort: Cohort, results: TrainingResults) -> str:
    """Return the Markdown model card of a `SlideRecipe`."""
    models = recipe.models.values()
    return render_card(
        "train.slides",
        "ensemble_card",
        **get_card_context(recipe, cohort, results),
        encoder_licences={
            model.encoder: ENCODER_PRESETS[model.encoder].licence
            for model in models
            if model.encoder
        },
        model_table=_format_model_table(recipe, results.out_of_fold),
        selects_epochs=any(model.fit.keep_best or model.fit.patience for model in models),
        reuses_scores=any(group.score_dependencies for group in recipe.member_groups.values()),
    )


def get_card_context(
    recipe: CohortRecipe, cohort: Cohort, results: TrainingResults
) -> dict[str, Any]:
    """Return the variables of the template `base_card`."""
    scored = results.scored_slides
    return {
        "title": recipe.name,
        "recipe": recipe,
        "cohort": cohort,
        "results": results,
        "rounded_qwk": format_qwk(scored.label, threshold_score(scored.score)),
        "format_agreement_table": _format_agreement_table,
        "format_confusion_table": _format_confusion_table,
        "format_grade_counts": _format_grade_counts,
    }


def format_qwk(labels: ArrayLike, grades: ArrayLike) -> str:
    """Return the QWK with three decimals, or "undefined"."""
    qwk = compute_quadratic_kappa(labels, grades)
    return f"{qwk:.3f}" if math.isfinite(qwk) else "undefined"


def _format_agreement_table(table: pd.DataFrame) -> str:
    rows = []
    for centre, slides in _split_by_centre(table):
        accuracy = (slides.label == slides.isup_grade).mean()
        qwk = format_qwk(slides.label, slides.isup_grade)
        rows.append([centre, len(slides), qwk, f"{accuracy:.3f}"])
    return format_table(["slides of", "count", "QWK", "accuracy"], rows)


def _format_confusion_table(table: pd.DataFrame) -> str:
    matrix = compute_confusion_matrix(table.label, table.isup_grade)
    header = ["label", *(f"graded {grade}" for grade in GRADES)]
    return format_table(header, ([grade, *matrix[grade]] for grade in GRADES))


def _format_grade_counts(table: pd.DataFrame) -> str:
    rows = [
        [centre, *((slides.label == grade).sum() for grade in GRADES)]
        for centre, slides in _split_by_centre(table)
    ]
    return format_table(["slides of", *(f"ISUP {grade}" for grade in GRADES)], rows)


def _format_model_table(recipe: SlideRecipe, table: pd.DataFrame) -> str:
    rows = []
    for name, group in recipe.member_groups.items():
        scored = table.dropna(subset=f"{name}_score")
        folds = ["none" if fold is None else str(fold) for fold in recipe.get_folds(group)]
        removed_count = (table[f"{name}_kept"] == 0).sum() if f"{name}_kept" in table else 0
        qwk = format_qwk(scored.label, threshold_score(scored[f"{name}_score"]))
        is_member = "yes" if group.weight else "no"
        rows.append([name, _describe_group(group), ", ".join(folds), is_member, removed_count, qwk])
    header = ["model", "backbone", "held-out folds", "in the ensemble", "labels removed", "QWK"]
    return format_table(header, rows)


def _describe_group(group: ModelSpec | StackSpec) -> str:
    if isinstance(group, StackSpec):
        return f"{group.learner.kind} on {', '.join(group.inputs)}"
    assert group.network.backbone
    name = group.network.backbone.name
    return f"{name} (frozen)" if group.frozen else name


def _split_by_centre(table: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    return [("all centres", table), *table.groupby("centre")]
