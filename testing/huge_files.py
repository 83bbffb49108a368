"""Pyramids of any size in CZI, OME-Zarr, DICOM and JPEG 2000, from a few repeated tiles.

All show the slide of `slide_files.write_huge` with one core, at HUGE_MPP.
"""

import math
import mmap
import os
import struct

import imagecodecs
import numpy as np
import zarr
from pydicom import uid
from pylibCZIrw import czi

from testing import format_files
from testing.slide_files import HUGE_TILE_SIZE, iter_huge_tile_indices, render_huge_tiles

HUGE_MPP = 0.25
DOWNSAMPLES = 1, 4, 16
BACKGROUND = 238, 236, 232
BACKGROUND_INDEX = -1


def write_czi_pyramid(path, subblocks, mpp):
    """Write subblocks, each a level-0 x and y, a downsample and RGB pixels.

    pylibCZIrw writes no pyramids. So each downsample is written as a time index, and the file's
    subblock entries are then corrected.
    """
    with czi.create_czi(str(path), compression_options="zstd1:ExplicitLevel=1") as writer:
        for x, y, downsample, pixels in subblocks:
            bgr = np.ascontiguousarray(pixels[..., ::-1])
            writer.write(bgr, location=(x, y), plane={"T": downsample})
        writer.write_metadata(scale_x=mpp * 1e-6, scale_y=mpp * 1e-6)
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        offset = 0
        while offset < len(data):
            name, size = struct.unpack_from("<16sq", data, offset)
            if name.startswith(b"ZISRAWSUBBLOCK"):
                _convert_czi_entry(data, offset + 48)
            elif name.startswith(b"ZISRAWDIRECTORY"):
                entry_offset = offset + 160
                for _ in range(struct.unpack_from("<i", data, offset + 32)[0]):
                    entry_offset = _convert_czi_entry(data, entry_offset)
            offset += 32 + size
    return path


def _convert_czi_entry(data, offset):
    """Turn an entry's time index into its downsample, and return the offset of its end."""
    (dimension_count,) = struct.unpack_from("<i", data, offset + 28)
    starts = range(offset + 32, offset + 32 + 20 * dimension_count, 20)
    offsets = {data[start : start + 1]: start for start in starts}
    (downsample,) = struct.unpack_from("<i", data, offsets[b"T"] + 4)
    struct.pack_into("<i", data, offsets[b"T"] + 4, 0)
    for axis in b"X", b"Y":
        (size,) = struct.unpack_from("<i", data, offsets[axis] + 8)
        struct.pack_into("<ifi", data, offsets[axis] + 8, size * downsample, 0, size)
    return starts.stop


def write_huge_czi(path, width, height):
    """Write a CZI pyramid. Level 0 has only its corners, as the reduced levels are read."""

    def iter_subblocks():
        for downsample in DOWNSAMPLES:
            tiles = render_huge_tiles(HUGE_MPP * downsample, BACKGROUND)
            pitch = HUGE_TILE_SIZE * downsample
            cells = list(_iter_cells(width, height, downsample))
            for row, column, index in [cells[0], cells[-1]] if downsample == 1 else cells:
                yield column * pitch, row * pitch, downsample, tiles[index]

    def iter_coverage():  # the reader skips regions without a level-0 subblock
        dot = np.full((1, 1, 3), BACKGROUND, np.uint8)
        for y in range(0, height, 4096):
            for x in range(0, width, 4096):
                yield x + 1, y + 1, 1, dot

    return write_czi_pyramid(path, [*iter_subblocks(), *iter_coverage()], HUGE_MPP)


def write_huge_zarr(path, width, height):
    """Write an OME-Zarr 0.4 image whose equal chunks are hard links."""
    group = zarr.open_group(path, mode="w", zarr_format=2)
    for level, downsample in enumerate(DOWNSAMPLES):
        tiles = render_huge_tiles(HUGE_MPP * downsample, BACKGROUND)
        array = group.create_array(
            str(level),
            shape=(3, height // downsample, width // downsample),
            chunks=(3, HUGE_TILE_SIZE, HUGE_TILE_SIZE),
            dtype=np.uint8,
        )
        if downsample == 1:
            continue  # only the reduced levels are read
        encoded_paths = {}
        for row, column, index in _iter_cells(width, height, downsample):
            chunk_path = path / str(level) / f"0.{row}.{column}"
            if index in encoded_paths:
                os.link(encoded_paths[index], chunk_path)
                continue
            chunk = np.ascontiguousarray(np.moveaxis(tiles[index], 2, 0))
            chunk_path.write_bytes(array.compressors[0].encode(chunk))
            encoded_paths[index] = chunk_path
    format_files.write_zarr_metadata(group, "cyx", DOWNSAMPLES, HUGE_MPP)
    return path


def write_huge_dicom(path, width, height):
    """Write a series of JPEG frames, whose level 0 gets the name `path`."""
    series_uid = uid.generate_uid()
    for downsample in DOWNSAMPLES:
        mpp = HUGE_MPP * downsample
        tiles = render_huge_tiles(mpp, BACKGROUND)
        size = width // downsample, height // downsample
        dataset = format_files.make_dicom_dataset(*size, series_uid, mpp)
        frames = [tiles[index] for _, _, index in _iter_cells(width, height, downsample)]
        format_files.set_dicom_frames(dataset, frames, uid.JPEGBaseline8Bit)
        level_path = path if downsample == 1 else path.with_stem(f"{path.stem}-{downsample}")
        dataset.save_as(level_path, enforce_file_format=True)
    return path


def write_huge_jpeg2000(path, width, height):
    """Write a tiled codestream by repeating the tile-parts of two one-tile codestreams."""
    side = 4 * HUGE_TILE_SIZE
    tiles = render_huge_tiles(HUGE_MPP, BACKGROUND)
    tissue, background = (
        imagecodecs.jpeg2k_encode(np.tile(tile, (4, 4, 1)), 35, codecformat="j2k")
        for tile in (tiles[0], tiles[BACKGROUND_INDEX])
    )
    start_of_tile = b"\xff\x90\x00\x0a"
    header = bytearray(tissue[: tissue.index(start_of_tile)])
    struct.pack_into(">II", header, 8, *(math.ceil(n / side) * side for n in (width, height)))
    with path.open("wb") as file:
        file.write(header)
        for tile_index, (_, _, index) in enumerate(_iter_cells(width, height, 4)):
            stream = background if index == BACKGROUND_INDEX else tissue
            tile_part = stream[stream.index(start_of_tile) + 6 : -2]
            file.write(start_of_tile + struct.pack(">H", tile_index) + tile_part)
        file.write(b"\xff\xd9")
    return path


def _iter_cells(width, height, downsample):
    """Yield the row, column and tile index of each tile of a level."""
    column_count = math.ceil(width // downsample / HUGE_TILE_SIZE)
    for position, index in enumerate(
        iter_huge_tile_indices(width, height, downsample, 1, HUGE_MPP)
    ):
        yield *divmod(position, column_count), index
