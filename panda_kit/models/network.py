"""A whole network, as training fits it and a bundle stores it."""

import torch
from torch import Tensor, nn

from panda_kit.models.encoder import build_encoder
from panda_kit.models.readout import Readout
from panda_kit.models.spec import NetworkSpec


class Network(nn.Module):
    """An optional encoder, followed by a readout.

    Args:
        spec: The network's components.
        pretrained: Whether timm downloads the backbone's weights.
        feature_count: The width of the input, for a network without a backbone.
    """

    def __init__(self, spec: NetworkSpec, pretrained: bool = False, feature_count: int = 0) -> None:
        super().__init__()
        self.encoder = build_encoder(spec, pretrained) if spec.backbone else None
        self.readout = Readout(spec, self.encoder.feature_count if self.encoder else feature_count)

    def forward(self, slides: Tensor) -> Tensor:
        """Compute the logits (slides, logits) of bags of equal size.

        Args:
            slides: Pixels of shape (slides, images, height, width, 3) or, without a backbone,
                features of shape (slides, tiles, features).
        """
        slide_count, bag_size = slides.shape[:2]
        return self.forward_bags(slides.flatten(0, 1), [bag_size] * slide_count)

    def forward_bags(self, items: Tensor, bag_sizes: list[int]) -> Tensor:
        """Compute the logits (slides, logits) of bags of any sizes.

        Args:
            items: The images or tile features of all slides, concatenated along the first axis.
            bag_sizes: The number of items of each slide.
        """
        encoded = self.encoder(items) if self.encoder else items
        with torch.autocast(items.device.type, enabled=False):
            features = encoded.float()
            if self.encoder:
                features = self.readout.pooling(features)
            return self.readout.forward_bags(features, bag_sizes)
