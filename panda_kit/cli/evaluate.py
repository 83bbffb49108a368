"""The `panda-kit evaluate` command."""

import json
import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from panda_kit.cli.arguments import add_overwrite_argument, parse_file_path
from panda_kit.errors import KitError
from panda_kit.evaluation import formatting
from panda_kit.evaluation.bootstrap import Bootstrap
from panda_kit.evaluation.evaluator import BEST_F1, CancerThreshold, Evaluation, Evaluator
from panda_kit.evaluation.metrics import count_detections
from panda_kit.evaluation.panel import ReaderPanel, compare_with_panel, read_panel, write_consensus
from panda_kit.evaluation.submission import (
    Submission,
    check_truth_independent,
    read_patient_submission,
    read_submission,
)
from panda_kit.files import expand_path
from panda_kit.isup import BIN_COUNT, ROUNDING_THRESHOLDS
from panda_kit.outputs import check_output
from panda_kit.tables import LabelTable, read_labels

MAX_RESAMPLE_COUNT = 100_000
PLOT_OPTIONS = ("plot", "roc_plot", "panel_plot")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument(
        "submissions",
        type=expand_path,
        nargs="*",
        metavar="SUBMISSION",
        help="tables of predicted grades or continuous scores; optional with --panel",
    )
    parser.add_argument(
        "--truth",
        type=expand_path,
        metavar="TABLE",
        help="the true grades by slide or by patient, such as train.csv; optional with --panel",
    )
    parser.add_argument(
        "--panel",
        type=expand_path,
        metavar="TABLE",
        help="compare with readers: a table of image_id and a column of grades for each reader",
    )
    parser.add_argument(
        "--column", metavar="NAME", help="the column of predictions (default: found by its name)"
    )
    parser.add_argument(
        "--grade-thresholds",
        type=_parse_finite_number,
        nargs=BIN_COUNT,
        default=ROUNDING_THRESHOLDS,
        metavar="SCORE",
        help="the continuous scores at which grades 1 to 5 begin (default: 0.5 1.5 2.5 3.5 4.5)",
    )
    parser.add_argument(
        "--cancer-threshold",
        type=_parse_cancer_threshold,
        metavar=f"VALUE|{BEST_F1}",
        help="add cancer detection metrics at this cancer probability or score, or at the one "
        "with the best F1",
    )
    parser.add_argument(
        "--resamples",
        type=int,
        default=Bootstrap.resample_count,
        metavar="N",
        help="the number of bootstrap resamples for the intervals (default: %(default)s)",
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=Bootstrap.seed,
        metavar="N",
        help="the random seed of the bootstrap (default: %(default)s)",
    )
    parser.add_argument(
        "--json", action="store_true", help="print all results as JSON, with every excluded id"
    )
    for option, summary in {
        "--plot": "plot the confusion matrices to this .png, .svg or .pdf file",
        "--roc-plot": "plot the ROC curves for cancer to this .png, .svg or .pdf file",
        "--panel-plot": "plot the comparison with --panel to this .png, .svg or .pdf file",
        "--consensus": "write the consensus grades of --panel to this CSV file",
    }.items():
        parser.add_argument(option, type=parse_file_path, metavar="FILE", help=summary)
    add_overwrite_argument(parser)


def run(arguments: Namespace) -> int:
    """Evaluate the submissions. Return 1 if any of their ids was excluded, and otherwise 0."""
    _validate_arguments(arguments)
    _check_outputs(arguments)
    truth, panel = _read_references(arguments)
    bootstrap = Bootstrap(arguments.resamples, arguments.seed)
    evaluator = Evaluator(truth.labels, bootstrap, arguments.cancer_threshold)
    submissions = [_read_submission(path, arguments, truth) for path in arguments.submissions]
    if arguments.cancer_threshold is not None:
        _check_cancer_scores(evaluator, submissions)
    # The readers' operating points are comparable only with curves on the same slides.
    roc_submissions = list(map(panel.filter_submission, submissions)) if panel else submissions
    if arguments.roc_plot:
        _check_cancer_scores(evaluator, roc_submissions)

    results: Evaluation = {}
    if len(submissions) == 1:
        results |= evaluator.evaluate_submission(submissions[0])
    elif submissions:
        results |= evaluator.compare_submissions(submissions)
    results["unit"] = "patients" if truth.is_by_patient else "slides"
    results["truth"] = {"repeated": truth.repeated_ids, "contradictions": truth.contradictions}
    if panel:
        labels = truth.labels if arguments.truth else None
        results["panel"] = compare_with_panel(panel, submissions, labels, bootstrap)

    if panel and arguments.consensus:
        write_consensus(arguments.consensus, panel, arguments.overwrite)
    if any(getattr(arguments, option) for option in PLOT_OPTIONS):
        _write_plots(arguments, results, evaluator, roc_submissions)
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        print("\n\n".join("\n".join(block) for block in _format_blocks(arguments, results)))
    # Without --truth, a submission's slides outside the panel are expected.
    keys = [key for key in formatting.EXCLUSION_NOTES if arguments.truth or key != "unknown"]
    return int(any(evaluation[key] for evaluation in _list_evaluations(results) for key in keys))


def _parse_finite_number(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise ArgumentTypeError(f"expected a number, got {text!r}")


def _parse_cancer_threshold(text: str) -> CancerThreshold:
    if text.lower() == BEST_F1:
        return BEST_F1
    with suppress(ArgumentTypeError):
        return _parse_finite_number(text)
    raise ArgumentTypeError(f"expected a number or {BEST_F1}, got {text!r}")


def _validate_arguments(arguments: Namespace) -> None:
    if not 0 <= arguments.resamples <= MAX_RESAMPLE_COUNT:
        raise KitError(
            f"--resamples must be from 0 to {MAX_RESAMPLE_COUNT:,}, got {arguments.resamples}"
        )
    if arguments.seed < 0:
        raise KitError(f"--seed must be 0 or more, got {arguments.seed}")
    if list(arguments.grade_thresholds) != sorted(arguments.grade_thresholds):
        raise KitError(
            f"--grade-thresholds must be in ascending order, got {arguments.grade_thresholds}"
        )
    if not arguments.panel and not arguments.truth:
        raise KitError("--truth is required, unless --panel is given")
    if not arguments.panel and not arguments.submissions:
        raise KitError("a SUBMISSION is required, unless --panel is given")
    if not arguments.panel and (arguments.panel_plot or arguments.consensus):
        raise KitError("--panel-plot and --consensus need --panel")
    if not arguments.submissions and (arguments.plot or arguments.roc_plot):
        raise KitError("--plot and --roc-plot need a SUBMISSION")


def _check_outputs(arguments: Namespace) -> None:
    input_paths = [*arguments.submissions, arguments.truth, arguments.panel]
    used_paths = {path.resolve() for path in input_paths if path}
    for option in (*PLOT_OPTIONS, "consensus"):
        path = getattr(arguments, option)
        if path is None:
            continue
        if option in PLOT_OPTIONS:
            from panda_kit.plots import check_plot_path  # matplotlib is slow to import

            check_plot_path(path, arguments.overwrite)
        else:
            check_output(path, arguments.overwrite)
        if path.resolve() in used_paths:
            raise KitError(f"{path}: is also an input or another output of this command")
        used_paths.add(path.resolve())


def _read_references(arguments: Namespace) -> tuple[LabelTable, ReaderPanel | None]:
    """Read the ground truth and the panel. Without --truth, the consensus is the ground truth."""
    if not arguments.truth:
        panel = read_panel(arguments.panel)
        return LabelTable(panel.compute_consensus(), contradictions=[]), panel
    truth = read_labels(arguments.truth, allow_patient_rows=True)
    if not arguments.panel:
        return truth, None
    if truth.is_by_patient:
        raise KitError(f"{arguments.truth}: --panel needs a --truth by slide, got one by patient")
    return truth, read_panel(arguments.panel, [label.image_id for label in truth.labels])


def _read_submission(path: Path, arguments: Namespace, truth: LabelTable) -> Submission:
    if arguments.truth:
        check_truth_independent(arguments.truth, path, arguments.column)
    read = read_patient_submission if truth.is_by_patient else read_submission
    known_ids = [label.image_id for label in truth.labels]
    return read(path, arguments.column, known_ids, arguments.grade_thresholds)


def _check_cancer_scores(evaluator: Evaluator, submissions: Sequence[Submission]) -> None:
    for submission in submissions:
        cancer_scores = evaluator.collect_cancer_scores(submission)
        if cancer_scores is None:
            raise KitError(
                f"{submission.name}: --cancer-threshold and --roc-plot need a cancer_probability "
                "or a score for every graded row, in the table or in its details table"
            )
        is_cancer, _ = cancer_scores
        if is_cancer.all() or not is_cancer.any():
            raise KitError(
                f"{submission.name}: --cancer-threshold and --roc-plot need both benign and cancer "
                f"labels, got only {'cancer' if is_cancer.all() else 'benign'}"
            )


def _list_evaluations(results: Evaluation, with_vote: bool = False) -> list[Evaluation]:
    """Return each submission's evaluation, whether `results` holds none, one or several."""
    if "submission" in results:
        return [results]
    evaluations = list(results.get("submissions", []))
    if with_vote and evaluations:
        evaluations.append(results["majority_vote"])
    return evaluations


def _write_plots(
    arguments: Namespace,
    results: Evaluation,
    evaluator: Evaluator,
    roc_submissions: Sequence[Submission],
) -> None:
    from panda_kit.evaluation import plot  # matplotlib is slow to import

    overwrite = arguments.overwrite
    if arguments.plot:
        evaluations = _list_evaluations(results, with_vote=True)
        plot.plot_confusion_matrices(arguments.plot, evaluations, results["unit"], overwrite)
    if arguments.roc_plot:
        cancer_scores = filter(None, map(evaluator.collect_cancer_scores, roc_submissions))
        curves = [count_detections(is_cancer, scores) for is_cancer, scores in cancer_scores]
        readers = results["panel"]["readers"] if arguments.panel else []
        evaluations = [evaluator.evaluate_submission(submission) for submission in roc_submissions]
        plot.plot_roc_curves(arguments.roc_plot, evaluations, curves, readers, overwrite)
    if arguments.panel_plot:
        plot.plot_panel(arguments.panel_plot, results["panel"], overwrite)


def _format_blocks(arguments: Namespace, results: Evaluation) -> Iterator[Iterable[str]]:
    """Yield the paragraphs of the text output, each as its lines."""
    unit = results["unit"]
    evaluations = _list_evaluations(results, with_vote=True)
    for evaluation in evaluations:
        yield formatting.format_evaluation(evaluation, unit)
    for difference in results.get("differences", []):
        yield formatting.format_difference(difference, unit)
    if "side_by_side" in results:
        yield formatting.format_side_by_side(results["side_by_side"], unit)
    if "panel" in results:
        yield formatting.format_panel(results["panel"])

    notes = []
    if arguments.resamples:
        resampled_by = (evaluations or results["panel"]["readers"])[0]["resampled_by"]
        notes.append(
            f"In brackets: 95% intervals of {arguments.resamples:,} resamples by {resampled_by}."
        )
    if arguments.cancer_threshold == BEST_F1:
        notes.append(
            f"The cancer threshold has the best F1 on these {unit}, so its metrics are optimistic."
        )
    notes += formatting.format_id_notes(str(arguments.truth), results["truth"])
    notes += results["truth"]["contradictions"]
    if notes:
        yield notes
