import numpy as np
import pytest

from panda_kit.isup import GRADES, convert_gleason_to_grade, encode_ordinal_bins, threshold_score

ISUP_2014 = {
    "00": 0,
    "33": 1,
    "34": 2,
    "43": 3,
    "44": 4,
    "35": 4,
    "53": 4,
    "45": 5,
    "54": 5,
    "55": 5,
}


@pytest.mark.parametrize(("gleason", "grade"), ISUP_2014.items())
def test_convert_gleason_to_grade_follows_isup_2014(gleason, grade):
    assert convert_gleason_to_grade(*map(int, gleason)) == grade


@pytest.mark.parametrize("gleason", [(0, 3), (3, 0), (2, 3), (6, 3)])
def test_convert_gleason_to_grade_rejects_invalid_patterns(gleason):
    with pytest.raises(ValueError, match="not a Gleason score"):
        convert_gleason_to_grade(*gleason)


def test_ordinal_bins_sum_to_grade():
    assert encode_ordinal_bins([3, 1.5]).tolist() == [[1, 1, 1, 0, 0], [1, 0.5, 0, 0, 0]]
    assert threshold_score(encode_ordinal_bins(GRADES).sum(-1)).tolist() == list(GRADES)


def test_threshold_score_rounds_ties_up():
    assert threshold_score([-1, 0.49, 0.5, 2.5, 4.49, 9]).tolist() == [0, 0, 1, 3, 4, 5]
    assert threshold_score(np.float32(1.2), (0.2, 1, 2, 3, 4)) == 2
