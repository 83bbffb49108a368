"""Blending bundles into one, so that a slide is read once and equal tilings are extracted once."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import get_args

from panda_kit.bundle.export import check_bundle_output, export_bundle
from panda_kit.bundle.locations import BundleReference
from panda_kit.bundle.manifest import Manifest
from panda_kit.bundle.rules import BundleMember, CombineMethod, MultiBundleRule
from panda_kit.bundle.steps import BackboneStep, ReadoutStep
from panda_kit.bundle.storage import Bundle, open_bundle
from panda_kit.errors import KitError
from panda_kit.isup import ROUNDING_THRESHOLDS
from panda_kit.tiling.spec import TilingSpec

BundleSelection = BundleReference | Sequence[BundleReference] | Mapping[BundleReference, float]


def open_bundles(references: BundleSelection | None, by: CombineMethod = "mean") -> Bundle:
    """Open one bundle, or several as a blend.

    Args:
        references: A bundle's name or directory, a sequence of them to blend equally, or a mapping
            from each to its ratio. None is the starter.
        by: How to combine several bundles.

    Raises:
        KitError: If `references` is empty, a ratio is not positive, or a bundle cannot be opened.
    """
    if by not in get_args(CombineMethod):
        raise KitError(f'combine must be "mean" or "vote", got {by!r}')
    if references is None or isinstance(references, str | PathLike):
        return open_bundle(references)
    ratios = list(references.values()) if isinstance(references, Mapping) else None
    return merge_bundles([open_bundle(reference) for reference in references], by, ratios)


def merge_bundles(
    bundles: Sequence[Bundle], by: CombineMethod, ratios: Sequence[float] | None = None
) -> Bundle:
    """Blend bundles in memory. The weights stay in the source bundles' directories.

    Args:
        bundles: The bundles. A single one is returned unchanged.
        by: How to combine them.
        ratios: Each bundle's relative weight in the mean. None gives equal weights.
    """
    ratios = [1.0] * len(bundles) if ratios is None else ratios
    _validate_sources(bundles, by, ratios)
    if len(bundles) == 1:
        return bundles[0]

    tiling_names: dict[TilingSpec, str] = {}
    weights_paths: dict[str, Path] = {}
    steps: list[BackboneStep | ReadoutStep] = []
    members: list[BundleMember] = []
    for number, (bundle, ratio) in enumerate(zip(bundles, ratios, strict=True), 1):
        prefix = f"{number}."
        total_weight = sum(step.weight for step in bundle.manifest.steps)
        for name, tiling in bundle.manifest.tilings.items():
            tiling_names.setdefault(tiling, prefix + name)
        for step in bundle.manifest.steps:
            changes: dict[str, object] = {"weight": step.weight / total_weight * float(ratio)}
            if isinstance(step, BackboneStep):
                changes["tiling"] = tiling_names[bundle.manifest.get_tiling(step)]
            steps.append(_add_name_prefix(step, prefix).model_copy(update=changes))
            weights_paths[prefix + step.name] = bundle.get_weights_path(step)
        members += _list_members(bundle.manifest, prefix, float(ratio))

    manifests = [bundle.manifest for bundle in bundles]
    blend = Manifest(
        name=_format_blend_name(manifests, by, ratios),
        licence=" AND ".join(dict.fromkeys(manifest.licence for manifest in manifests)),
        training_data="; ".join(dict.fromkeys(manifest.training_data for manifest in manifests)),
        tilings={name: tiling for tiling, name in tiling_names.items()},
        steps=tuple(steps),
        combine=MultiBundleRule(by=by, seats=tuple(members)),
    )
    return Bundle(bundles[0].directory, blend, weights_paths)


def write_blend(
    bundles: Sequence[Bundle],
    output_directory: Path,
    *,
    by: CombineMethod = "mean",
    ratios: Sequence[float] | None = None,
    overwrite: bool = False,
) -> Bundle:
    """Blend bundles and write the result as one self-contained bundle.

    Args:
        bundles: At least two bundles. Their model cards, with their credits, go into the blend's.
        output_directory: Where to write the blend.
        by: How to combine the bundles.
        ratios: Each bundle's relative weight in the mean. None gives equal weights.
        overwrite: Whether files that the kit did not write, or that changed, may be replaced.
    """
    if len(bundles) < 2:
        raise KitError(f"a blend needs at least 2 bundles, got {len(bundles)}")
    source_directories = [bundle.directory for bundle in bundles]
    check_bundle_output(output_directory, overwrite, sources=source_directories)
    blend = merge_bundles(bundles, by, ratios)
    sections = [
        f"# Blend\n\nThis bundle is the {blend.manifest.name}. Its accuracy has not been measured. "
        "The model cards of its source bundles follow.\n"
    ]
    for bundle in bundles:
        sections.append(bundle.read_model_card() or f"# {bundle.label}\n")
    return export_bundle(blend, output_directory, "\n---\n\n".join(sections), overwrite)


def _validate_sources(
    bundles: Sequence[Bundle], by: CombineMethod, ratios: Sequence[float]
) -> None:
    if not bundles:
        raise KitError("weights must name at least one bundle, got none; None selects the starter")
    if len(ratios) != len(bundles):
        raise KitError(
            f"ratios must have one value for each of the {len(bundles)} bundles, got {len(ratios)}"
        )
    for bundle, ratio in zip(bundles, ratios, strict=True):
        if not (isinstance(ratio, Real) and 0 < float(ratio) < math.inf):
            raise KitError(
                f"{bundle.directory}: its ratio must be a positive number, got {ratio!r}"
            )
    if by == "vote" and len(set(ratios)) > 1:
        raise KitError(f'ratios must be equal when combine is "vote", got {list(ratios)}')
    if len(bundles) == 1:
        return
    for index, bundle in enumerate(bundles):
        if bundle in bundles[:index]:
            raise KitError(f"{bundle.directory}: would count more than once among these bundles")
        _validate_nested_blend(bundle, by)


def _validate_nested_blend(bundle: Bundle, by: CombineMethod) -> None:
    """Reject a blend that cannot be flattened: only a plain mean within a mean can."""
    rule = bundle.manifest.combine
    if not isinstance(rule, MultiBundleRule):
        return
    if "vote" in (by, rule.by):
        raise KitError(
            f"{bundle.directory}: is a blend, so both it and the new blend must combine by mean, "
            f"got {rule.by} and {by}; name its source bundles instead"
        )
    if rule.thresholds != ROUNDING_THRESHOLDS:
        raise KitError(
            f"{bundle.directory}: is a calibrated blend, which cannot be blended again; "
            "blend the uncalibrated bundles, and calibrate the result"
        )


def _add_name_prefix(step: BackboneStep | ReadoutStep, prefix: str) -> BackboneStep | ReadoutStep:
    inputs = tuple(
        step_input.model_copy(update={"step": prefix + step_input.step})
        for step_input in step.inputs
    )
    return step.model_copy(update={"name": prefix + step.name, "inputs": inputs})


def _list_members(manifest: Manifest, prefix: str, ratio: float) -> list[BundleMember]:
    """Return the blend's entry for a bundle, or the entries of a nested blend's bundles."""
    if not isinstance(manifest.combine, MultiBundleRule):
        member = BundleMember(
            steps=tuple(prefix + step.name for step in manifest.steps),
            rule=manifest.combine,
            ratio=ratio,
            name=manifest.name,
            training_data=manifest.training_data,
        )
        return [member]
    total_ratio = sum(member.ratio for member in manifest.combine.seats)
    return [
        member.model_copy(
            update={
                "steps": tuple(prefix + name for name in member.steps),
                "ratio": ratio * member.ratio / total_ratio,
            }
        )
        for member in manifest.combine.seats
    ]


def _format_blend_name(
    manifests: Sequence[Manifest], by: CombineMethod, ratios: Sequence[float]
) -> str:
    terms = []
    for manifest, ratio in zip(manifests, ratios, strict=True):
        is_blend = isinstance(manifest.combine, MultiBundleRule)
        term = f"({manifest.name})" if is_blend else manifest.name
        if len(set(ratios)) > 1:
            term = f"{ratio / sum(ratios):.3g} {term}"
        terms.append(term)
    return f"{by} of {' + '.join(terms)}"
