"""A slide's page and its viewer, in Chromium and Firefox."""

import base64
import io
import itertools
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.interaction import POINTER_TOUCH
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

from panda_kit.cli import main
from panda_kit.report.rendering import format_coverage
from panda_kit.slides import open_slide
from testing.slide_variants import read_level1_pixels

UNUSUAL_IDS = [
    "<img src=x onerror=alert(1)>",
    "a\"b'c & #1?%41",
    "{{ 7*7 }}",
    "lab/Größe  007",
    "Case",
    "case",
]
REAL_ID = "006f6aa35a78965c92fffd1fbd53a058"
LEVEL1_MPP = 1.94


def run_grade(directory, *arguments):
    outputs = "--output", directory / "out.csv", "--report", directory / "report"
    return main(["grade", "--runtime=torch", *map(str, arguments + outputs)])


def read_details(directory):
    return pd.read_csv(directory / "out.details.csv", index_col=0, dtype={"gleason_score": str})


def find_page(directory, image_id):
    [path] = directory.glob(f"report/pages/{image_id}.*.html")
    return path


@pytest.fixture(scope="module")
def synthetic_run(tmp_path_factory, cohort, minimal_bundle):
    directory = tmp_path_factory.mktemp("synthetic")
    (directory / "in/lab").mkdir(parents=True)
    for index, image_id in enumerate(UNUSUAL_IDS):
        shutil.copy(cohort / f"s{index:02}.tiff", directory / f"in/{image_id}.tiff")
    (directory / "in/<b>empty.tiff").touch()
    assert run_grade(directory, "--input", directory / "in", "--weights", minimal_bundle) == 1
    return directory


@pytest.fixture(scope="module")
def real_run(tmp_path_factory, real_slides):
    """The starter on a real slide, on two real cores side by side, and on a blurred core."""
    directory = tmp_path_factory.mktemp("real")
    (directory / "in").mkdir()
    shutil.copy(real_slides[0], directory / "in")
    core = read_level1_pixels(real_slides[0], None)
    gap = np.full((len(core), 1000, 3), 255, np.uint8)
    images = {
        "two-cores": np.hstack([core, gap, core[::-1]]),
        "blurred": cv2.GaussianBlur(core, (0, 0), 8 / LEVEL1_MPP),
    }
    for image_id, pixels in images.items():
        Image.fromarray(pixels).save(directory / f"in/{image_id}.png", compress_level=1)
    options = "--mpp", LEVEL1_MPP, "--mpp-policy=fallback"
    assert run_grade(directory, "--input", directory / "in", *options) == 1
    return directory


def get_view(page, data):
    """Return the top left and bottom right corners of the view, in level-0 pixels."""
    viewer, overview = page.get_rectangles("#viewer, .leaflet-overview-pane img")
    corners = np.array([(viewer["left"], viewer["top"]), (viewer["right"], viewer["bottom"])])
    scale = np.divide(data["box"][2:], (overview["width"], overview["height"]))
    return data["box"][:2] + (corners - (overview["left"], overview["top"])) * scale


def assert_view_fits_box(page, data, box):
    view = get_view(page, data)
    x, y, width, height = box
    assert view.mean(0) == pytest.approx([x + width / 2, y + height / 2], abs=0.01 * height)
    assert 1 < min((view[1] - view[0]) / (width, height)) < 1.25


def decode_image(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


def read_viewer_data(path):
    return json.loads(path.read_text().partition('id="viewer-data">')[2].partition("</script>")[0])


def test_pages_show_ids_as_text_and_figures_of_details_table(chromium, synthetic_run):
    page = chromium
    details = read_details(synthetic_run).query("status == 'ok'").sort_values("margin")
    page.open_file(synthetic_run / "report/index.html")
    assert page.get_texts("td.image_id") == [*details.index, "<b>empty"]
    assert "the file is empty" in page.get_texts(".slide-note")[-1]
    page.follow_link("td.image_id a")
    for image_id, row in details.iterrows():
        assert page.get_text("h1") == image_id
        assert page.get_text("#isup").startswith(f"{row.isup_grade:.0f}")
        bins = map(float, page.get_texts("#bins td:nth-child(3)"))
        assert sum(bins) == pytest.approx(row.score, abs=0.03)
        mosaic_score, bag_score = map(float, page.get_texts("#members td:nth-child(4)"))
        assert (2 * mosaic_score + bag_score) / 3 == pytest.approx(row.score, abs=0.01)
        assert page.evaluate_script("[...document.images].every(image => image.naturalWidth > 0)")
        if image_id != details.index[-1]:
            page.follow_link("#next")
    assert page.find_element("#next").get_dom_attribute("href") is None


def test_navigation_follows_sort_order_that_survives_going_back(page, synthetic_run):
    page.open_file(synthetic_run / "report/index.html")
    for _ in range(2):
        page.click_element("th[data-key=score]")
    expected = read_details(synthetic_run).score.sort_values(ascending=False).index.tolist()
    assert page.get_texts("td.image_id") == expected
    page.follow_link("td.image_id a")
    page.driver.back()
    assert page.get_texts("td.image_id") == expected
    page.follow_link("td.image_id a")
    for link, index in ("#next", 1), ("#next", 2), ("#previous", 1):
        page.follow_link(link)
        assert page.get_text("h1") == expected[index]
    page.follow_link("#cohort-link")
    assert page.get_texts("td.image_id") == expected


def test_geojson_link_downloads_file(page, synthetic_run):
    path = find_page(synthetic_run, "case")
    page.open_file(path)
    page.click_element("#geojson")
    download = page.download_directory / path.with_suffix(".geojson").name
    page.wait_until(lambda: download.exists() and download.read_text().endswith("]}"))
    collection = json.loads(download.read_text())
    assert collection == json.loads(path.with_suffix(".geojson").read_text())
    grade = collection["features"][0]["properties"]["measurements"]["ISUP grade"]
    assert grade == read_details(synthetic_run).isup_grade["case"]
    assert page.get_text("h1") == "case"


def test_viewer_pans_and_zooms_by_mouse_keyboard_and_touch(page, real_run):
    path = find_page(real_run, REAL_ID)
    data = read_viewer_data(path)
    page.open_file(path)
    assert_view_fits_box(page, data, data["box"])
    viewer = page.find_element("#viewer")

    def assert_zooms_in(perform_action):
        width = np.ptp(get_view(page, data)[:, 0])
        perform_action()
        page.wait_until(lambda: np.ptp(get_view(page, data)[:, 0]) < 0.9 * width)

    def assert_pans_down(perform_action):
        y = get_view(page, data)[0, 1]
        perform_action()
        page.wait_until(lambda: get_view(page, data)[0, 1] > y + 10)
        page.wait_until(lambda: not page.get_rectangles(".leaflet-pan-anim"))

    def move_fingers(*paths):
        """Each path is a finger's start and end, as offsets from the viewer's centre."""
        actions = ActionBuilder(page.driver)
        for index, (start, end) in enumerate(paths):
            finger = actions.add_pointer_input(POINTER_TOUCH, f"finger{index}")
            finger.create_pointer_move(0, *start, origin=viewer)
            finger.create_pointer_down(button=0)
            for x, y in np.linspace(start, end, 4)[1:].tolist():
                finger.create_pointer_move(30, x, y, origin=viewer)
            finger.create_pointer_up(0)
        actions.perform()

    origin = ScrollOrigin.from_element(viewer)
    assert_zooms_in(ActionChains(page.driver).scroll_from_origin(origin, 0, -200).perform)
    assert_zooms_in(lambda: viewer.send_keys(Keys.ADD))
    assert_pans_down(lambda: viewer.send_keys(Keys.ARROW_DOWN))
    assert_pans_down(ActionChains(page.driver).drag_and_drop_by_offset(viewer, 0, -60).perform)
    assert_pans_down(lambda: move_fingers([(300, 40), (300, -40)]))
    assert_zooms_in(lambda: move_fingers([(-50, 0), (-150, 0)], [(50, 0), (150, 0)]))


def test_viewer_moves_to_clicked_tile_and_core_with_true_scale_bar(page, real_run):
    path = find_page(real_run, "two-cores")
    data = read_viewer_data(path)
    page.open_file(path)
    targets = {
        ".top-tiles figure:nth-child(2) button": data["top_tiles"][1]["crop_box"],
        "#cores tr:nth-child(2) button": data["cores"][1]["box"],
        "#show-all": data["box"],
        "[title='Top tile 1']": data["top_tiles"][0]["crop_box"],
    }
    for selector, box in targets.items():
        page.click_element(selector)
        assert_view_fits_box(page, data, box)

        [viewer, bar] = page.get_rectangles("#viewer, .scale-bar")
        assert viewer["left"] < bar["left"] < bar["right"] < viewer["right"]
        assert viewer["top"] < bar["top"] < bar["bottom"] < viewer["bottom"]
        length, unit = page.get_text(".scale-bar").split()
        [overview] = page.get_rectangles(".leaflet-overview-pane img")
        screen_mpp = data["box"][2] * LEVEL1_MPP / overview["width"]
        expected_microns = float(length) * {"µm": 1, "mm": 1000}[unit]
        assert bar["width"] * screen_mpp == pytest.approx(expected_microns, rel=0.02)
    assert page.get_rectangles(".leaflet-detail-pane img")


def test_viewer_controls_layers_legend_and_markers(page, real_run):
    page.open_file(find_page(real_run, "two-cores"))
    labels = page.get_rectangles(".marker-label")
    assert len(labels) == 8
    for first, second in itertools.combinations(labels, 2):
        distance = max(abs(first[axis] - second[axis]) for axis in "xy")
        assert distance >= first["width"]

    def get_colours(selector, attribute):
        script = f"""[...document.querySelectorAll(arguments[0])]
            .filter(element => element.checkVisibility()).map(element => element.{attribute})"""
        return page.evaluate_script(script, selector)

    page.click_element("#grade")
    [overlay_url] = get_colours(".leaflet-heatmap-pane img", "src")
    overlay = decode_image(overlay_url)
    image_colours = np.unique(overlay[overlay[..., 3] > 0, :3], axis=0).tolist()
    legend_colours = get_colours(".swatch i", "style.backgroundColor")
    assert sorted(legend_colours) == sorted(f"rgb{tuple(colour)}" for colour in image_colours)

    page.find_element("[name=opacity]").send_keys(Keys.ARROW_RIGHT)
    for selector in ".leaflet-heatmap-pane", ".swatch i":
        assert page.find_element(selector).value_of_css_property("opacity") == "0.5"

    page.click_element("#plain")
    assert not page.get_texts(".leaflet-heatmap-pane img, .swatch")
    assert len(page.get_texts(".marker-label")) == 8
    page.click_element("[name=tiles]")
    assert page.get_texts(".marker-label") == ["C0", "C1"]
    page.click_element("[name=cores]")
    assert not page.get_texts(".marker-label")


def test_pages_fit_phone_width(chromium, real_run):
    metrics = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": True}
    chromium.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    try:
        for path in [*real_run.glob("report/pages/*.html"), real_run / "report/index.html"]:
            chromium.open_file(path)
            assert chromium.evaluate_script("document.documentElement.scrollWidth") == 390
        assert max(link["height"] for link in chromium.get_rectangles("td.image_id a")) < 30
    finally:
        chromium.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_page_shows_measurements_of_details_table(chromium, real_run):
    row = read_details(real_run).loc[REAL_ID]
    chromium.open_file(find_page(real_run, REAL_ID))
    assert chromium.get_text("#gleason") == row.gleason_score
    assert f"{row.tumour_length_mm:.1f}" in chromium.get_texts("#cores td")
    assert float(chromium.get_text("#coverage").split("%")[0]) >= 95


def test_low_quality_page_shows_reason_and_regions_but_no_grade(chromium, real_run):
    row = read_details(real_run).loc["blurred"]
    assert row.status == "low_quality"
    chromium.open_file(real_run / "report/index.html")
    chromium.follow_link("a[href^='pages/blurred']")
    assert row.reason in chromium.get_text("#reason")
    assert "blur" in chromium.get_text("#flags")
    assert chromium.get_text("#usable") == format_coverage(row.usable_tissue_fraction)
    assert len(chromium.get_texts(".leaflet-quality-pane img")) == 1
    assert not chromium.get_texts("#isup, #score, #members, .top-tiles, .leaflet-heatmap-pane img")

    text = find_page(real_run, "blurred").with_suffix(".geojson").read_text()
    classes = [
        item["properties"]["classification"]["name"] for item in json.loads(text)["features"]
    ]
    assert classes == ["Tissue", "Unusable"]
    assert "ISUP" not in text


def test_page_holds_slide_pixels_at_one_micron_and_crops_at_level_zero(real_run):
    path = find_page(real_run, REAL_ID)
    data = read_viewer_data(path)
    slide = open_slide(real_run / f"in/{REAL_ID}.tiff")
    detail_mpp = data["detail_downsample"] * slide.microns_per_pixel
    assert detail_mpp == pytest.approx(0.97, abs=0.01)

    key = max(data["detail_tiles"], key=lambda key: len(data["detail_tiles"][key]))
    side = round(data["detail_tile_size"] * data["detail_downsample"])
    x, y = (side * int(index) for index in key.split(","))
    expected = slide.read_region(x, y, side, side, detail_mpp)
    assert np.abs(decode_image(data["detail_tiles"][key]) - expected.astype(int)).mean() < 8

    crop = decode_image(path.read_text().partition('<img src="')[2].partition('"')[0])
    top_tile = data["top_tiles"][0]
    expected = slide.read_region(*top_tile["crop_box"], slide.microns_per_pixel)
    assert np.abs(crop - expected.astype(int)).mean() < 8
    assert len(crop) > top_tile["box"][2] + 150 / slide.microns_per_pixel


def test_blend_page_names_bundles_and_explains_score(chromium, tmp_path, cohort, minimal_bundle):
    starter = Path(__file__).parents[2] / "weights/starter"
    assert (
        run_grade(tmp_path, "--input", cohort / "s03.tiff", "--weights", starter, minimal_bundle)
        == 0
    )
    chromium.open_file(find_page(tmp_path, "s03"))
    names = chromium.get_texts("#bundles td:first-child")
    assert names[0] == "starter"
    rescaled_scores = list(map(float, chromium.get_texts("#bundles td:last-child")))
    assert np.mean(rescaled_scores) == pytest.approx(float(chromium.get_text("#score")), abs=0.011)
    assert chromium.get_texts("#members td:first-child")[-2:] == [
        f"{names[1]}: rows",
        f"{names[1]}: bag",
    ]
    assert " Gleason pattern (starter)" in chromium.get_texts("#viewer-controls label")
    assert "tile model" in chromium.get_text(".explanation")
    chromium.click_element("#grade1")
    assert "whole slides" in chromium.get_text(".explanation")


@pytest.mark.parametrize(
    ("fraction", "expected"), [(1, "100%"), (0.9976, "99.7%"), (0.99999, "99.9%"), (0.29, "29%")]
)
def test_format_coverage_never_rounds_up(fraction, expected):
    assert format_coverage(fraction) == expected
