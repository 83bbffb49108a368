"""One inference worker process for each GPU, or one for the CPU.

The process that owns the pool never imports torch: only the functions at the end of this module
do, and they run in the workers.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from panda_kit.bundle import Bundle
from panda_kit.execution.worker import Worker, WorkerError
from panda_kit.execution.worker_pool import DEFAULT_TIMEOUT_SECONDS, call_with_retry
from panda_kit.execution.worker_server import send_heartbeat
from panda_kit.inference.options import GradingOptions

if TYPE_CHECKING:
    from panda_kit.inference.predictor import Predictor

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

WORKER_NAME = "inference worker"
# While one slide's passes run on a GPU, the next slide is received, arranged and uploaded.
SLIDES_PER_GPU = 2


@dataclass
class _DeviceWorker:
    worker: Worker
    options: GradingOptions  # with this worker's one device


class InferencePool:
    """Worker processes that each hold a `Predictor` on one device.

    The first process starts at once. Call `load` before `call`.

    Args:
        bundle: The networks to load.
        options: `options.device` selects the devices.

    Attributes:
        capacity: The number of calls that run at once.
        notes: The `Runtime.notes` of every worker.
    """

    def __init__(self, bundle: Bundle, options: GradingOptions) -> None:
        self.bundle = bundle
        self.options = options
        self.capacity = 1
        self.notes: list[str] = []
        self._is_closed = False
        self._workers_lock = threading.Lock()
        self._workers: list[Worker] = []
        self._idle_slots: SimpleQueue[_DeviceWorker] = SimpleQueue()
        self._slides_per_worker = 1
        self._start_worker()

    def load(self) -> str:
        """Start a worker for each further GPU, load the networks, and describe the runtime."""
        device_names = call_with_retry(self._workers[0], _list_device_names, self.options)
        for _ in range(len(device_names) - 1):
            self._start_worker()
        slides_per_device = math.ceil(self.options.expected_slide_count / len(device_names))
        options = replace(self.options, expected_slide_count=slides_per_device)
        device_workers = [
            _DeviceWorker(worker, replace(options, device=device))
            for worker, device in zip(self._workers, device_names, strict=True)
        ]
        with ThreadPoolExecutor(len(device_workers)) as executor:
            descriptions = list(executor.map(self._load_worker, device_workers))
        self._slides_per_worker = 1 if "cpu" in device_names else SLIDES_PER_GPU
        self.capacity = self._slides_per_worker * len(device_workers)
        for device_worker in device_workers * self._slides_per_worker:
            self._idle_slots.put(device_worker)
        further_device_names = list(device_names.values())[1:]
        return " + ".join([descriptions[0], *further_device_names])

    def call(self, function: Callable[..., Result], *arguments: Any) -> tuple[Result, float]:
        """Run `function(predictor, *arguments)` in an idle worker. This is thread-safe.

        Returns:
            The result, and the call's duration in seconds.
        """
        device_worker = self._idle_slots.get()
        start_time = time.monotonic()
        try:
            result = self._call_worker(device_worker, function, *arguments)
        finally:
            self._idle_slots.put(device_worker)
        return result, time.monotonic() - start_time

    def get_peak_gpu_memory(self) -> int:
        """Return the most bytes that torch has reserved on any one GPU."""
        return max(call_with_retry(worker, _get_peak_gpu_memory) for worker in self._workers)

    def close(self) -> None:
        """Kill the workers. Calls in other threads then fail at once."""
        with self._workers_lock:
            self._is_closed = True
            for worker in self._workers:
                worker.close()

    def _start_worker(self) -> None:
        with self._workers_lock:
            if self._is_closed:
                raise WorkerError(f"the {WORKER_NAME} was stopped")
            worker = Worker(WORKER_NAME, DEFAULT_TIMEOUT_SECONDS, thread_count=SLIDES_PER_GPU)
            self._workers.append(worker)

    def _load_worker(self, device_worker: _DeviceWorker) -> str:
        try:
            description, notes = self._call_worker(device_worker, _describe_runtime)
        except WorkerError as error:
            options = device_worker.options
            if self._is_closed or options.device == "cpu" or options.expected_slide_count == 1:
                raise
            # On an untried card, compiling the fused path could kill the process or its context.
            self.notes.append(f"Using the eager path on {options.device}, since {error}.")
            logger.warning("%s", self.notes[-1])
            device_worker.options = replace(options, expected_slide_count=1)
            return self._load_worker(device_worker)
        self.notes += notes
        return description

    def _call_worker(
        self, device_worker: _DeviceWorker, function: Callable[..., Result], *arguments: Any
    ) -> Result:
        return call_with_retry(
            device_worker.worker,
            _call_with_predictor,
            self.bundle,
            device_worker.options,
            function,
            arguments,
            is_shared=self._slides_per_worker > 1,
        )


# The functions below run in the workers.

_predictor_lock = threading.Lock()


def _list_device_names(options: GradingOptions) -> dict[str, str]:
    """Map each device to use, such as "cuda:0", to its model name."""
    from panda_kit.inference.devices import get_device_name
    from panda_kit.inference.runtimes import resolve_devices

    return {str(device): get_device_name(device) for device in resolve_devices(options)}


def _call_with_predictor(
    bundle: Bundle, options: GradingOptions, function: Callable[..., Result], arguments: tuple
) -> Result:
    with _predictor_lock:  # after a restart, two calls may arrive before the networks are loaded
        predictor = _load_predictor(bundle, options)
    return function(predictor, *arguments)


@cache
def _load_predictor(bundle: Bundle, options: GradingOptions) -> "Predictor":
    from panda_kit.inference.predictor import Predictor

    return Predictor(bundle, options, on_progress=send_heartbeat)


def _describe_runtime(predictor: "Predictor") -> tuple[str, list[str]]:
    return predictor.runtime.description, predictor.runtime.notes


def _get_peak_gpu_memory() -> int:
    import torch

    gpu_count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return max(map(torch.cuda.max_memory_reserved, range(gpu_count)), default=0)
