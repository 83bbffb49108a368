"""The formats that OpenSlide reads."""

import numpy as np
import pytest

from panda_kit.slides import open_slide
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP
from testing import scanner_files
from testing.slide_files import (
    get_rejection_reason,
    render_core,
    zoom_image,
)


def test_read_image_ignores_philips_level_padding(tmp_path):
    path = scanner_files.write_philips(tmp_path / "a.tiff", render_core())
    image = open_slide(path).read_image(4 * PANDA_LEVEL1_MPP)
    assert image.microns_per_pixel == pytest.approx(4 * PANDA_LEVEL1_MPP)
    assert np.array_equal(image.crop(0, 0, 256, 128), zoom_image(render_core(), 1 / 4))


def test_size_limits_apply_to_scanned_area(tmp_path):
    canvas_size = 272_128, 294_144
    slide = open_slide(scanner_files.write_mirax(tmp_path / "a.mrxs", render_core(), canvas_size))
    image = slide.read_image(PANDA_LEVEL1_MPP)
    assert (image.width, image.height) == canvas_size
    assert np.array_equal(image.crop(0, 0, 1024, 512), render_core())


@pytest.mark.parametrize("name", ["Slidedat.ini", "Index.dat", "Data0000.dat"])
def test_open_slide_names_missing_mirax_file(tmp_path, name):
    path = scanner_files.write_mirax(tmp_path / "a.mrxs", render_core())
    (tmp_path / "a" / name).unlink()
    assert get_rejection_reason(path).endswith(f"missing: a/{name}")


def test_open_slide_names_missing_hamamatsu_files(tmp_path):
    path = tmp_path / "a.vms"
    path.write_text("[Virtual Microscope Specimen]\nImageFile=a0.jpg\nImageFile(1,0)=a1.jpg\n")
    assert get_rejection_reason(path).endswith("missing: a0.jpg, a1.jpg")
