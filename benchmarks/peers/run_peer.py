"""Run in a peer's environment: `run_peer.py PEER DIRECTORY` writes DIRECTORY/outputs.npz."""

import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torchvision.models import resnet18

TILE_SIZE = 224


def prepare_wsinfer(directory: Path, corners: np.ndarray) -> Callable[[], np.ndarray]:
    import h5py
    import pandas as pd
    from wsinfer.modellib.run_inference import run_inference

    (directory / "results/patches").mkdir(parents=True, exist_ok=True)
    with h5py.File(directory / "results/patches/median.h5", "w") as file:
        file.create_dataset("coords", data=corners).attrs.update(
            patch_level=0, patch_size=TILE_SIZE
        )
    transform = [SimpleNamespace(name="ToTensor", arguments=None)]
    config = SimpleNamespace(transform=transform, class_names=list("abcd"))
    model = SimpleNamespace(model_path=directory / "network.pt", config=config)

    def predict_tiles() -> np.ndarray:
        output_directory = directory / "results/model-outputs-csv"
        shutil.rmtree(output_directory, ignore_errors=True)
        run_inference(
            directory / "slides", directory / "results", model, num_workers=2, speedup=True
        )
        return pd.read_csv(output_directory / "median.csv").filter(like="prob_").to_numpy()

    return predict_tiles


def prepare_tiatoolbox(directory: Path, corners: np.ndarray) -> Callable[[], np.ndarray]:
    from tiatoolbox.models.architecture.vanilla import CNNModel
    from tiatoolbox.models.engine.patch_predictor import PatchPredictor
    from tiatoolbox.wsicore.wsireader import WSIReader

    class Model(CNNModel):
        def __init__(self) -> None:
            super(CNNModel, self).__init__()
            self.network = torch.jit.load(directory / "network.pt")

        def forward(self, tiles: torch.Tensor) -> Any:
            return self.network(tiles / 255).softmax(-1)

    def predict_tiles() -> np.ndarray:
        reader = WSIReader.open(directory / "slides/median.tiff")
        tiles = np.stack(
            [reader.read_rect(tuple(corner), (TILE_SIZE, TILE_SIZE)) for corner in corners]
        )
        outputs = PatchPredictor(Model(), verbose=False).run(
            tiles,
            patch_input_shape=(TILE_SIZE, TILE_SIZE),
            input_resolutions=[{"units": "baseline", "resolution": 1.0}],
            return_probabilities=True,
        )
        return np.asarray(outputs["probabilities"])

    return predict_tiles


def time_peer(name: str, directory: Path) -> None:
    network = resnet18(num_classes=4).eval()
    network.load_state_dict(torch.load(directory / "weights.pt"))
    torch.jit.trace(network, torch.zeros(1, 3, TILE_SIZE, TILE_SIZE)).save(directory / "network.pt")
    prepare_peer = prepare_wsinfer if name == "wsinfer" else prepare_tiatoolbox
    predict_tiles = prepare_peer(directory, np.load(directory / "corners.npy"))
    durations = []
    for _ in range(2):
        start_time = time.monotonic()
        probabilities = predict_tiles()
        durations.append(time.monotonic() - start_time)
    np.savez(directory / "outputs.npz", probabilities=probabilities, seconds=min(durations))


if __name__ == "__main__":
    time_peer(sys.argv[1], Path(sys.argv[2]))
