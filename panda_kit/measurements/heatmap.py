"""Rasterisation of the regions of every member and grid into one map over the tissue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from panda_kit.bundle import Manifest
from panda_kit.inference.attribution import RegionLogits
from panda_kit.models.spec import (
    AnyCancerSpec,
    PatternCountsSpec,
    PatternHeadSpec,
    ScalarHeadSpec,
)
from panda_kit.tissue.report_thumbnail import ReportThumbnail

Box = Sequence[float] | np.ndarray  # x, y, width, height in level-0 pixels


class TissueClass(NamedTuple):
    """A class of a heatmap: its name in QuPath, and its RGB colour."""

    name: str
    colour: tuple[int, int, int]


BENIGN_CLASS = TissueClass("Benign", (70, 160, 90))
CANCER_CLASS = TissueClass("Tumor", (200, 0, 0))  # QuPath's own spelling and colour
GLEASON_CLASSES = (
    TissueClass("Gleason 3", (240, 200, 0)),
    TissueClass("Gleason 4", (235, 110, 0)),
    TissueClass("Gleason 5", (150, 0, 70)),
)
CANCER_THRESHOLD = 0.5
# Indices into the last axis of a heatmap's values.
CANCER_CHANNEL = 0
SCORE_CHANNEL = 1
PATTERN_CHANNELS = slice(2, 5)


class MaskGrid(NamedTuple):
    """The position of a mask on its slide. All three lengths are in level-0 pixels."""

    left: float
    top: float
    pixel_size: float

    def get_box_slices(self, box: Box) -> tuple[slice, slice]:
        """Return the rows and columns of the mask pixels whose centres lie in `box`."""
        x, y, width, height = box
        return self._get_slice(y - self.top, height), self._get_slice(x - self.left, width)

    def _get_slice(self, offset: float, length: float) -> slice:
        start = max(0, round(offset / self.pixel_size))
        return slice(start, max(0, round((offset + length) / self.pixel_size)))


@dataclass(frozen=True)
class Heatmap:
    """For each pixel of the tissue mask, the weighted mean over the regions that cover it.

    Attributes:
        thumbnail: The tissue mask and its position on the slide.
        examined_mask: Shape (rows, columns). The tissue that at least one region covers.
        values: Shape (rows, columns, 2 or 5). The cancer probability, the score and, from a
            pattern model, the probabilities of patterns 3, 4 and 5.
        has_probabilities: If False, the cancer channel holds the score clipped to 1.
        has_scores: False for a cancer detector, whose score channel repeats its probability.
    """

    thumbnail: ReportThumbnail
    examined_mask: np.ndarray
    values: np.ndarray
    has_probabilities: bool
    has_scores: bool

    @property
    def grid(self) -> MaskGrid:
        """The position of the heatmap on the slide."""
        return get_thumbnail_grid(self.thumbnail)

    @property
    def has_patterns(self) -> bool:
        """Whether the values include pattern probabilities."""
        return self.values.shape[-1] == PATTERN_CHANNELS.stop

    @property
    def classes(self) -> list[TissueClass]:
        """The classes that `predict_classes` indexes. The first is benign."""
        return [BENIGN_CLASS, *(GLEASON_CLASSES if self.has_patterns else [CANCER_CLASS])]

    @property
    def coverage(self) -> float:
        """The fraction of the tissue that was examined."""
        return float(self.examined_mask.sum() / self.thumbnail.tissue_mask.sum())

    def compute_area_mm2(self, mask: np.ndarray) -> float:
        """Return the area of a boolean mask that has the heatmap's shape."""
        return compute_mask_area_mm2(self.thumbnail, mask)

    def predict_classes(self, values: np.ndarray) -> np.ndarray:
        """Return indices into `classes` for `values` of shape (..., channels)."""
        is_cancer = values[..., CANCER_CHANNEL] >= CANCER_THRESHOLD
        pattern_index = values[..., PATTERN_CHANNELS].argmax(-1) if self.has_patterns else 0
        return is_cancer * (1 + pattern_index)

    def compute_class_masks(self) -> list[np.ndarray]:
        """Return, for each of `classes`, the examined tissue that is predicted to be of it."""
        class_indices = self.predict_classes(self.values)
        return [self.examined_mask & (class_indices == index) for index in range(len(self.classes))]

    def compute_examined_fraction(self, box: Box) -> float:
        """Return the fraction of the area of `box` that is examined tissue."""
        pixel_count = self.examined_mask[self.grid.get_box_slices(box)].sum()
        return float(pixel_count * self.grid.pixel_size**2 / (box[2] * box[3]))

    def compute_box_mean(self, box: Box) -> np.ndarray | None:
        """Return the mean of each channel over the examined tissue in `box`, if there is any."""
        slices = self.grid.get_box_slices(box)
        examined_values = self.values[slices][self.examined_mask[slices]]
        return examined_values.mean(0) if len(examined_values) else None


class RegionValues(NamedTuple):
    """Boxes of shape (n, 4), their heatmap channels of shape (n, channels), and one weight."""

    boxes: np.ndarray
    values: np.ndarray
    weight: float


def get_thumbnail_grid(thumbnail: ReportThumbnail) -> MaskGrid:
    """Return the position of the thumbnail's tissue mask on the slide."""
    return MaskGrid(thumbnail.left, thumbnail.top, thumbnail.mask_pixel_size)


def compute_mask_area_mm2(thumbnail: ReportThumbnail, mask: np.ndarray) -> float:
    """Return the area of a boolean mask on the grid of the thumbnail's tissue mask."""
    pixel_size_mm = thumbnail.mask_pixel_size * thumbnail.microns_per_pixel / 1000
    return float(mask.sum()) * pixel_size_mm**2


def compute_heatmap(
    manifest: Manifest, regions: Sequence[RegionLogits], thumbnail: ReportThumbnail
) -> Heatmap:
    """Average `regions`, of which there must be at least one, over the thumbnail's tissue."""
    heads = [manifest.get_step(region.step).network.head for region in regions]
    has_probabilities = not any(isinstance(head, ScalarHeadSpec) for head in heads)
    has_detector = any(isinstance(head, AnyCancerSpec) for head in heads)
    values, is_covered = rasterise_regions(
        compute_region_values(manifest, regions),
        get_thumbnail_grid(thumbnail),
        thumbnail.tissue_mask.shape,
    )
    return Heatmap(
        thumbnail=thumbnail,
        examined_mask=thumbnail.tissue_mask & is_covered,
        values=values,
        has_probabilities=has_probabilities,
        has_scores=not (has_probabilities and has_detector),
    )


def select_pattern_regions(
    manifest: Manifest, regions: Sequence[RegionLogits]
) -> list[RegionLogits]:
    """Return the regions whose step predicts a Gleason pattern for each tile."""
    return [
        region
        for region in regions
        if isinstance(manifest.get_step(region.step).network.head, PatternHeadSpec)
    ]


def compute_region_values(
    manifest: Manifest, regions: Sequence[RegionLogits]
) -> list[RegionValues]:
    """Convert logits to heatmap channels. Pattern channels exist if every region has them."""
    has_patterns = len(select_pattern_regions(manifest, regions)) == len(regions)
    region_values = []
    for region in regions:
        head = manifest.get_step(region.step).network.head
        logits = _calibrate_logits(manifest, region)
        scores = head.compute_score(logits)
        probabilities = head.compute_cancer_probability(logits)
        channels = [np.where(np.isnan(probabilities), scores.clip(0, 1), probabilities), scores]
        if has_patterns and isinstance(head, PatternHeadSpec):
            channels.append(head.compute_probabilities(logits)[:, 1:])
        region_values.append(RegionValues(region.boxes, np.column_stack(channels), region.weight))
    return region_values


def rasterise_regions(
    regions: Sequence[RegionValues], grid: MaskGrid, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the weighted mean of the regions' values at each pixel of a mask.

    Args:
        regions: At least one, all with the same channels.
        grid: The position of the mask on the slide.
        shape: The mask's rows and columns.

    Returns:
        The means, of shape (rows, columns, channels), and whether any region covers each pixel.
    """
    channel_count = regions[0].values.shape[1]
    sums = np.zeros((*shape, channel_count + 1), np.float32)  # the last channel sums the weights
    start = np.array([grid.left, grid.top])
    end = start + grid.pixel_size * np.array(shape[::-1])
    for boxes, values, weight in regions:
        is_inside = ((boxes[:, :2] < end) & (boxes[:, :2] + boxes[:, 2:] > start)).all(axis=1)
        rows = weight * np.column_stack([values, np.ones(len(boxes))])
        for box, row in zip(boxes[is_inside].tolist(), rows[is_inside], strict=True):
            sums[grid.get_box_slices(box)] += row
    means = sums[..., :-1]
    weights = sums[..., -1:]
    np.divide(means, weights, out=means, where=weights > 0)
    return means, weights[..., 0] > 0


def _calibrate_logits(manifest: Manifest, region: RegionLogits) -> np.ndarray:
    """Apply the calibration with which a later step counts these tiles, if there is one.

    The map then shows the tiles that the grade counts. Without it, a tile at a raw probability
    of 0.6 would be drawn as cancer although the grade treats it as benign.
    """
    for step in manifest.steps:
        pooling = step.network.bag_pooling
        reads_region = any(step_input.step == region.step for step_input in step.inputs)
        if reads_region and isinstance(pooling, PatternCountsSpec):
            return _apply_calibration(pooling, region.logits)
    return region.logits


def _apply_calibration(pooling: PatternCountsSpec, logits: np.ndarray) -> np.ndarray:
    """Return logits whose softmax is each tile's contribution to the four pattern counts."""
    pattern_logits = logits[:, 1:]
    cancer_log_odds = np.logaddexp.reduce(pattern_logits, axis=1) - logits[:, 0]
    threshold = np.log(pooling.confidence / (1 - pooling.confidence))
    margins = pooling.sharpness * (cancer_log_odds - threshold)
    sharpened = pooling.sharpness * (pattern_logits + pooling.offsets)
    pattern_log_fractions = sharpened - np.logaddexp.reduce(sharpened, axis=1, keepdims=True)
    return np.column_stack([-margins, pattern_log_fractions])
