"""A synthetic data directory in PANDA's layout, and a recipe that trains on it in seconds."""

from pathlib import Path

import numpy as np
import tifffile

from panda_kit.slides.synthetic import GLEASON_PATTERNS_BY_GRADE, SyntheticSlide
from panda_kit.tables import write_table

MINIMAL_RECIPE = Path(__file__).with_name("minimal_recipe.toml")
LABEL_COLUMNS = ["image_id", "data_provider", "isup_grade", "gleason_score"]
KAROLINSKA_CANCER_VALUE = 2


def write_panda_directory(directory: Path, slide_count: int = 24, seed: int = 0) -> Path:
    """Write `train.csv`, slides from `train_images/s000.tiff` on, and a mask for each.

    Slide n has the grade n % 6. The centre alternates every six slides.
    """
    (directory / "train_images").mkdir(parents=True)
    (directory / "train_label_masks").mkdir()
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(slide_count):
        image_id = f"s{index:03}"
        grade = index % 6
        centre = ("karolinska", "radboud")[index // 6 % 2]
        width, height = rng.integers(512, 1024, 2).tolist()
        core_length = int(rng.integers(400, 700))
        slide = SyntheticSlide(grade, 1000 * seed + index, width, height, core_length)
        slide.write(directory / f"train_images/{image_id}.tiff", with_level0=False)
        _write_mask(directory / f"train_label_masks/{image_id}_mask.tiff", slide, centre)
        rows.append([image_id, centre, grade, _format_gleason_score(grade, centre)])
    write_table(directory / "train.csv", LABEL_COLUMNS, rows)
    return directory


def _format_gleason_score(grade: int, centre: str) -> str:
    if grade == 0 and centre == "radboud":
        return "negative"
    primary, secondary = GLEASON_PATTERNS_BY_GRADE[grade]
    return f"{primary}+{secondary}"


def _write_mask(path: Path, slide: SyntheticSlide, centre: str) -> None:
    labels = slide.render_pattern_mask()
    if centre == "karolinska":
        labels = np.sign(labels) * KAROLINSKA_CANCER_VALUE
    with tifffile.TiffWriter(path) as tiff:
        for level in (labels, labels[::4, ::4]):
            zeros = np.zeros_like(level)
            tiff.write(np.dstack([level, zeros, zeros]), compression="zlib", metadata=None)
