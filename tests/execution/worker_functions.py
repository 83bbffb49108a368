"""Functions for worker processes to import."""

import logging
import os
import threading
import time

from panda_kit.errors import KitError
from panda_kit.execution.worker_server import send_heartbeat

_barrier = threading.Barrier(2)


def divide(numerator, denominator):
    return numerator / denominator


def log_and_reject():
    logging.getLogger("panda_kit.example").info("about to reject %s", "this")
    raise KitError("rejected")


def sleep_with_heartbeats(seconds):
    end_time = time.monotonic() + seconds
    while time.monotonic() < end_time:
        time.sleep(0.02)
        send_heartbeat()
    return "finished"


def wait_for_other_call(value):
    _barrier.wait(timeout=30)
    return value


def crash_after(seconds):
    time.sleep(seconds)
    os.abort()
