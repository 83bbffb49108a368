"""The reference data's real EfficientNet-B0 and real biopsies, for measuring numerical error.

The checkpoint has no licence, so nothing made from it may be shipped. It was trained on many of
these biopsies, so it says nothing about accuracy.
"""

import cv2
import tifffile
import torch

from panda_kit.models.network import Network
from panda_kit.models.spec import BackboneSpec, InputSpec, NetworkSpec
from panda_kit.tiling import arrange_tiles
from testing.winner_reference import extract_tiles

# It takes RGB from 0 to 255, with no normalisation.
NETWORK_SPEC = NetworkSpec(
    input=InputSpec(layout="rows", std=(1 / 255,) * 3),
    backbone=BackboneSpec(name="efficientnet_b0"),
)


def load_real_network(data_directory):
    """Load the torchvision checkpoint, whose tensors are in the same order as timm's."""
    path = data_directory / "checkpoint/efficientnet-b0.pth"
    tensors = torch.load(path, map_location="cpu", weights_only=True).values()
    network = Network(NETWORK_SPEC)
    network.load_state_dict(dict(zip(network.state_dict(), tensors, strict=True)))
    return network.eval()


def read_real_mosaics(data_directory):
    """Return the (1536, 1536, 3) mosaic of each of the ten real biopsies, by image id."""
    images = {}
    for path in sorted(data_directory.glob("biopsies/*.png")):
        images[path.stem] = cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)
    for pattern, level in ("panda/train_images/*.tiff", 1), ("slides/*.tiff", 0):
        for path in sorted(data_directory.glob(pattern)):
            images[path.stem] = tifffile.imread(path, key=level)
    return {
        image_id: arrange_tiles(extract_tiles(image, 256, 36, is_shifted=False), "rows")[0]
        for image_id, image in images.items()
    }
