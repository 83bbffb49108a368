"""A bundle's heatmap against the real mask of the PANDA slide 006f6aa3."""

import argparse
from pathlib import Path

import numpy as np
import tifffile
from sklearn.metrics import roc_auc_score

from benchmarks.runs import DATA, print_table
from panda_kit import Grader
from panda_kit.measurements.heatmap import (
    CANCER_CHANNEL,
    CANCER_THRESHOLD,
    Heatmap,
    compute_heatmap,
)
from panda_kit.tiling import tile_slide

MIN_CANCER_LABEL = 3  # in Radboud's masks


def sample_mask_under_heatmap(labels: np.ndarray, heatmap: Heatmap) -> np.ndarray:
    """Return a level-0 mask's value at the centre of each examined pixel of the heatmap."""
    grid = heatmap.grid
    centres = (np.argwhere(heatmap.examined_mask) + 0.5) * grid.pixel_size + (grid.top, grid.left)
    rows, columns = centres.astype(int).clip(0, np.array(labels.shape) - 1).T
    return labels[rows, columns]


def compute_dice(predicted: np.ndarray, expected: np.ndarray) -> float:
    return float(2 * (predicted & expected).sum() / (predicted.sum() + expected.sum()))


def compare_heatmap(weights: Path | None) -> None:
    grader = Grader(weights)
    manifest = grader.bundle.manifest
    path = next(DATA.glob("panda/train_images/006f6aa3*"))
    tiled_slide = tile_slide(path, manifest.tilings, with_attribution=True)
    assert tiled_slide.report_thumbnail
    regions = grader.predict(path, tiled_slide, with_attribution=True).regions
    heatmap = compute_heatmap(manifest, regions, tiled_slide.report_thumbnail)

    labels = tifffile.imread(next(DATA.glob("panda/train_label_masks/006f6aa3*")))[..., 0]
    expected = sample_mask_under_heatmap(labels, heatmap) >= MIN_CANCER_LABEL
    probabilities = heatmap.values[heatmap.examined_mask][:, CANCER_CHANNEL]
    predicted = probabilities >= CANCER_THRESHOLD
    dice = compute_dice(predicted, expected)
    baseline_dice = compute_dice(np.ones_like(predicted), expected)
    print_table(
        {
            "cancer in the mask / in the map": f"{expected.mean():.0%} / {predicted.mean():.0%}",
            "sensitivity": f"{predicted[expected].mean():.0%}",
            "Dice, of the map / of marking all tissue": f"{dice:.3f} / {baseline_dice:.3f}",
            "AUC over mask pixels of 16 µm": f"{roc_auc_score(expected, probabilities):.3f}",
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, help="a bundle's directory (default: the starter)")
    compare_heatmap(parser.parse_args().weights)
