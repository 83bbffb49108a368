import numpy as np
import pandas as pd
import pytest

from panda_kit.tables import Label
from train.recipe import load_recipe
from train.slides.label_cleaning import compute_soft_grade, find_noisy_labels, is_within_threshold
from train.specs.labels import ErrorThresholdSpec, LargestErrorsSpec, MaskAgreementSpec


@pytest.fixture(scope="module")
def pnd_scores(shared):
    return pd.read_csv(shared / "data/scores/pnd-out-of-fold.csv")


def find_kept_ids(table, model_name):
    rule = load_recipe("pnd").models[model_name].clean[0]
    kept_ids = set()
    for row in table.itertuples():
        label = Label(row.image_id, row.isup_grade, centre=row.data_provider)
        if is_within_threshold(label, row.probs_raw, rule):
            kept_ids.add(row.image_id)
    return kept_ids


def test_pnd_b0_rule_keeps_same_slides_as_winner(pnd_scores, shared):
    expected_ids = pd.read_csv(shared / "data/scores/pnd-kept-at-gap-1.6.csv").image_id
    assert len(expected_ids) == 10_013
    assert find_kept_ids(pnd_scores, "b0") == set(expected_ids)


def test_pnd_b1_rule_excludes_fraction_given_in_paper(pnd_scores):
    excluded_fraction = 1 - len(find_kept_ids(pnd_scores, "b1")) / len(pnd_scores)
    assert excluded_fraction == pytest.approx(0.14, abs=0.002)


def test_error_threshold_depends_on_centre_and_grade():
    rule = ErrorThresholdSpec(by="a", gap=2, centres={"Radboud": (1, 0.5, 1, 1, 1, 1)})
    labels = [Label("", 1, centre="RADBOUD"), Label("", 3, centre="radboud"), Label("", 1)]
    assert [is_within_threshold(label, 2.0, rule) for label in labels] == [False, True, True]


def test_largest_errors_are_excluded_per_grade():
    labels = []
    scores = {}
    for grade, error_step in {0: 0.001, 3: 0.1}.items():
        for index in range(20):
            labels.append(Label(f"{grade}-{index}", grade))
            scores[f"{grade}-{index}"] = grade + index * error_step
    noisy_ids = find_noisy_labels(LargestErrorsSpec(by="a"), labels, {"a": scores}, {})
    assert noisy_ids == {"0-18", "0-19", "3-18", "3-19"}


def test_mask_agreement_excludes_contradicted_labels():
    labels = [Label(name, grade) for name, grade in zip("abcde", [0, 0, 2, 2, 2], strict=True)]
    mask_has_cancer = {"a": False, "b": True, "c": True, "d": False}
    assert find_noisy_labels(MaskAgreementSpec(), labels, {}, mask_has_cancer) == {"b", "d"}
    strict_rule = MaskAgreementSpec(keep_unmasked=False)
    assert find_noisy_labels(strict_rule, labels, {}, mask_has_cancer) == {"b", "d", "e"}


@pytest.mark.parametrize(("centre", "label_weight"), [("radboud", 2), ("karolinska", 3)])
def test_iafoss_self_distillation_follows_formulas_of_paper(centre, label_weight):
    models = load_recipe("iafoss").models
    rng = np.random.default_rng(0)
    for grade in rng.integers(6, size=200):
        first, second = rng.uniform(0, 5, 2)
        scores = {"first": {"x": first}, "second": {"x": second}}
        label = Label("x", grade, centre=centre)
        distilled_once = (label_weight * grade + first) / (label_weight + 1)
        soft_grade = compute_soft_grade(label, scores, models["second"].relabel)
        assert soft_grade == pytest.approx(distilled_once)

        distilled_twice = (2 * label_weight * grade + first + second) / (2 * label_weight + 2)
        is_radboud_outlier = centre == "radboud" and abs(second - grade) > 0.75
        is_noisy = any(
            find_noisy_labels(rule, [label], scores, {}) for rule in models["final"].clean
        )
        assert is_noisy == (abs(distilled_twice - grade) > 0.5 or is_radboud_outlier)
