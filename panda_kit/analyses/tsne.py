"""A t-SNE embedding of tile features, grouped by Gleason pattern."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.manifold import TSNE

from panda_kit.measurements.heatmap import BENIGN_CLASS, GLEASON_CLASSES
from panda_kit.models.spec import PATTERNS
from panda_kit.plots import write_plot

# As in the paper, with scikit-learn's default of 1,000 iterations.
PERPLEXITY = 50
LEARNING_RATE = 200
MIN_POINTS_PER_PERPLEXITY = 4
MIN_TILE_COUNT = 10
CLASS_BY_PATTERN = dict(zip(PATTERNS, (BENIGN_CLASS, *GLEASON_CLASSES), strict=True))


@dataclass(frozen=True)
class PatternEmbedding:
    """The tiles of one pattern in the plane.

    Attributes:
        name: The pattern's name.
        colour: Its RGB colour, from 0 to 255.
        points: Shape (tile_count, 2).
        mean_point: Shape (2,): the embedding of the mean of its features.
        nearest_mean_recall: The fraction of its tiles whose features are nearer to its own mean
            than to any other pattern's.
    """

    name: str
    colour: tuple[int, int, int]
    points: np.ndarray
    mean_point: np.ndarray
    nearest_mean_recall: float


def compute_embedding(features: Mapping[int, np.ndarray], seed: int) -> list[PatternEmbedding]:
    """Embed each pattern's features, of shape (tile_count, feature_count), and their means."""
    means = np.stack([rows.mean(0) for rows in features.values()])
    all_rows = np.concatenate([*features.values(), means])
    perplexity = min(PERPLEXITY, len(all_rows) / MIN_POINTS_PER_PERPLEXITY)
    tsne = TSNE(perplexity=perplexity, learning_rate=LEARNING_RATE, random_state=seed)
    boundaries = np.cumsum([len(rows) for rows in features.values()])
    *points, mean_points = np.split(tsne.fit_transform(all_rows), boundaries)
    embeddings = []
    for index, (pattern, rows) in enumerate(features.items()):
        nearest_means = np.linalg.norm(rows[:, None] - means, axis=-1).argmin(1)
        name, colour = CLASS_BY_PATTERN[pattern]
        recall = (nearest_means == index).mean()
        embeddings.append(PatternEmbedding(name, colour, points[index], mean_points[index], recall))
    return embeddings


def plot_embedding(
    path: Path, embeddings: list[PatternEmbedding], title: str, overwrite: bool = False
) -> None:
    """Write a scatter plot of the tiles, with a large marker at each pattern's mean."""
    with write_plot(path, 7.5, 6, overwrite=overwrite) as figure:
        axes = figure.add_subplot(title=title, xticks=[], yticks=[])
        for embedding in embeddings:
            colour = np.divide(embedding.colour, 255)
            label = f"{embedding.name} ({len(embedding.points):,})"
            x_values, y_values = embedding.points.T
            axes.scatter(x_values, y_values, s=8, color=colour, alpha=0.6, linewidths=0)
            mean_x, mean_y = embedding.mean_point
            axes.scatter(mean_x, mean_y, s=180, color=colour, edgecolors="k", zorder=3, label=label)
        figure.legend(loc="outside right upper", title="Class means", labelspacing=1)
