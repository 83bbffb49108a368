import numpy as np
from pytest import approx

from panda_kit.models.spec import IsupRuleSpec, NetworkSpec, PatternCountsSpec
from panda_kit.slides.patches import ALLOWED_CLASSES_BY_LABEL
from tests.train.patches.synthetic_patches import make_patch
from train.patches import metrics
from train.patches.isup_calibration import compute_rule_bins, fit_rule
from train.patches.predictions import OutOfFoldPredictions
from train.patches.synthetic_biopsies import TILES_PER_BIOPSY, assemble_biopsies

INITIAL_RULE = NetworkSpec(bag_pooling=PatternCountsSpec(), head=IsupRuleSpec())


def make_predictions(false_positive_count):
    """Return 20 patches of one slide for each class. Only the false positives are wrong."""
    labels = np.repeat(list(ALLOWED_CLASSES_BY_LABEL)[:4], 20)
    logits = 4 * np.array([ALLOWED_CLASSES_BY_LABEL[label] for label in labels], np.float32)
    logits[:false_positive_count] = (0, 0, 4, 0)
    patches = [make_patch(label, slide=label) for label in labels]
    return OutOfFoldPredictions(patches, np.zeros(80), logits[None, None])


def test_assemble_biopsies_matches_reported_cancer_fractions():
    biopsies = assemble_biopsies(make_predictions(0), 100, seed=0)
    classes = biopsies.logits[0].argmax(-1)
    assert (classes > 0).mean(1) == approx(biopsies.cancer_fractions, abs=1.1 / TILES_PER_BIOPSY)
    assert (biopsies.grades == 0).mean() == 0.5
    assert set(classes[biopsies.grades == 1].ravel()) == {0, 1}


def test_fit_rule_tolerates_false_positive_tiles():
    predictions = make_predictions(2)
    rule = fit_rule(INITIAL_RULE, assemble_biopsies(predictions, 100, seed=0))
    test_biopsies = assemble_biopsies(predictions, 100, seed=1)
    assert metrics.compute_biopsy_metrics(test_biopsies, INITIAL_RULE).detection.specificity == 0
    fitted_metrics = metrics.compute_biopsy_metrics(test_biopsies, rule)
    assert fitted_metrics.detection.specificity > 0.8
    assert fitted_metrics.sensitivity_by_cancer_fraction[0.2] == 1


def test_compute_rule_bins_averages_bins_of_members():
    benign_and_pattern4 = 20 * np.eye(4)[[0, 2], None].repeat(100, 1)
    bins = compute_rule_bins(INITIAL_RULE, benign_and_pattern4)
    assert bins == approx([0.5, 0.5, 0.5, 0.5, 0], abs=0.02)


def test_metrics_match_worked_example():
    predictions = make_predictions(5)
    patch_metrics = metrics.compute_patch_metrics(predictions, ())["held-out slides"]
    assert patch_metrics.detection == (1, 0.75)
    assert patch_metrics.confusion_matrix[0].tolist() == [15, 0, 5, 0]
    assert patch_metrics.pattern_qwk == approx(1 - 80 * 20 / (20 * (15 * 14 + 45 * 6 + 20 * 14)))
    assert metrics.compute_slide_metrics(predictions, INITIAL_RULE) == metrics.SlideMetrics(
        benign_count=1, cancer_count=3, detection=(1, 0)
    )
