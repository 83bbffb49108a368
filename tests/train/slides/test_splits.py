from pathlib import Path

import pytest

from panda_kit.errors import KitError
from panda_kit.tables import Label
from train.recipe import load_recipe
from train.slides.cohort import Cohort, LabelledSlide
from train.slides.splits import select_training_ids, split_cohort


def load_split_recipe(name, *overrides):
    return load_recipe(name, ["folds.similarity=false", *overrides], download=False)


def split_patients(name, *overrides):
    """Split 400 patients with two slides each. Only patient 0 has slides at both centres."""
    centres = ["Radboud", *["Karolinska"] * 399, *["Radboud"] * 400]
    slides = [
        LabelledSlide(Label(str(index), index % 6, centre=centre, patient=f"p{index // 2}"), None)
        for index, centre in enumerate(centres)
    ]
    cohort = Cohort(Path("train.csv"), slides, tolerance=0)
    return split_cohort(cohort, load_split_recipe(name, *overrides), Path())


def get_patients(slides):
    return {slide.label.patient for slide in slides}


def test_yaaggs_split_is_one_to_one_to_six_by_patient():
    cohort = split_patients("yaaggs")
    tuning_slides = [slide for slide in cohort.cross_validation_slides if slide.fold == 0]
    training_slides = [slide for slide in cohort.cross_validation_slides if slide.fold != 0]
    parts = [cohort.test_slides, tuning_slides, training_slides]
    assert [len(part) for part in parts] == pytest.approx([100, 100, 600], abs=6)
    assert sum(len(get_patients(part)) for part in parts) == 400


def test_recipes_share_test_set():
    expected = split_patients("clam").test_slides
    assert split_patients("pnd", "setting.test=0.125").test_slides == expected
    assert not split_patients("pnd").test_slides


def test_centre_test_set_shares_no_patient_with_folds():
    cohort = split_patients("panda", "setting.test=radboud")
    assert len(cohort.test_slides) == 401
    assert len(cohort.cross_validation_slides) == 398
    assert {slide.label.centre for slide in cohort.cross_validation_slides} == {"Karolinska"}
    assert not get_patients(cohort.test_slides) & get_patients(cohort.cross_validation_slides)
    with pytest.raises(KitError, match="centre leeds, but its centres are: karolinska, radboud"):
        split_patients("panda", "setting.test=leeds")


def test_reduced_training_set_keeps_split():
    override = "setting.training_slides=50"
    cohort = split_patients("yaaggs")
    assert split_patients("yaaggs", override) == cohort
    slides = cohort.cross_validation_slides
    reduced_ids = select_training_ids(slides, 0, load_split_recipe("yaaggs", override))
    assert len(reduced_ids) == 50
    assert reduced_ids < select_training_ids(slides, 0, load_split_recipe("yaaggs"))
