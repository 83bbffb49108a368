"""Recognising a slide's format, and choosing the backend that reads it."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from panda_kit.slides.backends import czi, dicom_series, jpeg2000, ome_zarr, openslide
from panda_kit.slides.backends.dicom import open_dicom_scenes
from panda_kit.slides.backends.raster import RasterBackend
from panda_kit.slides.backends.scenes import Scene
from panda_kit.slides.backends.sidecar_files import HAMAMATSU_SUFFIXES, check_sidecar_files
from panda_kit.slides.backends.tiff_file import open_tiff
from panda_kit.slides.backends.tiff_layout import find_scenes
from panda_kit.slides.errors import (
    CorruptFileError,
    MissingLibraryError,
    UnreadableFileError,
    import_library,
)


class Container(Enum):
    """A file format that its first bytes identify."""

    TIFF = auto()
    PNG = auto()
    JPEG = auto()
    JPEG_2000 = auto()
    CZI = auto()
    DICOM = auto()


MAGIC_NUMBERS = {
    Container.TIFF: (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    Container.PNG: (b"\x89PNG",),
    Container.JPEG: (b"\xff\xd8\xff",),
    Container.JPEG_2000: (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"),
    Container.CZI: (b"ZISRAWFILE",),
}
CONTAINER_SUFFIXES = {
    *(".tif", ".tiff", ".btf", ".tf2", ".tf8", ".ptif", ".ptiff", ".qptiff"),
    *(".svs", ".ndpi", ".scn", ".bif", ".avs", ".czi", ".png", ".jpg", ".jpeg"),
    *(".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".jph"),
}
OPENSLIDE_SUFFIXES = {".mrxs", ".svslide", *HAMAMATSU_SUFFIXES}  # an .mrxs starts as a JPEG does
_BIO_FORMATS_REMEDY = "convert it with `bioformats2raw INPUT OUTPUT.ome.zarr`"
_ISYNTAX_REMEDY = "convert it with `isyntax2raw write_tiles INPUT OUTPUT.zarr`"
_VIPS_REMEDY = "convert it with `vips tiffsave INPUT OUTPUT.tiff --tile --pyramid`"
_EXPORT_REMEDY = "export it as SVS or OME-TIFF with the scanner's software"
# Slides that no backend reads. They get a row with the remedy, and are never skipped.
REMEDIES_BY_SUFFIX = {
    **dict.fromkeys((".vsi", ".nd2", ".lif", ".ndpis", ".afi"), _BIO_FORMATS_REMEDY),
    **dict.fromkeys((".oir", ".oib", ".zvi", ".ims"), _BIO_FORMATS_REMEDY),
    **dict.fromkeys((".isyntax", ".i2syntax"), _ISYNTAX_REMEDY),
    **dict.fromkeys((".bmp", ".webp", ".jxl", ".avif", ".heic"), _VIPS_REMEDY),
    **dict.fromkeys((".kfb", ".sdpc", ".mds", ".mdsx", ".tmap", ".zyp"), _EXPORT_REMEDY),
    **dict.fromkeys((".ibl", ".tron", ".rts", ".iris", ".dzi", ".szi", ".n5"), _EXPORT_REMEDY),
    ".ets": f"find the .vsi file that it belongs to, and {_BIO_FORMATS_REMEDY}",
    ".ozx": "extract it with `unzip INPUT -d OUTPUT.ome.zarr`",
    ".zip": "extract it with `unzip INPUT`",
}
DIRECTORY_SUFFIXES = {".zarr", ".n5"}
SLIDE_SUFFIXES = {
    ".dcm",
    *CONTAINER_SUFFIXES,
    *OPENSLIDE_SUFFIXES,
    *DIRECTORY_SUFFIXES,
    *REMEDIES_BY_SUFFIX.keys() - {".zip"},  # only a zipped slide, such as a.zarr.zip, is one
}
# The modules that each group of formats needs, and the command that installs them.
FORMAT_REQUIREMENTS: dict[str, tuple[tuple[str, ...], str]] = {
    "TIFF, OME-TIFF, Aperio, Leica, ARGOS (JPEG, Deflate); PNG; JPEG": ((), ""),
    "TIFF (LZW, Zstandard, WebP, JPEG 2000)": (("imagecodecs",), "pip install imagecodecs"),
    "Hamamatsu, MIRAX, Philips TIFF, Ventana, Aperio (JPEG 2000)": (
        ("openslide",),
        openslide.INSTALL_COMMAND,
    ),
    "DICOM": (("pydicom", "wsidicom", "imagecodecs"), dicom_series.INSTALL_COMMAND),
    "Zeiss CZI": (("pylibCZIrw.czi",), czi.INSTALL_COMMAND),
    "OME-Zarr": (("zarr",), ome_zarr.INSTALL_COMMAND),
    "JPEG 2000": (("glymur",), jpeg2000.INSTALL_COMMAND),
}


@dataclass(frozen=True)
class FormatSupport:
    """Whether the libraries for a group of formats can be imported, and how to install them."""

    name: str
    is_available: bool
    install_command: str


def list_formats() -> list[FormatSupport]:
    """Return the support for each group of formats. This imports every optional library."""
    formats = []
    for name, (module_names, install_command) in FORMAT_REQUIREMENTS.items():
        try:
            for module_name in module_names:
                import_library(module_name, install_command)
        except MissingLibraryError:
            formats.append(FormatSupport(name, False, install_command))
        else:
            formats.append(FormatSupport(name, True, install_command))
    return formats


def detect_container(path: Path) -> Container | None:
    """Return the format that a file's first bytes identify, if any."""
    with path.open("rb") as file:
        start = file.read(dicom_series.MAGIC_OFFSET + len(dicom_series.MAGIC))
    if start[dicom_series.MAGIC_OFFSET :] == dicom_series.MAGIC:  # its preamble may be a TIFF's
        return Container.DICOM
    return next((kind for kind, magic in MAGIC_NUMBERS.items() if start.startswith(magic)), None)


def open_scenes(path: Path) -> list[Scene]:
    """Read the header of a slide in any format, and return its scenes."""
    suffix = path.suffix.lower()
    if ome_zarr.is_zarr_directory(path):
        return ome_zarr.open_zarr_scenes(path)
    if suffix == ".zarr" and path.is_dir():
        raise CorruptFileError("its .zgroup or zarr.json is missing. Copy the hidden files too")
    if suffix in REMEDIES_BY_SUFFIX and path.exists():
        raise UnreadableFileError(f"{suffix} files cannot be read: {REMEDIES_BY_SUFFIX[suffix]}")
    if path.exists() and not path.is_file():
        raise UnreadableFileError("not a file")
    if not path.stat().st_size:
        raise CorruptFileError("the file is empty")
    container = None if suffix in OPENSLIDE_SUFFIXES else detect_container(path)
    match container:
        case Container.TIFF:
            with open_tiff(path) as (tiff, pages):
                if not openslide.needs_openslide(tiff):
                    return find_scenes(path, tiff, pages)
        case Container.PNG | Container.JPEG:
            return [[RasterBackend(path, is_png=container is Container.PNG)]]
        case Container.JPEG_2000:
            return [[jpeg2000.Jpeg2000Backend(path)]]
        case Container.CZI:
            return czi.open_czi_scenes(path)
        case Container.DICOM:
            return open_dicom_scenes(path)
        case None if suffix in CONTAINER_SUFFIXES or suffix == ".dcm":
            raise CorruptFileError(f"it does not begin as a {suffix} file does")
    check_sidecar_files(path)
    return [[openslide.OpenSlideBackend(path)]]
