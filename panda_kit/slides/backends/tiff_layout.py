"""Which pages of a TIFF file are the scenes, focal planes and levels of a slide."""

from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffFile, TiffPage, TiffPageSeries

from panda_kit.slides.backends.base import Level, match_level
from panda_kit.slides.backends.scenes import (
    ASSOCIATED_IMAGE_NAME,
    NO_SCENE_REASON,
    Scene,
    has_same_content,
    select_scene_indices,
    select_scenes,
)
from panda_kit.slides.backends.tiff import APERIO, TiffBackend
from panda_kit.slides.backends.tiff_file import get_text_tag, is_aperio_file, read_pixel_size
from panda_kit.slides.backends.tiff_segments import ChannelPages, is_colour_page
from panda_kit.slides.colour import get_rgb_channel_order
from panda_kit.slides.errors import CorruptFileError, UnreadableFileError
from panda_kit.slides.pixel_size import (
    PixelSize,
    is_within_mpp_tolerance,
    make_pixel_size,
    parse_ome_pixel_size,
    select_credible,
)

APERIO_MACRO_SUBFILE_TYPE = 9
ARGOS_METADATA_TAG = 65000
MAX_STRIPPED_ASSOCIATED_SIDE = 4096  # px; labels and macro images are stored in strips
MAX_COMPARED_PIXELS = 64 * 10**6  # above this, a whole ratio of sizes is no coincidence


@dataclass(eq=False)
class _Image:
    """A page or an OME series, with the reduced copies of it that have been found."""

    planes: list[dict[Level, ChannelPages]]  # for each focal plane, the pages of each level
    pixel_size: PixelSize

    @property
    def page(self) -> TiffPage:
        page = next(iter(self.planes[0].values()))[0].keyframe
        assert page is not None
        return page

    @property
    def size(self) -> tuple[int, int]:
        return _get_size(self.page)

    @property
    def pixel_count(self) -> int:
        return self.page.imagewidth * self.page.imagelength

    def make_scene(self, path: Path, format_name: str) -> list[TiffBackend]:
        return [TiffBackend(path, format_name, levels, self.pixel_size) for levels in self.planes]


def find_scenes(path: Path, tiff: TiffFile, pages: list[TiffPage]) -> list[Scene]:
    """Return the scenes of an open TIFF file, without label, macro and thumbnail images."""
    if tiff.is_ome:
        images = _remove_associated_images(_attach_levels(path, _list_ome_images(tiff)))
        return [image.make_scene(path, "OME-TIFF") for image in images]
    if tiff.is_scn:
        return _find_leica_scenes(path, tiff)
    images = [
        _Image([{Level(*_get_size(page), 1): [page]}], read_pixel_size(tiff, page))
        for page in pages
        if not _is_associated_page(page)
    ]
    if not images:
        raise UnreadableFileError(NO_SCENE_REASON)
    images = [image for image in images if is_colour_page(image.page)] or images
    if is_aperio_file(tiff):
        return [image.make_scene(path, APERIO) for image in _select_scanner_images(path, images)]
    if get_text_tag(tiff.pages.first, ARGOS_METADATA_TAG).startswith("<Argos"):
        images = _select_scanner_images(path, images)
        planes = [image for image in images if image.size == images[0].size]
        scenes = [[image.make_scene(path, "ARGOS")[0] for image in planes]]
    else:
        images = _remove_associated_images(_attach_levels(path, images))
        scenes = [image.make_scene(path, "TIFF") for image in images]
    if len(scenes) == 1:
        for plane in scenes[0]:
            plane.scanned_box = plane.compute_stored_box()
    return list(scenes)


def _select_scanner_images(path: Path, images: list[_Image]) -> list[_Image]:
    """Return the full-resolution images of an Aperio or ARGOS file, largest first.

    These scanners store associated images in strips, and flag no level as reduced.
    """
    tiled_images = [image for image in images if image.page.is_tiled] or images
    bases = _attach_levels(path, tiled_images, is_shape_sufficient=True)
    bases.sort(key=lambda image: image.pixel_count, reverse=True)
    return [
        image
        for image in bases
        if image.size == bases[0].size
        or (image.pixel_size.microns_per_pixel and image.pixel_size == bases[0].pixel_size)
    ]


def _attach_levels(
    path: Path, images: list[_Image], is_shape_sufficient: bool = False
) -> list[_Image]:
    """Return the images that are no reduced copy of another, with their copies as levels.

    With `is_shape_sufficient`, every smaller image of the same shape counts as a copy.
    """
    max_pixel_count = max(image.pixel_count for image in images)
    bases: list[_Image] = []
    for image in sorted(images, key=lambda image: image.pixel_count, reverse=True):
        parent = _find_parent(image, bases, images)
        if parent and (is_shape_sufficient or _is_reduced_copy(path, image, parent)):
            _add_level(parent, image)
        elif not image.page.is_reduced or image.pixel_count == max_pixel_count:
            bases.append(image)
    return sorted(bases, key=images.index)


def _find_parent(image: _Image, bases: list[_Image], images: list[_Image]) -> _Image | None:
    """Return the larger base that has the image's shape. File order decides between several."""
    candidates = [
        base
        for base in bases
        if base.pixel_count > image.pixel_count and match_level(base.size, image.size)
    ]
    if len(candidates) < 2:
        return next(iter(candidates), None)
    candidates.sort(key=images.index)
    siblings = [other for other in images if other.size == image.size]
    if len(siblings) == len(candidates):
        return candidates[siblings.index(image)]
    preceding = [base for base in candidates if images.index(base) < images.index(image)]
    return preceding[-1] if preceding else candidates[0]


def _is_reduced_copy(path: Path, image: _Image, parent: _Image) -> bool:
    """Return whether an image with its parent's shape is a level or thumbnail, not a scene."""
    if image.page.is_reduced:
        return True
    level = match_level(parent.size, image.size)
    assert level is not None
    image_mpp = image.pixel_size.microns_per_pixel
    parent_mpp = parent.pixel_size.microns_per_pixel
    is_whole_ratio = level.downsample % 1 == 0
    if image_mpp and parent_mpp:
        if level.downsample > 1.5 and is_within_mpp_tolerance(
            image_mpp / level.downsample, parent_mpp
        ):
            return True
    elif image.page.is_tiled != parent.page.is_tiled or (parent_mpp and is_whole_ratio):
        return True
    if is_whole_ratio and (parent.pixel_count > MAX_COMPARED_PIXELS or len(parent.planes[0]) > 2):
        return True
    return has_same_content(parent.make_scene(path, "")[0], image.make_scene(path, "")[0])


def _add_level(parent: _Image, image: _Image) -> None:
    """Add a reduced copy to its parent's levels, unless it is stored as a thumbnail is."""
    level = match_level(parent.size, image.size)
    page = image.page
    has_same_storage = (
        page.is_tiled == parent.page.is_tiled
        and page.samplesperpixel == parent.page.samplesperpixel
        and len(image.planes) == len(parent.planes)
    )
    if not level or not has_same_storage:
        return
    if page.is_reduced or (page.is_tiled and level.downsample % 1 == 0):
        for parent_levels, image_levels in zip(parent.planes, image.planes, strict=True):
            if level.downsample > max(known.downsample for known in parent_levels):
                parent_levels[level] = next(iter(image_levels.values()))


def _remove_associated_images(images: list[_Image]) -> list[_Image]:
    largest = max(images, key=lambda image: image.pixel_count)
    images = [
        image
        for image in images
        if image.page.is_tiled
        or not largest.page.is_tiled
        or image.pixel_size.microns_per_pixel
        or max(image.size) > MAX_STRIPPED_ASSOCIATED_SIDE
    ]
    indices = select_scene_indices([(image.size, image.pixel_size) for image in images])
    return [images[index] for index in indices]


def _list_ome_images(tiff: TiffFile) -> list[_Image]:
    root = ElementTree.fromstring(tiff.ome_metadata or "")
    unmatched_elements = root.findall("{*}Image/{*}Pixels")
    images = []
    for series in tiff.series:
        element = _pop_pixels_element(unmatched_elements, series)
        if ASSOCIATED_IMAGE_NAME.search(series.name or "") or not any(series.pages):
            continue
        _check_ome_planes(tiff, root, series)
        pixel_size = select_credible(
            parse_ome_pixel_size(element.attrib), read_pixel_size(tiff, series.keyframe)
        )
        channel_colours = [
            (int(channel.get("Color", -1)) >> 8) & 0xFFFFFF  # OME stores signed RGBA
            for channel in element.iterfind("{*}Channel")
        ]
        pages_by_level = {
            level: _arrange_ome_pages(reduced, channel_colours)
            for reduced in series.levels
            if (level := match_level(_get_size(series.keyframe), _get_size(reduced.keyframe)))
        }
        image_count, plane_count, _ = next(iter(pages_by_level.values())).shape
        for index in range(image_count):
            planes: list[dict[Level, ChannelPages]] = [
                {level: list(pages[index, plane]) for level, pages in pages_by_level.items()}
                for plane in range(plane_count)
            ]
            images.append(_Image(planes, pixel_size))
    if not images:
        raise UnreadableFileError(NO_SCENE_REASON)
    return [image for image in images if _has_ome_colour(image)] or images


def _has_ome_colour(image: _Image) -> bool:
    channel_count = len(next(iter(image.planes[0].values())))
    return is_colour_page(image.page) or channel_count > 1


def _pop_pixels_element(
    elements: list[ElementTree.Element], series: TiffPageSeries
) -> ElementTree.Element:
    """Remove and return the first `Pixels` element of the series' size, or an empty one."""
    width, height = _get_size(series.keyframe)
    for element in elements:
        if (element.get("SizeX"), element.get("SizeY")) == (str(width), str(height)):
            elements.remove(element)
            return element
    return ElementTree.Element("Pixels")


def _check_ome_planes(tiff: TiffFile, root: ElementTree.Element, series: TiffPageSeries) -> None:
    other_files = {
        uuid.get("FileName", "")
        for uuid in root.iterfind(".//{*}UUID")
        if uuid.text != root.get("UUID")
    }
    other_files -= {tiff.filename, ""}
    if not all(series.pages) or (other_files and series.kind != "ome"):
        location = f"in {', '.join(sorted(other_files))}" if other_files else "missing"
        raise UnreadableFileError(f"some of its planes are {location}: save it as one file")


def _arrange_ome_pages(series: TiffPageSeries, channel_colours: list[int]) -> np.ndarray:
    """Return the series' pages as an array of shape (images, focal planes, channels)."""
    sizes = {
        axis: size
        for axis, size in zip(series.axes, series.shape, strict=True)
        if axis not in "YXS"
    }
    pages = np.empty(len(series.pages), object)
    pages[:] = list(series.pages)
    if len(pages) == 1:
        return pages.reshape(1, 1, 1)
    sizes.setdefault("Z", 1)
    sizes.setdefault("C", 1)
    axes = list(sizes)
    pages = pages.reshape(list(sizes.values()))
    pages = np.moveaxis(pages, [axes.index("Z"), axes.index("C")], [-2, -1])
    if len(channel_colours) == sizes["C"]:
        pages = pages[..., get_rgb_channel_order(channel_colours)]
    return pages.reshape(-1, sizes["Z"], sizes["C"])


def _find_leica_scenes(path: Path, tiff: TiffFile) -> list[Scene]:
    """Return the regions of an SCN file. Its XML gives their pages and positions in nm."""
    root = ElementTree.fromstring(tiff.pages.first.description)
    regions = []
    macro_images = []
    for collection in root.iterfind("{*}collection"):
        for element in collection.iterfind("{*}image"):
            view = element.find("{*}view")
            if view is None:
                raise CorruptFileError("an image in its XML has no view element")
            if all(view.get(key) == collection.get(key) for key in ("sizeX", "sizeY")):
                macro_images.append((element, view))
            else:
                regions.append((element, view))
    return select_scenes(
        [_make_leica_scene(path, tiff, *image) for image in regions or macro_images]
    )


def _make_leica_scene(
    path: Path, tiff: TiffFile, element: ElementTree.Element, view: ElementTree.Element
) -> Scene:
    pages_by_plane: dict[str, dict[int, list[TiffPage]]] = {}
    for dimension in element.iterfind("{*}pixels/{*}dimension"):
        pages_by_resolution = pages_by_plane.setdefault(dimension.get("z", "0"), {})
        page = tiff.pages[int(dimension.get("ifd", ""))].aspage()
        pages_by_resolution.setdefault(int(dimension.get("r", 0)), []).append(page)

    def get_microns(name: str) -> float:
        return float(view.get(name, 0)) / 1000

    planes = []
    for pages_by_resolution in pages_by_plane.values():
        levels = [pages for _, pages in sorted(pages_by_resolution.items())]
        width, height = _get_size(levels[0][0])
        pages_by_level = {
            level: pages
            for pages in levels
            if (level := match_level((width, height), _get_size(pages[0])))
        }
        pixel_size = make_pixel_size(
            get_microns("sizeX") / width, get_microns("sizeY") / height, "the Leica metadata"
        )
        plane = TiffBackend(path, "Leica", pages_by_level, pixel_size)
        plane.position = (
            get_microns("offsetX") * width / (get_microns("sizeX") or width),
            get_microns("offsetY") * height / (get_microns("sizeY") or height),
        )
        planes.append(plane)
    if not planes:
        raise CorruptFileError("an image in its XML has no pages")
    return planes


def _is_associated_page(page: TiffPage) -> bool:
    names = get_text_tag(page, "ImageDescription"), get_text_tag(page, "PageName")
    return (
        page.is_mask
        or page.subfiletype == APERIO_MACRO_SUBFILE_TYPE
        or any(map(ASSOCIATED_IMAGE_NAME.search, names))
    )


def _get_size(page: TiffPage) -> tuple[int, int]:
    return page.imagewidth, page.imagelength
