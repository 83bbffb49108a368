import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from panda_kit.isup import convert_gleason_to_grade
from panda_kit.measurements.gleason import convert_patterns_to_grade, estimate_gleason

PATTERN_AMOUNTS = st.tuples(*[st.integers(0, 100)] * 3).filter(any).map(np.array)


@pytest.mark.parametrize(
    ("amounts", "expected_grade"),
    [
        ((10, 0, 0), 1),
        ((99, 1, 0), 2),
        ((40, 60, 0), 3),
        ((50, 50, 0), 3),
        ((4, 96, 0), 4),
        ((60, 30, 10), 4),
        ((30, 60, 10), 5),
        ((20, 0, 80), 4),
    ],
)
def test_convert_patterns_to_grade_follows_biopsy_rule(amounts, expected_grade):
    assert convert_patterns_to_grade(np.array(amounts)) == expected_grade


@pytest.mark.parametrize(
    ("grade", "amounts", "expected"),
    [
        (1, (60, 30, 10), ("3+3", 0, 0)),
        (2, (70, 30, 0), ("3+4", 30, 0)),
        (2, (10, 90, 0), ("3+4", 49, 0)),
        (2, (100, 0, 0), ("3+4", 5, 0)),
        (3, (20, 60, 20), ("4+3", 75, 0)),
        (4, (10, 85, 5), ("4+4", 100, 0)),
        (4, (60, 10, 30), ("3+5", 10, 30)),
        (5, (10, 60, 30), ("4+5", 60, 30)),
        (5, (0, 30, 70), ("5+4", 30, 70)),
        (5, (0, 1, 99), ("5+5", 0, 100)),
    ],
)
def test_estimate_gleason_changes_amounts_only_as_needed(grade, amounts, expected):
    assert estimate_gleason(grade, np.array(amounts)) == expected


@given(st.integers(1, 5), PATTERN_AMOUNTS)
def test_estimate_gleason_never_contradicts_grade(grade, amounts):
    gleason_score, pattern4_percent, pattern5_percent = estimate_gleason(grade, amounts)
    percents = [100 - pattern4_percent - pattern5_percent, pattern4_percent, pattern5_percent]
    assert min(percents) >= 0
    assert convert_gleason_to_grade(*map(int, gleason_score.split("+"))) == grade
    assert convert_patterns_to_grade(np.array(percents)) == grade
