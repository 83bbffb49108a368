"""Describing bundles in plain text, for `weights show` and `weights list`."""

from collections.abc import Iterator

from panda_kit.bundle import pnd_import
from panda_kit.bundle.locations import MANIFEST_FILE, find_installed_bundles, get_install_directory
from panda_kit.bundle.manifest import ReportedScore
from panda_kit.bundle.rules import MultiBundleRule, Rule, ThresholdRule
from panda_kit.bundle.steps import Step
from panda_kit.bundle.storage import Bundle, read_manifest
from panda_kit.errors import KitError


def describe_bundle(bundle: Bundle) -> str:
    """Return a bundle's size, licence, scores, tilings, steps and rule."""
    manifest = bundle.manifest
    byte_count = sum(bundle.get_weights_path(step).stat().st_size for step in manifest.steps)
    lines = [
        f"{manifest.name}: {bundle.directory} ({byte_count / 1e6:.1f} MB, "
        f"format {manifest.format})",
        *_describe_provenance(manifest.licence, manifest.training_data, manifest.scores),
        "Tilings:",
    ]
    for name, tiling in manifest.tilings.items():
        lines.append(f"  {name}: {tiling.summary}; grids: {tiling.grid_count}")
    lines.append("Steps:")
    for step in manifest.steps:
        lines.append(f"  {step.name}: {_describe_step(step)}")
    if isinstance(manifest.combine, MultiBundleRule):
        lines += _describe_blend(manifest.combine)
    else:
        lines.append(f"Combined by {_describe_rule(manifest.combine)}")
    return "\n".join(lines)


def describe_named_bundles() -> str:
    """Return the licence and scores of each bundle that is installed or can be fetched."""
    blocks = []
    installed_bundles = find_installed_bundles()
    for name, directory in installed_bundles.items():
        try:
            manifest = read_manifest(directory / MANIFEST_FILE)
        except KitError as error:
            blocks.append(f"{name}: unusable: {error}")
            continue
        details = _describe_provenance(manifest.licence, manifest.training_data, manifest.scores)
        blocks.append("\n  ".join([f"{name}: installed in {directory}", *details]))
    name = pnd_import.PUBLISHED_NAME
    if name not in installed_bundles:
        title = f"{name}: available; to install it, run: panda-kit weights fetch {name}"
        details = _describe_provenance(
            pnd_import.LICENCE, pnd_import.TRAINING_DATA, (pnd_import.PUBLISHED_SCORE,)
        )
        blocks.append("\n  ".join([title, *details]))
    blocks.append(f"Any bundle in {get_install_directory()} can be selected with --weights NAME.")
    return "\n\n".join(blocks)


def _describe_provenance(
    licence: str, training_data: str, scores: tuple[ReportedScore, ...]
) -> Iterator[str]:
    yield f"Licence: {licence}"
    yield f"Trained on: {training_data}"
    yield "Scores:" if scores else "Scores: none measured"
    for score in scores:
        credit = f", as published by {score.published_by}" if score.published_by else ""
        yield f"  {score.measure} {score.value:.3f} on {score.data}{credit}"


def _describe_step(step: Step) -> str:
    network = step.network
    stages = [f"{step_input.output} of {step_input.step}" for step_input in step.inputs]
    if network.backbone:
        stages.append(f"{step.tiling} as {network.input.layout}")
        stages.append(network.backbone.name)
    stages.append(network.head.kind)
    role = f"weight {step.weight:.3g}" if step.weight else "input to later steps only"
    return f"{' -> '.join(stages)}; views: {len(step.views)}; {role}"


def _describe_rule(rule: Rule | MultiBundleRule) -> str:
    method = rule.by if isinstance(rule, MultiBundleRule) else rule.kind
    if not isinstance(rule, ThresholdRule):
        return method
    thresholds = ", ".join(f"{threshold:.3g}" for threshold in rule.thresholds)
    return f"{method}, with thresholds {thresholds}"


def _describe_blend(rule: MultiBundleRule) -> Iterator[str]:
    yield f"Bundles, combined by {_describe_rule(rule)}:"
    total_ratio = sum(member.ratio for member in rule.seats)
    for member in rule.seats:
        ratio = member.ratio / total_ratio
        yield f"  {member.name}: ratio {ratio:.3g}; {_describe_rule(member.rule)}"
