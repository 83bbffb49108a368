import numpy as np
import pytest
import torch

from panda_kit.models.heads import TreesHead
from panda_kit.models.spec import TreesSpec
from train.slides.boosted_trees import fit_booster, import_booster_library, load_booster_weights
from train.specs.slides import BoostedTreesSpec


@pytest.mark.parametrize("kind", ["lightgbm", "xgboost"])
def test_trees_head_matches_library_predictions(kind):
    # Rounding makes feature values coincide with thresholds.
    features = np.random.default_rng(0).normal(size=(400, 6)).round(1).astype(np.float32)
    grades = (2.5 + features[:, 0] + features[:, 1] * features[:, 2]).clip(0, 5).round()
    mean_grade = grades[:200].mean()
    spec = BoostedTreesSpec(kind=kind, count=40, learning_rate=0.2)
    booster = fit_booster(spec, features[:200], grades[:200], seed=0)
    head = TreesHead(TreesSpec(count=40))
    load_booster_weights(head, spec, booster, mean_grade)

    matrix = import_booster_library(kind).DMatrix(features) if kind == "xgboost" else features
    predicted = head(torch.from_numpy(features))[:, 0].numpy()
    np.testing.assert_allclose(predicted, booster.predict(matrix) + mean_grade, atol=1e-4)
    assert np.corrcoef(predicted[200:], grades[200:])[0, 1] > 0.7
