import numpy as np
import pytest
import torch
from torch import nn

from panda_kit.models import spec
from panda_kit.models.readout import Readout
from panda_kit.models.spatial_map import SpatialMap
from panda_kit.tiling.tiles import append_grid_coordinates

LAYOUT = spec.SpatialMapSpec(size=8, pointwise=(6, 4), stages=((1, 4), (2, 5)), shift=2)


@pytest.fixture
def spatial_map():
    torch.manual_seed(0)
    module = SpatialMap(LAYOUT, feature_count=3).eval()
    for parameter in module.parameters():
        nn.init.normal_(parameter, 0.3, 0.5)
    return module


def make_tiles(coordinates):
    return torch.cat([torch.rand(len(coordinates), 3), torch.tensor(coordinates).float()], 1)


def test_grid_coordinates_tolerate_rounded_boxes():
    boxes = np.array([[1000, 50, 741, 741], [1741, 50, 741, 741], [2483, 2274, 741, 741]])
    rows = append_grid_coordinates(np.ones((3, 1)), boxes)
    assert rows.tolist() == [[1, 0, 0], [1, 1, 0], [1, 2, 3]]


def test_spatial_map_equals_dense_network_with_zero_background(spatial_map):
    tiles = make_tiles([(0, 0), (1, 0), (3, 1)])
    centred_columns = torch.tensor([2, 3, 5])
    centred_rows = torch.tensor([3, 3, 4])
    dense_map = torch.zeros(1, 4, 8, 8)
    dense_map[0, :, centred_rows, centred_columns] = spatial_map.pointwise(tiles[:, :3]).T
    expected = spatial_map.blocks(dense_map)[0, :, centred_rows // 2, centred_columns // 2].T
    torch.testing.assert_close(spatial_map(tiles, [3]), expected)


@pytest.mark.parametrize("is_training", [False, True])
def test_spatial_map_uses_every_tile_of_slide_larger_than_map(spatial_map, is_training):
    tiles = make_tiles([(x, x // 3) for x in range(200)]).requires_grad_()
    nn.init.constant_(spatial_map.pointwise[1].bias, 9)
    nn.init.constant_(spatial_map.pointwise[4].bias, 90)
    outputs = spatial_map.train(is_training)(tiles, [200])
    assert outputs.shape == (200, 5)
    (outputs * torch.rand_like(outputs)).sum().backward()
    assert (tiles.grad[:, :3].abs().sum(1) > 0).all()


def test_spatial_map_is_invariant_to_batching_and_translation(spatial_map):
    small_slide = make_tiles([(0, 0), (0, 1)])
    large_slide = make_tiles([(x, 0) for x in range(30)])
    expected = torch.cat([spatial_map(small_slide, [2]), spatial_map(large_slide, [30])])
    translated = torch.cat([small_slide, large_slide]) + torch.tensor([0, 0, 0, 17, 5])
    torch.testing.assert_close(spatial_map(translated, [2, 30]), expected)


def test_spatial_map_flips_transposes_and_shifts_in_training(spatial_map):
    torch.manual_seed(0)
    coordinates = torch.tensor([(0, 0), (2, 0), (0, 1)])
    spatial_map.train()
    samples = torch.stack([spatial_map.compute_map_coordinates(coordinates) for _ in range(400)])
    orientations = (samples - samples[:, :1]).unique(dim=0)
    assert len(orientations) == 8
    centres = (samples.amin(1) + samples.amax(1)) // 2
    assert set(centres.flatten().tolist()) == {1, 2, 3, 4, 5}


def test_readout_forward_bags_matches_forward():
    readout = Readout(spec.NetworkSpec(map=LAYOUT, head=spec.ClassesSpec()), 5).eval()
    tiles = make_tiles([(x, 0) for x in range(7)])
    expected = torch.stack([readout(tiles[:3]), readout(tiles[3:])])
    torch.testing.assert_close(readout.forward_bags(tiles, [3, 4]), expected)


def test_spatial_map_gradients_match_double_precision_on_narrow_map(spatial_map):
    tiles = make_tiles([(x, x // 3) for x in range(200)])

    def compute_gradients(dtype):
        spatial_map.to(dtype).zero_grad()
        spatial_map(tiles.to(dtype), [200]).square().mean().backward()
        parameters = spatial_map.named_parameters()
        return {name: parameter.grad.float().clone() for name, parameter in parameters}

    torch.testing.assert_close(
        compute_gradients(torch.float), compute_gradients(torch.double), rtol=1e-3, atol=0.1
    )
