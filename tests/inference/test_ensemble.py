"""Chained steps give the same scores as their networks connected directly."""

import pytest
import torch

from panda_kit import Grader
from panda_kit.bundle import (
    BackboneStep,
    Manifest,
    ReadoutStep,
    StepInput,
    open_bundle,
    write_bundle,
)
from panda_kit.models.network import Network
from panda_kit.models.spec import AttentionSpec, NetworkSpec
from panda_kit.tiling import arrange_tiles, tile_slide
from testing.minimal_bundle import TILING, make_network_spec

ONE_GRID = {"t": TILING.model_copy(update={"shifts": (0.0,)})}


@pytest.fixture
def first_network(minimal_bundle):
    bundle = open_bundle(minimal_bundle)
    network = Network(bundle.manifest.get_step("bag").network)
    for component in "encoder", "readout":
        bundle.load_weights(bundle.manifest.get_step("bag"), component, getattr(network, component))
    return network


@pytest.fixture
def pixels(cohort):
    return torch.from_numpy(tile_slide(cohort / "s03.tiff", ONE_GRID).tiles["t"][0].pixels)


@pytest.fixture
def grade_chain(first_network, cohort, tmp_path):
    def grade(second_network, views, **step_options):
        step_class = BackboneStep if "tiling" in step_options else ReadoutStep
        steps = [
            BackboneStep(
                name="a", network=first_network.readout.spec, tiling="t", views=views, weight=0
            ),
            step_class(name="b", network=second_network.readout.spec, **step_options),
        ]
        manifest = Manifest(name="n", licence="", training_data="", tilings=ONE_GRID, steps=steps)
        bundle = write_bundle(
            tmp_path / "bundle", manifest, {"a": first_network, "b": second_network}
        )
        return Grader(bundle, runtime="torch", precision="fp32").grade(cohort / "s03.tiff")

    return grade


@pytest.mark.parametrize("output", ["tile_features", "tile_logits", "slide_features", "logits"])
@torch.no_grad()
def test_readout_step_reads_earlier_output(first_network, pixels, grade_chain, output):
    tiles = (3 * first_network.encoder(pixels) + first_network.encoder(pixels.flip(2))).mean(1) / 4
    rows = tiles if output.startswith("tile") else tiles.mean(0, keepdim=True)
    step_inputs = first_network.readout.head(rows) if output.endswith("logits") else rows
    torch.manual_seed(0)
    second_network = Network(
        NetworkSpec(bag_pooling=AttentionSpec(hidden=4)), feature_count=step_inputs.shape[1]
    )
    grade = grade_chain(
        second_network, {"identity": 3, "mirror": 1}, inputs=[StepInput(step="a", output=output)]
    )
    assert grade.score == pytest.approx(
        second_network(step_inputs[None]).sigmoid().sum().item(), abs=1e-4
    )
    assert grade.passes == 2


@torch.no_grad()
def test_backbone_step_keeps_top_scoring_tiles(first_network, pixels, grade_chain):
    top_indices = first_network(pixels[:, None]).sigmoid().sum(1).argsort(descending=True)[:4]
    second_network = Network(make_network_spec("rows")).eval()
    second_network.load_state_dict(first_network.state_dict())
    mosaic = torch.from_numpy(arrange_tiles(pixels[top_indices].numpy(), "rows"))
    scores = [StepInput(step="a", output="tile_scores")]
    grade = grade_chain(second_network, {"identity": 1}, tiling="t", keep=4, inputs=scores)
    assert grade.score == pytest.approx(
        second_network(mosaic[None]).sigmoid().sum().item(), abs=1e-4
    )
