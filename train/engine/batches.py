"""Training examples and batches, for patches, mosaics, bags of tiles and cached features."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from panda_kit.models.tta import resize_tiles


class Target(NamedTuple):
    """The training target of one example.

    Attributes:
        values: float32 targets of the head's logits, followed by those of each auxiliary task:
            (outputs,), or (tiles, outputs) with one row per tile. NaN marks an unknown value.
        grade: The ISUP grade, which is fractional after relabelling or mixup.
        loss_weights: The weight of each of `FitSpec.losses`. None selects the default loss.
    """

    values: np.ndarray
    grade: float = math.nan
    loss_weights: np.ndarray | None = None

    def blend_with(self, other: "Target", fraction: float) -> "Target":
        """Return the mixup target `fraction * self + (1 - fraction) * other`."""
        values = fraction * self.values + (1 - fraction) * other.values
        grade = fraction * self.grade + (1 - fraction) * other.grade
        if self.loss_weights is None or other.loss_weights is None:
            return Target(values, grade)
        loss_weights = fraction * self.loss_weights + (1 - fraction) * other.loss_weights
        return Target(values, grade, loss_weights)


class TargetBatch(NamedTuple):
    """Stacked targets: values (rows, outputs), grades (rows,) and loss weights (rows, losses)."""

    values: Tensor
    grades: Tensor
    loss_weights: Tensor

    @property
    def row_count(self) -> int:
        """The number of slides, or of tiles if the targets are per tile."""
        return len(self.values)

    def move_to(self, device: torch.device | str) -> "TargetBatch":
        """Return a copy on `device`."""
        return TargetBatch(*(tensor.to(device) for tensor in self))


class Example(NamedTuple):
    """One slide or patch.

    Attributes:
        name: The image id, for error messages.
        items: uint8 images (images, height, width, 3), or features (tiles, features).
        second_view: The same items under another augmentation, for the consistency loss.
        augment_selected: Set for a detector only. Its `items` are unaugmented candidates, and this
            function augments the top-ranked ones.
    """

    name: str
    items: np.ndarray
    target: Target
    second_view: np.ndarray | None = None
    augment_selected: Callable[[np.ndarray], np.ndarray] | None = None

    def halve_resolution(self) -> "Example":
        """Return the example with images of half the side length."""
        side_length = self.items.shape[1] // 2
        example = self._replace(items=resize_tiles(self.items, side_length))
        if self.second_view is None:
            return example
        return example._replace(second_view=resize_tiles(self.second_view, side_length))


class Dataset(Protocol):
    """A source of examples whose randomness comes from the caller's generator."""

    def __len__(self) -> int:
        """Return the number of examples in an epoch."""

    def sample_epoch_indices(self, rng: np.random.Generator) -> np.ndarray:
        """Return the example indices of one epoch, in training order."""

    def get_example(self, index: int, rng: np.random.Generator | None) -> Example:
        """Return an example, augmented unless `rng` is None."""


class Batch(NamedTuple):
    """One forward pass's worth of examples, on the training device.

    Attributes:
        items: The concatenated items of all examples, followed by their second views.
        bag_sizes: The item count of each bag. Each bag yields one row of logits.
        row_weights: The weight of each target row: 1, or 1 / tiles if the targets are per tile.
    """

    items: Tensor
    bag_sizes: list[int]
    targets: TargetBatch
    row_weights: Tensor
    example_count: int


def stack_targets(targets: Sequence[Target]) -> TargetBatch:
    """Stack targets on the CPU, repeating the grade and loss weights for per-tile rows."""
    values = [np.atleast_2d(target.values) for target in targets]
    row_counts = [len(rows) for rows in values]
    grades = [target.grade for target in targets]
    loss_weights = [
        [1.0] if target.loss_weights is None else target.loss_weights for target in targets
    ]
    return TargetBatch(
        torch.from_numpy(np.concatenate(values)),
        torch.from_numpy(np.repeat(np.array(grades, np.float32), row_counts)),
        torch.from_numpy(np.repeat(np.array(loss_weights, np.float32), row_counts, axis=0)),
    )


def concatenate_targets(batches: Iterable[TargetBatch]) -> TargetBatch:
    """Concatenate the rows of several target batches."""
    return TargetBatch(*(torch.cat(tensors) for tensors in zip(*batches, strict=True)))


def collate_examples(examples: Sequence[Example], device: torch.device) -> Batch:
    """Combine examples into one batch on `device`."""
    bags = [example.items for example in examples]
    bags += [example.second_view for example in examples if example.second_view is not None]
    targets = [example.target for example in examples]
    if targets[0].values.ndim == 2:  # Each tile has a target, so it is a bag of its own.
        bag_sizes = [1] * sum(len(bag) for bag in bags)
        row_weights = [1 / len(target.values) for target in targets for _ in target.values]
    else:
        bag_sizes = [len(bag) for bag in bags]
        row_weights = [1.0] * len(targets)
    return Batch(
        items=torch.cat([torch.from_numpy(bag).to(device) for bag in bags]),
        bag_sizes=bag_sizes,
        targets=stack_targets(targets).move_to(device),
        row_weights=torch.tensor(row_weights, device=device),
        example_count=len(examples),
    )
