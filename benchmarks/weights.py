"""The `weights` commands and `evaluate --panel`.

`python -m benchmarks.weights parity` compares the imported real checkpoint with torchvision on the
ten real biopsies. `python -m benchmarks.weights timing` times each command beside grading.
"""

import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from panda_kit import Grader
from panda_kit.bundle.checkpoint_import import ImportOptions, import_checkpoints
from panda_kit.tables import write_table
from testing.torchvision_reference import TorchvisionB0

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared/data"
CHECKPOINT_PATH = DATA_DIRECTORY / "checkpoint/efficientnet-b0.pth"
LEVEL1_MPP = 1.94
TABLE_ROW_COUNT = 1000
READER_COUNT = 13  # as in the challenge's international panel


def measure_parity(directory: Path) -> None:
    options = ImportOptions("efficientnet_b0", normalise="none")
    grader = Grader(import_checkpoints([CHECKPOINT_PATH], options, directory / "b0").directory)
    reference = TorchvisionB0(CHECKPOINT_PATH)
    print("| biopsy | torchvision | imported | difference |\n| --- | --- | --- | --- |")
    for pattern, level in [
        ("panda/train_images/*.tiff", 1),
        ("slides/*.tiff", 0),
        ("biopsies/*.png", 0),
    ]:
        for path in sorted(DATA_DIRECTORY.glob(pattern)):
            is_png = path.suffix == ".png"
            level1 = np.array(Image.open(path)) if is_png else tifffile.imread(path, key=level)
            expected = reference.compute_score(level1)
            score = grader.grade(path, mpp=LEVEL1_MPP if is_png else None).score
            print(
                f"| {path.stem[:8]} | {expected:.6f} | {score:.6f} | {abs(score - expected):.1e} |"
            )


def write_tables(directory: Path) -> None:
    """Write random predictions, labels and readers' grades. Only their number matters."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 6, TABLE_ROW_COUNT)
    scores = (labels + rng.normal(0, 0.7, (READER_COUNT + 1, TABLE_ROW_COUNT))).clip(0, 5)
    ids = range(TABLE_ROW_COUNT)
    write_table(
        directory / "scores.csv", ["image_id", "score"], list(zip(ids, scores[0], strict=True))
    )
    readers = [f"reader {number}" for number in range(READER_COUNT)]
    rows = zip(ids, labels, *scores[1:].round().astype(int), strict=True)
    write_table(directory / "labels.csv", ["image_id", "isup_grade", *readers], rows)


def time_commands(directory: Path) -> None:
    write_tables(directory)
    (directory / "b0.pth").symlink_to(CHECKPOINT_PATH)
    (directory / "slide.tiff").symlink_to(min(DATA_DIRECTORY.glob("panda/train_images/*")))
    commands = [
        "weights import checkpoint b0.pth --backbone efficientnet_b0 --normalise none --output b0",
        "grade --input slide.tiff --weights b0",
        "weights list",
        "weights show b0",
        "weights blend b0 starter --ratios 0.7 0.3 --output blend",
        "weights calibrate b0 --predictions scores.csv --truth labels.csv --output calibrated",
        "evaluate scores.csv --truth labels.csv --panel labels.csv --cancer-threshold best-f1",
    ]
    print(f"| command; tables have {TABLE_ROW_COUNT:,} slides | time |\n| --- | --- |")
    for command in commands:
        start = time.monotonic()
        arguments = [sys.executable, "-m", "panda_kit", *command.split()]
        subprocess.run(arguments, cwd=directory, check=True, stdout=subprocess.DEVNULL)
        print(f"| `{command}` | {time.monotonic() - start:.2f} s |", flush=True)


def main() -> None:
    benchmarks = {"parity": measure_parity, "timing": time_commands}
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    with tempfile.TemporaryDirectory() as directory:
        benchmarks[parser.parse_args().benchmark](Path(directory))


if __name__ == "__main__":
    main()
