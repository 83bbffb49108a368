import shutil

import pytest
import torch

from testing.synthetic_cohort import write_panda_directory
from train.engine.distributed import ProcessGroup
from train.engine.interruptible_budget import InterruptibleBudget
from train.engine.run_directory import Run
from train.slides.reader_pool import ReaderPool


@pytest.fixture(scope="session")
def panda_directory(tmp_path_factory):
    """24 synthetic slides with their label table. Tests must not modify it."""
    return write_panda_directory(tmp_path_factory.mktemp("panda"))


@pytest.fixture
def data_directory(panda_directory, tmp_path):
    """A copy of `panda_directory` that a test may modify."""
    return shutil.copytree(panda_directory, tmp_path / "data")


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run/stages").mkdir(parents=True)
    process_group = ProcessGroup(torch.device("cpu"))
    return Run(tmp_path / "run", tmp_path / "cache", process_group, InterruptibleBudget())


@pytest.fixture(scope="package")
def reader_pool():
    with ReaderPool(2) as pool:
        yield pool
