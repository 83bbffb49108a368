"""The tile cache: one file of encoded tiles for each slide and tiling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from panda_kit import __version__
from panda_kit.tiling import Tiles, TilingSpec
from train.engine.fingerprints import compute_digest
from train.engine.run_directory import Run
from train.slides.caches.base import SlideArrayCache, read_arrays
from train.slides.cohort import Cohort, LabelledSlide
from train.slides.reader_pool import ReaderPool, ReadFailure
from train.slides.reader_tasks import Codec, extract_encoded_tiles, extract_tiles

FORMAT_VERSION = 1
TILES_STAGE = "tiles"


@dataclass(frozen=True)
class EncodedTiles:
    """The tiles of one grid as JPEG or PNG bytes, and their (tiles, 4) level-0 boxes."""

    images: list[np.ndarray]
    boxes: np.ndarray

    def __len__(self) -> int:
        return len(self.images)

    def decode_tiles(self, indices: np.ndarray) -> Tiles:
        """Decode only the tiles at `indices`."""
        pixels = np.stack([_decode_image(self.images[index]) for index in indices])
        return Tiles(pixels, self.boxes[indices])


class RawTiles(EncodedTiles):
    """Tiles that come straight from a slide, so `images` holds their pixels."""

    def decode_tiles(self, indices: np.ndarray) -> Tiles:
        """Return the tiles at `indices`."""
        return Tiles(np.stack([self.images[index] for index in indices]), self.boxes[indices])


class TileCache:
    """Extracts slides' tiles in reader processes, and stores them in the run's cache directory."""

    def __init__(
        self, run: Run, reader_pool: ReaderPool, tilings: Mapping[str, TilingSpec], codec: Codec
    ) -> None:
        self.run = run
        self.reader_pool = reader_pool
        self.tilings = tilings
        self.codec = codec
        self.caches = {}
        for name, tiling in tilings.items():
            digest = compute_digest(FORMAT_VERSION, __version__, tiling, codec)
            self.caches[name] = SlideArrayCache(run.cache_directory / f"tiles-{digest}")

    def find_missing_tilings(self, slide: LabelledSlide) -> dict[str, TilingSpec]:
        """Return the tilings for which a slide has no file yet."""
        return {name: spec for name, spec in self.tilings.items() if slide not in self.caches[name]}

    def get_size_bytes(self, slide: LabelledSlide) -> int:
        """Return the total size of a cached slide's files."""
        return sum(cache.get_path(slide).stat().st_size for cache in self.caches.values())

    def fill_missing(self, slides: Sequence[LabelledSlide]) -> dict[str, str]:
        """Extract the missing tiles in this process, and return each failure's reason by id."""
        missing_slides = [slide for slide in slides if self.find_missing_tilings(slide)]
        thread_count = self.reader_pool.capacity
        pairs = self.run.map_slides(TILES_STAGE, self._add_slide, missing_slides, thread_count)
        return {slide.image_id: failure.reason for slide, failure in pairs if failure}

    def restore_slides(self, slides: Sequence[LabelledSlide]) -> None:
        """Extract tiles again if the cache was deleted. Here, a failure stops the run."""
        reasons = self.run.process_group.run_on_main_process(lambda: self.fill_missing(slides))
        for slide in slides:
            if slide.image_id in reasons:
                raise slide.create_unreadable_error(reasons[slide.image_id])

    def read_encoded_tiles(
        self, slide: LabelledSlide, tiling_name: str, grid_index: int
    ) -> EncodedTiles:
        """Return the cached tiles of one grid."""
        path = self.caches[tiling_name].get_path(slide)
        names = [f"{prefix}{grid_index}" for prefix in ("images", "ends", "boxes")]
        image_bytes, end_offsets, boxes = read_arrays(path, *names)
        return EncodedTiles(np.split(image_bytes, end_offsets[:-1]), boxes)

    def _add_slide(self, slide: LabelledSlide) -> ReadFailure | None:
        tilings = self.find_missing_tilings(slide)
        contents = self.reader_pool.try_read(
            extract_encoded_tiles, slide.reference, tilings, self.codec
        )
        if isinstance(contents, ReadFailure):
            return contents
        for name, content in zip(tilings, contents, strict=True):
            self.caches[name].write_file(slide, content)
        return None


class UncachedTiles(TileCache):
    """The codec `none`: it stores nothing, and reads the slide whenever its tiles are needed."""

    def get_size_bytes(self, slide: LabelledSlide) -> int:
        """Return 0."""
        return 0

    def restore_slides(self, slides: Sequence[LabelledSlide]) -> None:
        """Do nothing."""

    def read_encoded_tiles(
        self, slide: LabelledSlide, tiling_name: str, grid_index: int
    ) -> EncodedTiles:
        """Read the slide, and return the tiles of one grid."""
        tilings = {tiling_name: self.tilings[tiling_name]}
        outcome = self.reader_pool.try_read(extract_tiles, slide.reference, tilings)
        if isinstance(outcome, ReadFailure):
            raise slide.create_unreadable_error(outcome.reason)
        tiles = outcome.tiles[tiling_name][grid_index]
        return RawTiles(list(tiles.pixels), tiles.boxes)

    def _add_slide(self, slide: LabelledSlide) -> ReadFailure | None:
        outcome = self.reader_pool.try_read(extract_tiles, slide.reference, self.tilings)
        return outcome if isinstance(outcome, ReadFailure) else None


def create_tile_cache(
    run: Run, reader_pool: ReaderPool, tilings: Mapping[str, TilingSpec], codec: Codec
) -> TileCache:
    """Return the tile cache for the value of `data.cache`."""
    cache_type = UncachedTiles if codec == "none" else TileCache
    return cache_type(run, reader_pool, tilings, codec)


def run_tiles_stage(cohort: Cohort, tile_cache: TileCache) -> Cohort:
    """Fill the tile cache, and exclude the slides that turn out to be corrupt or blank."""
    run = tile_cache.run
    inputs = [[slide.key for slide in cohort.slides], tile_cache.tilings]
    fill_cache = partial(tile_cache.fill_missing, cohort.slides)
    with run.discard_stage_on_error(TILES_STAGE):
        reasons = run.run_cached_stage(TILES_STAGE, inputs, fill_cache, main_process_only=True)
        return cohort.exclude_slides(reasons, run)


def _decode_image(encoded_image: np.ndarray) -> np.ndarray:
    pixels = cv2.imdecode(encoded_image, cv2.IMREAD_COLOR)
    assert pixels is not None  # The archive's checksum has been verified.
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels)
