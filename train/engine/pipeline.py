"""The interface of a training pipeline, which turns a recipe and its data into a bundle."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from train.engine.run_directory import Run


class PlannedStage(NamedTuple):
    """One line of `--plan`. A stage that runs once per member has one line for its model."""

    name: str
    description: str


@dataclass(frozen=True)
class TrainingOptions:
    """The command-line options that are not part of the recipe.

    Attributes:
        data_directory: `--data`.
        scheduler_address: `--scheduler`, the Dask scheduler whose workers read the slides.
    """

    data_directory: Path
    scheduler_address: str | None = None


class TrainingPipeline(Protocol):
    """Trains one kind of recipe. An implementation is constructed from the recipe."""

    def list_stages(self) -> Iterator[PlannedStage]:
        """Yield the stages in order, without reading data or downloading weights."""

    def describe_network(self, name: str) -> Iterator[tuple[str, str]]:
        """Yield the `--plan` lines (key, text) on the input and readout of a recipe's learner."""

    def check_options(self, options: TrainingOptions) -> None:
        """Raise `KitError` for unusable options. This runs before the run directory is created."""

    def train(self, options: TrainingOptions, run: Run) -> None:
        """Run all unfinished stages, and export the bundle."""
