"""The order in which an ensemble's passes run, with the most informative first."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from panda_kit.bundle import Manifest, Step
from panda_kit.models.tta import View

# Views that keep the axes alternate with views that swap them, because the errors within each of
# these two groups are correlated.
VIEW_ORDER: tuple[View, ...] = (
    "identity",
    "transpose",
    "mirror",
    "turn90",
    "flip",
    "turn270",
    "turn180",
    "antitranspose",
    "shuffled",
)
# Under a budget each stage reads the slide again, so the stages grow geometrically.
STAGE_GROWTH_FACTOR = 1.25


class Pass(NamedTuple):
    """One forward pass of a step, on one tile grid in one test-time augmentation (TTA) view."""

    step: str
    grid: int
    view: View


@dataclass(frozen=True)
class PassPlan:
    """The passes of every ensemble member.

    Attributes:
        passes: In the order in which they run.
        stages: The rising pass counts at which `--fast` and `--budget` may stop a slide.
    """

    passes: tuple[Pass, ...]
    stages: tuple[int, ...]

    def get_next_stage(self, count: int) -> int:
        """Return the pass count of the first stage that has more than `count` passes."""
        return next(stage for stage in self.stages if stage > count)


def build_pass_plan(manifest: Manifest) -> PassPlan:
    """Plan one pass of every member, and then further passes in proportion to their weights.

    Members disagree more than views do, and views more than grids, so they vary in that order.
    """
    ranked_passes = [
        (pass_index / step.weight, -step.weight, step_pass)
        for member_index, step in enumerate(manifest.members)
        for pass_index, step_pass in enumerate(_list_step_passes(manifest, step, member_index))
    ]
    passes = tuple(step_pass for *_, step_pass in sorted(ranked_passes))
    return PassPlan(passes, _list_stages(len(manifest.members), len(passes)))


def _list_step_passes(manifest: Manifest, step: Step, member_index: int) -> list[Pass]:
    """List a member's passes so that consecutive ones differ in both grid and view.

    Each member starts at another grid and view, so that an effect of either cancels between them.
    """
    views = sorted(step.views, key=VIEW_ORDER.index)
    grid_count = manifest.get_grid_count(step)
    passes = []
    for round_index, grid_index in product(range(len(views)), range(grid_count)):
        grid = (grid_index + member_index) % grid_count
        view = views[(round_index + grid_index + member_index) % len(views)]
        passes.append(Pass(step.name, grid, view))
    return passes


def _list_stages(member_count: int, pass_count: int) -> tuple[int, ...]:
    """Stop after the first pass, and then only after a multiple of `member_count` passes."""
    stages = {1, pass_count}
    round_count = 1
    while round_count * member_count < pass_count:
        stages.add(round_count * member_count)
        round_count = math.ceil(round_count * STAGE_GROWTH_FACTOR)
    return tuple(sorted(stages))


def find_backbone_passes(manifest: Manifest, passes: Iterable[Pass]) -> set[Pass]:
    """Return the backbone passes that `passes` need, including those of their input steps."""
    backbone_passes = set()
    for step_pass in passes:
        step = manifest.get_step(step_pass.step)
        if step.tiling:
            backbone_passes.add(step_pass)
        for step_input in step.inputs:
            views = manifest.get_step(step_input.step).views
            input_passes = [Pass(step_input.step, step_pass.grid, view) for view in views]
            backbone_passes |= find_backbone_passes(manifest, input_passes)
    return backbone_passes
