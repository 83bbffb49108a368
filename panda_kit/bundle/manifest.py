"""The manifest: a bundle's tilings, its steps in order, and the rule that combines them."""

import math
from typing import Annotated, Final, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from panda_kit.bundle.rules import ArgmaxRule, HighestBinRule, MeanRule, MultiBundleRule, Rule
from panda_kit.bundle.steps import BackboneStep, Name, ReadoutStep, Step, StepInput, build_step
from panda_kit.models.spec import BinnedHeadSpec, DetectorHeadSpec
from panda_kit.specs import Spec
from panda_kit.tiling.spec import TilingSpec, TissueSelectorSpec

FORMAT_VERSION: Final = 1


class ReportedScore(Spec, digest_tag="Score"):
    """A metric that the bundle reached.

    Attributes:
        measure: The metric's name.
        value: Its value.
        data: The data on which it was measured.
        published_by: Who reported it, if it was not measured by this kit.
    """

    measure: str
    value: float
    data: str
    published_by: str | None = None


class Manifest(Spec, digest_tag="Manifest"):
    """The contents of `manifest.json`.

    Attributes:
        format: The format's version.
        name: The bundle's name.
        licence: The weights' licence, as an SPDX identifier where there is one.
        training_data: A description of the training data.
        scores: The metrics that the bundle reached.
        tilings: The tilings, by name.
        steps: The steps. Each may read the outputs of earlier ones.
        combine: The rule that combines the members' predictions into a grade.
    """

    format: Literal[1] = FORMAT_VERSION
    name: str
    licence: str
    training_data: str
    scores: tuple[ReportedScore, ...] = ()
    tilings: dict[Name, TilingSpec]
    steps: tuple[Annotated[BackboneStep | ReadoutStep, BeforeValidator(build_step)], ...]
    combine: Rule | MultiBundleRule = Field(default_factory=MeanRule)

    @property
    def members(self) -> list[BackboneStep | ReadoutStep]:
        """The ensemble members: the steps with a non-zero weight."""
        return [step for step in self.steps if step.weight]

    def get_step(self, name: str) -> BackboneStep | ReadoutStep:
        """Return the step with this name."""
        return next(step for step in self.steps if step.name == name)

    def find_detector(self, step: Step) -> BackboneStep | ReadoutStep | None:
        """Return the cancer detector that a readout step reads, if any.

        The detector supplies that step's cancer probability.
        """
        if step.tiling:
            return None
        for step_input in step.inputs:
            source = self.get_step(step_input.step)
            if isinstance(source.network.head, DetectorHeadSpec):
                return source
        return None

    def get_tiling(self, step: Step) -> TilingSpec:
        """Return a backbone step's tiling, or that of a readout step's first input."""
        if step.tiling:
            return self.tilings[step.tiling]
        return self.get_tiling(self.get_step(step.inputs[0].step))

    def get_grid_count(self, step: Step) -> int:
        """Return the number of tile grids on which a step runs."""
        return self.get_tiling(step).grid_count

    def get_image_size(self, step: Step) -> int:
        """Return the side length, in pixels, of the images that a step's backbone reads."""
        extracted_size = step.closer.size if step.closer else self.get_tiling(step).tile_size
        tile_size = step.network.input.tile_size or extracted_size
        if step.network.input.layout == "bag":
            return tile_size
        return tile_size * math.isqrt(self.get_tile_count(step))

    def get_tile_count(self, step: Step) -> int:
        """Return the number of tiles that a backbone step reads; 0 if it depends on the slide."""
        tile_count = step.keep or self.get_tiling(step).tile_count
        if step.closer:
            tile_count *= step.closer.count
        if step.sample:
            tile_count = min(tile_count, step.sample)
        return tile_count

    def _get_tile_source(self, step: Step) -> str:
        """Return a key that is equal for steps whose per-tile outputs describe the same tiles."""
        if not step.tiling:
            return self._get_tile_source(self.get_step(step.inputs[0].step))
        if step.keep or step.sample or step.network.input.layout != "bag":
            return f"step {step.name}"
        return step.tiling

    @model_validator(mode="after")
    def _validate_steps(self) -> Self:
        if not self.members:
            raise ValueError("at least one of steps must have a weight above 0")
        earlier_names: list[str] = []
        for step in self.steps:
            self._validate_names(step, earlier_names)
            self._validate_head(step)
            if isinstance(step, BackboneStep):
                self._validate_tiles(step)
            for step_input in step.inputs:
                self._validate_input(step, step_input)
            earlier_names.append(step.name)
        if isinstance(self.combine, MultiBundleRule):
            self._validate_blend(self.combine)
        return self

    def _validate_names(self, step: Step, earlier_names: list[str]) -> None:
        # A step's name is a file name, and some file systems ignore letter case.
        if step.name.lower() in map(str.lower, earlier_names):
            raise ValueError(
                f'step names must be unique, ignoring letter case, got "{step.name}" twice'
            )
        if step.tiling and step.tiling not in self.tilings:
            raise ValueError(
                f'steps.{step.name}.tiling must be one of {list(self.tilings)}, got "{step.tiling}"'
            )
        for step_input in step.inputs:
            if step_input.step not in earlier_names:
                raise ValueError(
                    f'steps.{step.name}.inputs names "{step_input.step}", which is not an earlier '
                    f"step: those are {earlier_names}"
                )

    def _validate_head(self, step: Step) -> None:
        needs_bins = step.weight and isinstance(self.combine, HighestBinRule | ArgmaxRule)
        if needs_bins and not isinstance(step.network.head, BinnedHeadSpec):
            raise ValueError(
                f"steps.{step.name}.network.head must give ordinal bins when combine.kind is "
                f'"{self.combine.kind}", got "{step.network.head.kind}"'
            )

    def _validate_tiles(self, step: BackboneStep) -> None:
        tile_size = self.get_tiling(step).tile_size
        if step.closer and step.closer.size > tile_size:
            raise ValueError(
                f"steps.{step.name}.closer.size ({step.closer.size}) must not exceed "
                f"tilings.{step.tiling}.tile_size ({tile_size})"
            )
        tile_count = self.get_tile_count(step)
        is_square = tile_count > 0 and math.isqrt(tile_count) ** 2 == tile_count
        if step.network.input.layout != "bag" and not is_square:
            raise ValueError(
                f"steps.{step.name} needs a fixed, square number of tiles for its mosaic, "
                f"got {tile_count or 'a number that depends on the slide'}"
            )

    def _validate_input(self, step: Step, step_input: StepInput) -> None:
        source = self.get_step(step_input.step)
        prefix = f'steps.{step.name}.inputs reads {step_input.output} of "{source.name}"'
        if self.get_grid_count(source) != self.get_grid_count(step):
            raise ValueError(
                f"{prefix}, which must have {self.get_grid_count(step)} grids, "
                f"got {self.get_grid_count(source)}"
            )
        expected_tiles = step.tiling or self._get_tile_source(step)
        if step_input.is_per_tile and self._get_tile_source(source) != expected_tiles:
            raise ValueError(
                f"{prefix}, which describes other tiles: expected those of {expected_tiles}, "
                f"got those of {self._get_tile_source(source)}"
            )
        tiling = self.tilings.get(expected_tiles)
        has_all_tissue = tiling is not None and isinstance(tiling.select, TissueSelectorSpec)
        if step_input.output == "tile_map" and not has_all_tissue:
            raise ValueError(
                f'{prefix}, which must read every tile of a tiling with select.kind "tissue", '
                "as a bag"
            )

    def _validate_blend(self, rule: MultiBundleRule) -> None:
        assigned_names = sorted(name for member in rule.seats for name in member.steps)
        step_names = sorted(step.name for step in self.steps)
        if assigned_names != step_names:
            raise ValueError(
                f"combine.seats must list each of the steps {step_names} once, got {assigned_names}"
            )
