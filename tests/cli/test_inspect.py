import json

import cv2
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from panda_kit.cli import main
from panda_kit.files import SOFTWARE_TAG
from panda_kit.inspection.preview import (
    ARTEFACT_COLOUR,
    TILE_COLOUR,
    TISSUE_COLOUR,
    UNUSABLE_COLOUR,
)
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP
from testing.degradations import apply_defocus, blend_by_area
from testing.slide_files import render_core, write_raster, write_tiff
from testing.slide_variants import PEN_COLOURS, add_pen_marks
from tests.grading import fault_injection


@pytest.fixture
def slide_directory(tmp_path):
    slide_directory = tmp_path / "slides"
    slide_directory.mkdir()
    write_tiff(
        slide_directory / "good.tiff",
        add_pen_marks(render_core(), PEN_COLOURS["blue"]),
        downsamples=(1, 4),
    )
    write_tiff(slide_directory / "blank.tiff", np.full_like(render_core(), 240))
    write_tiff(slide_directory / "coarse.tiff", render_core(), 8)
    write_raster(slide_directory / "unscaled.png", render_core())
    (slide_directory / "empty.svs").touch()
    return slide_directory


@pytest.fixture
def run_inspect(capsys):
    def run_command(*arguments):
        status = main(["inspect", *map(str, arguments)])
        text = "".join(capsys.readouterr())
        return status, json.loads(text) if "--json" in arguments else text

    return run_command


def test_inspect_prints_slide_as_json(run_inspect, slide_directory):
    status, record = run_inspect(slide_directory / "good.tiff", "--json")
    assert (status, record["width"], record["height"], record["levels"]) == (0, 1024, 512, 2)
    assert record["microns_per_pixel"] == pytest.approx(PANDA_LEVEL1_MPP)
    expected_mm2 = (render_core() < 255).any(axis=2).sum() * (PANDA_LEVEL1_MPP / 1000) ** 2
    assert record["tissue_mm2"] == pytest.approx(expected_mm2, rel=0.1)


def test_inspect_prints_slide_as_text(run_inspect, slide_directory):
    _, text = run_inspect(slide_directory / "good.tiff")
    for expected in "1024 × 512 px", "2 (1×, 4×)", "1.944 µm/px from the resolution tag", "of pen":
        assert expected in text


def test_inspect_lists_rejection_reasons(run_inspect, slide_directory):
    status, text = run_inspect(slide_directory)
    expected_prefixes = [
        "no_tissue blank: no H&E tissue",
        "failed    coarse: too coarse",
        "failed    empty: corrupt",
        "ok        good: TIFF",
        "failed    unscaled: unknown pixel size",
        "1 of 5 can be graded.",
    ]
    assert status == 1
    assert all(map(str.startswith, text.splitlines(), expected_prefixes)), text
    assert len(text.splitlines()) == len(expected_prefixes)


def test_inspect_reports_known_fields_of_rejected_slide(run_inspect, slide_directory):
    record = {slide["image_id"]: slide for slide in run_inspect(slide_directory, "--json")[1]}
    assert record["coarse"]["tissue_mm2"] > 10
    assert (record["unscaled"]["width"], record["unscaled"]["microns_per_pixel"]) == (1024, None)
    assert record["blank"]["tissue_mm2"] == 0


def test_inspect_takes_order_and_pixel_size_from_ids(run_inspect, slide_directory, tmp_path):
    ids = tmp_path / "ids.csv"
    ids.write_text("image_id,mpp\nunscaled,2\ngone,\n")
    _, (scaled, missing) = run_inspect(slide_directory, "--ids", ids, "--json")
    assert (scaled["status"], scaled["scale_origin"]) == ("ok", "the given value")
    assert missing["reason"] == "no such slide"


def test_inspect_counts_tiles_of_requested_bundle(run_inspect, slide_directory, minimal_bundle):
    assert (
        run_inspect(slide_directory / "good.tiff", "--weights", minimal_bundle, "--json")[1][
            "tiles"
        ]
        == 9
    )


def test_preview_shows_tissue_artefacts_and_tiles(run_inspect, slide_directory, tmp_path):
    run_inspect(slide_directory / "good.tiff", "--picture", tmp_path / "a.png")
    pixels = cv2.imread(str(tmp_path / "a.png"))[..., ::-1]
    assert all(
        (pixels == colour).all(axis=2).any()
        for colour in (TISSUE_COLOUR, ARTEFACT_COLOUR, TILE_COLOUR)
    )


def test_previews_beside_slides_are_not_discovered(run_inspect, slide_directory):
    before = run_inspect(slide_directory, "--picture", slide_directory)
    assert len(list(slide_directory.glob("*.preview.png"))) == 3
    assert run_inspect(slide_directory) == before


def test_preview_never_replaces_its_slide(run_inspect, slide_directory):
    slide = slide_directory / "unscaled.png"
    before = slide.read_bytes()
    status, text = run_inspect(slide, "--mpp", 2, "--picture", slide)
    assert (status, slide.read_bytes()) == (2, before)
    assert "is the slide itself" in text


def test_inspect_isolates_reader_crash(cohort, tmp_path, monkeypatch, capsys):
    for name in "a", "crash", "z":
        (tmp_path / f"{name}.tiff").symlink_to(cohort / "s00.tiff")
    monkeypatch.setattr("panda_kit.cli.inspect.inspect_slide", fault_injection.inspect_with_faults)
    assert main(["inspect", str(tmp_path)]) == 1
    printed = capsys.readouterr().out
    assert "crash: the reader crashed (SIGSEGV)" in printed and "2 of 3 can be graded" in printed


def test_inspect_rejects_preview_as_slide(run_inspect, slide_directory, tmp_path):
    run_inspect(slide_directory / "good.tiff", "--picture", tmp_path / "drawn.png")
    status, text = run_inspect(tmp_path / "drawn.png", "--mpp", 2)
    assert status == 1 and "that panda-kit drew" in text


def test_inspect_reports_quality(run_inspect, tmp_path):
    blurred = apply_defocus(render_core(), 8)
    write_tiff(tmp_path / "clean.tiff", render_core())
    write_tiff(tmp_path / "half.tiff", blend_by_area(render_core(), blurred, 0.4))
    write_tiff(tmp_path / "whole.tiff", blurred)
    status, (clean, half, whole) = run_inspect(tmp_path, "--json", "--picture", tmp_path)
    assert status == 1
    assert (clean["usable_tissue_fraction"], clean["quality_flags"]) == (1, [])
    assert clean["core_lengths_mm"] == [pytest.approx(800 * PANDA_LEVEL1_MPP / 1000, rel=0.1)]
    assert (half["status"], half["quality_flags"]) == ("ok", ["blur"])
    assert half["usable_tissue_fraction"] == pytest.approx(0.6, abs=0.12)
    assert half["tiles"] < clean["tiles"]
    assert whole["status"] == "low_quality"
    assert "rescan the slide" in whole["reason"]
    preview = cv2.imread(str(tmp_path / "whole.preview.png"))[..., ::-1]
    assert (preview == UNUSABLE_COLOUR).all(axis=2).any()
    assert "benign result would be withheld" in run_inspect(tmp_path / "half.tiff")[1]


@pytest.mark.parametrize(("policy", "expected_mpp"), [("fallback", 8), ("override", 2)])
def test_inspect_applies_mpp_policy(run_inspect, slide_directory, policy, expected_mpp):
    arguments = ["--mpp", 2, "--mpp-policy", policy, "--json"]
    _, record = run_inspect(slide_directory / "coarse.tiff", *arguments)
    assert record["microns_per_pixel"] == pytest.approx(expected_mpp)


def test_preview_replaces_only_own_unchanged_output(run_inspect, slide_directory):
    target = slide_directory / "unscaled.png"  # another slide
    arguments = [slide_directory / "good.tiff", "--picture", target]
    original = target.read_bytes()
    status, text = run_inspect(*arguments)
    assert (status, target.read_bytes()) == (2, original)
    assert "--overwrite" in text

    assert run_inspect(*arguments, "--overwrite")[0] == 0
    assert run_inspect(*arguments)[0] == 0
    edited = target.read_bytes() + b"note"
    target.write_bytes(edited)
    assert (run_inspect(*arguments)[0], target.read_bytes()) == (2, edited)


@pytest.mark.parametrize(("compress_level", "expected_status"), [(1, 0), (6, 2)])
def test_preview_replaces_legacy_preview_unless_resaved(
    run_inspect, slide_directory, tmp_path, compress_level, expected_status
):
    target = tmp_path / "old.png"
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", SOFTWARE_TAG)
    Image.fromarray(render_core()).save(target, pnginfo=metadata, compress_level=compress_level)
    assert run_inspect(slide_directory / "good.tiff", "--picture", target)[0] == expected_status
