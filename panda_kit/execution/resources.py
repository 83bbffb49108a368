"""The CPU cores that this process may use, and the memory that it does use."""

import os
import threading
from contextlib import suppress
from typing import Self

import psutil

CPU_COUNT_VARIABLE = "PANDA_KIT_CORES"
MEMORY_POLL_INTERVAL_SECONDS = 0.1


def get_cpu_count() -> int:
    """Return `PANDA_KIT_CORES` if it is set, and otherwise the number of cores available."""
    limit = os.environ.get(CPU_COUNT_VARIABLE, "")
    if limit.isdecimal():
        return max(1, int(limit))
    if hasattr(os, "sched_getaffinity"):  # absent on macOS
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class MemoryMonitor:
    """A context manager that samples the resident memory of a process and its descendants.

    Args:
        pid: The root process; by default, this one.

    Attributes:
        peak_bytes: The largest total so far.
    """

    def __init__(self, pid: int | None = None) -> None:
        self.peak_bytes = 0
        self._root_process = psutil.Process(pid)
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._poll_memory, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()

    def _poll_memory(self) -> None:
        while not self._stop_event.wait(MEMORY_POLL_INTERVAL_SECONDS):
            with suppress(psutil.Error):  # a process exited after it was listed
                processes = [self._root_process, *self._root_process.children(recursive=True)]
                total_bytes = sum(process.memory_info().rss for process in processes)
                self.peak_bytes = max(self.peak_bytes, total_bytes)
