"""One network on the same tiles of one slide, by the kit and by each peer. About three minutes.

The peers are given the tiles' coordinates, so only the kit's time includes finding the tissue. Each
time is the better of two, with the libraries imported. It needs uv, to install the peers.
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.runs import measure_seconds, print_table, write_slide_at_quantile
from panda_kit import Grader
from panda_kit.bundle import BackboneStep, Manifest, open_bundle, write_bundle
from panda_kit.inference.predictor import Predictor
from panda_kit.models.spec import BackboneSpec, NetworkSpec, PatternsSpec
from panda_kit.tiling import TilingSpec, TissueSelectorSpec, tile_slide
from train.engine.backbones import create_network

PEER_PACKAGES = {
    "wsinfer": ["wsinfer==0.6.1", "zarr<3", "tifffile<2025.5"],
    "tiatoolbox": ["tiatoolbox==2.1.2"],
}
TILINGS = {
    "t": TilingSpec(microns_per_pixel=0.486, tile_size=224, select=TissueSelectorSpec(share=0.5))
}


def write_weights(work_directory: Path) -> None:
    """Write ResNet-18 with ImageNet's weights and a random head, as a bundle and a state dict."""
    spec = NetworkSpec(backbone=BackboneSpec(name="resnet18.a1_in1k"), head=PatternsSpec())
    network = create_network(spec, pretrained=True, seed=0).eval()
    steps = (BackboneStep(name="a", network=spec, tiling="t"),)
    manifest = Manifest(name="peer", licence="", training_data="", tilings=TILINGS, steps=steps)
    if not (work_directory / "bundle").exists():
        write_bundle(work_directory / "bundle", manifest, {"a": network})
    assert network.encoder
    backbone = network.encoder.backbone
    backbone.fc = network.readout.head.linear
    torch.save(backbone.state_dict(), work_directory / "weights.pt")


def install_peers(work_directory: Path) -> None:
    uv = sys.executable, "-m", "uv", "--quiet"
    for name, packages in PEER_PACKAGES.items():
        environment = work_directory / name
        create = "venv", "--allow-existing", "-p", sys.executable, environment
        install = "pip", "install", "-p", f"{environment}/bin/python", "torch==2.11.*", *packages
        subprocess.run([*uv, *create], check=True)
        subprocess.run([*uv, *install], check=True)


def compare_peers(work_directory: Path) -> Iterator[tuple[str, str]]:
    slide_path = write_slide_at_quantile(0.5, work_directory / "slides/median.tiff")
    bundle = open_bundle(work_directory / "bundle")
    tiled_slide = tile_slide(slide_path, TILINGS)
    [regions] = Predictor(bundle).predict(slide_path, tiled_slide, with_attribution=True).regions
    np.save(work_directory / "corners.npy", regions.boxes[:, :2])
    expected_probabilities = PatternsSpec().compute_probabilities(regions.logits)
    kit_seconds = min(measure_seconds(lambda: Grader(bundle).grade(slide_path)) for _ in range(2))
    yield f"panda-kit, {len(regions.boxes)} tiles of 224 px", f"{kit_seconds:.1f} s"
    script = Path(__file__).with_name("run_peer.py")
    for name in PEER_PACKAGES:
        command = work_directory / name / "bin/python", script, name, work_directory
        subprocess.run(command, check=True, stdout=sys.stderr)
        outputs = np.load(work_directory / "outputs.npz")
        error = abs(outputs["probabilities"] - expected_probabilities).max()
        timing = (
            f"{outputs['seconds']:.1f} s, **{outputs['seconds'] / kit_seconds:.1f}×** the kit's"
        )
        yield name, f"{timing}; probabilities within {error:.3f}"


if __name__ == "__main__":
    directory = Path("runs/peers").absolute()
    write_weights(directory)
    install_peers(directory)
    print_table(compare_peers(directory))
