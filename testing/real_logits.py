"""Simulate `--fast` on the recorded logits of five real EfficientNet-B0s on ten real biopsies."""

from itertools import product

import numpy as np
import pandas as pd

from panda_kit.bundle import BackboneStep, Manifest
from panda_kit.bundle.pnd_import import B0, TILINGS
from panda_kit.bundle.rules import MeanRule
from panda_kit.inference.aggregation import aggregate_logits
from panda_kit.inference.pass_plan import build_pass_plan
from panda_kit.models.tta import VIEWS, apply_view

MEMBER_COUNT = 5
MANIFEST = Manifest(
    name="five-b0s",
    licence="",
    training_data="",
    tilings=TILINGS,
    steps=[
        BackboneStep(
            name=str(index), network=B0.network, tiling="36x256", views=dict.fromkeys(VIEWS, 1.0)
        )
        for index in range(MEMBER_COUNT)
    ],
)


def read_real_logits(data_directory):
    """Return the logits as an array of (slides, members, grids, views, bins)."""
    table = pd.read_csv(data_directory / "scores/b0-pass-logits.csv")
    table["view"] = table.view.map(VIEWS.index)
    table = table.sort_values(["image_id", "member", "grid", "view"])
    return table.filter(like="bin").to_numpy().reshape(-1, MEMBER_COUNT, 2, len(VIEWS), 5)


def read_real_offsets(data_directory):
    """Return each of team PND's 10,616 out-of-fold scores less its nearest whole grade."""
    scores = pd.read_csv(data_directory / "scores/pnd-out-of-fold.csv").probs_raw.to_numpy()
    return scores - scores.round()


def compose_views():
    """Return a table whose entry [a, b] is the index of the view that equals view a, then b."""
    image = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    viewed = [apply_view(image, view) for view in VIEWS]
    indices = {pixels.tobytes(): index for index, pixels in enumerate(viewed)}
    table = [indices[apply_view(pixels, view).tobytes()] for pixels, view in product(viewed, VIEWS)]
    return np.reshape(table, (len(VIEWS), len(VIEWS)))


def simulate_early_exit(slide_logits, trial_count, offsets=None, seed=0):
    """Resample slides, and return the mean pass count and the fraction of grades unchanged.

    Each trial takes the next slide, shuffles its members and grids, and turns or mirrors it.

    Args:
        slide_logits: The result of `read_real_logits`.
        trial_count: The number of resampled slides.
        offsets: If given, each trial also moves the thresholds, so that the full ensemble's score
            lies a random one of these offsets from the middle of a grade.
        seed: Seeds the resampling.
    """
    rng = np.random.default_rng(seed)
    plan = build_pass_plan(MANIFEST)
    view_table = compose_views()
    pass_counts = []
    unchanged_count = 0
    for trial in range(trial_count):
        array = slide_logits[trial % len(slide_logits)]
        array = rng.permutation(rng.permutation(array, axis=0), axis=1)[
            :, :, rng.choice(view_table)
        ]
        logits = [
            (key, array[int(key.step), key.grid, VIEWS.index(key.view)]) for key in plan.passes
        ]
        manifest = MANIFEST
        expected = aggregate_logits(manifest, dict(logits))
        expected_grade = expected.isup_grade
        if offsets is not None:
            middle = expected.score - rng.choice(offsets)
            rule = MeanRule(thresholds=tuple(middle + np.arange(-1.5, 3)))
            manifest = MANIFEST.model_copy(update={"combine": rule})
            expected_grade = 2
        for stage in plan.stages:
            prediction = aggregate_logits(manifest, dict(logits[:stage]))
            if prediction.is_converged:
                break
        pass_counts.append(stage)
        unchanged_count += prediction.isup_grade == expected_grade
    return float(np.mean(pass_counts)), unchanged_count / trial_count
