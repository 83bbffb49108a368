"""Real files of other scanners, memory limits, regions, arrays, and sharing a slide."""

import csv
import multiprocessing
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from panda_kit.errors import FailureKind, KitError, SlideError
from panda_kit.inspection.inspector import inspect_slide
from panda_kit.slides import SlideRef, assembly, open_array, open_slide
from panda_kit.slides.backends import base, raster, tiff_segments
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP, SyntheticSlide
from panda_kit.tiling import TilingSpec, TissueSelectorSpec
from testing import format_files, scanner_files
from testing.slide_files import (
    compute_mean_difference,
    get_rejection_reason,
    read_level0,
    render_core,
    to_array,
    write_huge,
    write_raster,
    write_tiff,
    zoom_image,
)

TILING = TilingSpec(microns_per_pixel=PANDA_LEVEL1_MPP, tile_size=128, select=TissueSelectorSpec())
# For each file, the pixel size to give, and a part of the reason for which it is rejected.
REAL_FILES = {
    "aperio-jpeg.svs": (None, ""),
    "aperio-jpeg2000-no-mpp.svs": (0.5, ""),
    "fluorescence-dapi.ndpi": (None, "fluorescence"),
    "strips-72dpi.tif": (0.5, ""),
    "tiled-jpeg-bogus-scale.tiff": (0.5, ""),
    "tiled-webp-bogus-scale.tiff": (0.5, ""),
    "blank-grey-25dpi.tif": (2, "no H&E tissue"),
    "sparse-tiles-label-mask.tif": (None, "label mask"),
    "rgb-jpeg-test-pattern.ome.tiff": (2, "no H&E tissue"),
    "three-channel-int8.ome.tif": (None, "not RGB brightfield"),
    "dicom-jpeg-low-power.dcm": (None, "too coarse"),
    "dicom-wrong-colour-tag.dcm": (None, ""),
    "mirax-no-data-folder.mrxs": (None, "data directory"),
    "thumbnails/black-red-green-pen.png": (2, ""),
    "thumbnails/green-pen-loop.png": (2, ""),
    "thumbnails/red-pen-streaks.png": (2, ""),
    "thumbnails/blue-pen-beside-tissue.png": (2, ""),
    "thumbnails/green-pen-over-tissue.png": (2, ""),
    "thumbnails/black-pen-no-tissue.png": (2, "no H&E tissue"),
    "thumbnails/coverslip-edge.png": (2, ""),
    "thumbnails/coverslip-edge-ihc.png": (2, "H&E"),
    "thumbnails/faint-tissue.png": (2, ""),
}


@pytest.fixture(scope="module")
def manifest(shared):
    with (shared / "formats/manifest.csv").open(encoding="utf-8") as file:
        return {row["file"]: row for row in csv.DictReader(file)}


def test_real_files_cover_manifest(manifest):
    assert set(manifest) == set(REAL_FILES)


@pytest.mark.parametrize("name", REAL_FILES)
def test_real_file_matches_manifest(shared, manifest, name):
    path = shared / "formats" / name
    row = manifest[name]
    mpp, expected_reason = REAL_FILES[name]
    inspection = inspect_slide(SlideRef(name, path, mpp), TILING)
    if expected_reason:
        assert expected_reason in inspection.reason
        assert inspection.status != "ok"
    else:  # a thumbnail is much coarser than the 2 µm/px given, which quality control may notice
        is_thumbnail = name.startswith("thumbnails/")
        assert inspection.status in (("ok", "low_quality") if is_thumbnail else ("ok",))
    if row["expect"].startswith("refuse"):
        return
    assert [inspection.width, inspection.height] == [int(row["width"]), int(row["height"])]
    assert inspection.levels == int(row["levels"])
    if row["microns_per_pixel"]:
        assert inspection.microns_per_pixel == pytest.approx(float(row["microns_per_pixel"]), 1e-3)
    else:
        assert "--mpp" in get_rejection_reason(path)
    slide = open_slide(path, mpp)
    slide.backend.icc_profile = None  # the manifest has the stored colours
    expected_mean = [float(row[f"mean_{channel}"]) for channel in "rgb"]
    assert to_array(slide.read_level(0)).mean(axis=(0, 1)) == pytest.approx(expected_mean, abs=0.01)


@pytest.mark.parametrize("downsamples", [(1,), (1, 4, 16)])
def test_read_image_memory_is_proportional_to_tissue(tmp_path, downsamples):
    path = write_huge(tmp_path / "huge.tiff", 50_000, 100_000, downsamples, core_count=1)
    tracemalloc.start()
    image = open_slide(path).read_image(2)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (image.width, image.height) == (6_250, 12_500)
    assert image.sum_darkness(0, 0, 6_250, 12_500) > 0
    assert peak_bytes < 6_250 * 12_500 * 3 / 4


def test_read_level_flattens_only_background_above_memory_budget(tmp_path, monkeypatch):
    background = np.random.default_rng(0).integers(236, 245, (1024, 1024, 3), np.uint8)
    path = write_tiff(tmp_path / "a.tiff", np.vstack([background, render_core()]))
    monkeypatch.setattr(assembly, "MAX_EXACT_BYTES", 0)
    pixels = read_level0(path)
    assert (pixels[512:1024] == 240).all()
    assert np.array_equal(pixels[1024:], render_core())


def test_read_image_rejects_slide_above_each_limit(tmp_path, monkeypatch):
    path = write_huge(tmp_path / "huge.tiff", 50_000, 50_000, (1,), core_count=1, mpp=2)
    assert "the limit is 6,000 mm²" in get_rejection_reason(path)
    monkeypatch.setattr(assembly, "MAX_IMAGE_BYTES", 10**6)
    path = write_tiff(tmp_path / "a.tiff", render_core())
    assert "of tissue at the requested pixel size" in get_rejection_reason(path)
    monkeypatch.setattr(base, "MAX_SEGMENT_PIXELS", 10**5)
    with pytest.raises(SlideError, match="Save it as a tiled TIFF") as raised:
        open_slide(write_raster(tmp_path / "a.png", render_core()))
    assert raised.value.kind == FailureKind.TOO_LARGE


def count_calls(monkeypatch, owner, name):
    """Return a list that grows by one item for each call of an attribute."""
    calls = []
    function = getattr(owner, name)

    def record_call(*arguments):
        calls.append(name)
        return function(*arguments)

    monkeypatch.setattr(owner, name, record_call)
    return calls


def test_read_region_decodes_only_tiles_under_box(tmp_path, monkeypatch):
    slide = open_slide(write_tiff(tmp_path / "a.tiff", render_core(), tile=(64, 64)))
    calls = count_calls(monkeypatch, tiff_segments.SegmentGrid, "decode_group")
    pixels = slide.read_region(500, 260, 40, 40, PANDA_LEVEL1_MPP)
    assert np.array_equal(pixels, render_core()[260:300, 500:540])
    assert len(calls) == 2


def test_read_region_decodes_png_once(tmp_path, monkeypatch):
    slide = open_slide(write_raster(tmp_path / "a.png", render_core()), 2)
    calls = count_calls(monkeypatch, raster, "decode_with_opencv")
    for x in 0, 600:
        assert np.array_equal(slide.read_region(x, 0, 99, 512, 2), render_core()[:, x : x + 99])
    assert len(calls) == 1


@pytest.mark.parametrize("zoom", [2, 1 / 3])
def test_read_region_resamples_and_pads_with_white(zoom):
    pixels = open_array(render_core(), 2).read_region(-60, 0, 600, 480, 2 / zoom)
    padded = np.pad(render_core()[:480, :540], [(0, 0), (60, 0), (0, 0)], constant_values=255)
    assert compute_mean_difference(pixels, zoom_image(padded, zoom)) < 1


def test_open_array_reads_pixels_at_given_size():
    slide = open_array(render_core(), 1)
    assert np.array_equal(to_array(slide.read_image(2)), zoom_image(render_core(), 1 / 2))


@pytest.mark.parametrize(
    ("pixels", "mpp", "message"),
    [
        (np.zeros((8, 8), np.uint8), 1, r"shape .* got \(8, 8\)"),
        (np.zeros((0, 8, 3), np.uint8), 1, "shape"),
        (np.zeros((8, 8, 3)), 1, "dtype must be uint8, got float64"),
        (np.zeros((8, 8, 3), np.uint8), 0, "mpp must be finite"),
    ],
)
def test_open_array_rejects_invalid_input(pixels, mpp, message):
    with pytest.raises(KitError, match=message):
        open_array(pixels, mpp)


@pytest.fixture(params=["PANDA", "OpenSlide", "CZI", "OME-Zarr", "DICOM"])
def slide(request, tmp_path):
    pixels = render_core()
    match request.param:
        case "OpenSlide":
            path = scanner_files.write_philips(tmp_path / "a.tiff", pixels)
        case "CZI":
            path = format_files.write_czi(tmp_path / "a.czi", {(0, 0): [pixels]})
        case "OME-Zarr":
            path = format_files.write_ome_zarr(tmp_path / "a.zarr", [pixels])
        case "DICOM":
            path = format_files.write_dicom(tmp_path / "a.dcm", pixels)
        case _:
            path = SyntheticSlide(2, 0, 1024, 1024, 1200).write(tmp_path / "a.tiff", False)
    return open_slide(path)


def test_slide_is_shared_between_threads(slide):
    expected = to_array(slide.read_image(PANDA_LEVEL1_MPP))
    with ThreadPoolExecutor(4) as pool:
        for image in pool.map(slide.read_image, [PANDA_LEVEL1_MPP] * 12):
            assert np.array_equal(to_array(image), expected)


# zarr's I/O threads outlive a read, so a process that has used it cannot fork safely.
@pytest.mark.parametrize("slide", ["PANDA", "OpenSlide", "CZI", "DICOM"], indirect=True)
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_slide_is_shared_between_forked_processes(slide):
    expected = to_array(slide.read_image(PANDA_LEVEL1_MPP))

    def assert_same_pixels():
        assert np.array_equal(to_array(slide.read_image(PANDA_LEVEL1_MPP)), expected)

    context = multiprocessing.get_context("fork")
    children = [context.Process(target=assert_same_pixels, daemon=True) for _ in range(3)]
    for child in children:
        child.start()
    assert_same_pixels()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0, 0]
