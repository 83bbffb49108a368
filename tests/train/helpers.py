"""Helpers that start and pause training runs."""

import subprocess
import sys
from pathlib import Path

from train.engine.interruptible_budget import InterruptibleBudget

REPOSITORY_ROOT = Path(__file__).parents[2]
TORCHRUN_ARGUMENTS = (
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
)


class CountdownBudget(InterruptibleBudget):
    """A budget that expires at the `check_count`-th call of `is_expired`."""

    def __init__(self, check_count):
        super().__init__()
        self.remaining_check_count = check_count

    def is_expired(self):
        self.remaining_check_count -= 1
        return self.remaining_check_count <= 0


def run_python(*arguments):
    """Run Python in the repository's root, assert success and return the completed process."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process
