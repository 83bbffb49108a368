"""Reading and decoding the segments (tiles or strips) of one TIFF level."""

import copy
import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffFrame, TiffPage

from panda_kit.slides import colour
from panda_kit.slides.backends import jpeg
from panda_kit.slides.backends.base import check_segment_size
from panda_kit.slides.errors import CorruptFileError, MissingLibraryError, UnreadableFileError
from panda_kit.slides.sparse_image import WHITE

MIN_GROUP_SIDE = 64  # px; smaller segments are decoded in groups
JPEG_MCU_SIZE = 16  # px; a JPEG stream may be padded by this much
JPEG_2000_COMPRESSIONS = {33003, 33004, 33005, 34712}

ChannelPages = Sequence[TiffPage | TiffFrame]  # one page, or one for each of red, green and blue
Segment = tuple[bytes, ...]  # the encoded bytes of each separately stored channel
Group = tuple[tuple[Segment, ...], ...]  # neighbouring segments, by row and column


class SampleFormat(NamedTuple):
    """How to convert decoded samples to 8-bit RGB."""

    bit_count: int
    is_ycbcr: bool


class SegmentGrid:
    """The tiles or strips of one level.

    Attributes:
        page: The page whose tags describe the level.
        width: Width of a segment in pixels.
        height: Height of a segment in pixels.
        row_count: Rows of segments.
        column_count: Columns of segments.
        spans: Byte offsets and counts, of shape (channels, row_count, column_count, 2).
    """

    def __init__(self, pages: ChannelPages) -> None:
        page = pages[0].keyframe
        assert page is not None
        _check_colour_format(page, len(pages))
        self.page: TiffPage = page
        self.width = page.tilewidth or page.imagewidth
        self.height = page.tilelength if page.is_tiled else min(page.rowsperstrip, page.imagelength)
        if min(self.width, self.height) < 1:
            raise CorruptFileError(f"its segments are {self.width} × {self.height} px")
        self.row_count = math.ceil(page.imagelength / self.height)
        self.column_count = math.ceil(page.imagewidth / self.width)
        is_interleaved = page.planarconfig == PLANARCONFIG.CONTIG
        self._sample_count = page.samplesperpixel if is_interleaved else 1
        channels_per_page = page.samplesperpixel // self._sample_count
        segment_count = channels_per_page * self.row_count * self.column_count
        if any(len(channel.dataoffsets) != segment_count for channel in pages):
            raise CorruptFileError("its number of tiles or strips does not match its size")
        spans = np.array([(p.dataoffsets, p.databytecounts) for p in pages], np.int64)
        self.spans = spans.transpose(0, 2, 1).reshape(-1, self.row_count, self.column_count, 2)
        self._jpeg_tables = [p.jpegtables for p in pages for _ in range(channels_per_page)]
        self._palette = _read_palette(page) if page.photometric == PHOTOMETRIC.PALETTE else None
        self._has_byte_codec = _has_byte_codec(page)
        # The two fast paths. tifffile decodes everything else.
        self.is_8_bit_jpeg = (
            page.compression == COMPRESSION.JPEG
            and page.bitspersample == 8
            and self._sample_count in (1, 3)
        )
        self._is_raw_strips = (
            page.compression == COMPRESSION.NONE
            and not page.is_tiled
            and page.bitspersample % 8 == 0
        )
        if self._has_byte_codec and not page.is_tiled:
            self._check_line_length()
        if self._is_raw_strips:
            self._split_strips_into_lines()
        elif not self.is_8_bit_jpeg:
            decoding_page = copy.copy(page)
            if self._has_byte_codec:
                decoding_page.compression = COMPRESSION.NONE  # `_decompress_segment` does that
            elif page.compression in JPEG_2000_COMPRESSIONS:
                decoding_page.photometric = PHOTOMETRIC.RGB  # the codec upsamples any chroma
            self._decode_with_tifffile = (
                decoding_page.decode
            )  # must be built while the file is open

    @property
    def is_stored(self) -> np.ndarray:
        """A boolean grid of shape (row_count, column_count) of the segments that have bytes."""
        return np.asarray(self.spans[..., 1].any(axis=0))

    def get_group_shape(self, downsample: int) -> tuple[int, int]:
        """Return how many rows and columns of segments make a multiple of `downsample` px."""

        def count_segments(side: int) -> int:
            min_count = downsample // math.gcd(side, downsample)
            return min_count * math.ceil(MIN_GROUP_SIDE / (min_count * side))

        return (
            min(count_segments(self.height), self.row_count),
            min(count_segments(self.width), self.column_count),
        )

    def count_lines(self, row: int, row_count: int) -> int:
        """Return the height in pixels of rows of segments. Only the last strip can be short."""
        end = self.row_count * self.height if self.page.is_tiled else self.page.imagelength
        return min(row_count * self.height, end - row * self.height)

    def read_group(self, file: int, row: int, column: int, shape: tuple[int, int]) -> Group:
        """Read the bytes of `shape` rows and columns of segments from a file descriptor."""
        spans = self.spans[:, row : row + shape[0], column : column + shape[1]]
        return tuple(
            tuple(
                tuple(os.pread(file, byte_count, offset) for offset, byte_count in segment_spans)
                for segment_spans in row_spans
            )
            for row_spans in spans.transpose(1, 2, 0, 3).tolist()
        )

    def decode_group(self, group: Group, line_count: int, form: SampleFormat) -> np.ndarray:
        """Decode a group to uint8 RGB of shape (line_count, width, 3)."""
        if len(group) == len(group[0]) == 1:
            return self._decode_rgb(group[0][0], line_count, form)
        pixels = np.empty((line_count, len(group[0]) * self.width, 3), np.uint8)
        for row, segments in enumerate(group):
            band = pixels[row * self.height : (row + 1) * self.height]
            for column, segment in enumerate(segments):
                left = column * self.width
                band[:, left : left + self.width] = self._decode_rgb(segment, len(band), form)
        return pixels

    def detect_sample_format(self, file: int) -> SampleFormat:
        """Return the sample format, from the pixels where writers' tags are unreliable."""
        page = self.page
        bit_count = page.bitspersample
        if bit_count == 16:
            bit_count = colour.count_used_bits(self._iter_samples(file))
        is_tagged_ycbcr = page.photometric == PHOTOMETRIC.YCBCR
        # Aperio stores YCbCr under compression 33003, and Bio-Formats stores RGB under it.
        # Bio-Formats also tags separately compressed RGB channels as YCbCr.
        is_ambiguous = page.compression == COMPRESSION.APERIO_JP2000_YCBC or (
            is_tagged_ycbcr
            and not self._has_byte_codec
            and (self._sample_count == 1 or page.compression in JPEG_2000_COMPRESSIONS)
        )
        if not is_ambiguous:
            return SampleFormat(bit_count, is_tagged_ycbcr and self._has_byte_codec)
        sampled = [
            colour.convert_to_uint8(samples[::4, ::4, :3], bit_count).reshape(-1, 3)
            for samples in self._iter_samples(file, max_count=8)
        ]
        return SampleFormat(
            bit_count, bool(sampled) and colour.is_ycbcr_content(np.vstack(sampled))
        )

    def _iter_samples(self, file: int, max_count: int | None = None) -> Iterator[np.ndarray]:
        """Yield the decoded samples of the distinct segments, or of an even selection of them."""
        cells = np.argwhere(self.is_stored)
        step = math.ceil(len(cells) / max_count) if max_count else 1
        seen_hashes = set()
        for row, column in cells[:: max(step, 1)].tolist():
            segment = self.read_group(file, row, column, (1, 1))[0][0]
            if hash(segment) not in seen_hashes:
                seen_hashes.add(hash(segment))
                yield self._decode_samples(segment, self.count_lines(row, 1))

    def _decode_rgb(self, segment: Segment, line_count: int, form: SampleFormat) -> np.ndarray:
        if not any(segment):
            return np.full((line_count, self.width, 3), WHITE, np.uint8)
        samples = self._decode_samples(segment, line_count)
        if self._palette is not None:
            return self._palette[samples[..., 0]]
        samples = colour.convert_to_uint8(samples, form.bit_count)
        if form.is_ycbcr:
            return colour.convert_ycbcr_to_rgb(samples)
        extra_sample = self.page.extrasamples[:1]
        if samples.shape[2] > 3 and extra_sample != (EXTRASAMPLE.UNSPECIFIED,):
            is_premultiplied = extra_sample == (EXTRASAMPLE.ASSOCALPHA,)
            return colour.composite_on_white(samples[..., :4], is_premultiplied)
        return samples[..., :3]

    def _decode_samples(self, segment: Segment, line_count: int) -> np.ndarray:
        channels = [
            self._decode_channel(data, tables, line_count)
            for data, tables in zip(segment, self._jpeg_tables, strict=True)
        ]
        return channels[0] if len(channels) == 1 else np.concatenate(channels, axis=2)

    def _decode_channel(self, data: bytes, tables: bytes | None, line_count: int) -> np.ndarray:
        page = self.page
        if not data:
            raise CorruptFileError("a tile lacks one of its channels")
        if self._is_raw_strips:
            dtype = f"{page.parent.byteorder}u{page.bitspersample // 8}"
            return np.frombuffer(data, dtype).reshape(1, self.width, self._sample_count)
        if self.is_8_bit_jpeg:
            max_pixel_count = (self.width + JPEG_MCU_SIZE) * (self.height + JPEG_MCU_SIZE)
            is_tagged_rgb = page.photometric == PHOTOMETRIC.RGB
            samples = jpeg.decode_tile(data, tables, is_tagged_rgb, max_pixel_count)
        else:
            # tifffile derives a strip's height from its index.
            index = 0 if line_count == self.height else self.row_count - 1
            if self._has_byte_codec:
                data = self._decompress_segment(data, line_count)
            samples = np.asarray(self._decode_with_tifffile(data, index, jpegtables=tables)[0])[0]
        if samples.shape[2] != self._sample_count:
            raise CorruptFileError(
                f"a tile has {samples.shape[2]} channels, and its header says {self._sample_count}"
            )
        if samples.shape[0] < line_count or samples.shape[1] < self.width:
            return self._pad_edge_tile(samples, line_count)
        return samples[:line_count, : self.width]

    def _decompress_segment(self, data: bytes, line_count: int) -> bytes:
        """Decompress and check the length. tifffile would pad a short segment with black."""
        page = self.page
        line_bytes = self._count_line_bytes(self.width)
        data = TIFF.DECOMPRESSORS[page.compression](data, out=line_bytes * self.height)
        used_line_count = min(line_count, page.imagelength)
        used_line_bytes = self._count_line_bytes(min(self.width, page.imagewidth))
        cropped_sizes = line_bytes * used_line_count, used_line_bytes * used_line_count
        if len(data) < line_bytes * line_count and len(data) not in cropped_sizes:
            raise CorruptFileError("a tile or strip is truncated")
        return data

    def _pad_edge_tile(self, samples: np.ndarray, line_count: int) -> np.ndarray:
        """Pad a tile that its writer cropped at the edge of the image."""
        height, width = samples.shape[:2]
        edge_height = self.page.imagelength % self.height
        edge_width = self.page.imagewidth % self.width
        if height not in (line_count, edge_height) or width not in (self.width, edge_width):
            raise CorruptFileError(f"a tile has the wrong size, {width} × {height} px")
        return np.pad(samples, ((0, line_count - height), (0, self.width - width), (0, 0)), "edge")

    def _count_line_bytes(self, width: int) -> int:
        return math.ceil(width * self._sample_count * self.page.bitspersample / 8)

    def _check_line_length(self) -> None:
        """Reject a wrong ImageWidth, which would shear a stripped image with no other error."""
        page = self.page
        offset, byte_count = self.spans[0, 0, 0].tolist()
        if not byte_count:
            return
        if page.compression != COMPRESSION.NONE:
            check_segment_size(self.width, self.height)
            data = os.pread(page.parent.filehandle.fileno(), byte_count, offset)
            byte_count = len(TIFF.DECOMPRESSORS[page.compression](data))
        line_bytes = self._count_line_bytes(self.width)
        if line_bytes not in (byte_count // self.height, byte_count // page.rowsperstrip):
            raise CorruptFileError("the length of its strips does not match its width")

    def _split_strips_into_lines(self) -> None:
        """Make each line a segment, so that an uncompressed strip may have any size."""
        line_bytes = self._count_line_bytes(self.width)
        strip_indices, line_indices = np.divmod(np.arange(self.page.imagelength), self.height)
        offsets = self.spans[:, strip_indices, 0, 0]
        byte_counts = self.spans[:, strip_indices, 0, 1]
        is_stored = byte_counts > 0
        if (is_stored & (byte_counts < (line_indices + 1) * line_bytes)).any():
            raise CorruptFileError("a strip is truncated")
        line_spans = np.stack([offsets + line_indices * line_bytes, is_stored * line_bytes], -1)
        self.spans = line_spans[:, :, None]
        self.height = 1
        self.row_count = self.page.imagelength


def is_colour_page(page: TiffPage) -> bool:
    """Return whether a page holds a colour image by itself."""
    return page.samplesperpixel >= 3 or page.photometric == PHOTOMETRIC.PALETTE


def _has_byte_codec(page: TiffPage) -> bool:
    """Return whether the page's codec yields bytes, as LZW does, and not an image."""
    return page.compression not in TIFF.IMAGE_COMPRESSIONS


def _check_colour_format(page: TiffPage, page_count: int) -> None:
    """Reject anything but a decodable colour image, and say what it is."""
    is_palette = page.photometric == PHOTOMETRIC.PALETTE and page_count == 1
    is_greyscale = page.photometric == PHOTOMETRIC.MINISBLACK
    channel_count = 3 if is_palette else page.samplesperpixel * page_count
    has_extra_samples = channel_count > 3 and page_count == 1 and not is_greyscale
    colour.check_channels(3 if has_extra_samples else channel_count, page.dtype)
    if page.bitspersample < 8 and not is_palette:
        raise UnreadableFileError(f"not RGB brightfield: it has {page.bitspersample}-bit samples")
    if not (is_greyscale or is_palette or page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)):
        name = getattr(page.photometric, "name", page.photometric)
        raise UnreadableFileError(f"not RGB: its colours are stored as {name}. Save it as RGB")
    is_ycbcr_bytes = _has_byte_codec(page) and page.photometric == PHOTOMETRIC.YCBCR
    if is_ycbcr_bytes and page.subsampling != (1, 1):
        raise UnreadableFileError(
            "not RGB: its colours are stored as subsampled YCbCr. Save it as RGB"
        )
    if page.compression != COMPRESSION.JPEG and page.compression not in TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise MissingLibraryError(
            f"its compression ({name}) is unknown, or needs: pip install imagecodecs"
        )


def _read_palette(page: TiffPage) -> np.ndarray:
    """Return the palette as uint8 of shape (entries, 3)."""
    colours = np.asarray(page.colormap).T
    if colours.shape != (2**page.bitspersample, 3):
        raise CorruptFileError("its palette is missing or has the wrong size")
    return (colours >> 8 if colours.max() > WHITE else colours).astype(np.uint8)
