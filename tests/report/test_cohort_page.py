"""The cohort page in a browser, written from results alone."""

from dataclasses import replace

import pytest
from selenium.webdriver.support.select import Select

from panda_kit.bundle import open_bundle
from panda_kit.errors import FailureKind
from panda_kit.grading.results import SlideResult
from panda_kit.inference.aggregation import SlidePrediction
from panda_kit.report import Report
from panda_kit.slides import SlideRef

PANDA_IDS = [prefix.ljust(32, "a") for prefix in ("006f", "191e", "7680", "79c8", "7f8e")]


def make_result(image_id, score=2.2, margin=0.3, **fields):
    prediction = SlidePrediction(round(score), score, 0.9, margin, 0)
    return SlideResult(image_id, "ok", prediction=prediction, pass_count=16, tissue_mm2=5, **fields)


@pytest.fixture
def write_cohort(tmp_path):
    report = Report(tmp_path / "report", open_bundle())

    def write_cohort(results, patient_ids=None):
        slides = [
            SlideRef(result.image_id, tmp_path, patient_id=patient_id)
            for result, patient_id in zip(
                results, patient_ids or [None] * len(results), strict=True
            )
        ]
        report.write_cohort(slides, results)
        return report.index_path

    return write_cohort


def get_ids(page):
    return page.get_texts("td.image_id")


def select_option(page, name, value):
    Select(page.find_element(f"select[name={name}]")).select_by_value(value)


def test_cohort_page_sorts_hashes_by_character_and_numbers_by_value(page, write_cohort):
    expected = [*PANDA_IDS, "slide 2", "Slide 10"]
    page.open_file(write_cohort([make_result(image_id) for image_id in reversed(expected)]))
    page.click_element("th[data-key=image_id]")
    assert get_ids(page) == expected


def test_cohort_page_sorts_by_unrounded_values_with_ungraded_slides_last(chromium, write_cohort):
    results = [
        make_result("high", 2.004, margin=0.2),
        SlideResult("blank", "no_tissue", "no H&E tissue found"),
        make_result("low", 2.001, margin=0.3),
        make_result("middle", 2.002, margin=0.1),
    ]
    chromium.open_file(write_cohort(results))
    assert get_ids(chromium) == ["middle", "high", "low", "blank"]
    for expected in ["low", "middle", "high"], ["high", "middle", "low"]:
        chromium.click_element("th[data-key=score]")
        assert get_ids(chromium) == [*expected, "blank"]
    assert chromium.get_texts("#grades td:nth-child(3)") == ["0", "0", "3", "0", "0", "0"]
    assert chromium.get_texts(".slide-note")[-1] == "No tissue: no H&E tissue found"
    assert "shows no H&E-stained tissue" in chromium.get_text("#ungraded")
    assert "not diagnosis" in chromium.get_text("footer")


def test_cohort_page_filters_by_grade_flag_and_text(page, write_cohort):
    flagged = {"quality_flags": ("blur",), "usable_tissue_fraction": 0.996}
    results = [make_result("a", 1), make_result("b", 4, **flagged), make_result("c", 4)]
    page.open_file(write_cohort([*results, SlideResult("d", "low_quality", "blurred", **flagged)]))
    select_option(page, "grade", "4")
    assert get_ids(page) == ["b", "c"]
    select_option(page, "flag", "blur")
    assert get_ids(page) == ["b"]
    assert page.get_text("td.usable_tissue_fraction") == "99%"
    select_option(page, "grade", "low_quality")
    assert get_ids(page) == ["d"]
    select_option(page, "grade", "")
    select_option(page, "flag", "none")
    page.find_element("input[name=search]").send_keys("C")
    assert get_ids(page) == ["c"]


def test_cohort_page_groups_by_patient(chromium, write_cohort):
    results = [make_result(name, score) for name, score in {"a": 1, "b": 0, "c": 3}.items()]
    results.append(SlideResult("d", "failed", "corrupt"))
    chromium.open_file(write_cohort(results, patient_ids=["<i>1", "2", "<i>1", "2"]))
    assert get_ids(chromium) == ["a", "c", "b", "d"]
    assert chromium.get_texts("tr.patient") == [
        "Patient <i>1 highest ISUP grade: 3, global ISUP grade: 2",
        "Patient 2 ungraded slides: 1",
    ]
    select_option(chromium, "group", "none")
    assert get_ids(chromium) == ["a", "b", "c", "d"]


def test_cohort_page_shows_no_old_score_during_rerun(chromium, write_cohort):
    results = [make_result("a"), make_result("b")]
    write_cohort(results)
    pending = SlideResult("b", "failed", failure_kind=FailureKind.NOT_REACHED)
    chromium.open_file(write_cohort([make_result("a", 4), pending]))
    assert chromium.get_texts("td.score") == ["4.00", ""]
    assert "Pending slides: 1" in chromium.get_text("#pending")


def test_cohort_page_renders_one_page_of_ten_thousand_slides(chromium, write_cohort):
    result = make_result("")
    ids = [f"slide {number}" for number in range(10_000)]
    index_path = write_cohort([replace(result, image_id=image_id) for image_id in reversed(ids)])
    assert sum(path.stat().st_size for path in index_path.parent.glob("assets/*")) < 3_000_000
    chromium.open_file(index_path)
    chromium.click_element("th[data-key=image_id]")
    assert get_ids(chromium) == ids[:200]
    chromium.click_element("#next-rows")
    assert get_ids(chromium) == ids[200:400]
    assert chromium.get_text("#row-range") == "201 to 400 of 10000"
