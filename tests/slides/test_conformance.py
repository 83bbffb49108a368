"""Every backend gives the same real tissue the same pixels, pixel size and coordinates."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
import pytest
import tifffile
import wsidicom
from PIL import ExifTags, Image
from pydicom import uid

from panda_kit.errors import FailureKind, SlideError
from panda_kit.slides import find_slides, open_slide
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP as MPP
from testing import format_files, scanner_files
from testing.slide_files import (
    LABEL_COLOUR,
    compute_mean_difference,
    render_label,
    to_array,
    write_ome,
    write_raster,
    write_tiff,
    zoom_image,
)

JPEG_DIFFERENCE = 3  # mean absolute, in 8-bit levels


@dataclass(frozen=True)
class Case:
    """A file's name and writer, and what reading it must give."""

    file_name: str
    write: Callable
    format: str
    max_difference: float = 0
    states_mpp: bool = True
    origin: tuple[int, int] = (0, 0)


def make_writer(write, transform=np.asarray, **options):
    return lambda path, pixels: write(path, transform(pixels), **options)


def to_12_bits(pixels):
    return pixels * np.uint16(16)


def to_z_stack(pixels):
    """Return focal planes of which neither the first nor the middle one is the sharpest."""
    return [cv2.GaussianBlur(pixels, (0, 0), sigma) for sigma in (4, 2, 1)] + [pixels]


def to_list(pixels):
    return [pixels]


def write_ome_with_label(path, pixels):
    sizes = {"PhysicalSizeX": MPP, "PhysicalSizeY": MPP}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(render_label(), photometric="rgb", metadata={"Name": "label image", **sizes})
        tiff.write(pixels, photometric="rgb", tile=(256, 256), metadata=sizes)
    return path


def write_oriented_tiff(path, pixels):
    return write_tiff(path, np.rot90(pixels), extratags=[(274, "H", 1, 6)])


def write_oriented_jpeg(path, pixels):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 8
    Image.fromarray(np.rot90(pixels, -1)).save(path, exif=exif, quality=95)
    return path


def write_cmyk_jpeg(path, pixels):
    Image.fromarray(pixels).convert("CMYK").save(path, quality=95)
    return path


def write_narrow_pixels(path, pixels):
    resolution = 2e4 / MPP, 1e4 / MPP
    stored = pixels.repeat(2, axis=1)
    return write_tiff(path, stored, None, resolution=resolution, resolutionunit="centimeter")


def write_czi_scenes(path, pixels):
    scenes = {(-5000, 700): [pixels[:, :300]], (-4700, 700): to_z_stack(pixels[:, 300:])}
    return format_files.write_czi(path, scenes)


def write_bgr_zarr(path, pixels):
    channels = [{"color": colour} for colour in ("0000FF", "00FF00", "FF0000")]
    return format_files.write_ome_zarr(path, [pixels[..., ::-1]], omero={"channels": channels})


def write_with_wsidicom(path, pixels):
    """Transcode a series with wsidicom's writer, into a concatenation of several files."""
    source = path.parent.with_name(f"{path.parent.name}-source")
    source.mkdir()
    format_files.write_dicom(source / "a.dcm", pixels)
    with wsidicom.WsiDicom.open(source) as slide:
        paths = slide.save(
            path.parent,
            workers=1,
            transcoding=wsidicom.codec.JpegLsSettings(),
            force_transcoding=True,
            concatenation=wsidicom.options.ConcatenationByFrames(3),
        )
    return path.with_name(paths[0].name)


def make_dicom_case(max_difference=0, transform=np.asarray, file_name="a.dcm", **options):
    write = make_writer(format_files.write_dicom, transform, **options)
    return Case(file_name, write, "DICOM", max_difference)


def make_zarr_case(transform=to_list, **options):
    return Case(
        "a.ome.zarr", make_writer(format_files.write_ome_zarr, transform, **options), "OME-Zarr"
    )


def make_czi_case(transform=to_list, **options):
    write = make_writer(
        format_files.write_czi, lambda pixels: {(0, 0): transform(pixels)}, **options
    )
    return Case("a.czi", write, "CZI")


def make_jpeg2000_case(file_name, transform=np.asarray):
    write = make_writer(format_files.write_jpeg2000, transform)
    return Case(file_name, write, "JPEG 2000", states_mpp=False)


CASES = {
    "TIFF": Case("a.tif", make_writer(write_tiff, downsamples=(1, 4), compression="zlib"), "TIFF"),
    "TIFF, JPEG": Case(
        "a.tif", make_writer(write_tiff, compression="jpeg"), "TIFF", JPEG_DIFFERENCE
    ),
    "TIFF, 12 bits": Case("a.tif", make_writer(write_tiff, to_12_bits), "TIFF"),
    "TIFF, orientation": Case("a.tif", write_oriented_tiff, "TIFF"),
    "TIFF, non-square pixels": Case("a.tif", write_narrow_pixels, "TIFF"),
    "TIFF, z-stack": Case(
        "a.tif", make_writer(write_tiff, lambda p: np.stack(to_z_stack(p))), "TIFF"
    ),
    "OME-TIFF": Case("a.ome.tif", write_ome_with_label, "OME-TIFF"),
    "OME-TIFF, z-stack": Case(
        "a.ome.tif",
        make_writer(write_ome, lambda p: np.stack(to_z_stack(p)), axes="ZYXS"),
        "OME-TIFF",
    ),
    "Aperio": Case("a.svs", scanner_files.write_aperio, "Aperio"),
    "Aperio, GBK": Case(
        "a.svs",
        make_writer(scanner_files.write_aperio, title="前列腺復".encode("gbk") + b"\x8f"),
        "Aperio",
    ),
    "ARGOS, z-stack": Case("a.avs", make_writer(scanner_files.write_argos, to_z_stack), "ARGOS"),
    "Leica": Case("a.scn", scanner_files.write_leica, "Leica"),
    "Leica, unequal regions": Case(
        "a.scn",
        make_writer(scanner_files.write_leica, left=700, top=300, split_x=400),
        "Leica",
        origin=(700, 300),
    ),
    "Philips": Case("a.tiff", scanner_files.write_philips, "Philips"),
    "Ventana": Case("a.bif", scanner_files.write_ventana, "Ventana"),
    "MIRAX": Case("a.mrxs", scanner_files.write_mirax, "MIRAX"),
    "PNG": Case("a.png", write_raster, "PNG", states_mpp=False),
    "PNG, 12 bits": Case("a.png", make_writer(write_raster, to_12_bits), "PNG", states_mpp=False),
    "JPEG": Case("a.jpg", write_raster, "JPEG", JPEG_DIFFERENCE, states_mpp=False),
    "JPEG, EXIF": Case("a.jpg", write_oriented_jpeg, "JPEG", JPEG_DIFFERENCE, states_mpp=False),
    "JPEG, CMYK": Case("a.jpg", write_cmyk_jpeg, "JPEG", JPEG_DIFFERENCE, states_mpp=False),
    "JP2": make_jpeg2000_case("a.jp2"),
    "J2K, 12 bits": make_jpeg2000_case("a.j2k", to_12_bits),
    "CZI": make_czi_case(),
    "CZI, 12 bits": make_czi_case(lambda pixels: [to_12_bits(pixels)], compression=None),
    "CZI, scenes and z-stack": Case("a.czi", write_czi_scenes, "CZI"),
    "OME-Zarr 0.4": make_zarr_case(axes="cyx"),
    "OME-Zarr 0.5, sharded": make_zarr_case(zarr_format=3, shards=(512, 512)),
    "OME-Zarr, 12 bits": make_zarr_case(lambda pixels: [to_12_bits(pixels)], axes="cyx"),
    "OME-Zarr, z-stack": make_zarr_case(to_z_stack),
    "OME-Zarr, BGR": Case("a.zarr", write_bgr_zarr, "OME-Zarr"),
    "OME-Zarr, bioformats2raw": Case("a.zarr", format_files.write_bioformats2raw, "OME-Zarr"),
    "DICOM": make_dicom_case(),
    "DICOM, no extension": make_dicom_case(file_name="IM0"),
    "DICOM, minimal header": make_dicom_case(is_minimal=True),
    "DICOM, implicit VR": make_dicom_case(syntax=uid.ImplicitVRLittleEndian),
    "DICOM, JPEG": make_dicom_case(JPEG_DIFFERENCE, syntax=uid.JPEGBaseline8Bit),
    "DICOM, lossless JPEG": make_dicom_case(syntax=uid.JPEGLosslessSV1),
    "DICOM, JPEG-LS": make_dicom_case(syntax=uid.JPEGLSLossless),
    "DICOM, JPEG 2000": make_dicom_case(syntax=uid.JPEG2000Lossless),
    "DICOM, lossy JPEG 2000": make_dicom_case(JPEG_DIFFERENCE, syntax=uid.JPEG2000),
    "DICOM, near-lossless JPEG-LS": make_dicom_case(1, syntax=uid.JPEGLSNearLossless),
    "DICOM, HTJ2K": make_dicom_case(syntax=uid.HTJ2KLossless),
    "DICOM, RLE": make_dicom_case(syntax=uid.RLELossless),
    "DICOM, z-stack": make_dicom_case(transform=to_z_stack),
    "DICOM, wsidicom's writer": Case("a.dcm", write_with_wsidicom, "DICOM"),
}


@pytest.fixture(scope="module")
def tissue(shared):
    """768 × 512 px of a real biopsy."""
    path = next((shared / "data/biopsies").glob("768098d5*.png"))
    return to_array(open_slide(path, MPP).read_level(0))[32:544, 1000:1768].copy()


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def path(case, tissue, tmp_path_factory):
    return case.write(tmp_path_factory.mktemp("conformance") / case.file_name, tissue)


@pytest.fixture(scope="module")
def slide(case, path):
    return open_slide(path, None if case.states_mpp else MPP)


def test_backend_reads_pixels_and_pixel_size(case, slide, tissue):
    assert slide.format == case.format
    assert slide.microns_per_pixel == pytest.approx(MPP, rel=1e-4)
    assert slide.bounds_origin == case.origin
    assert (slide.width, slide.height) == (case.origin[0] + 768, case.origin[1] + 512)
    pixels = slide.read_image(MPP).crop(*case.origin, 768, 512)
    assert compute_mean_difference(pixels, tissue) <= case.max_difference


def test_backend_reads_region_at_level0_coordinates(case, slide, tissue):
    pixels = slide.read_region(case.origin[0] + 500, case.origin[1] + 250, 200, 100, MPP)
    assert compute_mean_difference(pixels, tissue[250:350, 500:700]) <= 2 * case.max_difference


def test_backend_aligns_reduced_levels(case, slide, tissue):
    pixels = slide.read_region(*case.origin, 768, 512, 4 * MPP)
    max_difference = 9 if case.format == "JPEG 2000" else 1  # a wavelet is no box filter
    assert compute_mean_difference(pixels, zoom_image(tissue, 1 / 4)) <= max_difference


def test_backend_never_shows_label(slide):
    for level in range(len(slide.levels)):
        is_label = (to_array(slide.read_level(level)) == LABEL_COLOUR).all(axis=2)
        assert not is_label.any()


def test_discovery_finds_one_slide(case, path):
    (slide,) = find_slides(path.parent, None, MPP)
    assert slide.open().format == case.format


@pytest.mark.parametrize("kept_fraction", [0.9, 0.4])
def test_backend_rejects_truncated_file(path, tmp_path, kept_fraction):
    shutil.copytree(path.parent, tmp_path, dirs_exist_ok=True)
    for file in tmp_path.rglob("*"):
        is_metadata = file.suffix in (".json", ".ini", ".mrxs") or file.name.startswith(".")
        if file.is_file() and not is_metadata and file.name != "Index.dat":
            os.truncate(file, int(file.stat().st_size * kept_fraction))
    with pytest.raises(SlideError) as raised:
        open_slide(tmp_path / path.name, MPP).read_image(MPP)
    assert raised.value.kind == FailureKind.UNREADABLE
