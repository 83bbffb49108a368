"""Every slide recipe: that it learns synthetic slides when scaled down, and its grading time."""

import argparse
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks.runs import build_untrained_manifest, measure_seconds, write_slide_at_quantile
from panda_kit import Grader
from panda_kit.bundle import BackboneStep, Manifest, Step, write_bundle
from panda_kit.evaluation import compute_quadratic_kappa
from panda_kit.inference.pass_plan import build_pass_plan, find_backbone_passes
from panda_kit.inference.predictor import Predictor
from panda_kit.models.network import Network
from panda_kit.models.spec import NetworkSpec
from panda_kit.tiling import TiledSlide, Tiles, TilingSpec, tile_slide
from testing.minimal_recipes import SLIDE_RECIPES, get_minimal_overrides
from testing.synthetic_cohort import write_panda_directory
from train.__main__ import main as run_train_command

TRAINING_SLIDE_COUNT = 120
HELD_OUT_SLIDE_COUNT = 60
EPOCH_COUNT = 12
TIMED_BAG_SIZE = 8
# The features of a frozen random backbone hardly vary, and CLAM has no norm to rescale them.
MODEL_OVERRIDES = {
    "clam": ["pretrained=true", "network.backbone.name=resnet18.a1_in1k", "fit.epochs=100"]
}


def measure_learning(work_directory: Path, names: list[str]) -> Iterator[str]:
    """Yield the lines of a table of each scaled-down recipe's QWK on held-out slides."""
    slide_counts = {"training": TRAINING_SLIDE_COUNT, "held-out": HELD_OUT_SLIDE_COUNT}
    for seed, (split_name, slide_count) in enumerate(slide_counts.items()):
        if not (work_directory / split_name).exists():
            write_panda_directory(work_directory / split_name, slide_count, seed)
    held_out_paths = sorted(work_directory.glob("held-out/train_images/*"))
    true_grades = np.arange(HELD_OUT_SLIDE_COUNT) % 6
    yield f"| recipe | QWK on {HELD_OUT_SLIDE_COUNT} held-out synthetic slides |\n| --- | --- |"
    for name in names:
        options = [
            f"--data={work_directory}/training",
            f"--output={work_directory}/{name}",
            f"--cache={work_directory}/cache",
            *(f"--set=models.*.{override}" for override in MODEL_OVERRIDES.get(name, [])),
        ]
        if run_train_command([*get_minimal_overrides(name, EPOCH_COUNT), *options]):
            raise SystemExit(f"{name} did not finish")
        grader = Grader(work_directory / name / "bundle", runtime="torch")
        grades = [grader.grade(path).isup_grade for path in held_out_paths]
        yield f"| `{name}` | {compute_quadratic_kappa(true_grades, grades):.2f} |"


def measure_speed(work_directory: Path, names: list[str]) -> Iterator[str]:
    """Time the tiling of a median slide. Time each backbone once, and multiply by its passes."""
    path = write_slide_at_quantile(0.5, work_directory / "median.tiff")
    yield "| recipe | members | passes | reading and tiling | backbones |\n" + "| --- " * 5 + "|"
    for name in names:
        manifest = build_untrained_manifest(name)
        tiled_slide = tile_slide(path, manifest.tilings)  # This also imports the selectors.
        tiling_seconds = measure_seconds(partial(tile_slide, path, manifest.tilings))
        passes = find_backbone_passes(manifest, build_pass_plan(manifest).passes)
        backbone_seconds = sum(
            estimate_pass_seconds(manifest, manifest.get_step(key.step), key.grid, tiled_slide)
            for key in passes
        )
        counts = f"{len(manifest.members)} | {len(passes)}"
        yield f"| `{name}` | {counts} | {tiling_seconds:.2f} s | {backbone_seconds:.0f} s |"


def estimate_pass_seconds(
    manifest: Manifest, step: Step, grid_index: int, tiled_slide: TiledSlide
) -> float:
    assert step.network.backbone and step.tiling
    architecture = step.network.backbone.name.split(".")[0]
    backbone = step.network.backbone.model_copy(update={"name": architecture})
    network_json = NetworkSpec(backbone=backbone).model_dump_json()
    side_length = manifest.get_image_size(step)
    if step.network.input.layout != "bag":
        return time_image(network_json, side_length, image_count=1)
    tile_count = manifest.get_tile_count(step) or len(tiled_slide.tiles[step.tiling][grid_index])
    return tile_count * time_image(network_json, side_length, TIMED_BAG_SIZE)


@cache
def time_image(network_json: str, side_length: int, image_count: int) -> float:
    """Return a backbone's seconds per image, in a bag of `image_count` random images."""
    spec = NetworkSpec.model_validate_json(network_json)
    selector = {"kind": "darkest", "count": image_count}
    tiling = TilingSpec.model_validate(
        {"microns_per_pixel": 2, "tile_size": side_length, "select": selector}
    )
    step = BackboneStep(name="timed", network=spec, tiling="tiles")
    manifest = Manifest(
        name="timed", licence="", training_data="", tilings={"tiles": tiling}, steps=(step,)
    )
    shape = (image_count, side_length, side_length, 3)
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    tiled_slide = TiledSlide({"tiles": [Tiles(pixels, np.ones((image_count, 4), int))]}, 1)
    with tempfile.TemporaryDirectory() as directory:
        predictor = Predictor(write_bundle(Path(directory), manifest, {"timed": Network(spec)}))
    predict = partial(predictor.predict, Path(), tiled_slide)
    predict()
    return measure_seconds(predict) / image_count


def main() -> None:
    parts = {"learning": measure_learning, "speed": measure_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=list(parts))
    parser.add_argument("recipes", nargs="*", default=SLIDE_RECIPES, help="default: all")
    parser.add_argument(
        "--work", type=Path, default=Path("runs/methods"), help="directory for slides and runs"
    )
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for line in parts[arguments.part](arguments.work, arguments.recipes):
        print(line, flush=True)


if __name__ == "__main__":
    main()
