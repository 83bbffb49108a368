"""Replacing a bundle's test-time augmentation (TTA) with the one that the user selects."""

from dataclasses import replace
from typing import Literal, get_args

from panda_kit.bundle import Bundle, Step
from panda_kit.errors import KitError
from panda_kit.models.tta import VIEWS
from panda_kit.tiling import TilingSpec

TtaMode = Literal["none", "flips", "all"]
MODE_VIEWS = {"none": VIEWS[:1], "flips": VIEWS[:4], "all": VIEWS}


def select_tta(bundle: Bundle, mode: TtaMode | None) -> Bundle:
    """Return `bundle` with other views for each backbone.

    Args:
        bundle: The bundle, whose files are not changed.
        mode: "none" is the identity view on the first tile grid. "flips" is the four views that
            keep the axes, and "all" is the eight flips and rotations, both on every grid. `None`
            keeps the bundle's own views.
    """
    if mode is None:
        return bundle
    if mode not in get_args(TtaMode):
        raise KitError(f"tta must be none, flips or all, got {mode!r}")
    tilings = bundle.manifest.tilings
    if mode == "none":
        tilings = {name: _keep_first_grid(tiling) for name, tiling in tilings.items()}
    steps = tuple(_replace_views(step, mode) for step in bundle.manifest.steps)
    manifest = bundle.manifest.model_copy(update={"tilings": tilings, "steps": steps})
    return replace(bundle, manifest=manifest)


def _keep_first_grid(tiling: TilingSpec) -> TilingSpec:
    first_grid = {name: getattr(tiling, name)[:1] for name in ("shifts", "angles", "zooms")}
    return tiling.model_copy(update=first_grid)


def _replace_views(step: Step, mode: TtaMode) -> Step:
    has_all_views = mode == "all" and set(VIEWS) <= set(step.views)  # keep their weights
    if not step.tiling or has_all_views:
        return step
    return step.model_copy(update={"views": dict.fromkeys(MODE_VIEWS[mode], 1.0)})
