"""Binary cancer masks, computed from the data set's label masks."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL.Image import DecompressionBombError
from PIL.TiffImagePlugin import TiffImageFile

from panda_kit.errors import KitError
from panda_kit.files import write_atomically
from train.engine.fingerprints import compute_digest, fingerprint_file
from train.engine.run_directory import Run
from train.slides.caches.base import read_arrays
from train.slides.cohort import LabelledSlide
from train.slides.label_cleaning import get_centre_value
from train.specs.data import MasksSpec

logger = logging.getLogger(__name__)

MIN_CANCER_FRACTION = 0.01  # of a tile's area, for a cancer target
# The classes that satisfy a tile's label: benign, and patterns 3, 4 and 5.
BENIGN_TARGET = (1, 0, 0, 0)
CANCER_TARGET = (0, 1, 1, 1)


@dataclass(frozen=True)
class MaskCache:
    """The cache file of each slide that has a mask, and whether that shows cancer, by id."""

    paths: dict[str, Path] = field(default_factory=dict)
    has_cancer: dict[str, bool] = field(default_factory=dict)

    def compute_tile_targets(self, slide: LabelledSlide, boxes: np.ndarray) -> np.ndarray:
        """Return (tiles, 4) pattern targets for level-0 boxes (x, y, width, height)."""
        is_cancer, downsample = read_arrays(self.paths[slide.image_id], "cancer", "downsample")
        corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
        mask_corners = (corners / downsample).round().astype(int).clip(0)
        cancer_areas = np.array(
            [is_cancer[top:bottom, left:right].sum() for left, top, right, bottom in mask_corners]
        )
        min_areas = MIN_CANCER_FRACTION * boxes[:, 2] * boxes[:, 3] / downsample**2
        is_cancer_tile = cancer_areas > min_areas
        return np.where(is_cancer_tile[:, None], CANCER_TARGET, BENIGN_TARGET).astype(np.float32)


def cache_masks(
    spec: MasksSpec, data_directory: Path, slides: Sequence[LabelledSlide], run: Run
) -> MaskCache:
    """Convert each slide's label mask, if it has one, to a cached cancer mask."""
    mask_directory = data_directory / spec.folder
    cache_directory = run.cache_directory / "masks"

    def get_mask_path(slide: LabelledSlide) -> Path:
        return mask_directory / f"{slide.image_id}_mask.tiff"

    def cache_mask(slide: LabelledSlide) -> tuple[Path, bool]:
        mask_path = get_mask_path(slide)
        cancer_values = get_centre_value(spec.centres, slide.label, spec.cancer)
        path = cache_directory / f"{compute_digest(fingerprint_file(mask_path), cancer_values)}.npz"
        if not path.exists():
            labels, downsample = read_mask(mask_path)
            is_cancer = np.isin(labels, cancer_values)
            with write_atomically(path) as temporary_path:
                np.savez_compressed(temporary_path, cancer=is_cancer, downsample=downsample)
        return path, bool(read_arrays(path, "cancer")[0].any())

    masked_slides = [slide for slide in slides if get_mask_path(slide).is_file()]
    if not masked_slides:
        raise KitError(f"{mask_directory}: this recipe needs masks, but no file is ID_mask.tiff")
    cache_directory.mkdir(parents=True, exist_ok=True)
    masks = MaskCache()
    pairs = run.map_slides("masks", cache_mask, masked_slides, run.process_group.thread_count)
    for slide, (path, has_cancer) in pairs:
        masks.paths[slide.image_id] = path
        masks.has_cancer[slide.image_id] = has_cancer
    logger.info("masks: %d of %d slides have one", len(masked_slides), len(slides))
    return masks


def read_mask(path: Path) -> tuple[np.ndarray, float]:
    """Return the labels of a mask's smallest level, and that level's downsample factor."""
    try:
        with path.open("rb") as file:
            # Image.open would reject a large first level, although that is never decoded.
            image = TiffImageFile(file)
            level0_width = image.width
            image.seek(image.n_frames - 1)
            return np.asarray(image.getchannel(0)), level0_width / image.width
    except (OSError, SyntaxError, ValueError, DecompressionBombError) as error:
        raise KitError(f"{path}: not a readable mask ({error}); fix or remove it") from error
