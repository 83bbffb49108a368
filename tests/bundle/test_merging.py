import json
import shutil

import numpy as np
import pytest

from panda_kit import Grader, KitError
from panda_kit.bundle import open_bundle, open_bundles, write_blend
from panda_kit.bundle.merging import merge_bundles


@pytest.fixture(scope="module")
def member_directories(minimal_bundle, tmp_path_factory):
    """Two bundles with different scores: each has one of the minimal bundle's members."""
    directories = []
    for index, name in enumerate(["rows", "bag"]):
        directory = shutil.copytree(minimal_bundle, tmp_path_factory.mktemp("members") / name)
        manifest = json.loads((directory / "manifest.json").read_text())
        manifest |= {"name": name, "steps": [manifest["steps"][index]]}
        (directory / "manifest.json").write_text(json.dumps(manifest))
        directories.append(directory)
    return directories


def test_blend_weights_scores_by_ratio(member_directories, cohort, tmp_path):
    def grade_slide(weights):
        result = Grader(weights, runtime="torch").grade(cohort / "s02.tiff")
        return result.score, result.cancer_probability

    first, second = member_directories
    first_values = np.array(grade_slide(first))
    second_values = np.array(grade_slide(second))
    assert abs(first_values - second_values)[0] > 0.01
    expected = pytest.approx(0.7 * first_values + 0.3 * second_values, abs=1e-6)
    assert grade_slide({first: 0.7, second: 0.3}) == expected
    blend = write_blend(
        [open_bundle(first), open_bundle(second)], tmp_path / "blend", ratios=[7, 3]
    )
    assert grade_slide(blend.directory) == expected
    assert len(blend.manifest.tilings) == 1


def test_merge_bundles_flattens_nested_blend(member_directories, minimal_bundle):
    inner = open_bundles(dict(zip(member_directories, [3, 1], strict=True)))
    manifest = merge_bundles([inner, open_bundle(minimal_bundle)], "mean", [0.8, 0.2]).manifest
    assert manifest.name == "mean of 0.8 (mean of 0.75 rows + 0.25 bag) + 0.2 tiny"
    ratios = {member.name: member.ratio for member in manifest.combine.seats}
    assert ratios == pytest.approx({"rows": 0.6, "bag": 0.2, "tiny": 0.2})
    assert manifest.get_step("1.2.bag").weight == pytest.approx(0.2)
    with pytest.raises(KitError, match="must combine by mean, got mean and vote"):
        merge_bundles([inner, open_bundle(minimal_bundle)], "vote")


def test_merge_bundles_rejects_wrong_ratio_count(member_directories):
    bundles = [open_bundle(directory) for directory in member_directories]
    with pytest.raises(KitError, match="one value for each of the 2 bundles, got 3"):
        merge_bundles(bundles, "mean", [1, 2, 3])


@pytest.mark.parametrize("weights", [[], (), {}])
def test_grader_rejects_empty_selection(weights):
    with pytest.raises(KitError, match="at least one bundle"):
        Grader(weights)


@pytest.mark.parametrize("ratio", [0, -1, float("nan"), float("inf"), "0.3", None])
def test_open_bundles_rejects_invalid_ratio(member_directories, ratio):
    with pytest.raises(KitError, match="bag: its ratio must be a positive number"):
        open_bundles(dict(zip(member_directories, [1, ratio], strict=True)))


def test_open_bundles_rejects_unequal_ratios_in_vote(member_directories):
    with pytest.raises(KitError, match='ratios must be equal when combine is "vote"'):
        open_bundles(dict(zip(member_directories, [2, 1], strict=True)), "vote")


def test_open_bundles_rejects_repeated_bundle(minimal_bundle, bundle_directory):
    with pytest.raises(KitError, match="would count more than once"):
        open_bundles([minimal_bundle, bundle_directory])
