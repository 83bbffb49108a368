"""Formatting evaluations as plain text. `unit` is "slides" or "patients" throughout."""

from collections.abc import Iterator, Mapping, Sequence

from panda_kit.evaluation.evaluator import Evaluation
from panda_kit.evaluation.metrics import (
    DETECTION_METRIC_LABELS,
    GRADE_METRIC_LABELS,
    SCORE_METRIC_LABELS,
)

# The JSON key of each list of ids, and what happened to them.
EXCLUSION_NOTES = {
    "ungraded": "without a grade, excluded",
    "unknown": "not in the ground truth, excluded",
    "conflicting": "repeated with other grades, excluded",
}
ID_NOTES = EXCLUSION_NOTES | {
    "missing": "of the ground truth missing here",
    "repeated": "repeated, counted once",
    "unscored": "without a score, so there is no AUC",
}
MAX_LISTED_ID_COUNT = 5
LABEL_WIDTH = 16


def format_evaluation(evaluation: Evaluation, unit: str) -> Iterator[str]:
    """Yield the lines of one submission's metrics, notes and metrics by centre."""
    yield from _format_metrics(evaluation["submission"], evaluation, unit)
    if evaluation["grade_thresholds"]:
        thresholds = ", ".join(f"{threshold:g}" for threshold in evaluation["grade_thresholds"])
        yield f"  note: continuous scores, converted to grades at {thresholds}"
    if evaluation["cancer_threshold"] is not None:
        yield (
            f"  note: the cancer threshold is {evaluation['score_column']} >= "
            f"{evaluation['cancer_threshold']:g}"
        )
    yield from format_id_notes("  note", evaluation)
    if len(evaluation["by_centre"]) > 1:
        for centre, metrics in evaluation["by_centre"].items():
            for line in _format_metrics(centre, metrics, unit):
                yield f"  {line}"


def format_difference(difference: Evaluation, unit: str) -> Iterator[str]:
    """Yield the lines of the paired differences between two submissions."""
    return _format_metrics(f"{difference['first']} minus {difference['second']}", difference, unit)


def format_side_by_side(evaluations: Sequence[Evaluation], unit: str) -> Iterator[str]:
    """Yield a table with one row for each submission."""
    keys = ("accuracy", "kappa", "qwk")
    rows = [["side by side", f"shared {unit}", *(GRADE_METRIC_LABELS[key] for key in keys)]]
    for evaluation in evaluations:
        cells = [_format_estimate(evaluation, key) for key in keys]
        rows.append([evaluation["submission"], f"{evaluation['slides']:,}", *cells])
    return _align_columns(rows)


def format_panel(comparison: Evaluation) -> Iterator[str]:
    """Yield the raters in order of QWK, each submission's rank, and the pairwise kappas."""
    reference = {
        "truth": "the ground truth",
        "consensus": "the panel's consensus, without the reader who is evaluated",
    }[comparison["reference"]]
    yield f"Panel of {len(comparison['readers'])} readers, against {reference}:"
    rows = [["rater", "slides", "quadratic kappa", "sensitivity", "specificity", "mean pairwise"]]
    for rater in sort_raters(comparison):
        rows.append(
            [
                rater.get("reader") or f"* {rater['submission']}",
                f"{rater['slides']:,}",
                _format_estimate(rater, "qwk"),
                _format_value(rater["sensitivity"]),
                _format_value(rater["specificity"]),
                _format_value(rater["mean_pairwise_qwk"]),
            ]
        )
    yield from _align_columns(rows)
    median_qwk = _format_value(comparison["median_reader_qwk"])
    yield f"The readers' median quadratic kappa is {median_qwk}."
    for result in comparison["submissions"]:
        yield (
            f"{result['submission']} ranks {result['rank']} of "
            f"{result['compared_reader_count'] + 1}. By paired 95% intervals, it is above "
            f"{result['significantly_higher_count']} and below "
            f"{result['significantly_lower_count']} of the readers."
        )
    yield from format_id_notes("note on the panel", comparison)
    yield ""
    yield from _format_pairwise_kappas(comparison["pairwise"])


def sort_raters(comparison: Evaluation) -> list[Evaluation]:
    """Return a panel comparison's readers and submissions by descending QWK, undefined last."""
    raters = [*comparison["submissions"], *comparison["readers"]]
    return sorted(raters, key=lambda rater: (rater["qwk"] is None, -(rater["qwk"] or 0)))


def format_id_notes(title: str, id_lists: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Yield a line for each non-empty list of ids under a key of `ID_NOTES`."""
    for key, note in ID_NOTES.items():
        ids = id_lists.get(key, [])
        listed_ids = list(ids[:MAX_LISTED_ID_COUNT])
        if len(ids) > MAX_LISTED_ID_COUNT:
            listed_ids.append("...")
        if ids:
            yield f"{title}: {len(ids):,} {note}: {', '.join(listed_ids)}"


def _format_metrics(title: str, metrics: Evaluation, unit: str) -> Iterator[str]:
    yield f"{title}: {metrics['slides']:,} {unit}"
    for key, label in GRADE_METRIC_LABELS.items():
        yield _format_metric(metrics, key, label, unit)
    for key, label in SCORE_METRIC_LABELS.items():
        if metrics[key] is not None:
            yield _format_metric(metrics, key, label, unit)
    if DETECTION_METRIC_LABELS.keys() <= metrics.keys():
        yield "  at the cancer threshold:"
        for key, label in DETECTION_METRIC_LABELS.items():
            yield _format_metric(metrics, key, f"  {label}", unit)


def _format_metric(metrics: Evaluation, key: str, label: str, unit: str) -> str:
    if metrics[key] is None:
        return f"  {label:<{LABEL_WIDTH}} undefined on these {unit}"
    return f"  {label:<{LABEL_WIDTH}}{metrics[key]:9.6f}  {_format_interval(metrics, key)}".rstrip()


def _format_value(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.3f}"


def _format_interval(metrics: Evaluation, key: str) -> str:
    interval = metrics["intervals"].get(key)
    return f"({interval[0]:.3f} to {interval[1]:.3f})" if interval else ""


def _format_estimate(metrics: Evaluation, key: str) -> str:
    return f"{_format_value(metrics[key])} {_format_interval(metrics, key)}".rstrip()


def _format_pairwise_kappas(pairwise: Evaluation) -> Iterator[str]:
    """Yield the matrix's lower triangle, with numbered columns so that long names fit."""
    names = pairwise["names"]
    rows = [["pairwise quadratic kappa", *(str(number) for number in range(1, len(names)))]]
    for index, (name, kappas) in enumerate(zip(names, pairwise["qwk"], strict=True)):
        cells = ["-" if kappa is None else f"{kappa:.3f}" for kappa in kappas[:index]]
        padding = [""] * (len(names) - 1 - index)
        rows.append([f"{index + 1}. {name}", *cells, *padding])
    return _align_columns(rows)


def _align_columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
