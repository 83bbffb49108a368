"""YAAGGS: `python -m benchmarks.yaaggs [synthetic] [real] [speed] [--work DIR]`

synthetic  Both stages at a reduced size, on slides with known grades and cancer masks.
real       The same on bags of Karolinska's patches, with slide labels only.
speed      The full-sized networks, against a baseline that encodes every patch of the slide.
"""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import openslide
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.heatmap import sample_mask_under_heatmap
from benchmarks.learning import (
    POOL_COUNT,
    assemble_slides,
    create_synthetic_slides,
    run_parts,
    run_recipe,
    write_synthetic_slides,
)
from benchmarks.runs import (
    Row,
    build_untrained_manifest,
    measure_seconds,
    run_kernel,
    write_slide_at_quantile,
)
from panda_kit import Grader
from panda_kit.analyses import splice
from panda_kit.analyses.single_pattern import SinglePatternSlides
from panda_kit.bundle import write_bundle
from panda_kit.evaluation import compute_quadratic_kappa
from panda_kit.isup import GRADES
from panda_kit.measurements.heatmap import CANCER_CHANNEL, compute_heatmap
from panda_kit.models.network import Network
from panda_kit.models.spatial_map import COORDINATE_COUNT
from panda_kit.slides.synthetic import SyntheticSlide
from panda_kit.tiling import tile_slide

TRAINING_SLIDE_COUNT = 420
HELD_OUT_SLIDE_COUNT = 120
SPLICE_PAIR_COUNT = 20
DETECTOR_FEATURE_COUNT = 1024  # DenseNet-121's
BASELINE_BATCH_SIZE = 8
BASELINE_PATCH_SIZE = 720  # level-0 pixels, which are halved to the detector's 360 px

# The first blocks of ResNet-18 replace DenseNet-121, and the second stage has a smaller map.
REDUCED_RECIPE = """
base = "yaaggs"
setting.test = 0
folds.similarity = false
tilings.patches = { microns_per_pixel = 3.9, tile_size = 48, select.share = 0.1 }

[models.detector]
fit = { epochs = 10, batch_size = 16, schedule.after = [6, 9] }

[models.grader]
network.map = { size = 16, shift = 2 }
fit = { epochs = 40, batch_size = 32, learning_rate = 0.02, schedule.after = [25, 35] }
"""
BACKBONE_OVERRIDES = (
    "models.*.network.backbone.name=resnet18.a1_in1k",
    "models.*.network.backbone.options={layers = [1, 1, 1, 0], channels = [64, 128, 256, 256]}",
)


def measure_synthetic(work_directory: Path) -> Iterator[Row]:
    seeds = range(TRAINING_SLIDE_COUNT + HELD_OUT_SLIDE_COUNT)
    named_slides = list(create_synthetic_slides(seeds, np.random.default_rng(0)).items())
    training_slides = dict(named_slides[:TRAINING_SLIDE_COUNT])
    held_out_slides = dict(named_slides[TRAINING_SLIDE_COUNT:])
    held_out_directory = work_directory / "held-out"
    labels_path = work_directory / "truth.csv"
    training_labels = write_synthetic_slides(work_directory / "data", training_slides)
    training_labels.to_csv(work_directory / "data/train.csv")
    labels = write_synthetic_slides(held_out_directory, held_out_slides)
    labels.to_csv(labels_path)
    run_recipe(work_directory, REDUCED_RECIPE, *BACKBONE_OVERRIDES)

    bundle_directory = work_directory / "run/bundle"
    arguments = ("--input", held_out_directory, "--weights", bundle_directory)
    details = run_kernel(work_directory / "submission.csv", *arguments).details
    yield from _evaluate_grades("synthetic", labels, details)

    grader = Grader(bundle_directory)
    cancer_slides = {
        held_out_directory / f"{name}.tiff": held_out_slides[name]
        for name in labels.index[labels > 0]
    }
    yield from _evaluate_heatmaps(grader, cancer_slides)

    slides = SinglePatternSlides(held_out_directory, labels_path, None, 0)
    probabilities = splice.grade_spliced_slides(slides, grader, SPLICE_PAIR_COUNT)
    splice.plot_probabilities(work_directory / "splice.png", probabilities, "synthetic slides")
    mean_grades = ", ".join(f"{mean:.2f}" for mean in (probabilities @ GRADES).mean(0))
    description = f"expected grade at 0 to 100% of pattern 4 ({len(probabilities)} pairs)"
    yield f"synthetic: {description}", mean_grades


def measure_real(work_directory: Path) -> Iterator[Row]:
    """A tile is one patch. The last epoch is kept, so the held-out fold selects nothing."""
    source_slide_count = assemble_slides(work_directory / "data")
    overrides = (
        f"folds.count={POOL_COUNT}",
        f"models.*.folds={list(range(POOL_COUNT))}",
        "models.*.fit.keep_best=0",
        "tilings.patches.microns_per_pixel=1.9",
        "tilings.patches.tile_size=128",
        "tilings.patches.select.share=0.5",
    )
    predictions = run_recipe(work_directory, REDUCED_RECIPE, *BACKBONE_OVERRIDES, *overrides)
    title = f"real, from {source_slide_count} source slides"
    yield from _evaluate_grades(title, predictions.label, predictions)


def measure_speed(work_directory: Path) -> Iterator[Row]:
    manifest = build_untrained_manifest("yaaggs")
    path = write_slide_at_quantile(0.5, work_directory / "median.tiff")
    detector_step, grader_step = manifest.steps
    detector = Network(detector_step.network).eval()
    map_network = Network(
        grader_step.network, feature_count=DETECTOR_FEATURE_COUNT + COORDINATE_COUNT
    ).eval()
    networks = {detector_step.name: detector, grader_step.name: map_network}

    baseline_seconds = measure_seconds(lambda: _run_baseline(path, detector, map_network))
    patch_count = len(_list_patch_coordinates(path))
    yield f"a median slide, baseline: all {patch_count} patches", f"{baseline_seconds:.1f} s"

    tissue_patch_count = len(tile_slide(path, manifest.tilings).tiles["patches"][0])
    with tempfile.TemporaryDirectory() as directory:
        bundle = write_bundle(Path(directory), manifest, networks)
        for grader in Grader(bundle), Grader(bundle, runtime="torch", precision="fp32"):
            seconds = grader.grade(path).seconds
            yield (
                f"its {tissue_patch_count} with tissue, {grader.runtime.description}",
                f"{seconds:.1f} s, {baseline_seconds / seconds:.1f}×",
            )


def _evaluate_grades(title: str, labels: pd.Series, predictions: pd.DataFrame) -> Iterator[Row]:
    predictions = predictions.loc[labels.index]
    auc = roc_auc_score(labels > 0, predictions.cancer_probability)
    yield f"{title}: the detector's AUC on {len(labels)} held-out slides", f"{auc:.3f}"
    yield f"{title}: QWK", f"{compute_quadratic_kappa(labels, predictions.isup_grade):.3f}"


def _evaluate_heatmaps(grader: Grader, slides: Mapping[Path, SyntheticSlide]) -> Iterator[Row]:
    manifest = grader.bundle.manifest
    cancer_masks = []
    cancer_probabilities = []
    hit_count = 0
    for path, slide in slides.items():
        tiled_slide = tile_slide(path, manifest.tilings, with_attribution=True)
        assert tiled_slide.report_thumbnail
        regions = grader.predict(path, tiled_slide, pass_count=1, with_attribution=True).regions
        heatmap = compute_heatmap(manifest, regions, tiled_slide.report_thumbnail)
        is_cancer = sample_mask_under_heatmap(slide.render_pattern_mask() > 0, heatmap)
        probabilities = heatmap.values[heatmap.examined_mask][:, CANCER_CHANNEL]
        hit_count += bool(is_cancer[probabilities == probabilities.max()].any())
        cancer_masks.append(is_cancer)
        cancer_probabilities.append(probabilities)
    auc = roc_auc_score(np.concatenate(cancer_masks), np.concatenate(cancer_probabilities))
    yield "synthetic: the heatmap's AUC against the mask, on slides with cancer", f"{auc:.3f}"
    yield "synthetic: the top-ranked patch contains cancer", f"{hit_count} of {len(slides)}"


def _list_patch_coordinates(path: Path) -> list[tuple[int, ...]]:
    with openslide.OpenSlide(path) as slide:
        grid_shape = [-(-length // BASELINE_PATCH_SIZE) for length in slide.dimensions]
    return list(np.ndindex(*grid_shape))


@torch.inference_mode()
def _run_baseline(path: Path, detector: Network, map_network: Network) -> None:
    """Read every patch with OpenSlide, and run the same networks in torch."""
    assert detector.encoder
    coordinates = _list_patch_coordinates(path)
    size = BASELINE_PATCH_SIZE
    features = []
    with openslide.OpenSlide(path) as slide:
        for start in range(0, len(coordinates), BASELINE_BATCH_SIZE):
            regions = [
                slide.read_region((size * column, size * row), 0, (size, size))
                for column, row in coordinates[start : start + BASELINE_BATCH_SIZE]
            ]
            patches = np.array([region.convert("RGB").reduce(2) for region in regions])
            features.append(detector.encoder(torch.from_numpy(patches)).mean(1))
    map_network(torch.cat([torch.cat(features), torch.tensor(coordinates)], 1)[None])


if __name__ == "__main__":
    run_parts(__doc__, measure_synthetic, measure_real, measure_speed)
