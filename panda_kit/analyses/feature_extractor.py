"""One slide's tile features, computed in worker processes so that a failure costs one slide."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from panda_kit import __version__
from panda_kit.analyses.feature_files import SlideFeatures
from panda_kit.analyses.tile_encoder import encode_tiles
from panda_kit.bundle import Bundle
from panda_kit.errors import FailureKind, NoTissueError, SlideError
from panda_kit.execution.worker import WorkerError
from panda_kit.execution.worker_pool import create_reader_pool
from panda_kit.grading.local_dispatcher import get_default_reader_count
from panda_kit.inference.inference_pool import InferencePool
from panda_kit.inference.options import GradingOptions
from panda_kit.slides import SlideRef
from panda_kit.tiling import TilingSpec, tile_slide

SOURCE_KEY_ATTRIBUTE = "source_key"
MICRONS_PER_PIXEL_AT_1X = 10.0  # the convention by which 0.25 µm/px is 40× magnification


class SlideTiles(NamedTuple):
    """A slide's tiles in raster order, with the coordinates and attributes of a feature file."""

    pixels: np.ndarray
    coordinates: np.ndarray
    attributes: Mapping[str, Any]


class FeatureExtractor:
    """Reader processes and inference workers for one encoder. `extract_slide` is thread-safe.

    Args:
        bundle: A bundle from `build_encoder_bundle`.
        options: The device, runtime and precision, and whether unusable tissue is left out.
        worker_count: The number of reader processes, or None for the default.
    """

    def __init__(self, bundle: Bundle, options: GradingOptions, worker_count: int | None) -> None:
        self._bundle = bundle
        self._options = options
        self._worker_count = worker_count or get_default_reader_count()
        self._inference = InferencePool(bundle, options)
        self._readers = create_reader_pool(self._worker_count)
        try:
            self._inference.load()
        except BaseException:
            self.close()
            raise

    def get_capacity(self) -> int:
        """Return the number of concurrent slides that keeps every worker busy."""
        return self._worker_count + self._inference.capacity

    def extract_slide(self, slide: SlideRef) -> SlideFeatures:
        """Return the contents of a slide's feature file.

        Raises:
            SlideError: The slide cannot be read or encoded, or it has no tissue.
        """
        manifest = self._bundle.manifest
        (step,) = manifest.steps
        source_key = compute_source_key(slide, self._bundle, self._options)
        failure_kind = FailureKind.READER_FAILED
        try:
            tiles, _ = self._readers.call(
                _read_tiles, slide, manifest.get_tiling(step), self._options.quality_control
            )
            failure_kind = FailureKind.INFERENCE_FAILED
            features, _ = self._inference.call(encode_tiles, tiles.pixels)
        except WorkerError as error:
            raise SlideError(slide.path, str(error), failure_kind) from error
        if not np.isfinite(features).all():
            raise SlideError(slide.path, "the features are not finite numbers", failure_kind)
        if compute_source_key(slide, self._bundle, self._options) != source_key:
            raise SlideError(slide.path, "the file changed while it was being read; run again")
        feature_attributes = {
            "name": tiles.attributes["name"],
            "encoder": f"{manifest.name}: {step.name}",
            SOURCE_KEY_ATTRIBUTE: source_key,
        }
        return SlideFeatures(features, tiles.coordinates, tiles.attributes, feature_attributes)

    def close(self) -> None:
        """Kill the workers."""
        self._inference.close()
        self._readers.close()


def compute_source_key(slide: SlideRef, bundle: Bundle, options: GradingOptions) -> str:
    """Return a digest of everything that a slide's features depend on."""
    inputs = (
        __version__,
        bundle.digest,
        options.precision,
        options.quality_control,
        slide.compute_signature(),
        slide.microns_per_pixel,
        slide.mpp_policy,
    )
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()


def _read_tiles(slide_ref: SlideRef, tiling: TilingSpec, quality_control: bool) -> SlideTiles:
    slide = slide_ref.open()
    tiled_slide = tile_slide(
        slide,
        {"tissue": tiling},
        quality_control=quality_control,
        require_he=quality_control,
        with_cores=False,
    )
    (tiles,) = tiled_slide.tiles["tissue"]
    indices = np.flatnonzero(tiles.is_real)
    if not len(indices):
        raise NoTissueError(slide_ref.path, "no tile has enough tissue")
    indices = indices[np.lexsort(tiles.boxes[indices, :2].T)]
    tile_size_level0 = round(float(np.median(tiles.boxes[indices, 2])))
    level0_magnification = MICRONS_PER_PIXEL_AT_1X / slide.microns_per_pixel
    attributes = {
        "name": slide_ref.image_id.encode(errors="backslashreplace").decode(),
        "patch_size": tiling.tile_size,
        "patch_size_level0": tile_size_level0,
        "level0_magnification": level0_magnification,
        "target_magnification": level0_magnification * tiling.tile_size / tile_size_level0,
        "overlap": 0,
        "microns_per_pixel": slide.microns_per_pixel * tile_size_level0 / tiling.tile_size,
        "usable_tissue_fraction": tiled_slide.quality.usable_tissue_fraction,
    }
    return SlideTiles(tiles.pixels[indices], tiles.boxes[indices, :2].astype(np.int64), attributes)
