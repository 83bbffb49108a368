import numpy as np

from panda_kit.models.tta import VIEWS, apply_view


def test_apply_view_moves_corners():
    image = np.array([[1, 2], [3, 4]], np.uint8)[..., None].repeat(3, -1)
    assert {view: apply_view(image, view)[..., 0].ravel().tolist() for view in VIEWS} == {
        "identity": [1, 2, 3, 4],
        "mirror": [2, 1, 4, 3],
        "flip": [3, 4, 1, 2],
        "turn180": [4, 3, 2, 1],
        "transpose": [1, 3, 2, 4],
        "turn90": [3, 1, 4, 2],
        "turn270": [2, 4, 1, 3],
        "antitranspose": [4, 2, 3, 1],
    }


def test_apply_view_keeps_channel_order():
    image = np.full((2, 2, 3), (10, 20, 30), np.uint8)
    assert all((apply_view(image, view) == image).all() for view in VIEWS)
