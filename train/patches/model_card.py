"""The model card of a bundle that was trained on patches, and the scores in its manifest."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from panda_kit.bundle import ReportedScore
from panda_kit.slides.patches import ALLOWED_CLASSES_BY_LABEL, Patch
from train.engine.model_card import render_card
from train.patches.metrics import HELD_OUT_SLIDES, SelectionScores
from train.patches.spec import PatchRecipe
from train.patches.synthetic_biopsies import MIN_PATCHES_PER_SLIDE, TILES_PER_BIOPSY


def describe_data(patches: Sequence[Patch]) -> str:
    """Return the manifest's `training_data`."""
    source_count = len({patch.source for patch in patches})
    noun = "laboratory" if source_count == 1 else "laboratories"
    return f"{len(patches):,} labelled patches from {source_count} {noun}"


def build_manifest_scores(scores: SelectionScores) -> tuple[ReportedScore, ...]:
    """Return the defined AUC and QWK of all held-out slides, and of each left-out source."""
    reported_scores = []
    for subset_name, metrics in scores.patches.items():
        if subset_name.startswith(f"{HELD_OUT_SLIDES},"):
            continue
        values = {"cancer AUC": metrics.cancer_auc, "pattern QWK": metrics.pattern_qwk}
        reported_scores += [
            ReportedScore(
                measure=f"{metric_name} (selection score)",
                value=round(value, 3),
                data=f"{metrics.patch_count:,} patches: {subset_name}",
            )
            for metric_name, value in values.items()
            if math.isfinite(value)
        ]
    return tuple(reported_scores)


def render_model_card(
    recipe: PatchRecipe, patches: Sequence[Patch], scores: SelectionScores
) -> str:
    """Return the card as Markdown. Names from the user's tables are escaped."""
    return render_card(
        "train.patches",
        "patch_card",
        recipe=recipe,
        scores=scores,
        data_description=describe_data(patches),
        data_header=["source", "slides", *ALLOWED_CLASSES_BY_LABEL],
        data_rows=list(_iter_data_rows(patches)),
        min_patches_per_slide=MIN_PATCHES_PER_SLIDE,
        tiles_per_biopsy=TILES_PER_BIOPSY,
        format_count="{:,}".format,
        format_metrics=_format_metrics,
    )


def _iter_data_rows(patches: Sequence[Patch]) -> Iterator[list[object]]:
    for source in sorted({patch.source for patch in patches}):
        source_patches = [patch for patch in patches if patch.source == source]
        slide_count = len({patch.slide for patch in source_patches if patch.slide})
        label_counts = Counter(patch.label for patch in source_patches)
        counts = [f"{label_counts[label]:,}" for label in ALLOWED_CLASSES_BY_LABEL]
        yield [source, slide_count or "unknown", *counts]


def _format_metrics(*values: float) -> str:
    """Format adjacent cells of a Markdown table."""
    return " | ".join(f"{value:.3f}" if math.isfinite(value) else "n/a" for value in values)
