"""The rows of the table that shows how a slide's score arises from the ensemble."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from panda_kit.bundle import Manifest
from panda_kit.bundle.rules import MultiBundleRule
from panda_kit.inference.decision_rules import compute_bundle_scores
from panda_kit.inference.member_predictions import MemberPrediction
from panda_kit.isup import ROUNDING_THRESHOLDS

BLEND_PREFIX = re.compile(r"^(\d+\.)+(?=.)")  # what blending adds to the name of a step


class MemberRow(NamedTuple):
    """An ensemble member: its fraction of its bundle's weight, and its scores."""

    name: str
    weight_fraction: float
    score: float
    pass_scores: Sequence[float]


class MemberGroup(NamedTuple):
    """One bundle's members. `name` is None unless the bundle is part of a blend."""

    name: str | None
    thresholds: Sequence[float]
    rows: list[MemberRow]


class BundleRow(NamedTuple):
    """A bundle of a blend. The blend's score is the weighted mean of `rescaled_score`."""

    name: str
    weight_fraction: float
    isup_grade: int
    score: float
    rescaled_score: float


def group_members(manifest: Manifest, predictions: Sequence[MemberPrediction]) -> list[MemberGroup]:
    """Return the members that have run, by bundle, under the names that they have in it."""
    rule = manifest.combine
    if not isinstance(rule, MultiBundleRule):
        return [MemberGroup(None, _get_thresholds(rule), _list_rows(predictions))]
    groups = []
    for bundle in rule.seats:
        rows = _list_rows([member for member in predictions if member.step in bundle.steps])
        rows = [row._replace(name=BLEND_PREFIX.sub("", row.name)) for row in rows]
        if rows:
            groups.append(MemberGroup(bundle.name, _get_thresholds(bundle.rule), rows))
    return groups


def list_bundle_rows(
    manifest: Manifest, predictions: Sequence[MemberPrediction]
) -> list[BundleRow]:
    """Return a blend's bundles that have run, or nothing for a single bundle."""
    if not isinstance(manifest.combine, MultiBundleRule):
        return []
    bundle_scores = compute_bundle_scores(manifest.combine, predictions)
    total_ratio = sum(item.member.ratio for item in bundle_scores)
    return [
        BundleRow(
            name=item.member.name,
            weight_fraction=item.member.ratio / total_ratio,
            isup_grade=item.decision.grade,
            score=item.decision.score,
            rescaled_score=item.rescaled_score,
        )
        for item in bundle_scores
    ]


def _list_rows(predictions: Sequence[MemberPrediction]) -> list[MemberRow]:
    total_weight = sum(member.weight for member in predictions)
    return [
        MemberRow(member.step, member.weight / total_weight, member.score, member.pass_scores)
        for member in predictions
    ]


def _get_thresholds(rule: object) -> Sequence[float]:
    return getattr(rule, "thresholds", ROUNDING_THRESHOLDS)
