"""OME-Zarr 0.4 and 0.5 directories, read with zarr."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np
from pydantic import BaseModel, Field, ValidationError

from panda_kit.slides import colour
from panda_kit.slides.backends.base import (
    Backend,
    Blocks,
    Boxes,
    check_image_size,
    match_level,
)
from panda_kit.slides.backends.decoding import iter_regions
from panda_kit.slides.backends.scenes import ASSOCIATED_IMAGE_NAME, Scene, select_scenes
from panda_kit.slides.errors import CorruptFileError, UnreadableFileError, import_library
from panda_kit.slides.pixel_size import PixelSize, get_microns_per_unit, make_pixel_size
from panda_kit.slides.sparse_image import WHITE

INSTALL_COMMAND = 'pip install "zarr>=3"'
METADATA_FILES = (".zgroup", ".zarray", "zarr.json")
OVERVIEW_SIDE = 4096  # px; the coarsest level is held in memory up to this size
RESAMPLING_MARGIN = 2  # px of the coarsest level that may show a chunk's neighbours
MIN_MISSING_CHUNK_CONTRAST = 40  # in 8-bit levels, between the fill value and the coarsest level
MIN_MISSING_CHUNK_FRACTION = 0.05  # of the chunk's pixels that have that contrast


class _Axis(BaseModel):
    name: str
    type: str | None = None
    unit: str | None = None


class _Transformation(BaseModel):
    scale: list[float] | None = None


class _Dataset(BaseModel):
    path: str
    transformations: list[_Transformation] = Field([], alias="coordinateTransformations")


class _Multiscale(BaseModel):
    name: str | None = None
    axes: list[_Axis]
    datasets: list[_Dataset] = Field(min_length=1)
    transformations: list[_Transformation] = Field([], alias="coordinateTransformations")


def is_zarr_directory(path: Path) -> bool:
    """Return whether a path is the root of a Zarr group or array."""
    return any((path / name).is_file() for name in METADATA_FILES)


def open_zarr_scenes(path: Path) -> list[Scene]:
    """Return the image at the root, or the series of a `bioformats2raw` layout."""
    zarr = import_library("zarr", INSTALL_COMMAND)
    root = zarr.open(str(path), mode="r")
    if "multiscales" in _get_attributes(root):
        return list(_iter_scenes(root))
    if "bioformats2raw.layout" not in _get_attributes(root) or "plate" in _get_attributes(root):
        raise UnreadableFileError(
            "not an OME-Zarr image: it has no multiscales metadata. Give the directory of one image"
        )
    xml_path = path / "OME" / "METADATA.ome.xml"
    images = ElementTree.parse(xml_path).findall("{*}Image") if xml_path.exists() else []
    names = {str(index): image.get("Name", "") for index, image in enumerate(images)}
    series_keys = itertools.takewhile(root.__contains__, map(str, itertools.count()))
    scenes: list[Scene] = []
    for key in sorted({*series_keys, *names}, key=int):
        if key not in root:
            raise CorruptFileError(f"its series {key} is missing")
        multiscale_name = _parse_multiscale(root[key]).name or ""
        if not any(map(ASSOCIATED_IMAGE_NAME.search, (names.get(key, ""), multiscale_name))):
            scenes.extend(_iter_scenes(root[key]))
    return select_scenes(scenes)


class ZarrBackend(Backend):
    """One focal plane of a multiscale image."""

    format = "OME-Zarr"

    def __init__(
        self, arrays: list[Any], axes: str, indices: Mapping[str, int], channel_order: list[int]
    ) -> None:
        """Describe a plane.

        Args:
            arrays: The zarr array of each level, finest first.
            axes: One letter for each dimension, including "c", "y" and "x".
            indices: The index in each other dimension.
            channel_order: The indices of the red, green and blue channels.
        """
        self._axes = axes
        self._indices = indices
        self._channel_order = channel_order
        base_size = self._get_xy(arrays[0].shape)
        check_image_size(*base_size)
        arrays_by_level = {
            level: array
            for array in arrays
            if (level := match_level(base_size, self._get_xy(array.shape)))
            and all(array.shape[axes.index(a)] == arrays[0].shape[axes.index(a)] for a in indices)
        }
        self.levels = list(arrays_by_level)
        self._arrays = list(arrays_by_level.values())

    def iter_blocks(self, level: int, downsample: int, boxes: Boxes) -> Blocks:
        """Yield the regions of a level, aligned to its chunks."""
        chunk_size = self._get_xy(self._arrays[level].chunks)
        bit_count = self._bit_count

        def read_region(x: int, y: int, width: int, height: int) -> np.ndarray:
            samples = self._read_samples(level, x, y, width, height)
            pixels = colour.convert_to_uint8(samples, bit_count)
            self._check_unwritten_chunks(level, x, y, pixels)
            return pixels

        yield from iter_regions(
            read_region, self.levels[level], downsample, boxes, tile_size=chunk_size
        )

    def _read_samples(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        selection = {"c": slice(None), "y": slice(y, y + height), "x": slice(x, x + width)}
        key = tuple({**self._indices, **selection}[axis] for axis in self._axes)
        kept_axes = [axis for axis in self._axes if axis in selection]
        channels = self._arrays[level][key].transpose([kept_axes.index(axis) for axis in "cyx"])
        native_dtype = channels.dtype.newbyteorder("=")
        return cv2.merge([np.asarray(channels[i], native_dtype) for i in self._channel_order])

    def _check_unwritten_chunks(self, level: int, x: int, y: int, pixels: np.ndarray) -> None:
        """Reject a chunk that is empty although the coarsest level shows an image there.

        Zarr reads a missing chunk file as the fill value, so an incomplete copy raises no error.
        """
        coarsest = self.levels[-1]
        if level == len(self.levels) - 1 or max(coarsest.width, coarsest.height) > OVERVIEW_SIDE:
            return
        array = self._arrays[level]
        fill_value = min(int(array.fill_value or 0) >> (self._bit_count - 8), WHITE)
        width, height = self._get_xy(array.chunks)
        for top in range(-y % height, pixels.shape[0], height):
            for left in range(-x % width, pixels.shape[1], width):
                chunk = pixels[top : top + height, left : left + width]
                box = x + left, y + top, chunk.shape[1], chunk.shape[0]
                for channel in np.flatnonzero(chunk[0, 0] == fill_value):
                    expected = self._crop_overview(level, *box)[..., channel]
                    contrast = np.abs(expected.astype(int) - fill_value)
                    differing_count = np.count_nonzero(contrast > MIN_MISSING_CHUNK_CONTRAST)
                    is_expected = differing_count > MIN_MISSING_CHUNK_FRACTION * contrast.size
                    if is_expected and (chunk[..., channel] == fill_value).all():
                        raise CorruptFileError(
                            f"the chunk at x={box[0]}, y={box[1]} of level {array.path} is missing"
                        )

    def _crop_overview(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        """Return the coarsest level's uint8 pixels inside a box of another level."""
        scale = self.levels[level].downsample / self.levels[-1].downsample
        left = math.ceil(x * scale) + RESAMPLING_MARGIN
        top = math.ceil(y * scale) + RESAMPLING_MARGIN
        right = max(int((x + width) * scale) - RESAMPLING_MARGIN, 0)
        bottom = max(int((y + height) * scale) - RESAMPLING_MARGIN, 0)
        samples = self._coarsest_samples[top:bottom, left:right]
        return colour.convert_to_uint8(samples, self._bit_count)

    @functools.cached_property
    def _coarsest_samples(self) -> np.ndarray:
        """The coarsest level, or its central OVERVIEW_SIDE px if it is larger."""
        size = self.levels[-1]
        x = max(size.width - OVERVIEW_SIDE, 0) // 2
        y = max(size.height - OVERVIEW_SIDE, 0) // 2
        return self._read_samples(len(self.levels) - 1, x, y, OVERVIEW_SIDE, OVERVIEW_SIDE)

    @functools.cached_property
    def _bit_count(self) -> int:
        if self._arrays[0].dtype.itemsize == 1:
            return 8
        return colour.count_used_bits([self._coarsest_samples])

    def _get_xy(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return shape[self._axes.index("x")], shape[self._axes.index("y")]


def _iter_scenes(group: Any) -> Iterator[Scene]:
    """Yield the focal planes of a multiscale image, as one scene for each time point."""
    multiscale = _parse_multiscale(group)
    missing_paths = [dataset.path for dataset in multiscale.datasets if dataset.path not in group]
    if missing_paths:
        raise CorruptFileError(f"its level {missing_paths[0]} is missing")
    arrays = [group[dataset.path] for dataset in multiscale.datasets]
    axes = "".join(
        "c" if axis.type == "channel" else axis.name[:1].lower() for axis in multiscale.axes
    )
    if any(array.ndim != len(axes) for array in arrays) or not {"x", "y"} <= set(axes):
        raise CorruptFileError(f"its axes ({axes}) do not match its shape {arrays[0].shape}")
    if len(set(axes)) < len(axes) or not set(axes) <= set("tczyx"):
        raise UnreadableFileError(f"its axes must be some of t, c, z, y and x, got {axes}")
    sizes = dict(zip(axes, arrays[0].shape, strict=True))
    colour.check_channels(sizes.get("c", 1), np.dtype(arrays[0].dtype))
    channels = _get_attributes(group).get("omero", {}).get("channels", [])
    colours = [int(channel.get("color", "0").lstrip("#"), 16) for channel in channels]
    channel_order = colour.get_rgb_channel_order(colours) if len(colours) == 3 else [0, 1, 2]
    pixel_size = _get_pixel_size(multiscale, axes)
    for time_index in range(sizes.get("t", 1)):
        planes = []
        for z_index in range(sizes.get("z", 1)):
            indices = {a: i for a, i in (("t", time_index), ("z", z_index)) if a in axes}
            plane = ZarrBackend(arrays, axes, indices, channel_order)
            plane.pixel_size = pixel_size
            planes.append(plane)
        yield planes


def _get_attributes(node: Any) -> Mapping[str, Any]:
    """Return the OME attributes, which version 0.5 keeps under the key `ome`."""
    attributes = dict(node.attrs)
    return attributes.get("ome", attributes)


def _parse_multiscale(group: Any) -> _Multiscale:
    try:
        return _Multiscale.model_validate(
            next(iter(_get_attributes(group).get("multiscales", [])), {})
        )
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise UnreadableFileError(
            f"its metadata is not OME-Zarr 0.4 or 0.5 (multiscales.{field} is missing or invalid): "
            "convert it with `bioformats2raw INPUT OUTPUT.ome.zarr`"
        ) from None


def _get_pixel_size(multiscale: _Multiscale, axes: str) -> PixelSize:
    transformations = multiscale.datasets[0].transformations + multiscale.transformations
    scales = [t.scale for t in transformations if t.scale and len(t.scale) == len(axes)]

    def get_microns(axis: str) -> float:
        index = axes.index(axis)
        unit_microns = get_microns_per_unit(multiscale.axes[index].unit or "") if scales else 0
        return unit_microns * math.prod(scale[index] for scale in scales)

    return make_pixel_size(get_microns("x"), get_microns("y"), "the OME-Zarr metadata")
