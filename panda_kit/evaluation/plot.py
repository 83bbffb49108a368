"""Plots of evaluations: confusion matrices, ROC curves and the comparison with a panel."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from panda_kit.evaluation.evaluator import Evaluation
from panda_kit.evaluation.formatting import sort_raters
from panda_kit.evaluation.metrics import ThresholdCounts
from panda_kit.isup import GRADES
from panda_kit.plots import write_plot

MAX_COLUMN_COUNT = 4
MAX_MATRIX_COUNT = 64  # above this, the matrices by centre are omitted
MAX_NAME_LENGTH = 40
MAX_CENTRE_LENGTH = 16
MAX_ANNOTATED_RATER_COUNT = 25  # above this, the pairwise matrix has colours only
DARK_CELL_FRACTION = 0.55  # of the colour range; darker cells get white text
READER_COLOUR = "dimgrey"
SUBMISSION_COLOUR = "tab:red"


def plot_confusion_matrices(
    path: Path, evaluations: Sequence[Evaluation], unit: str, overwrite: bool = False
) -> None:
    """Plot a confusion matrix for each submission, and for each centre if there are several."""
    matrix_count = sum(1 + len(evaluation["by_centre"]) for evaluation in evaluations)
    subplots = []
    for evaluation in evaluations:
        subplots.append((evaluation["submission"], "all", evaluation))
        if matrix_count <= MAX_MATRIX_COUNT and len(evaluation["by_centre"]) > 1:
            for centre, metrics in evaluation["by_centre"].items():
                subplots.append((evaluation["submission"], centre, metrics))
    # With two centres, three columns give each submission its own row.
    column_count = 3 if len(subplots) % 3 == 0 else min(MAX_COLUMN_COUNT, len(subplots))
    row_count = math.ceil(len(subplots) / column_count)
    with write_plot(path, 3.7 * column_count, 4.3 * row_count, overwrite) as figure:
        for number, (name, centre, metrics) in enumerate(subplots, 1):
            axes = figure.add_subplot(row_count, column_count, number)
            _draw_confusion_matrix(axes, np.array(metrics["confusion_matrix"]))
            subtitle = f"{centre[:MAX_CENTRE_LENGTH]}: {metrics['slides']:,} {unit}"
            if metrics["qwk"] is not None:
                subtitle += f", QWK {metrics['qwk']:.3f}"
            axes.set_title(f"{_truncate_name(name)}\n{subtitle}", fontsize=10)


def plot_roc_curves(
    path: Path,
    evaluations: Sequence[Evaluation],
    curves: Sequence[ThresholdCounts],
    readers: Sequence[Evaluation] = (),
    overwrite: bool = False,
) -> None:
    """Plot each submission's ROC curve for cancer detection, with its operating points.

    Args:
        path: The output file.
        evaluations: Each submission's evaluation.
        curves: Each submission's counts at every threshold.
        readers: The panel's readers, each of whom is drawn as one point.
        overwrite: Whether a file that the kit did not write, or that changed, may be replaced.
    """
    with write_plot(path, 6, 6, overwrite) as figure:
        axes = figure.add_subplot()
        axes.plot([0, 1], [0, 1], color="lightgrey", linestyle=":")
        for evaluation, counts in zip(evaluations, curves, strict=True):
            _draw_roc_curve(axes, evaluation, counts)
        readers = [
            reader
            for reader in readers
            if None not in (reader["sensitivity"], reader["specificity"])
        ]
        if readers:
            axes.scatter(
                [1 - reader["specificity"] for reader in readers],
                [reader["sensitivity"] for reader in readers],
                color=READER_COLOUR,
                marker="x",
                label="readers",
            )
        axes.set(xlabel="1 - specificity", ylabel="sensitivity", title="Cancer detection", aspect=1)
        axes.legend(loc="lower right", fontsize=9)


def plot_panel(path: Path, comparison: Evaluation, overwrite: bool = False) -> None:
    """Plot each rater's QWK against the reference, beside the matrix of pairwise QWKs."""
    rater_count = len(comparison["pairwise"]["names"])
    height = max(4.5, 2.5 + 0.33 * min(rater_count, MAX_ANNOTATED_RATER_COUNT), 0.16 * rater_count)
    with write_plot(path, 6 + height, height, overwrite) as figure:
        ranking_axes, matrix_axes = figure.subplots(1, 2, width_ratios=[5, height])
        _draw_ranking(ranking_axes, comparison)
        _draw_pairwise_kappas(matrix_axes, comparison["pairwise"])


def _truncate_name(name: str) -> str:
    return name if len(name) <= MAX_NAME_LENGTH else f"…{name[1 - MAX_NAME_LENGTH :]}"


def _draw_cell_text(axes: Axes, row: int, column: int, text: str, fraction: float) -> None:
    colour = "white" if fraction > DARK_CELL_FRACTION else "black"
    axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)


def _draw_confusion_matrix(axes: Axes, counts: np.ndarray) -> None:
    row_fractions = counts / counts.sum(1, keepdims=True).clip(min=1)
    axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        _draw_cell_text(axes, row, column, str(count), row_fractions[row, column])
    axes.set(xlabel="predicted grade", ylabel="true grade", xticks=GRADES, yticks=GRADES)


def _draw_roc_curve(axes: Axes, evaluation: Evaluation, counts: ThresholdCounts) -> None:
    false_positive_rates = np.append(0, counts.false_positives / counts.false_positives[-1])
    true_positive_rates = np.append(0, counts.true_positives / counts.true_positives[-1])
    # The label starts with "AUC" because matplotlib hides one that starts with an underscore.
    name = _truncate_name(evaluation["submission"])
    label = f"AUC {evaluation['roc_auc']:.3f} (n = {evaluation['slides']:,}): {name}"
    (line,) = axes.plot(false_positive_rates, true_positive_rates, label=label)
    operating_points = [("", "o", "grade above 0")]
    if evaluation["cancer_threshold"] is not None:
        condition = f"{evaluation['score_column']} ≥ {evaluation['cancer_threshold']:.3g}"
        operating_points.append(("detection_", "^", condition))
    for prefix, marker, condition in operating_points:
        axes.plot(
            1 - evaluation[f"{prefix}specificity"],
            evaluation[f"{prefix}sensitivity"],
            marker,
            color=line.get_color(),
            label=condition,
        )


def _draw_ranking(axes: Axes, comparison: Evaluation) -> None:
    raters = sort_raters(comparison)
    for index, rater in enumerate(raters):
        colour = READER_COLOUR if "reader" in rater else SUBMISSION_COLOUR
        interval = rater["intervals"].get("qwk")
        if interval:
            axes.plot(interval, [index, index], color=colour)
        if rater["qwk"] is not None:
            axes.plot(rater["qwk"], index, "o", color=colour)
    if comparison["median_reader_qwk"] is not None:
        axes.axvline(comparison["median_reader_qwk"], color=READER_COLOUR, linestyle=":")
    names = [_truncate_name(rater.get("reader") or rater["submission"]) for rater in raters]
    axes.set_yticks(range(len(raters)), names, fontsize=9)
    reference = "ground truth" if comparison["reference"] == "truth" else "consensus"
    axes.set(
        ylim=(len(raters) - 0.5, -0.5),
        xlabel="QWK with 95% interval; dotted: readers' median",
        title=f"Agreement with the {reference}",
    )


def _draw_pairwise_kappas(axes: Axes, pairwise: Evaluation) -> None:
    kappas = np.array(pairwise["qwk"], float)
    np.fill_diagonal(kappas, np.nan)
    image = axes.imshow(kappas, cmap="Blues", vmin=0, vmax=1)
    if len(kappas) > MAX_ANNOTATED_RATER_COUNT:
        axes.figure.colorbar(image, ax=axes)
    else:
        for row, column in np.argwhere(np.isfinite(kappas)):
            _draw_cell_text(axes, row, column, f"{kappas[row, column]:.2f}", kappas[row, column])
    names = [_truncate_name(name) for name in pairwise["names"]]
    axes.set_xticks(range(len(names)), names, rotation=90, fontsize=9)
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.set_title("Pairwise QWK")
