"""Reader functions that fail on slides with certain names. Worker processes import this module."""

import ctypes
import os
import signal
import time

from panda_kit.grading import local_dispatcher
from panda_kit.grading.slide_stages import read_tiles
from panda_kit.inspection.inspector import inspect_slide

HANG_SECONDS = 1000


class AbortOnUnpickle:
    """Aborts the process that unpickles it after `hop_count` others have."""

    def __init__(self, hop_count):
        self.hop_count = hop_count

    def __reduce__(self):
        return (AbortOnUnpickle, (self.hop_count - 1,)) if self.hop_count else (os.abort, ())


def install(set_attribute=setattr):
    """Make this process's dispatchers read with faults. Tests pass `monkeypatch.setattr`."""
    set_attribute(local_dispatcher, "read_tiles", read_with_faults)


def is_first_attempt(path):
    marker_path = path.with_suffix(".seen")
    if marker_path.exists():
        return False
    marker_path.touch()
    return True


def read_with_faults(slide, *arguments):
    match slide.path.stem:
        case "crash":
            ctypes.string_at(0)
        case "hang":
            time.sleep(HANG_SECONDS)
        case "exceeds_memory":
            allocation = b"x" * 600_000_000
            time.sleep(HANG_SECONDS)
            return allocation
        case "bug":
            raise ZeroDivisionError("oops")
        case "poison":  # passes the coordinator, and aborts the inference worker
            return AbortOnUnpickle(hop_count=1)
        case "killer":  # kills the Dask worker that started this reader
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(HANG_SECONDS)
        case "once" if is_first_attempt(slide.path):
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(HANG_SECONDS)
        case "killed_once" if is_first_attempt(slide.path):
            os.kill(os.getpid(), signal.SIGKILL)
    return read_tiles(slide, *arguments)


def inspect_with_faults(slide, *arguments, **options):
    if slide.image_id == "crash":
        ctypes.string_at(0)
    return inspect_slide(slide, *arguments, **options)
