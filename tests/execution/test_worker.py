import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from panda_kit.errors import KitError
from panda_kit.execution.prefetch import map_in_threads
from panda_kit.execution.worker import Worker, WorkerCrashError, WorkerError
from panda_kit.execution.worker_pool import call_with_retry
from tests.execution import worker_functions


@pytest.fixture
def worker():
    with closing(Worker("helper", timeout_seconds=60, thread_count=2)) as worker:
        yield worker


def test_worker_keeps_traceback_and_restarts(worker, caplog):
    caplog.set_level(logging.DEBUG, "panda_kit")
    first_pid = worker.call(os.getpid)
    with pytest.raises(WorkerError, match=r"the helper failed \(ZeroDivisionError") as raised:
        worker.call(worker_functions.divide, 1, 0)
    assert "return numerator / denominator" in raised.value.__notes__[0]
    assert "return numerator / denominator" in caplog.text
    assert worker.call(os.getpid) != first_pid


def test_worker_forwards_log_records_and_kit_errors(worker, caplog):
    caplog.set_level(logging.INFO, "panda_kit")
    first_pid = worker.call(os.getpid)
    with pytest.raises(KitError, match="rejected"):
        worker.call(worker_functions.log_and_reject)
    assert caplog.messages == ["about to reject this"]
    assert worker.call(os.getpid) == first_pid


def test_worker_times_out_only_without_heartbeats(worker):
    worker.call(worker_functions.divide, 1, 1)  # waits for the process to start
    worker.timeout_seconds = 1
    assert worker.call(worker_functions.sleep_with_heartbeats, 1.5) == "finished"
    with pytest.raises(WorkerError, match="hung for 1 s"):
        worker.call(time.sleep, 60)


def test_worker_runs_calls_concurrently(worker):
    with ThreadPoolExecutor(2) as executor:
        futures = [
            executor.submit(worker.call, worker_functions.wait_for_other_call, value)
            for value in "ab"
        ]
    assert [future.result() for future in futures] == ["a", "b"]


def test_call_with_retry_isolates_crash_in_shared_worker(worker):
    def call_shared(function, seconds):
        return call_with_retry(worker, function, seconds, is_shared=True)

    with ThreadPoolExecutor(2) as executor:
        crashing = executor.submit(call_shared, worker_functions.crash_after, 0.2)
        healthy = executor.submit(call_shared, worker_functions.sleep_with_heartbeats, 1)
    assert healthy.result() == "finished"
    assert isinstance(crashing.exception(), WorkerCrashError)


def test_map_in_threads_keeps_order_and_bounds_prefetch():
    items = iter(range(100))
    with closing(map_in_threads(lambda item: -item, items, 2, prefetch_count=3)) as results:
        assert [next(results), next(results)] == [0, -1]
    assert next(items) == 7
