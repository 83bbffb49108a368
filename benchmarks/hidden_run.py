"""Kaggle's hidden run on 1,000 slides, with corrupt ones and a budget that is far too short.

It uses the winner's ensemble at full size, with synthetic weights, and takes about 6 minutes.
"""

import argparse
import os
import random
import shutil
from pathlib import Path

import pandas as pd

from benchmarks.runs import print_table, run_kernel, write_mixed_cohort
from benchmarks.winner import build_fake_bundle
from panda_kit.isup import GRADES
from panda_kit.kaggle.kernel.competition import COMPETITION, TEST_SLIDE_COUNT
from panda_kit.tables import write_table

DISTINCT_SLIDE_COUNT = 60
FAULTY_SLIDE_COUNT = 30
FAULTS = ("missing", "empty", "truncated", "random", "scrambled")


def write_faulty_slide(path: Path, source: Path, fault: str, rng: random.Random) -> None:
    """Write a copy of `source` with one of `FAULTS`."""
    contents = source.read_bytes()
    third = len(contents) // 3
    match fault:
        case "empty":
            path.touch()
        case "truncated":
            path.write_bytes(contents[:third])
        case "random":
            path.write_bytes(rng.randbytes(9999))
        case "scrambled":
            path.write_bytes(contents[:third] + rng.randbytes(third) + contents[2 * third :])


def write_competition(directory: Path, sources: list[Path]) -> list[str]:
    """Write a test set of links to `sources` and of faulty slides, and return its ids."""
    shutil.rmtree(directory, ignore_errors=True)
    (directory / "test_images").mkdir(parents=True)
    rng = random.Random(0)
    image_ids = [f"t{index:04}" for index in range(TEST_SLIDE_COUNT)]
    faulty_ids = rng.sample(image_ids, FAULTY_SLIDE_COUNT)
    for index, image_id in enumerate(image_ids):
        path = directory / f"test_images/{image_id}.tiff"
        source = sources[index % len(sources)]
        if image_id in faulty_ids:
            write_faulty_slide(path, source, FAULTS[faulty_ids.index(image_id) % len(FAULTS)], rng)
        else:
            os.link(source, path)
    rows = [(image_id, "radboud") for image_id in image_ids]
    write_table(directory / "test.csv", ["image_id", "data_provider"], rows)
    return image_ids


def measure_hidden_run(work_directory: Path, budget: str) -> None:
    """Run kernel.py on that test set, and print its time, its grades and its memory."""
    bundle = build_fake_bundle(work_directory)
    cohort = write_mixed_cohort(work_directory / "mixed", DISTINCT_SLIDE_COUNT, seed=2)
    image_ids = write_competition(work_directory / "input" / COMPETITION, sorted(cohort.iterdir()))
    os.environ["PANDA_KIT_KAGGLE_INPUT"] = str(work_directory / "input")
    run = run_kernel(work_directory / "submission.csv", "--weights", bundle, "--budget", budget)
    submission = pd.read_csv(work_directory / "submission.csv")
    is_valid = submission.isup_grade.isin(GRADES) & (submission.image_id == image_ids)
    graded = run.details[run.details.status == "ok"]
    placeholder_count = TEST_SLIDE_COUNT - len(graded)
    refined_count = (graded.passes > 1).sum()
    print_table(
        {
            f"time, with a budget of {budget}": f"{run.seconds:.0f} s; exit status {run.status}",
            "valid rows, in order": is_valid.sum(),
            f"graded / placeholder ({FAULTY_SLIDE_COUNT} faulty)": (
                f"{len(graded)} / {placeholder_count}"
            ),
            "slides with more than one pass": f"{refined_count}, up to {graded.passes.max()}",
            "peak memory": f"{run.peak_gb:.2f} GB",
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work", type=Path, default=Path("runs/winner"), help="the directory that keeps the inputs"
    )
    parser.add_argument("--budget", default="5m", help="the run's time limit")
    arguments = parser.parse_args()
    measure_hidden_run(arguments.work.resolve(), arguments.budget)
