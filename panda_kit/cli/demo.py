"""The `demo` command: grade four generated slides and write a report."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

import tifffile

from panda_kit.bundle import open_bundle
from panda_kit.cli.arguments import add_overwrite_argument
from panda_kit.errors import OutputExistsError
from panda_kit.files import expand_path
from panda_kit.grading.legacy_outputs import make_legacy_check
from panda_kit.grading.result_tables import ResultTables
from panda_kit.grading.run import grade_slides
from panda_kit.grading.summary import describe_run
from panda_kit.inference.options import GradingOptions
from panda_kit.outputs import check_output, write_output
from panda_kit.report import Report
from panda_kit.slides import SlideRef
from panda_kit.slides.synthetic import SyntheticSlide

DEMO_SLIDES = {
    f"generated-{number}": SyntheticSlide(grade, seed=number)
    for number, grade in enumerate([0, 1, 3, 5], start=1)
}
# The shapes of the three levels of the slides that release 0.1.0 generated.
LEGACY_LEVEL_SHAPES = [(5120, 9216, 3), (1280, 2304, 3), (320, 576, 3)]


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument(
        "--output",
        type=expand_path,
        default=Path("demo"),
        metavar="DIR",
        help="directory for the generated slides, the tables and the report (default: %(default)s)",
    )
    add_overwrite_argument(parser)


def run(arguments: Namespace) -> int:
    """Run the command, and return its exit status."""
    bundle = open_bundle()
    overwrite = arguments.overwrite
    slides_directory = arguments.output / "slides"
    submission_path = arguments.output / "submission.csv"
    report = Report(arguments.output.absolute() / "report", bundle, overwrite)
    slides = [SlideRef(name, slides_directory / f"{name}.tiff") for name in DEMO_SLIDES]

    is_legacy_table = make_legacy_check(submission_path)
    tables = ResultTables(submission_path, slides, bundle.manifest.name, overwrite, is_legacy_table)
    tables.check_writable()
    for slide in slides:
        check_output(slide.path, overwrite, _is_legacy_slide)
    report.check_writable(slides)
    if not overwrite:
        _check_only_demo_slides(slides_directory, submission_path, report)

    for slide in slides:
        with write_output(slide.path, overwrite, _is_legacy_slide) as temporary_path:
            DEMO_SLIDES[slide.image_id].write(temporary_path)
    summary = grade_slides(
        slides, bundle, submission_path, GradingOptions(), report=report, overwrite=overwrite
    )

    print(f"{'slide':<13}{'grade':>6}{'score':>7}")
    for result in summary.results:
        if prediction := result.prediction:
            print(f"{result.image_id:<13}{prediction.isup_grade:>6}{prediction.score:>7.2f}")
    print(describe_run(summary, bundle))
    print(f"Wrote {submission_path} and {report.index_path}.")
    print("These slides are drawings, so their grades say nothing about accuracy.")
    print("To grade your own: panda-kit grade --input DIRECTORY")
    return 0 if all(result.prediction for result in summary.results) else 1


def _check_only_demo_slides(slides_directory: Path, submission_path: Path, report: Report) -> None:
    """Reject a project's directory, even where the kit wrote the files that are in it."""
    image_ids = {
        slides_directory: [path.stem for path in slides_directory.glob("[!.]*")],
        submission_path: _read_image_ids(submission_path),
        report.directory: [entry.image_id for entry in report.read_entries()],
    }
    for path, ids in image_ids.items():
        if other_ids := sorted(set(ids) - DEMO_SLIDES.keys()):
            raise OutputExistsError(
                f"{path}: has slides that are not the demo's, such as {other_ids[0]}; "
                "choose another --output, or pass --overwrite"
            )


def _read_image_ids(submission_path: Path) -> list[str]:
    if not submission_path.is_file():
        return []
    rows = submission_path.read_text("utf-8", "replace").splitlines()[1:]
    return [row.rpartition(",")[0] for row in rows]


def _is_legacy_slide(path: Path) -> bool:
    with suppress(tifffile.TiffFileError), tifffile.TiffFile(path) as tiff:
        shapes = [page.shape for page in tiff.pages]
        return shapes == LEGACY_LEVEL_SHAPES and tiff.pages.first.software == "tifffile.py"
    return False
