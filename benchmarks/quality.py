"""Measure quality control on real tissue.

    python -m benchmarks.quality degradation [--bundle DIR | --checkpoint] [--kind NAME...]
    python -m benchmarks.quality false-rejections
    python -m benchmarks.quality time [--bundle DIR]

`degradation` degrades each real biopsy in steps. A step is a violation if its grade is reported and
either differs by more than one from the clean grade or turns cancer into benign. The model runs
only where quality control could report a grade.
"""

import argparse
import csv
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from panda_kit.bundle import open_bundle
from panda_kit.errors import SlideError
from panda_kit.quality import assess_quality
from panda_kit.slides import open_array, open_slide
from panda_kit.tiling import DarkestSelectorSpec, TiledSlide, TilingSpec, arrange_tiles, tile_slide
from panda_kit.tissue.cores import find_cores
from panda_kit.tissue.segmentation import segment_tissue
from testing import degradations
from testing.degradations import MICRONS_PER_PIXEL

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared/data"
MOSAIC_TILING = TilingSpec(
    microns_per_pixel=MICRONS_PER_PIXEL, tile_size=256, select=DarkestSelectorSpec(count=36)
)
MARGIN_PX = 64  # of background that is kept around a biopsy
MAX_TISSUE_LEVEL = 235


def apply_to_part(pixels: np.ndarray, fraction: float, degrade: Callable) -> np.ndarray:
    """Apply `degrade` to `fraction` of the tissue."""
    return degradations.blend_by_area(pixels, degrade(pixels), fraction)


def apply_colour_error(pixels: np.ndarray, name: str) -> np.ndarray:
    """Apply one of the errors of a faulty export."""
    if name == "red and blue swapped":
        return degradations.swap_red_and_blue(pixels)
    return degradations.decode_as_ycbcr(pixels)


SEVERE_DEFOCUS = partial(degradations.apply_defocus, sigma_microns=8)
SEVERE_FADING = partial(degradations.scale_density, factor=0.15)
# For each kind: its heading, its function and its steps.
DEGRADATIONS: dict[str, tuple[str, Callable, tuple]] = {
    "defocus": ("Defocus, sigma in µm", degradations.apply_defocus, (1, 1.5, 2, 4, 8, 16)),
    "motion": ("Motion blur, µm", degradations.apply_motion_blur, (6, 8, 10, 20, 40)),
    "fading": ("Optical density ×", degradations.scale_density, (0.7, 0.5, 0.35, 0.25, 0.15)),
    "jpeg": ("JPEG quality", degradations.compress_jpeg, (70, 50, 40, 30, 20, 10)),
    "noise": ("Noise, grey levels", degradations.add_noise, (5, 10, 20)),
    "pixel-size": ("Stated pixel size ×", degradations.misstate_pixel_size, (0.25, 0.5, 2, 4)),
    "hue": ("Hue rotated, degrees", degradations.rotate_hue, (-60, -30, 30, 120)),
    "colour": ("Colours", apply_colour_error, ("red and blue swapped", "RGB decoded as YCbCr")),
    "part-defocus": (
        "Fraction defocused by 8 µm",
        partial(apply_to_part, degrade=SEVERE_DEFOCUS),
        (0.25, 0.5, 0.75),
    ),
    "part-fading": (
        "Fraction faded to × 0.15",
        partial(apply_to_part, degrade=SEVERE_FADING),
        (0.25, 0.5, 0.75),
    ),
}


@dataclass(frozen=True)
class Model:
    """A model's tilings, and a function from a tiled slide to its ISUP grade."""

    tilings: Mapping[str, TilingSpec]
    predict_grade: Callable[[TiledSlide], int]


def list_biopsy_files(data_directory: Path) -> list[tuple[Path, float | None]]:
    """Return each real biopsy's path, and its pixel size if the file states none."""
    patterns = ["panda/train_images/*.tiff", "biopsies/*.png", "slides/*.tiff"]
    paths = [path for pattern in patterns for path in sorted(data_directory.glob(pattern))]
    return [(path, MICRONS_PER_PIXEL if path.suffix == ".png" else None) for path in paths]


def load_biopsies(data_directory: Path, count: int | None = None) -> dict[str, np.ndarray]:
    """Return each real biopsy at about 1.94 µm/px, cropped to its tissue, by short id."""
    biopsies = {}
    for path, microns_per_pixel in list_biopsy_files(data_directory)[:count]:
        image = open_slide(path, microns_per_pixel).read_image(MICRONS_PER_PIXEL)
        green = image.crop(0, 0, image.width, image.height)[..., 1]
        x, y, width, height = cv2.boundingRect((green < MAX_TISSUE_LEVEL).view(np.uint8))
        # Removing whole tiles from each side leaves a centred grid where it was.
        size = MOSAIC_TILING.tile_size
        left, top, right, bottom = (
            max(margin - MARGIN_PX, 0) // size * size
            for margin in (x, y, image.width - x - width, image.height - y - height)
        )
        biopsies[path.stem[:8]] = image.crop(
            left, top, image.width - left - right, image.height - top - bottom
        )
    return biopsies


def load_bundle_model(directory: Path | None) -> Model:
    """Load a bundle, by default the starter."""
    from panda_kit.inference.aggregation import aggregate_logits
    from panda_kit.inference.options import GradingOptions
    from panda_kit.inference.predictor import Predictor

    bundle = open_bundle(directory)
    predictor = Predictor(bundle, GradingOptions())

    def predict_grade(slide: TiledSlide) -> int:
        logits = predictor.predict(Path("biopsy"), slide).logits
        return aggregate_logits(bundle.manifest, logits).isup_grade

    return Model(bundle.manifest.tilings, predict_grade)


def load_checkpoint_model(path: Path) -> Model:
    """Load the third party's EfficientNet-B0 through torchvision, without the kit's importer."""
    import torch
    from torchvision.models import efficientnet_b0

    weights = torch.load(path, map_location="cpu", weights_only=True)
    prefix = "model.features."
    backbone = efficientnet_b0().features.eval()
    backbone.load_state_dict(
        {
            key.removeprefix(prefix): value
            for key, value in weights.items()
            if key.startswith(prefix)
        }
    )
    backbone = backbone.to(memory_format=torch.channels_last)

    def predict_grade(slide: TiledSlide) -> int:
        mosaic = torch.from_numpy(arrange_tiles(slide.tiles["mosaic"][0].pixels, "rows"))
        with torch.inference_mode():
            features = backbone(mosaic.permute(0, 3, 1, 2).float()).mean(dim=(2, 3))
        logits = features @ weights["fully_connected.weight"].T + weights["fully_connected.bias"]
        return round(logits.sigmoid().sum().item())

    return Model({"mosaic": MOSAIC_TILING}, predict_grade)


def grade_image(model: Model, pixels: np.ndarray) -> int | None:
    """Return the grade that would be reported, or None."""
    try:
        slide = tile_slide(open_array(pixels, MICRONS_PER_PIXEL), model.tilings, with_cores=False)
    except SlideError:
        return None
    if not slide.quality.is_gradable:
        return None
    grade = model.predict_grade(slide)
    return None if slide.quality.get_rejection_reason(grade) else grade


def print_degradation_table(model: Model, kinds: list[str], biopsy_count: int) -> None:
    """Print each biopsy's grade at each step: a dash if withheld, and bold if a violation."""
    biopsies = load_biopsies(DATA_DIRECTORY, biopsy_count)
    clean_grades = [grade_image(model, pixels) for pixels in biopsies.values()]
    print("| degradation | step |", *(f"{image_id} |" for image_id in biopsies))
    print("|" + " --- |" * (2 + len(biopsies)))
    print("| None | |", *(f"{grade} |" for grade in clean_grades), flush=True)
    counts: Counter[str] = Counter()
    for kind in kinds:
        heading, degrade, steps = DEGRADATIONS[kind]
        for step in steps:
            entries = []
            for pixels, clean_grade in zip(biopsies.values(), clean_grades, strict=True):
                grade = grade_image(model, degrade(pixels, step))
                if grade is None or clean_grade is None:
                    counts["withheld"] += 1
                    entries.append("-")
                elif abs(grade - clean_grade) > 1 or grade == 0 < clean_grade:
                    counts["violations"] += 1
                    entries.append(f"**{grade}**")
                else:
                    counts["within one grade"] += 1
                    entries.append(str(grade))
            print(f"| {heading} | {step} |", *(f"{entry} |" for entry in entries), flush=True)
    print(dict(counts))


def iter_clean_images() -> Iterator[tuple[str, Path, float | None]]:
    """Yield the group, path and pixel size of every clean real image."""
    for path, microns_per_pixel in list_biopsy_files(DATA_DIRECTORY):
        yield "biopsies", path, microns_per_pixel
    for name in "regions", "patches":
        with (DATA_DIRECTORY / name / "labels.csv").open() as file:
            for row in csv.DictReader(file):
                group = f"{name}, {Path(row['file']).parts[0]}"
                yield group, DATA_DIRECTORY / name / row["file"], float(row["microns_per_pixel"])


def print_false_rejections() -> None:
    """Count clean images that are flagged, and that would get no grade if they were benign."""
    tilings = {"tile": MOSAIC_TILING.model_copy(update={"select": DarkestSelectorSpec(count=1)})}
    counts: dict[str, Counter[str]] = {}
    for group, path, microns_per_pixel in iter_clean_images():
        group_counts = counts.setdefault(group, Counter())
        group_counts["images"] += 1
        try:
            quality = tile_slide(path, tilings, microns_per_pixel, with_cores=False).quality
        except SlideError:
            group_counts["too little tissue"] += 1
            continue
        group_counts["flagged"] += bool(quality.flags)
        group_counts["withheld"] += bool(quality.get_rejection_reason(isup_grade=0))
    columns = ["images", "too little tissue", "flagged", "withheld"]
    print("| source |", *(f"{column} |" for column in columns))
    print("|" + " --- |" * (1 + len(columns)))
    for group, group_counts in counts.items():
        print(f"| {group} |", *(f"{group_counts[column]} |" for column in columns))


def print_times(model: Model) -> None:
    """Time quality control and the core search against reading and grading six biopsies."""
    seconds = dict.fromkeys(["reading and grading", "quality control", "core search"], 0.0)
    files = list_biopsy_files(DATA_DIRECTORY)[:6]
    model.predict_grade(tile_slide(files[0][0], model.tilings))  # warms the runtime up
    for path, microns_per_pixel in files:
        slide = open_slide(path, microns_per_pixel)
        scanned = slide.read_image(MICRONS_PER_PIXEL)
        tissue = segment_tissue(scanned)
        times = [time.perf_counter()]
        model.predict_grade(tile_slide(slide, model.tilings))
        times.append(time.perf_counter())
        assess_quality(scanned, tissue, slide.microns_per_pixel)
        times.append(time.perf_counter())
        find_cores(tissue, slide.microns_per_pixel)
        times.append(time.perf_counter())
        for name, duration in zip(seconds, np.diff(times), strict=True):
            seconds[name] += duration
    seconds["reading and grading"] -= seconds["quality control"] + seconds["core search"]
    for name, total in seconds.items():
        ratio = total / seconds["reading and grading"]
        print(f"{name}: {1000 * total / len(files):.0f} ms a slide ({ratio:.1%})")


def main() -> None:
    """Run the requested measurement."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=["degradation", "false-rejections", "time"])
    parser.add_argument("--bundle", type=Path, help="bundle to grade with (default: the starter)")
    parser.add_argument("--checkpoint", action="store_true", help="grade with the reference B0")
    parser.add_argument("--kind", nargs="+", choices=DEGRADATIONS, help="only these degradations")
    parser.add_argument("--biopsy-count", type=int, default=10, help="biopsies to degrade, of ten")
    arguments = parser.parse_args()
    if arguments.measurement == "false-rejections":
        print_false_rejections()
        return
    if arguments.checkpoint:
        model = load_checkpoint_model(DATA_DIRECTORY / "checkpoint/efficientnet-b0.pth")
    else:
        model = load_bundle_model(arguments.bundle)
    if arguments.measurement == "time":
        print_times(model)
    else:
        print_degradation_table(model, arguments.kind or list(DEGRADATIONS), arguments.biopsy_count)


if __name__ == "__main__":
    main()
