"""Images without a pyramid: PNG and JPEG files, and arrays in memory."""

import contextlib
import functools
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from panda_kit.files import SOFTWARE_TAG
from panda_kit.slides import colour
from panda_kit.slides.backends import jpeg
from panda_kit.slides.backends.base import Backend, Blocks, Boxes, Level, check_segment_size
from panda_kit.slides.backends.decoding import iter_regions
from panda_kit.slides.errors import DECODING_ERRORS, CorruptFileError, UnreadableFileError
from panda_kit.slides.pixel_size import parse_resolution

COLOUR_MODES = ("RGB", "RGBA", "P", "CMYK")
BAND_HEIGHT = 512  # rows composited at a time, to bound temporary memory


class ArrayBackend(Backend):
    """A uint8 RGB array of shape (height, width, 3)."""

    format = "array"

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = pixels
        self.levels = [Level(pixels.shape[1], pixels.shape[0], 1)]

    def iter_blocks(self, level: int, downsample: int, boxes: Boxes) -> Blocks:
        """Yield copies of the array's regions."""

        def read_region(x: int, y: int, width: int, height: int) -> np.ndarray:
            return self._pixels[y : y + height, x : x + width].copy()

        yield from iter_regions(read_region, self.levels[level], downsample, boxes)


class RasterBackend(Backend):
    """A PNG or JPEG file, which can only be decoded whole."""

    def __init__(self, path: Path, is_png: bool) -> None:
        self._path = path
        # Only the header is read. `Image.open` would apply its own, lower, size limit.
        with (PngImageFile if is_png else JpegImageFile)(path) as image:
            check_segment_size(*image.size)
            if image.info.get("Software") == SOFTWARE_TAG:
                raise UnreadableFileError("not a slide: an image that panda-kit drew")
            colour.check_channels(3 if image.mode in COLOUR_MODES else 1, np.dtype(np.uint8))
            self._is_cmyk = image.mode == "CMYK"
            self.format = str(image.format)
            self.levels = [Level(*image.size, 1)]
            x_dpi, y_dpi = image.info.get("dpi", (0, 0))
            self.pixel_size = parse_resolution(float(x_dpi), float(y_dpi), "inch")
            self.icc_profile = image.info.get("icc_profile")
            self.orientation = _parse_orientation(image.info.get("exif", b""))

    def iter_blocks(self, level: int, downsample: int, boxes: Boxes) -> Blocks:
        """Yield the regions of the decoded file."""
        pixels = self._decode_file() if boxes is None else self._cached_pixels
        yield from ArrayBackend(pixels).iter_blocks(level, downsample, boxes)

    @functools.cached_property
    def _cached_pixels(self) -> np.ndarray:
        """The decoded file, kept because reads of single regions come in long series."""
        return self._decode_file()

    def _decode_file(self) -> np.ndarray:
        if self.format == "PNG":
            return decode_with_opencv(self._path, self.format)
        with jpeg.detect_corrupt_data():
            pixels = jpeg.decode_stream(self._path.read_bytes())
        if not self._is_cmyk:
            return pixels
        transform = colour.build_srgb_transform(self.icc_profile, "CMYK")
        with JpegImageFile(self._path) as image:  # libjpeg's RGB ignores the colour profile
            return np.asarray(transform.apply(image) if transform else image.convert("RGB"))


def _parse_orientation(exif_data: bytes) -> int:
    """Return the EXIF orientation. Invalid EXIF data leaves the pixels usable, so it gives 1."""
    exif = Image.Exif()
    with contextlib.suppress(*DECODING_ERRORS):
        exif.load(exif_data)
        if exif.get(ExifTags.Base.Orientation) in range(1, 9):
            return exif[ExifTags.Base.Orientation]
    return 1


def decode_with_opencv(path: Path, format_name: str) -> np.ndarray:
    """Decode a whole colour image file to uint8 RGB of shape (height, width, 3)."""
    samples = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise CorruptFileError(f"its {format_name} data cannot be decoded")
    if samples.itemsize > 1:
        samples = colour.convert_to_uint8(samples, colour.count_used_bits([samples[..., :3]]))
    if samples.shape[2] == 3:
        return cv2.cvtColor(samples, cv2.COLOR_BGR2RGB, samples)
    pixels = np.empty((*samples.shape[:2], 3), np.uint8)
    for top in range(0, len(samples), BAND_HEIGHT):
        band = colour.composite_on_white(samples[top : top + BAND_HEIGHT])
        pixels[top : top + BAND_HEIGHT] = band[..., ::-1]
    return pixels
