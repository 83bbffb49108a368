"""Minimal files in the scanner formats for which no writer can be installed. All are lossless."""

import struct

import cv2
import numpy as np
import tifffile

from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP
from testing.slide_files import (
    APERIO_HEADER,
    TILE_SIZE,
    get_resolution_tags,
    render_label,
    split_into_tiles,
    zoom_image,
)

STRIPPED = {"photometric": "rgb", "compression": "zlib", "metadata": None}
TILED = {"tile": (TILE_SIZE, TILE_SIZE), **STRIPPED}


def write_aperio(path, pixels, downsamples=(1, 4), title=b"biopsy", **options):
    """Write an SVS: level 0, a thumbnail, the other levels, a label and a macro image."""
    header = APERIO_HEADER.encode()
    fields = f"{pixels.shape[1]}x{len(pixels)}|MPP = {PANDA_LEVEL1_MPP}|Title = ".encode() + title
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(pixels, description=header + fields, **TILED | options)
        tiff.write(zoom_image(pixels, 1 / 8), description=header + fields, **STRIPPED)
        for downsample in downsamples[1:]:
            tiff.write(zoom_image(pixels, 1 / downsample), description=header, **TILED)
        for name, subfile_type in (b"label", 1), (b"macro", 9):
            description = header + name + b" 512x256|" + title
            tiff.write(
                render_label(), description=description, subfiletype=subfile_type, **STRIPPED
            )
    return path


def write_argos(path, planes):
    """Write a pyramid for each focal plane, and then a thumbnail and a macro image."""
    xml = f"<Argos.Scan.Metadata><MinZ>0</MinZ><MaxZ>{len(planes) - 1}</MaxZ></Argos.Scan.Metadata>"
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for plane in planes:
            for downsample in 1, 2:
                tiff.write(
                    zoom_image(plane, 1 / downsample),
                    extratags=[(65000, "s", 0, xml)],
                    **get_resolution_tags(PANDA_LEVEL1_MPP),
                    **TILED,
                )
        tiff.write(zoom_image(planes[0], 1 / 8), **STRIPPED)
        tiff.write(render_label(), **STRIPPED)
    return path


def write_philips(path, pixels):
    """Write a Philips TIFF. Its levels are padded, so only the XML gives their pixel size."""

    def format_attribute(name, value):
        return f'<Attribute Name="{name}">{value}</Attribute>'

    def format_array(name, kind, items):
        objects = "".join(f'<DataObject ObjectType="{kind}">{item}</DataObject>' for item in items)
        return format_attribute(name, f"<Array>{objects}</Array>")

    spacings_mm = PANDA_LEVEL1_MPP / 1000, 4 * PANDA_LEVEL1_MPP / 1000
    spacings = [format_attribute("DICOM_PIXEL_SPACING", f'"{mm}" "{mm}"') for mm in spacings_mm]
    levels = format_array(
        "PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", "PixelDataRepresentation", spacings
    )
    image = format_attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacings[0] + levels
    images = format_array("PIM_DP_SCANNED_IMAGES", "DPScannedImage", [image])
    xml = f'<DataObject ObjectType="DPUfsImport">{images}</DataObject>'
    level1 = zoom_image(pixels, 1 / 4)
    padding = [(0, -side % TILE_SIZE) for side in level1.shape[:2]]
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(pixels, description=xml, software="Philips DP v1.0", **TILED)
        tiff.write(np.pad(level1, [*padding, (0, 0)], "edge"), subfiletype=1, **TILED)
    return path


def write_ventana(path, pixels):
    """Write a BIF file whose first page is the label."""
    xmp = f'<iScan Magnification="5" ScanRes="{PANDA_LEVEL1_MPP}"/>'.encode()
    xmp_tag = 700, 1, len(xmp), xmp
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        tiff.write(render_label(), description="Label Image", extratags=[xmp_tag], **TILED)
        tiff.write(pixels, description="level=0 mag=5 quality=95", **TILED)
    return path


def write_leica(path, pixels, left=0, top=0, split_x=None):
    """Write an SCN file whose scan lies at an offset on the glass slide.

    With `split_x`, the scan is stored as two regions that have different numbers of levels.
    """
    nanometres = round(PANDA_LEVEL1_MPP * 1000)
    height, width, _ = pixels.shape
    canvas_size = (width + 2 * left) * nanometres + 1, (height + 2 * top) * nanometres + 1
    pages = []

    def add_image(levels, view):
        sizes = [f'sizeX="{level.shape[1]}" sizeY="{len(level)}"' for level in levels]
        dimensions = "".join(
            f'<dimension {size} r="{index}" ifd="{len(pages) + index}"/>'
            for index, size in enumerate(sizes)
        )
        pages.extend(levels)
        light = "<illuminationSource>brightfield</illuminationSource>"
        lens = "<objectiveSettings><objective>5</objective></objectiveSettings>"
        view_attributes = 'sizeX="{}" sizeY="{}" offsetX="{}" offsetY="{}"'.format(*view)
        return (
            f'<image><device model="SCN400" version="1"/><view {view_attributes}/>'
            f"<pixels {sizes[0]}>{dimensions}</pixels><scanSettings>{lens}"
            f"<illuminationSettings>{light}</illuminationSettings></scanSettings></image>"
        )

    images = add_image([render_label()], (*canvas_size, 0, 0))
    regions = [(0, split_x, (1, 4)), (split_x, width, (1,))] if split_x else [(0, width, (1,))]
    for start, end, downsamples in regions:
        levels = [zoom_image(pixels[:, start:end], 1 / downsample) for downsample in downsamples]
        images += add_image(levels, np.array([end - start, height, left + start, top]) * nanometres)
    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{canvas_size[0]}" sizeY="{canvas_size[1]}">{images}</collection></scn>'
    )
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        tiff.write(pages[0], description=xml, **TILED)
        for page in pages[1:]:
            tiff.write(page, **TILED, **get_resolution_tags(PANDA_LEVEL1_MPP))
    return path


def write_mirax(path, pixels, canvas_size=None):
    """Write a MIRAX slide without its white tiles, at the top left of an optional larger canvas."""
    directory = path.with_suffix("")
    directory.mkdir()
    cv2.imencode(".jpg", render_label())[1].tofile(path)
    column_count, row_count = (side // TILE_SIZE for side in canvas_size or pixels.shape[1::-1])
    (directory / "Slidedat.ini").write_text(
        f"[GENERAL]\nSLIDE_VERSION=01.03\nSLIDE_ID=abc\nIMAGENUMBER_X={column_count}\n"
        f"IMAGENUMBER_Y={row_count}\nOBJECTIVE_MAGNIFICATION=5\n"
        "[HIERARCHICAL]\nINDEXFILE=Index.dat\nHIER_COUNT=1\nHIER_0_NAME=Slide zoom level\n"
        "HIER_0_COUNT=1\nHIER_0_VAL_0_SECTION=LEVEL\n"
        "NONHIER_COUNT=1\nNONHIER_0_NAME=Other\nNONHIER_0_COUNT=1\nNONHIER_0_VAL_0=Other\n"
        "[DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat\n"
        "[LEVEL]\nOVERLAP_X=0\nOVERLAP_Y=0\nIMAGE_CONCAT_FACTOR=0\nIMAGE_FORMAT=PNG\n"
        f"IMAGE_FILL_COLOR_BGR=0\nDIGITIZER_WIDTH={TILE_SIZE}\nDIGITIZER_HEIGHT={TILE_SIZE}\n"
        f"MICROMETER_PER_PIXEL_X={PANDA_LEVEL1_MPP}\nMICROMETER_PER_PIXEL_Y={PANDA_LEVEL1_MPP}\n"
    )
    data = bytearray()
    entries = []
    for index, tile in enumerate(split_into_tiles(pixels)):
        if tile.min() < 255:
            row, column = divmod(index, pixels.shape[1] // TILE_SIZE)
            png = cv2.imencode(".png", tile[..., ::-1])[1].tobytes()
            entries += row * column_count + column, len(data), len(png), 0
            data += png
    (directory / "Data0000.dat").write_bytes(data)
    numbers = [16, 0, 20, 0, 28, len(entries) // 4, 0, *entries]  # pointers down to one page
    (directory / "Index.dat").write_bytes(b"01.02abc" + struct.pack(f"<{len(numbers)}i", *numbers))
    return path
