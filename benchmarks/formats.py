"""Each slide backend against its library's plain read, and its memory on a huge slide.

The speed table takes about 40 s, and the memory table about 5 minutes.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import glymur
import numpy as np
import openslide
import tifffile
import wsidicom
import zarr
from pydicom import uid
from pylibCZIrw import czi

from benchmarks.reading import (
    ONE_GRID,
    measure_seconds,
    print_header,
    print_row,
    tile_with_kit,
    tile_with_reference,
)
from benchmarks.runs import DATA
from panda_kit.slides import open_slide
from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP
from testing import format_files, huge_files, scanner_files
from testing.slide_files import to_array, write_huge, write_tiff

PANDA_MEDIAN_SIZE = 7680, 3072  # level 1, rounded to whole tiles
HUGE_SIZE = 100_000, 200_000
# Run in a new process, so that its peak memory is that of tiling alone. Linux only.
MEMORY_SCRIPT = """
import re, sys
from panda_kit.tiling import DarkestSelectorSpec, TilingSpec, tile_slide
spec = TilingSpec(microns_per_pixel=1.944, tile_size=256, select=DarkestSelectorSpec(count=36))
tiled = tile_slide(sys.argv[1], {"main": spec}, 0.25)
print(tiled.tissue_mm2, re.search("VmHWM:[^0-9]*([0-9]+)", open("/proc/self/status").read())[1])
"""

Reader = Callable[[Path], np.ndarray]


def read_with_openslide(path: Path) -> np.ndarray:
    """Read level 0 with OpenSlide."""
    with openslide.OpenSlide(path) as slide:
        return np.asarray(slide.read_region((0, 0), 0, slide.dimensions).convert("RGB"))


def read_with_pylibczirw(path: Path) -> np.ndarray:
    """Read level 0 with pylibCZIrw."""
    with czi.open_czi(str(path)) as reader:
        return reader.read()[..., ::-1]


def read_with_zarr(path: Path) -> np.ndarray:
    """Read level 0 with zarr."""
    return np.moveaxis(np.asarray(zarr.open_array(path / "0", mode="r")[:]), 0, 2)


def read_with_wsidicom(path: Path) -> np.ndarray:
    """Read level 0 with wsidicom."""
    with wsidicom.WsiDicom.open(sorted(path.parent.glob(f"{path.stem}*.dcm"))) as slide:
        return np.asarray(slide.read_region((0, 0), 0, slide.size.to_tuple()))


def read_with_glymur(path: Path) -> np.ndarray:
    """Read level 0 with Glymur."""
    return glymur.Jp2kr(path)[:]


def read_with_kit(path: Path) -> None:
    """Read a slide at PANDA's level-1 pixel size."""
    open_slide(path, PANDA_LEVEL1_MPP).read_image(PANDA_LEVEL1_MPP)


def render_real_slide(width: int, height: int) -> np.ndarray:
    """Return a white canvas with one real biopsy in every 1,024 rows."""
    biopsy = to_array(open_slide(next(DATA.glob("biopsies/768098d5*.png")), 2).read_level(0))
    canvas = np.full((height, width, 3), 255, np.uint8)
    for index, top in enumerate(range(100, height, 1024)):
        target = canvas[top:, index * width // 4 :][: len(biopsy), : biopsy.shape[1]]
        target[:] = biopsy[: target.shape[0], : target.shape[1]]
    return canvas


def iter_files(directory: Path, pixels: np.ndarray) -> Iterator[tuple[str, Path, Reader]]:
    """Yield each format's name, a file of `pixels` in it, and its library's plain reader."""
    path = write_tiff(directory / "a.tiff", pixels, compression="jpeg")
    yield "TIFF, JPEG (tifffile)", path, tifffile.imread
    path = format_files.write_czi(directory / "a.czi", {(0, 0): [pixels]})
    yield "CZI, Zstandard (pylibCZIrw)", path, read_with_pylibczirw
    path = format_files.write_ome_zarr(directory / "a.zarr", [pixels], axes="cyx")
    yield "OME-Zarr (zarr)", path, read_with_zarr
    for name, syntax in {"JPEG": uid.JPEGBaseline8Bit, "JPEG-LS": uid.JPEGLSLossless}.items():
        path = format_files.write_dicom(directory / f"{syntax}-.dcm", pixels, syntax=syntax)
        yield f"DICOM, {name} (wsidicom)", path, read_with_wsidicom
    path = format_files.write_jpeg2000(directory / "a.jp2", pixels)
    yield "JPEG 2000 (Glymur)", path, read_with_glymur
    path = scanner_files.write_philips(directory / "philips.tiff", pixels)
    yield "Philips TIFF (OpenSlide)", path, read_with_openslide
    path = scanner_files.write_mirax(directory / "a.mrxs", pixels)
    yield "MIRAX (OpenSlide)", path, read_with_openslide


def benchmark_speed(directory: Path, scale: int, clock: Callable[[], float]) -> None:
    """Print how many times faster than its library each backend is."""
    pixels = render_real_slide(*(side // scale for side in PANDA_MEDIAN_SIZE))
    measure = partial(measure_seconds, clock, time_limit_seconds=0.4)
    print_header("format (library)", "read, ms", "× library", "to tiles, ms", "× library and tiler")
    for name, path, read_with_library in iter_files(directory, pixels):
        read_seconds = measure(partial(read_with_kit, path))
        read_ratio = measure(partial(read_with_library, path)) / read_seconds
        tile_seconds = measure(partial(tile_with_kit, path, ONE_GRID, PANDA_LEVEL1_MPP))
        reference_seconds = measure(partial(tile_with_reference, read_with_library, path, ONE_GRID))
        print_row(
            name,
            f"{read_seconds * 1000:.0f}",
            f"{read_ratio:.1f}",
            f"{tile_seconds * 1000:.0f}",
            f"{reference_seconds / tile_seconds:.1f}",
        )


def benchmark_memory(directory: Path, scale: int) -> None:
    """Print the peak memory of tiling a huge slide in each format."""
    write_jpeg_tiff = partial(write_huge, core_count=1, background=huge_files.BACKGROUND)
    writers = {
        "TIFF": ("a.tiff", partial(write_jpeg_tiff, downsamples=huge_files.DOWNSAMPLES)),
        "TIFF without a pyramid": ("flat.tiff", partial(write_jpeg_tiff, downsamples=(1,))),
        "CZI": ("huge.czi", huge_files.write_huge_czi),
        "OME-Zarr": ("huge.zarr", huge_files.write_huge_zarr),
        "DICOM": ("huge.dcm", huge_files.write_huge_dicom),
        "JPEG 2000": ("huge.j2k", huge_files.write_huge_jpeg2000),
    }
    width, height = (side // scale for side in HUGE_SIZE)
    print_header(f"{width:,} × {height:,} px at 0.25 µm/px", "tissue", "peak memory")
    for name, (file_name, write) in writers.items():
        path = write(directory / file_name, width, height)
        output = subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT, path], text=True)
        tissue_mm2, peak_kibibytes = map(float, output.split())
        print_row(name, f"{tissue_mm2:.0f} mm²", f"{peak_kibibytes * 1024 / 1e9:.2f} GB")


def main() -> None:
    """Run the benchmarks that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "memory"], help="print only this table")
    parser.add_argument("--scale", type=int, default=1, help="divide the slides' sides by this")
    parser.add_argument("--cpu", action="store_true", help="measure CPU time, not wall time")
    arguments = parser.parse_args()
    if arguments.only != "memory":
        with tempfile.TemporaryDirectory() as directory:
            clock = time.process_time if arguments.cpu else time.perf_counter
            benchmark_speed(Path(directory), arguments.scale, clock)
    if arguments.only != "speed":
        with tempfile.TemporaryDirectory() as directory:
            benchmark_memory(Path(directory), arguments.scale)


if __name__ == "__main__":
    main()
