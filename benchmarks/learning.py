"""Whether training learns: `python -m benchmarks.learning [PART ...] [--work DIR]`.

synthetic   Slides with known grades, of which 15% get another label at random.
real        Slides assembled from Karolinska's patches. Radboud's patches are all cancer, so their
            stain alone would reveal the grade.
batch_norm  The same slides, one per micro-batch, with batch statistics and with running statistics.
finetune    A bundle trained on those slides, adapted to slides assembled from Zurich's patches.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from PIL import Image, ImageOps
from sklearn.metrics import roc_auc_score

from benchmarks.runs import DATA, Row, print_table, run_kernel
from panda_kit.evaluation import compute_quadratic_kappa
from panda_kit.slides.synthetic import GLEASON_PATTERNS_BY_GRADE, SyntheticSlide
from train.__main__ import main as run_train_command
from train.engine.folds import assign_folds, assign_groups, link_by_value
from train.engine.trainer import Trainer

TRAINING_SLIDE_COUNT = 360
HELD_OUT_SLIDE_COUNT = 120
CORRUPTED_FRACTION = 0.15
POOL_COUNT = 4  # disjoint sets of source slides; each becomes a patient, and so a fold
MONTAGE_ROW_COUNT = 2
MONTAGE_PATCH_COUNT = 8
MONTAGE_MPP = 1.9
MONTAGE_BORDER_PX = 128

# A small version of the recipe `panda`: ResNet-18's first blocks, on tiles of a few glands.
RECIPE = """
name = "learning"
licence = "CC-BY-NC-SA-4.0"
folds.count = 3

[tilings.tissue]
microns_per_pixel = 3.9
tile_size = 48
select = { kind = "tissue", share = 0.4 }
shifts = [0, 0.5]

[models.first]
tiling = "tissue"
augment = { stain = 0.2, tile = [{ name = "D4" }] }
fit = { epochs = 6, batch_size = 8, learning_rate = 2e-3, weight_decay = 0.02, clip = 5.0 }

[models.first.network]
backbone.name = "resnet18.a1_in1k"
backbone.options = { layers = [1, 1, 1, 0], channels = [64, 128, 256, 256] }
bag_pooling = { kind = "attention", hidden = 32 }
"""
CLEANED_MODEL = """
[models.cleaned]
like = "first"
clean = { by = "first", gap = 1.0 }
"""
POOL_OVERRIDES = (f"folds.count={POOL_COUNT}", "folds.similarity=false")
# At 3.9 µm/px, the comparisons take a quarter of the time of the part `real`.
COMPARISON_OVERRIDES = (
    *POOL_OVERRIDES,
    "tilings.tissue.tile_size=32",
    "models.first.fit.epochs=4",
    "models.first.fit.learning_rate=5e-4",
    "models.first.fit.precision=fp32",
)


def measure_synthetic(work_directory: Path) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    seeds = range(TRAINING_SLIDE_COUNT + HELD_OUT_SLIDE_COUNT)
    training_slides = create_synthetic_slides(seeds[:TRAINING_SLIDE_COUNT], rng)
    held_out_slides = create_synthetic_slides(seeds[TRAINING_SLIDE_COUNT:], rng)
    true_grades = write_synthetic_slides(work_directory / "data", training_slides)
    held_out_grades = write_synthetic_slides(work_directory / "held-out", held_out_slides)
    labels = true_grades.copy()
    corrupted_count = round(CORRUPTED_FRACTION * TRAINING_SLIDE_COUNT)
    corrupted_ids = rng.choice(true_grades.index, corrupted_count, replace=False)
    labels[corrupted_ids] = (true_grades[corrupted_ids] + rng.integers(1, 6, corrupted_count)) % 6
    labels.to_csv(work_directory / "data/train.csv")

    options = ["--input", work_directory / "held-out", "--weights", work_directory / "run/bundle"]
    for stage, unused_model in {"before": "cleaned", "after": "first"}.items():
        override = f"models.{unused_model}.weight=0"
        table = run_recipe(work_directory, RECIPE + CLEANED_MODEL, override)
        grades = run_kernel(work_directory / "submission.csv", *options).details.isup_grade
        qwk = compute_quadratic_kappa(held_out_grades, grades[held_out_grades.index])
        yield f"synthetic: QWK on {HELD_OUT_SLIDE_COUNT} slides, {stage} cleaning", f"{qwk:.3f}"

    is_excluded = table.cleaned_kept == 0
    label_errors = abs(labels - true_grades)
    subsets = {
        "corrupted labels": label_errors > 0,
        "labels wrong by two grades or more": label_errors > 1,
        "correct labels": label_errors == 0,
    }
    for name, is_in_subset in subsets.items():
        counts = f"{is_excluded[is_in_subset].sum()} of {is_in_subset.sum()}"
        yield f"synthetic: {name} that cleaning excludes", counts


def measure_real(work_directory: Path) -> Iterator[Row]:
    source_count = assemble_slides(work_directory / "data")
    yield "real: source slides", source_count
    common_overrides = [
        *POOL_OVERRIDES,
        "models.first.fit.epochs=5",
        f"tilings.tissue.microns_per_pixel={MONTAGE_MPP}",
        "tilings.tissue.tile_size=64",
    ]
    variants = {
        "fine-tuned": [],
        "frozen ResNet-18": ["frozen=true", "network.backbone.options={}", "fit.epochs=20"],
    }
    for name, model_overrides in variants.items():
        overrides = [f"models.first.{override}" for override in model_overrides]
        table = run_recipe(work_directory, RECIPE, *common_overrides, *overrides)
        yield f"real, {name}", format_scores(table.label, table.isup_grade, table.score)


def measure_batch_norm(work_directory: Path) -> Iterator[Row]:
    always_batch_statistics = mock.patch.object(Trainer, "_uses_batch_statistics", lambda *_: True)
    variants: dict[str, tuple[int, AbstractContextManager]] = {
        "1 slide, its own statistics": (1, always_batch_statistics),
        "1 slide, running statistics": (1, nullcontext()),
        "8 slides, their statistics": (8, nullcontext()),
    }
    for index, (name, (micro_batch, context)) in enumerate(variants.items()):
        directory = work_directory / str(index)
        assemble_slides(directory / "data")
        with context:
            override = f"models.first.fit.micro_batch={micro_batch}"
            table = run_recipe(directory, RECIPE, *COMPARISON_OVERRIDES, override)
        yield f"batch norm: {name}", format_scores(table.label, table.isup_grade, table.score)


def measure_finetune(work_directory: Path) -> Iterator[Row]:
    initial_directory = work_directory / "karolinska"
    assemble_slides(initial_directory / "data")
    run_recipe(initial_directory, RECIPE, *COMPARISON_OVERRIDES, "models.first.folds=[]")
    assemble_slides(work_directory / "data", source="zurich", slide_count=100)
    overrides = [*POOL_OVERRIDES, f"init_from={initial_directory}/run/bundle"]
    table = run_recipe(work_directory, 'base = "finetune"', *overrides)
    before = format_scores(table.label, table.initial_isup_grade, table.initial_score)
    yield "Zurich, before fine-tuning", before
    yield "Zurich, after fine-tuning", format_scores(table.label, table.isup_grade, table.score)


def format_scores(labels: pd.Series, grades: pd.Series, scores: pd.Series) -> str:
    qwk = compute_quadratic_kappa(labels, grades)
    return f"QWK {qwk:.3f}, cancer AUC {roc_auc_score(labels > 0, scores):.3f}"


def run_recipe(work_directory: Path, recipe_text: str, *overrides: str) -> pd.DataFrame:
    """Train on `work_directory/data`, and return the out-of-fold table."""
    recipe_path = work_directory / "recipe.toml"
    recipe_path.write_text(recipe_text, encoding="utf-8")
    options = [f"--data={work_directory}/data", f"--output={work_directory}/run"]
    options += [f"--set={override}" for override in overrides]
    exit_status = run_train_command([str(recipe_path), *options])
    if exit_status:
        raise SystemExit(exit_status)
    return pd.read_csv(work_directory / "run/out-of-fold.csv", index_col="image_id")


def create_synthetic_slides(seeds: range, rng: np.random.Generator) -> dict[str, SyntheticSlide]:
    slides = {}
    for seed in seeds:
        width, height, length = rng.integers([512, 512, 600], [1280, 1280, 900]).tolist()
        core_length = min(length, round(0.9 * np.hypot(width, height)))
        slides[f"g{seed:03}"] = SyntheticSlide(seed % 6, seed, width, height, core_length)
    return slides


def write_synthetic_slides(directory: Path, slides: Mapping[str, SyntheticSlide]) -> pd.Series:
    """Write the slides, and return their true grades by id."""
    directory.mkdir(parents=True, exist_ok=True)
    for image_id, slide in slides.items():
        slide.write(directory / f"{image_id}.tiff", with_level0=False)
    grades = {image_id: slide.grade for image_id, slide in slides.items()}
    return pd.Series(grades, name="isup_grade").rename_axis("image_id")


def assemble_slides(directory: Path, source: str = "karolinska", slide_count: int = 200) -> int:
    """Write slides of ISUP 0 to 4, each a montage from one pool. Return the source slide count.

    A slide's pool is its patient, so no two folds share a source slide.
    """
    directory.mkdir(parents=True, exist_ok=True)
    patches = read_pooled_patches(source)
    rng = np.random.default_rng(0)
    rows = []
    for index in range(slide_count):
        image_id = f"r{index:03}"
        pool = index % POOL_COUNT
        grade = index % 5
        pool_patches = patches[patches.pool == pool]
        selected_patches = [
            sample_patch(pool_patches[pool_patches.label == label], rng)
            for label in sample_patch_labels(grade, rng)
        ]
        create_montage(selected_patches).save(directory / f"{image_id}.png", compress_level=1)
        rows.append((image_id, grade, pool, MONTAGE_MPP))
    table = pd.DataFrame(rows, columns=["image_id", "isup_grade", "patient", "mpp"])
    table.to_csv(directory / "train.csv", index=False)
    return patches.slide.nunique()


def read_pooled_patches(source: str) -> pd.DataFrame:
    """Assign source slides to pools, stratified by worst pattern, with serial sections together."""
    patches = pd.read_csv(DATA / "patches/labels.csv")
    patches = patches[(patches.source == source) & (patches.label != "pattern5")]
    patches = patches.assign(slide=patches.slide.fillna(patches.file))  # Zurich names no slides.
    worst_labels = patches.groupby("slide").label.max()
    sections = pd.read_csv(DATA / "scores/pnd-duplicate-groups.csv")
    links = link_by_value(list(sections.image_id), sections.group_id)
    groups = assign_groups(list(worst_labels.index), links)
    pools = assign_folds(list(worst_labels), groups, POOL_COUNT, seed=0)
    return patches.assign(pool=patches.slide.map(pd.Series(pools, worst_labels.index)))


def sample_patch_labels(grade: int, rng: np.random.Generator) -> np.ndarray:
    """Return shuffled patch labels. A third of the cancer patches have the secondary pattern."""
    cancer_count = int(rng.integers(3, MONTAGE_PATCH_COUNT))
    secondary_count = cancer_count // 3
    primary, secondary = GLEASON_PATTERNS_BY_GRADE[grade]
    patterns = [primary] * (cancer_count - secondary_count) + [secondary] * secondary_count
    patterns += [0] * (MONTAGE_PATCH_COUNT - cancer_count)
    return rng.permutation([f"pattern{pattern}" if pattern else "benign" for pattern in patterns])


def sample_patch(patches: pd.DataFrame, rng: np.random.Generator) -> pd.Series:
    """Draw a source slide uniformly, and then one of its patches."""
    slide_patches = patches[patches.slide == rng.choice(patches.slide.unique())]
    return slide_patches.iloc[rng.choice(len(slide_patches))]


def create_montage(patches: list[pd.Series]) -> Image.Image:
    """Arrange patches side by side at about `MONTAGE_MPP`, with a white border."""
    images = []
    for patch in patches:
        downsample = round(MONTAGE_MPP / patch.microns_per_pixel)
        image = Image.open(DATA / "patches" / patch.file).convert("RGB")
        images.append(np.asarray(image.reduce(downsample)))
    rows = [np.hstack(images[start::MONTAGE_ROW_COUNT]) for start in range(MONTAGE_ROW_COUNT)]
    return ImageOps.expand(Image.fromarray(np.vstack(rows)), MONTAGE_BORDER_PX, "white")


def run_parts(description: str | None, *functions: Callable[[Path], Iterator[Row]]) -> None:
    """Run the parts that the command line names. The function `measure_NAME` is the part NAME."""
    parts = {function.__name__.removeprefix("measure_"): function for function in functions}
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--work", type=Path, help="directory that keeps the slides and runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = arguments.work or Path(temporary_directory)
        names = arguments.parts or parts
        print_table(row for name in names for row in parts[name](work_directory / name))


if __name__ == "__main__":
    run_parts(__doc__, measure_synthetic, measure_real, measure_batch_norm, measure_finetune)
