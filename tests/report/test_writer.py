"""The report's directory and the output rule."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from panda_kit import KitError
from panda_kit.bundle import open_bundle
from panda_kit.cli import main
from panda_kit.errors import FailureKind, OutputExistsError, SlideError
from panda_kit.grading.dispatcher import Dispatcher
from panda_kit.grading.results import SlideResult
from panda_kit.grading.run import grade_slides
from panda_kit.inference.aggregation import aggregate_logits
from panda_kit.inference.options import GradingOptions
from panda_kit.inference.predictor import Predictor
from panda_kit.report import Report
from panda_kit.slides import Slide, SlideRef, find_slides
from panda_kit.tiling import tile_slide

FORMAT_1 = Path(__file__).parents[1] / "stored/format-1"
OPTIONS = GradingOptions(runtime="torch")


@pytest.fixture(scope="module")
def bundle():
    return open_bundle(FORMAT_1 / "bundle")


@pytest.fixture(scope="module")
def graded_slides(bundle):
    """The arguments of `Report.write_slide`, by image id."""
    predictor = Predictor(bundle, OPTIONS)
    graded_slides = {}
    for image_id in "s00", "s05":
        slide = SlideRef(image_id, FORMAT_1 / f"{image_id}.tiff")
        tiled_slide = tile_slide(slide.path, bundle.manifest.tilings, with_attribution=True)
        attribution = predictor.predict(slide.path, tiled_slide, with_attribution=True)
        prediction = aggregate_logits(bundle.manifest, attribution.logits)
        result = SlideResult(image_id, "ok", prediction=prediction, tissue_mm2=1)
        graded_slides[image_id] = slide, result, attribution
    return graded_slides


@pytest.fixture
def write_report(graded_slides):
    """Make the calls that a run makes for these slides."""

    def write_report(report, *image_ids):
        slides, results, _ = zip(*(graded_slides[name] for name in image_ids), strict=True)
        report.check_writable(slides)
        for image_id in image_ids:
            report.write_slide(*graded_slides[image_id])
        report.write_cohort(slides, results)

    return write_report


@pytest.fixture
def report(bundle, tmp_path):
    return Report(tmp_path / "report", bundle)


@pytest.fixture(params=["current", "legacy"])
def existing_report(request, report, write_report):
    if request.param == "legacy":
        shutil.copytree(FORMAT_1 / "outputs/report", report.directory, copy_function=shutil.copy)
    else:
        write_report(report, "s00", "s05")
    return report


def find_file(report, pattern):
    [path] = report.directory.glob(pattern)
    return path


def read_pages(report, pattern="*"):
    paths = report.directory.glob(f"pages/{pattern}")
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def list_page_ids(report):
    return sorted(name[:3] for name in read_pages(report))


def test_report_keeps_pages_and_rows_of_other_slides(existing_report, write_report):
    report = existing_report
    other_pages = read_pages(report, "s05*")
    write_report(report, "s00")
    assert read_pages(report, "s05*") == other_pages
    current, earlier = report.read_entries()
    assert (current.image_id, current.is_from_earlier_run) == ("s00", None)
    assert (earlier.image_id, earlier.is_from_earlier_run, earlier.isup_grade) == ("s05", True, 5)
    assert earlier.page in other_pages
    assert earlier.bundle == report.bundle.label

    (report.directory / "pages" / earlier.page).unlink()
    assert report.read_entries() == [current]


def test_rerun_replaces_own_files_without_overwrite(existing_report, write_report, graded_slides):
    report = replace(existing_report, detail="light")
    assert not report.has_slide(*graded_slides["s00"][:2])
    write_report(report, "s00", "s05")
    assert report.has_slide(*graded_slides["s00"][:2])
    assert "image_id" in find_file(report, "pages/s00*.geojson").read_text()
    assert list_page_ids(report) == ["s00", "s00", "s05", "s05"]


def rename_class(text):
    return text.replace('"Tissue"', '"Stroma"')


def reformat_json(text):
    return json.dumps(json.loads(text), indent=2)


def move_vertex(text):
    return text.replace(".0,", ".5,", 1)


@pytest.mark.parametrize(
    ("edit_text", "delay_seconds"), [(rename_class, 0), (reformat_json, 0), (move_vertex, 60)]
)
def test_edited_geojson_survives_until_overwrite(
    existing_report, write_report, edit_text, delay_seconds, caplog
):
    path = find_file(existing_report, "pages/s00*.geojson")
    edited_text = edit_text(path.read_text())
    assert edited_text != path.read_text()
    path.write_text(edited_text)
    os.utime(path, (0, path.stat().st_mtime + delay_seconds))
    write_report(existing_report, "s00")
    assert path.read_text() == edited_text
    assert f"{path}: has changed" in caplog.text
    write_report(replace(existing_report, overwrite=True), "s00")
    assert path.read_text() != edited_text


@pytest.mark.parametrize("pattern", ["index.html", "pages/s00*.html"])
def test_edited_page_needs_overwrite(existing_report, write_report, graded_slides, pattern):
    path = find_file(existing_report, pattern)
    path.write_text(path.read_text() + "<p>my note</p>")
    with pytest.raises(OutputExistsError, match="--overwrite"):
        existing_report.check_writable([graded_slides["s00"][0]])
    write_report(replace(existing_report, overwrite=True), "s00")
    assert "my note" not in path.read_text()


@pytest.mark.parametrize("name", ["index.html", "assets/style.css", "assets/cohort-data.js"])
def test_check_writable_rejects_another_site(report, write_report, name):
    report.check_writable()
    assert not report.directory.exists()
    (report.directory / "assets").mkdir(parents=True)
    (report.directory / name).write_text("<!doctype html>my site")
    with pytest.raises(OutputExistsError, match=name):
        report.check_writable()
    write_report(replace(report, overwrite=True), "s00")
    assert [entry.image_id for entry in report.read_entries()] == ["s00"]


def test_failed_slide_loses_only_its_unchanged_files(existing_report, graded_slides):
    report = existing_report
    geojson_path = find_file(report, "pages/s05*.geojson")
    geojson_path.write_text("{}")
    slides = [slide for slide, _, _ in graded_slides.values()]
    for kind, expected_ids in {
        FailureKind.NOT_REACHED: ["s00", "s00", "s05", "s05"],
        FailureKind.UNREADABLE: ["s05"],
    }.items():
        report.write_cohort(
            slides, [SlideResult.from_failure(name, kind, "") for name in graded_slides]
        )
        assert list_page_ids(report) == expected_ids
        assert [entry.page for entry in report.read_entries()] == [None, None]
    assert geojson_path.read_text() == "{}"


def test_report_escapes_id_that_is_not_utf8(report, graded_slides):
    slide, result, attribution = graded_slides["s00"]
    slide = replace(slide, image_id=os.fsdecode(b"caf\xe9"))
    result = replace(result, image_id=slide.image_id)
    report.write_slide(slide, result, attribution)
    for _ in range(2):
        report.write_cohort([slide], [result])
    [entry] = report.read_entries()
    assert entry.image_id == r"caf\udce9"
    assert entry.page


def test_unreadable_fine_level_leaves_page_with_overview(report, graded_slides, monkeypatch):
    read_level = Slide.read_level
    errors = [SlideError("s00.tiff", "corrupt tile")]

    def raise_once(*arguments, **options):
        if errors:
            raise errors.pop()
        return read_level(*arguments, **options)

    monkeypatch.setattr(Slide, "read_level", raise_once)
    report.write_slide(*graded_slides["s00"])
    assert "cannot be read: corrupt tile" in find_file(report, "pages/*.html").read_text()


@pytest.fixture
def run_grading(bundle, tmp_path):
    (tmp_path / "in").mkdir()
    for name in "s00", "s05":
        shutil.copy(FORMAT_1 / f"{name}.tiff", tmp_path / "in")

    def run_grading(**options):
        slides = find_slides(tmp_path / "in")
        return grade_slides(slides, bundle, tmp_path / "out.csv", OPTIONS, **options)

    return run_grading


def list_predictions(summary):
    return [(round(result.prediction.score, 4), result.pass_count) for result in summary.results]


def test_run_writes_missing_pages_and_removes_stale_ones(
    run_grading, report, tmp_path, monkeypatch
):
    plain = run_grading()
    iter_results = Dispatcher.iter_results
    with monkeypatch.context() as patch:  # a run that ends early must not discard earlier passes
        patch.setattr(Dispatcher, "iter_results", lambda *args: [next(iter_results(*args))])
        stopped = run_grading(report=report, budget_seconds=1e6)
    assert list_predictions(stopped) == list_predictions(plain)
    assert [entry.page for entry in report.read_entries()] == [None, None]

    reported = run_grading(report=report, budget_seconds=1e6)
    assert list_predictions(reported) == list_predictions(plain)
    assert list_page_ids(report) == ["s00", "s00", "s05", "s05"]

    (tmp_path / "in/s00.tiff").write_bytes(b"corrupt")
    (report.directory / "pages/own.html").write_text("my page")
    assert run_grading(report=report).resumed_count == 1
    assert list_page_ids(report) == ["own", "s05", "s05"]
    find_file(report, "pages/s05*.geojson").unlink()
    assert not report.has_slide(find_slides(tmp_path / "in")[1], reported.results[1])


def test_unwritable_page_costs_no_grade(run_grading, report, monkeypatch):
    report.directory.mkdir()
    (report.directory / "pages").touch()
    with pytest.raises(KitError, match="cannot be written"):
        report.check_writable()
    monkeypatch.setattr(Report, "check_writable", lambda *_: None)
    for result in run_grading(report=report).results:
        assert result.prediction
        assert result.failure_kind is FailureKind.REPORT_FAILED


def test_grade_command_reruns_into_legacy_report(tmp_path):
    outputs = shutil.copytree(FORMAT_1 / "outputs", tmp_path / "outputs", copy_function=shutil.copy)
    arguments = [f"--input={FORMAT_1}/s00.tiff", f"--weights={FORMAT_1}/bundle", "--runtime=torch"]
    arguments += [f"--output={outputs}/one.csv", f"--report={outputs}/report"]
    assert main(["grade", *arguments, "--report-detail=light"]) == 0
    report = Report(outputs / "report", open_bundle())
    assert [bool(entry.page) for entry in report.read_entries()] == [True, True]
    assert '"detail_tiles":{}' in find_file(report, "pages/s00*.html").read_text()
