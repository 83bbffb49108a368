"""How many passes --fast runs and how many grades it changes, on real logits. About a minute.

The ten biopsies are too few to show how near scores lie to a threshold, so two of the rows move
the thresholds. Each slide's disagreement between members, grids and views stays as recorded.
"""

import argparse
from collections.abc import Iterator

import numpy as np

from benchmarks.runs import DATA, print_table
from testing.real_logits import read_real_logits, read_real_offsets, simulate_early_exit


def measure_early_exit(trial_count: int) -> Iterator[tuple[str, str]]:
    logits = read_real_logits(DATA)
    offsets_by_name = {
        "scores placed like the winner's out-of-fold scores": read_real_offsets(DATA),
        "scores placed uniformly between the thresholds": np.linspace(-0.499, 0.499, 1000),
        "the ten biopsies' own scores": None,
    }
    for name, offsets in offsets_by_name.items():
        pass_count, unchanged_fraction = simulate_early_exit(logits, trial_count, offsets)
        yield name, f"{pass_count:.1f} of 80 passes; {unchanged_fraction:.1%} of grades unchanged"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5000, help="resampled slides for each row")
    print_table(measure_early_exit(parser.parse_args().trials))
