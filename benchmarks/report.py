"""The size of a slide's page, and the time to write and open the report's pages."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import cv2
import numpy as np
import tifffile

from benchmarks.runs import DATA, print_table
from panda_kit import Grader
from panda_kit.grading.results import SlideResult
from panda_kit.inference.aggregation import SlidePrediction, aggregate_logits
from panda_kit.measurements import measure_slide
from panda_kit.report import Report, ReportDetail
from panda_kit.slides import SlideRef, open_slide
from panda_kit.tiling import tile_slide
from testing.browser import start_browser

MEDIAN_SIDE_PX = 16384
CORE_COPY_COUNT = 4
WAIT_FOR_PAINT = "requestAnimationFrame(() => setTimeout(arguments[0]))"
SORT_BY_NAME = "document.querySelector('th[data-key=image_id]').click();"


def time_script(driver: Any, script: str = "", path: Path | None = None) -> float:
    """Return the seconds to open `path`, run `script` and paint."""
    start_time = time.monotonic()
    if path:
        driver.get(path.as_uri())
    driver.execute_async_script(script + WAIT_FOR_PAINT)
    return time.monotonic() - start_time


def benchmark_slide(
    grader: Grader, driver: Any, path: Path, directory: Path
) -> Iterator[tuple[str, str]]:
    manifest = grader.bundle.manifest
    slide = SlideRef(path.stem, path)
    tiled_slide = tile_slide(path, manifest.tilings, with_attribution=True)
    attribution = grader.predict(path, tiled_slide, with_attribution=True)
    prediction = aggregate_logits(manifest, attribution.logits)
    result = SlideResult(
        slide.image_id,
        "ok",
        prediction=prediction,
        tissue_mm2=tiled_slide.tissue_mm2,
        measurements=measure_slide(manifest, prediction, attribution.regions, tiled_slide),
    )
    for detail in get_args(ReportDetail):
        report = Report(directory / f"{path.stem}-{detail}", grader.bundle, detail=detail)
        report.write_cohort([slide], [result])
        start_time = time.monotonic()
        report.write_slide(slide, result, attribution)
        write_seconds = time.monotonic() - start_time
        megabytes = sum(file.stat().st_size for file in report.directory.glob("pages/[!.]*")) / 1e6
        open_seconds = time_script(driver, path=next(report.directory.glob("pages/*.html")))
        yield (
            f"{path.stem[:8]}, {tiled_slide.tissue_mm2:.1f} mm², {detail}",
            f"{megabytes:.2f} MB; written in {write_seconds:.2f} s; opens in {open_seconds:.2f} s",
        )


def benchmark_cohort(
    grader: Grader, driver: Any, count: int, directory: Path
) -> Iterator[tuple[str, str]]:
    rng = np.random.default_rng(0)
    results = [
        SlideResult(
            rng.bytes(16).hex(),
            "ok",
            prediction=SlidePrediction(round(score), score, 0.5, score % 0.5, 0),
        )
        for score in rng.uniform(0, 5, count).tolist()
    ]
    slides = [
        SlideRef(result.image_id, directory, patient_id=f"patient {index // 12}")
        for index, result in enumerate(results)
    ]
    report = Report(directory / "cohort", grader.bundle)
    start_time = time.monotonic()
    report.write_cohort(slides, results)
    yield f"{count:,} slides: write the cohort page", f"{time.monotonic() - start_time:.2f} s"
    yield f"{count:,} slides: open it", f"{time_script(driver, path=report.index_path):.2f} s"
    yield f"{count:,} slides: sort it by name", f"{time_script(driver, SORT_BY_NAME):.2f} s"


def write_median_slide(path: Path) -> Path:
    """Write 5.3 mm² of real level-0 tissue, a typical biopsy's area, as a tiled pyramid."""
    slide = open_slide(next(DATA.glob("panda/train_images/006f6aa3*")))
    core = slide.read_region(0, 0, slide.width, slide.height, slide.microns_per_pixel)
    level = np.full((MEDIAN_SIDE_PX, MEDIAN_SIDE_PX, 3), 255, np.uint8)
    for index in range(CORE_COPY_COUNT):
        left = index * 2 * slide.width
        level[: slide.height, left : left + slide.width] = core
    with tifffile.TiffWriter(path) as tiff:
        for index, downsample in enumerate([1, 4, 16]):
            tiff.write(
                cv2.resize(level, None, None, 1 / downsample, 1 / downsample, cv2.INTER_AREA),
                tile=(512, 512),
                compression="jpeg",
                subfiletype=int(index > 0),
                resolution=(1e4 / slide.microns_per_pixel / downsample,) * 2,
                resolutionunit="centimeter",
                metadata=None,
            )
    return path


def run_benchmarks(slide_count: int) -> None:
    grader = Grader()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with start_browser("chromium", directory) as driver:
            small_path = next(DATA.glob("panda/train_images/006f6aa3*"))
            for path in small_path, write_median_slide(directory / "median.tiff"):
                print_table(benchmark_slide(grader, driver, path, directory))
            print_table(benchmark_cohort(grader, driver, slide_count, directory))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slide-count", type=int, default=10_000, help="rows of the cohort page")
    run_benchmarks(parser.parse_args().slide_count)
