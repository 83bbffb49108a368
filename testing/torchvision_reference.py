"""The reference data's real checkpoint, run by torchvision. It shares no code with the kit."""

import torch
import torchvision
from torch import nn

from testing.winner_reference import extract_tiles

TILE_SIZE = 256
TILES_PER_SIDE = 6


class TorchvisionB0(nn.Module):
    def __init__(self, checkpoint_path):
        super().__init__()
        self.model = torchvision.models.efficientnet_b0()
        self.model.classifier = nn.Identity()
        self.fully_connected = nn.Linear(1280, 5)
        self.load_state_dict(torch.load(checkpoint_path, map_location="cpu", weights_only=True))
        self.eval()

    @torch.no_grad()
    def compute_score(self, level1):
        """Return the score from 0 to 5 of an RGB image at PANDA's level 1."""
        tiles = extract_tiles(level1, TILE_SIZE, TILES_PER_SIDE**2, is_shifted=False)
        images = torch.from_numpy(tiles).permute(0, 3, 1, 2).float()
        mosaic = torchvision.utils.make_grid(images, nrow=TILES_PER_SIDE, padding=0)
        return self.fully_connected(self.model(mosaic[None])).sigmoid().sum().item()
