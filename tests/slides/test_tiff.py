"""The pixels of TIFF files, compared with the original image and with OpenSlide's."""

import subprocess
import sys

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from panda_kit.slides import open_slide
from panda_kit.slides.backends import jpeg
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP, SyntheticSlide
from testing import scanner_files
from testing.slide_files import (
    APERIO_HEADER,
    compute_mean_difference,
    get_rejection_reason,
    get_resolution_tags,
    overwrite_bytes,
    overwrite_tags,
    read_level0,
    render_core,
    render_label,
    split_into_tiles,
    to_array,
    write_ome,
    write_raster,
    write_sparse,
    write_tiff,
    zoom_image,
)

CORE = render_core()
APERIO_OPTIONS = {
    "description": f"{APERIO_HEADER}1024x512|AppMag = 5|MPP = {PANDA_LEVEL1_MPP}",
    "mpp": None,
}
OPTIONAL_MODULES = [
    *("imagecodecs", "openslide", "simplejpeg", "torch", "pandas"),
    *("pydicom", "wsidicom", "zarr", "glymur", "pylibCZIrw"),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "slide.tiff"


def read_with_openslide(path, level=0):
    with openslide.OpenSlide(path) as slide:
        return np.asarray(slide.read_region((0, 0), level, slide.level_dimensions[level]))[..., :3]


def make_white_transparent(pixels):
    is_opaque = pixels.min(axis=2, keepdims=True) < 255
    return np.dstack([pixels, np.full_like(pixels[..., 0], 255)]) * is_opaque


def convert_colours(pixels, mode):
    return np.asarray(Image.fromarray(pixels).convert(mode))


def remove_tiles(path, page, indices):
    with tifffile.TiffFile(path) as tiff:
        byte_counts = list(tiff.pages[page].databytecounts)
    for index in indices:
        byte_counts[index] = 0
    return overwrite_tags(path, page, TileByteCounts=byte_counts)


@pytest.mark.parametrize("has_simplejpeg", [True, False])
def test_panda_slides_match_openslide(real_slides, monkeypatch, has_simplejpeg):
    if not has_simplejpeg:
        monkeypatch.setattr(jpeg, "simplejpeg", None)
    means = (242.625, 225.526, 232.679), (250.858, 243.019, 246.304)
    for path, mean in zip(real_slides, means, strict=True):
        pixels = to_array(open_slide(path).read_image(2))
        assert np.array_equal(pixels, read_with_openslide(path, 1))
        assert pixels.mean(axis=(0, 1)) == pytest.approx(mean, abs=1e-3)


def test_panda_format_needs_no_optional_library(path, tmp_path):
    SyntheticSlide(1, 0, 1024, 512, 800).write(path, with_level0=False)
    lzw_path = write_tiff(tmp_path / "lzw.tiff", CORE, compression="lzw")
    script = f"""
import sys
sys.modules.update(dict.fromkeys({OPTIONAL_MODULES}))
from panda_kit.tiling import DarkestSelectorSpec, TilingSpec, tile_slide
spec = TilingSpec(microns_per_pixel=2, tile_size=64, select=DarkestSelectorSpec(count=4))
for path in {str(path)!r}, {str(lzw_path)!r}:
    print(len(tile_slide(path, dict(t=spec)).tiles["t"][0]))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout == "4\n", process.stderr
    assert process.stderr.strip().endswith("pip install imagecodecs")


@pytest.mark.parametrize("vendor_options", [{}, APERIO_OPTIONS], ids=["generic", "Aperio"])
@pytest.mark.parametrize(
    "colour_options",
    [
        {"subsampling": (2, 2)},
        {"subsampling": (2, 1)},
        {"subsampling": (1, 1)},
        {"compressionargs": {"outcolorspace": "rgb"}},
    ],
    ids=["YCbCr 4:2:0", "YCbCr 4:2:2", "YCbCr 4:4:4", "RGB"],
)
def test_jpeg_tiles_match_openslide(path, colour_options, vendor_options):
    write_tiff(path, CORE, compression="jpeg", **colour_options, **vendor_options)
    assert np.array_equal(read_level0(path), read_with_openslide(path))
    assert compute_mean_difference(read_level0(path), CORE) < 3


@pytest.mark.parametrize(("compression", "mode"), [(33003, "YCbCr"), (33005, "RGB")])
@pytest.mark.parametrize("vendor_options", [{}, APERIO_OPTIONS], ids=["generic", "Aperio"])
def test_aperio_jpeg_2000_is_read_in_either_colour_space(path, compression, mode, vendor_options):
    codec = {"codecformat": "j2k", "mct": False}
    stored = convert_colours(CORE[128:384, 256:768], mode)
    write_tiff(path, stored, compression=compression, compressionargs=codec, **vendor_options)
    assert compute_mean_difference(read_level0(path), CORE[128:384, 256:768]) < 1


@pytest.mark.parametrize("is_planar", [False, True])
@pytest.mark.parametrize("photometric", [2, 6])
def test_bio_formats_rgb_under_compression_33003_matches_tifffile(path, is_planar, photometric):
    pixels = CORE[128:384, 256:768]
    options = {"planarconfig": "separate", "axes": "SYX"} if is_planar else {}
    stored = np.moveaxis(pixels, 2, 0) if is_planar else pixels
    write_ome(path, stored, compression=33003, **options)
    assert np.array_equal(tifffile.imread(path), stored)
    overwrite_tags(path, PhotometricInterpretation=photometric)
    assert np.array_equal(read_level0(path), pixels)


@pytest.mark.parametrize("mode", ["RGB", "YCbCr"])
def test_planar_jpeg_under_ycbcr_tag_is_read_by_content(path, mode):
    tiles = split_into_tiles(convert_colours(CORE, mode))
    streams = (imagecodecs.jpeg8_encode(t[..., c].copy(), 95) for c in range(3) for t in tiles)
    tifffile.imwrite(
        path,
        streams,
        shape=(3, 512, 1024),
        dtype=np.uint8,
        tile=(256, 256),
        compression="zlib",
        photometric="rgb",
        planarconfig="separate",
    )
    stored = np.moveaxis(tifffile.imread(overwrite_tags(path, Compression=7)), 0, 2)
    pixels = read_level0(overwrite_tags(path, PhotometricInterpretation=6), PANDA_LEVEL1_MPP)
    assert compute_mean_difference(pixels, CORE) < 2
    assert np.array_equal(pixels, stored) == (mode == "RGB")


def test_12_bit_jpeg_is_decoded_by_tifffile(path):
    write_tiff(path, CORE * np.uint16(16), compression="jpeg", bitspersample=12)
    assert np.array_equal(read_level0(path), tifffile.imread(path) >> 4)


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (np.asarray, {"compression": "lzw", "predictor": True}),
        (np.asarray, {"compression": "zstd", "tile": (48, 80)}),
        (np.asarray, {"compression": "webp", "compressionargs": {"lossless": True}}),
        (np.asarray, {"compression": "packbits", "tile": None, "rowsperstrip": 7}),
        (np.asarray, {"tile": None}),
        (lambda p: p * np.uint16(257), {"writer": {"byteorder": ">"}, "tile": None}),
        (lambda p: p * np.uint16(256), {"compression": "zlib"}),
        (lambda p: p * np.uint16(16), {}),
        (np.uint16, {}),
        (lambda p: np.moveaxis(p, 2, 0), {"planarconfig": "separate"}),
        (lambda p: np.moveaxis(p, 2, 0), {"planarconfig": "separate", "tile": None}),
        (make_white_transparent, {"extrasamples": ["unassalpha"]}),
        (make_white_transparent, {"extrasamples": ["assocalpha"]}),
    ],
)
def test_lossless_storage_gives_original_pixels(path, transform, options):
    pixels = CORE[:500, :1001]
    assert np.array_equal(read_level0(write_tiff(path, transform(pixels), **options)), pixels)


def test_uncompressed_ycbcr_is_converted(path):
    write_tiff(path, convert_colours(CORE, "YCbCr"), photometric="ycbcr")
    assert compute_mean_difference(read_level0(path), CORE) < 1


@pytest.mark.parametrize("name", ["slide.tiff", "slide.png"])
def test_palette_is_applied(tmp_path, name):
    image = Image.fromarray(CORE).quantize(200)
    image.save(tmp_path / name)
    assert np.array_equal(read_level0(tmp_path / name, PANDA_LEVEL1_MPP), image.convert("RGB"))


@pytest.mark.parametrize("transform", [make_white_transparent, lambda p: p * np.uint16(257)])
def test_png_gives_original_pixels(tmp_path, transform):
    path = write_raster(tmp_path / "a.png", transform(CORE))
    assert np.array_equal(read_level0(path, PANDA_LEVEL1_MPP), CORE)


def test_ome_tiff_with_page_per_channel_is_merged(path):
    write_ome(path, np.moveaxis(CORE, 2, 0), photometric="minisblack", axes="CYX")
    assert np.array_equal(read_level0(path), CORE)


def test_ome_channel_colours_give_channel_order(path):
    blue, green, red = 0x0000FFFF, 0x00FF00FF, -0x00FFFF01
    metadata = {"axes": "CYX", "Channel": {"Color": [blue, green, red]}}
    stored = np.moveaxis(CORE[..., ::-1], 2, 0)
    tifffile.imwrite(path, stored, ome=True, photometric="minisblack", metadata=metadata)
    assert np.array_equal(read_level0(path, PANDA_LEVEL1_MPP), CORE)


def test_missing_tiles_are_white_and_bounds_match_openslide(path):
    pixels = np.pad(CORE, [(600, 300), (800, 100), (0, 0)], constant_values=255)
    slide = open_slide(write_sparse(path, pixels))
    with openslide.OpenSlide(path) as reference:
        keys = "x", "y", "width", "height"
        bounds = tuple(int(reference.properties[f"openslide.bounds-{key}"]) for key in keys)
    assert slide.backend.bounds == bounds
    assert slide.bounds_origin == bounds[:2] != (0, 0)
    assert np.array_equal(to_array(slide.read_level(0)), pixels)


@pytest.mark.parametrize("downsample", [1, 2])
def test_missing_tiles_of_reduced_levels_are_rebuilt(path, downsample):
    write_tiff(path, CORE, downsamples=(1, 2, 4), tile=(64, 64))
    remove_tiles(path, 1, [10, 11, 20])
    remove_tiles(path, 2, [1, 6])
    slide = open_slide(path)
    for level in 1, 2:
        pixels = to_array(slide.read_level(level, downsample))
        expected = zoom_image(CORE, 1 / 2**level / downsample)
        assert np.abs(pixels.astype(int) - expected).max() <= 1


def test_aperio_tile_above_missing_tile_is_rebuilt(path):
    scanner_files.write_aperio(path, CORE, downsamples=(1, 2, 4))
    remove_tiles(path, 2, [1])
    with tifffile.TiffFile(path) as tiff:
        (level2_offset,) = tiff.pages[3].dataoffsets
    overwrite_bytes(path, level2_offset, bytes(100))
    pixels = to_array(open_slide(path).read_level(2))
    assert compute_mean_difference(pixels, zoom_image(CORE, 1 / 4)) < 0.5


@given(
    width=st.integers(8, 700),
    height=st.integers(8, 700),
    tile=st.none() | st.tuples(*[st.integers(1, 40).map(lambda count: 16 * count)] * 2),
    rows_per_strip=st.integers(1, 600),
    compression=st.sampled_from([None, "zstd"]),
    downsample=st.sampled_from([1, 2, 4, 8]),
)
def test_read_level_is_independent_of_segment_grid(
    tmp_path_factory, width, height, tile, rows_per_strip, compression, downsample
):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    path = tmp_path_factory.getbasetemp() / "grid.tiff"
    write_tiff(path, pixels, tile=tile, rowsperstrip=rows_per_strip, compression=compression)
    whole_squares = pixels[: height - height % downsample, : width - width % downsample]
    expected = zoom_image(whole_squares, 1 / downsample)
    assert np.array_equal(to_array(open_slide(path).read_level(0, downsample)), expected)


@pytest.mark.parametrize("is_label_first", [False, True])
@pytest.mark.parametrize(
    "label_options",
    [
        {"description": f"{APERIO_HEADER}label 512x256", "subfiletype": 1},
        {"description": f"{APERIO_HEADER}macro 512x256", "subfiletype": 9},
        {"description": "Macro", "tile": (256, 256), "subfiletype": 1},
        {"description": "Thumbnail", "tile": (256, 256)},
        {},
    ],
)
def test_label_with_shape_of_level_is_ignored(path, label_options, is_label_first):
    slide_options = {"tile": (256, 256), **get_resolution_tags(PANDA_LEVEL1_MPP)}
    pages = [(CORE, slide_options), (render_label(), label_options)]
    with tifffile.TiffWriter(path) as tiff:
        for pixels, options in reversed(pages) if is_label_first else pages:
            tiff.write(pixels, photometric="rgb", metadata=None, **options)
    assert len(open_slide(path).levels) == 1
    assert np.array_equal(read_level0(path), CORE)


def test_aperio_thumbnail_of_full_size_is_ignored(path):
    write_tiff(path, CORE, **APERIO_OPTIONS)
    write_tiff(path, CORE // 2, None, writer={"append": True}, tile=None)
    assert np.array_equal(read_level0(path), CORE)


def test_larger_macro_as_first_ome_series_is_ignored(path):
    sizes = {"PhysicalSizeX": PANDA_LEVEL1_MPP, "PhysicalSizeY": PANDA_LEVEL1_MPP}
    macro = zoom_image(render_label(), 3)
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(macro, photometric="rgb", metadata={"Name": "macro image"})
        tiff.write(CORE, photometric="rgb", tile=(256, 256), subifds=1, metadata=sizes)
        tiff.write(zoom_image(CORE, 0.5), photometric="rgb", tile=(256, 256), subfiletype=1)
    assert [level.downsample for level in open_slide(path).levels] == [1, 2]
    assert np.array_equal(read_level0(path), CORE)


@pytest.mark.parametrize(
    ("pixels", "options", "reason"),
    [
        (CORE[..., 1], {"photometric": "minisblack"}, "a greyscale image"),
        (np.zeros((5, 64, 64), np.uint16), {"photometric": "minisblack"}, "fluorescence"),
        (np.zeros((64, 64, 3), np.float32), {}, "3 channels of float32"),
        (np.zeros((64, 64, 4), np.uint8), {"photometric": "separated"}, "stored as SEPARATED"),
        (render_label(), {"description": "label"}, "only a label"),
    ],
)
def test_rejection_names_kind_of_image(path, pixels, options, reason):
    assert reason in get_rejection_reason(write_tiff(path, pixels, **options))


def test_greyscale_png_is_rejected(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(CORE[..., 1]).save(path)
    assert "a greyscale image" in get_rejection_reason(path, PANDA_LEVEL1_MPP)


def test_ome_tiff_rejection_names_files_with_other_planes(path):
    planes = "".join(
        f'<TiffData FirstC="{c}" PlaneCount="1"><UUID FileName="{name}">u{c}</UUID></TiffData>'
        for c, name in enumerate([path.name, "green.tiff", "blue.tiff"])
    )
    xml = (
        '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="u0"><Image><Pixels '
        'DimensionOrder="XYCZT" Type="uint8" SizeX="1024" SizeY="512" SizeC="3" SizeZ="1" '
        f'SizeT="1">{planes}</Pixels></Image></OME>'
    )
    write_tiff(path, CORE[..., 0], photometric="minisblack", description=xml)
    assert "blue.tiff, green.tiff" in get_rejection_reason(path)
