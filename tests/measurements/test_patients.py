from dataclasses import replace

import pytest

from panda_kit.measurements import (
    CoreMeasurements,
    PatientMeasurements,
    PatientSlide,
    SlideMeasurements,
    summarise_patients,
)

UNGRADED_SLIDE = PatientSlide("p", None, None)


def make_core(grade, pattern4_percent=None, tumour_length_mm=0.0):
    return CoreMeasurements(
        **{"core_index": 0, "x": 0, "y": 0, "width": 1, "height": 1, "core_length_mm": 12},
        isup_grade=grade,
        pattern4_percent=pattern4_percent,
        pattern5_percent=0 if grade else None,
        tumour_length_mm=tumour_length_mm,
    )


def make_slide(grade, *cores):
    measurements = SlideMeasurements(
        core_count=len(cores),
        positive_core_count=sum(core.isup_grade > 0 for core in cores),
        tumour_length_mm=sum(core.tumour_length_mm for core in cores),
        cores=cores,
    )
    return PatientSlide("p", grade, measurements)


def test_summarise_patients_reports_highest_core_and_global_grade():
    cores = make_core(4, 100, 2), make_core(2, 20, 6), make_core(2, 10, 5)
    slides = [make_slide(2, *cores), make_slide(0, make_core(0)), UNGRADED_SLIDE]
    assert summarise_patients(slides) == [
        PatientMeasurements(
            patient_id="p",
            highest_isup_grade=4,
            global_isup_grade=2,
            core_count=4,
            positive_core_count=3,
            tumour_length_mm=13,
            ungraded_slide_count=1,
        )
    ]


def test_global_grade_weights_cores_by_tumour_length():
    slides = [make_slide(4, make_core(4, 100, 9)), make_slide(1, make_core(1, 0, 2))]
    assert summarise_patients(slides)[0].global_isup_grade == 3


def test_ungraded_slide_is_never_taken_as_benign():
    benign_slide = make_slide(0, make_core(0))
    [benign] = summarise_patients([benign_slide])
    assert (benign.highest_isup_grade, benign.global_isup_grade) == (0, 0)
    expected = PatientMeasurements(patient_id="p", core_count=1, ungraded_slide_count=1)
    assert summarise_patients([benign_slide, UNGRADED_SLIDE]) == [expected]
    assert summarise_patients([UNGRADED_SLIDE]) == [replace(expected, core_count=None)]


@pytest.mark.parametrize(
    ("grades", "expected"), [((0, 3), 3), ((1, 1, 4), 2), ((1, 4, 4), 3), ((5, 5), 5), ((2, 2), 2)]
)
def test_global_grade_without_pattern_model_pools_nominal_patterns(grades, expected):
    slides = [PatientSlide("p", grade, SlideMeasurements(core_count=1)) for grade in grades]
    [patient] = summarise_patients(slides)
    assert (patient.highest_isup_grade, patient.global_isup_grade) == (max(grades), expected)
    assert patient.tumour_length_mm is None


def test_summarise_patients_keeps_order_of_first_slides():
    slides = [PatientSlide(patient_id, 1, None) for patient_id in "bab"]
    assert [patient.patient_id for patient in summarise_patients(slides)] == ["b", "a"]
