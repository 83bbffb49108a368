"""The kit's scores against an independent implementation of the winner's procedure."""

import numpy as np
import pytest
import torch

from panda_kit import Grader
from panda_kit.bundle import Bundle
from panda_kit.bundle.pnd_import import TILINGS
from panda_kit.models.network import Network
from panda_kit.models.tta import VIEWS
from panda_kit.slides.synthetic import SyntheticSlide
from panda_kit.tiling import arrange_tiles, tile_slide
from testing.winner_reference import WinnerEnsemble, extract_tiles, read_level1

FP32_TOLERANCE = 1e-3
DEFAULT_TOLERANCE = 0.03


@pytest.fixture(scope="module")
def winner(winner_checkpoints):
    return WinnerEnsemble(winner_checkpoints, downsample_factor=8)


@pytest.fixture(scope="module")
def expected_scores(winner, tmp_path_factory):
    directory = tmp_path_factory.mktemp("slides")
    paths = [
        SyntheticSlide(grade, seed=grade).write(directory / f"{grade}.tiff") for grade in (5, 0)
    ]
    return {path: winner.score_slide(path) for path in paths}


@pytest.fixture(scope="module")
def fp32_grader(winner_bundle):
    return Grader(winner_bundle, runtime="torch", precision="fp32")


@pytest.fixture(scope="module")
def default_grader(winner_bundle):
    return Grader(winner_bundle)


def test_reference_runs_216_passes_and_depends_on_image(winner, expected_scores):
    assert winner.pass_count / winner.decode_count == 216 / 8
    high_score, low_score = expected_scores.values()
    assert high_score - low_score > 1


def test_grader_matches_winner_in_128_passes(fp32_grader, default_grader, expected_scores):
    for path, expected in expected_scores.items():
        grade = fp32_grader.grade(path)
        assert grade.score == pytest.approx(expected, abs=FP32_TOLERANCE)
        assert grade.passes == 128
        assert grade.isup_grade == round(expected)
        assert default_grader.grade(path).score == pytest.approx(expected, abs=DEFAULT_TOLERANCE)


def test_grader_matches_winner_on_real_slide(winner, fp32_grader, default_grader, real_slides):
    path = real_slides[0]
    expected = winner.score_slide(path)
    assert fp32_grader.grade(path).score == pytest.approx(expected, abs=FP32_TOLERANCE)
    assert default_grader.grade(path).score == pytest.approx(expected, abs=DEFAULT_TOLERANCE)


def replace_input(step, **changes):
    input_spec = step.network.input.model_copy(update=changes)
    network = step.network.model_copy(update={"input": input_spec})
    return step.model_copy(update={"network": network})


MUTATIONS = {
    "channel order": lambda step: replace_input(step, channels="rgb"),
    "mosaic order": lambda step: replace_input(step, layout="rows"),
    "view weights": lambda step: step.model_copy(update={"views": dict.fromkeys(VIEWS, 1.0)}),
    "member weights": lambda step: step.model_copy(update={"weight": 1.0}),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_parity_check_detects_wrong_preprocessing(winner_bundle, expected_scores, mutation):
    steps = tuple(map(MUTATIONS[mutation], winner_bundle.manifest.steps))
    manifest = winner_bundle.manifest.model_copy(update={"steps": steps})
    grader = Grader(Bundle(winner_bundle.directory, manifest), runtime="torch", precision="fp32")
    errors = (abs(grader.grade(path).score - score) for path, score in expected_scores.items())
    assert any(error > FP32_TOLERANCE for error in errors)


@pytest.mark.parametrize(("step_name", "group_index"), [("b0-fold0", 0), ("b1-fold1", 2)])
@torch.no_grad()
def test_network_matches_winner_at_full_size(
    winner, winner_bundle, expected_scores, step_name, group_index
):
    path = next(iter(expected_scores))
    reference_models, _ = winner.groups[group_index]
    reference = reference_models[0]
    reference_tiles = extract_tiles(
        read_level1(path), reference.tile_size, reference.tile_count, is_shifted=True
    )
    expected = reference(reference.build_mosaic(reference_tiles))

    step = winner_bundle.manifest.get_step(step_name)
    network = Network(step.network)
    winner_bundle.load_weights(step, "encoder", network.encoder)
    winner_bundle.load_weights(step, "readout", network.readout)
    tiles = tile_slide(path, TILINGS).tiles[step.tiling][1]
    images = torch.from_numpy(arrange_tiles(tiles.pixels, step.network.input.layout))
    assert images.shape == (1, 1536, 1536, 3)
    # At this size, fp32 alone moves either side's logits up to 0.005 from fp64's.
    np.testing.assert_allclose(network(images[None])[:, :5], expected, rtol=1e-3, atol=0.01)
