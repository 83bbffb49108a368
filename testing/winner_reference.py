"""Team PND's inference procedure, on efficientnet-pytorch. It shares no code with the kit."""

import time

import numpy as np
import tifffile
import torch
from efficientnet_pytorch import EfficientNet
from torch import nn

B0_STEM = "efficientnet-b0famlabelsmodelsub_avgpool_tile36_imsize256_mixup_final_epoch20"
B0_FILES = [f"{B0_STEM}_fold{fold}.pth" for fold in range(5)]
B1_FILES = [f"final_2_efficientnet-b1_kfold_{fold}_latest.pt" for fold in (1, 4, 5)]


def read_level1(path):
    return tifffile.imread(path, key=1)


def extract_tiles(image, tile_size, tile_count, is_shifted):
    """Return the `tile_count` darkest tiles of a grid, which `is_shifted` moves by half a tile."""
    height, width, _ = image.shape
    pad_height = (tile_size - height % tile_size) % tile_size + tile_size * is_shifted
    pad_width = (tile_size - width % tile_size) % tile_size + tile_size * is_shifted
    padding = [
        (pad_height // 2, pad_height - pad_height // 2),
        (pad_width // 2, pad_width - pad_width // 2),
        (0, 0),
    ]
    image = np.pad(image, padding, constant_values=255)
    row_count = image.shape[0] // tile_size
    column_count = image.shape[1] // tile_size
    grid = image.reshape(row_count, tile_size, column_count, tile_size, 3)
    tiles = grid.transpose(0, 2, 1, 3, 4).reshape(-1, tile_size, tile_size, 3)
    if len(tiles) < tile_count:
        padding = [(0, tile_count - len(tiles)), (0, 0), (0, 0), (0, 0)]
        tiles = np.pad(tiles, padding, constant_values=255)
    brightness = tiles.reshape(len(tiles), -1).sum(-1)
    return tiles[np.argsort(brightness, kind="stable")[:tile_count]]


def to_network_input(mosaic):
    inverted = (255 - mosaic).astype(np.float32) / 255
    return torch.from_numpy(inverted).permute(2, 0, 1)[None].contiguous()


class B0(nn.Module):
    tile_size = 256
    tile_count = 36

    def __init__(self):
        super().__init__()
        self.basemodel = EfficientNet.from_name("efficientnet-b0")
        self.basemodel._fc = nn.Identity()
        self.myfc = nn.Linear(1280, 5)

    def forward(self, inputs):
        return self.myfc(self.basemodel(inputs))

    @staticmethod
    def build_mosaic(tiles):
        """Arrange the tiles row by row, in BGR."""
        rows = [np.hstack(row) for row in np.split(tiles, int(len(tiles) ** 0.5))]
        return to_network_input(np.vstack(rows)[..., ::-1])


class GeM(nn.Module):
    def __init__(self):
        super().__init__()
        self.p = nn.Parameter(torch.tensor([3.0]))

    def forward(self, inputs):
        return inputs.clamp(min=1e-6).pow(self.p).mean((2, 3), keepdim=True).pow(1 / self.p)


class SqueezeExciteGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear_1 = nn.Linear(1280, 160)
        self.linear_2 = nn.Linear(160, 1280)

    def forward(self, inputs):
        return inputs * torch.sigmoid(self.linear_2(torch.relu(self.linear_1(inputs))))


class B1(nn.Module):
    tile_size = 192
    tile_count = 64

    def __init__(self):
        super().__init__()
        net = EfficientNet.from_name("efficientnet-b1")
        net._avg_pooling = GeM()
        net._fc = nn.Sequential(
            nn.Flatten(), SqueezeExciteGate(), nn.Dropout(), nn.Linear(1280, 10)
        )
        self.net = nn.ModuleDict({"net": net})

    def forward(self, inputs):
        return self.net["net"](inputs)[:, :5]

    @staticmethod
    def build_mosaic(tiles):
        """Arrange the tiles column by column, in RGB."""
        columns = [np.vstack(column) for column in np.split(tiles, int(len(tiles) ** 0.5))]
        return to_network_input(np.hstack(columns))


def generate_tta_views(inputs):
    """Yield the winner's 12 views, of which 8 are distinct."""
    for mirrored in (inputs, inputs.flip(3)):
        for flipped in (mirrored, mirrored.flip(2)):
            for quarter_turns in range(3):
                yield flipped.rot90(quarter_turns, (2, 3)).contiguous()


class WinnerEnsemble:
    """The eight checkpoints in `directory`, run as the winner's notebook runs them.

    `downsample_factor` divides the tile sizes, so that a test can afford all 216 passes.
    """

    def __init__(self, directory, downsample_factor=1, device="cpu"):
        self.downsample_factor = downsample_factor
        self.device = device
        self.pass_count = 0
        self.decode_count = 0
        self.tiling_seconds = 0.0
        b0_models = [B0() for _ in B0_FILES]
        b1_models = [B1() for _ in B1_FILES]
        for model, name in zip(b0_models + b1_models, B0_FILES + B1_FILES, strict=True):
            checkpoint = torch.load(directory / name, weights_only=False)  # written by the tests
            model.load_state_dict(checkpoint.get("state_dict", checkpoint))
            model.eval().to(device)
        # Each weighted group decodes the slide once for each grid. B0's fold 0 is in two groups.
        self.groups = [
            (b0_models[:1], 1 / 4),
            (b0_models, 1 / 4),
            (b1_models[:1], 1 / 6),
            (b1_models[1:], 1 / 3),
        ]

    @torch.no_grad()
    def score_slide(self, path):
        total = 0.0
        for models, weight in self.groups:
            scores = []
            for is_shifted in (False, True):
                mosaic = self._read_mosaic(path, models[0], is_shifted)
                for model in models:
                    logits = torch.cat([model(view) for view in generate_tta_views(mosaic)])
                    self.pass_count += len(logits)
                    scores.append(logits.mean(0).sigmoid().sum().item())
            total += weight * np.mean(scores)
        return total

    def _read_mosaic(self, path, model, is_shifted):
        start_time = time.monotonic()
        tile_size = model.tile_size // self.downsample_factor
        tiles = extract_tiles(read_level1(path), tile_size, model.tile_count, is_shifted)
        mosaic = model.build_mosaic(tiles).to(self.device)
        self.decode_count += 1
        self.tiling_seconds += time.monotonic() - start_time
        return mosaic
