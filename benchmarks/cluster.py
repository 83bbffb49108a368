"""The memory of a coordinator that sends 100,000 slides to a Dask cluster. Up to 25 minutes.

The slides are empty files. Each goes to a worker and is rejected, which leaves the coordinator with
about as much to keep as a grade does.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from distributed import LocalCluster

from benchmarks.runs import print_table

POLL_INTERVAL_SECONDS = 0.2


def measure_coordinator(directory: Path, address: str, slide_count: int) -> dict[str, str]:
    slide_directory = directory / "slides"
    slide_directory.mkdir()
    for index in range(slide_count):
        (slide_directory / f"{index:032}.tiff").touch()
    journal_path = directory / "s.journal.jsonl"
    journal_path.touch()
    options = f"--input={slide_directory}", f"--output={directory}/s.csv", f"--scheduler={address}"
    command = [sys.executable, "-m", "panda_kit", "grade", *options]
    quarter_peaks = [0] * 4
    done_count = 0
    start_time = time.monotonic()
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL) as process,
        journal_path.open("rb") as journal,
    ):
        while process.poll() is None:
            done_count += journal.read().count(b"\n")
            quarter = min(3, 4 * done_count // slide_count)
            resident_bytes = psutil.Process(process.pid).memory_info().rss
            quarter_peaks[quarter] = max(quarter_peaks[quarter], resident_bytes)
            time.sleep(POLL_INTERVAL_SECONDS)
        done_count += journal.read().count(b"\n")
    slides_per_second = done_count / (time.monotonic() - start_time)
    return {
        "slides in the journal": f"{done_count:,}, {slides_per_second:.0f} a second",
        "peak memory in each quarter of the run": ", ".join(
            f"{peak_bytes / 1e6:.0f} MB" for peak_bytes in quarter_peaks
        ),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=100_000, help="how many files to send")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as work_directory,
        LocalCluster(n_workers=1, threads_per_worker=4, dashboard_address=None) as cluster,
    ):
        address = cluster.scheduler_address
        print_table(measure_coordinator(Path(work_directory), address, arguments.slides))
