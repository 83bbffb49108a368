"""Run functions in a subprocess with a timeout and a memory limit.

The subprocess is a fresh interpreter, so it needs neither fork nor a main guard in the user's
script. `worker_server` has its side of the protocol.
"""

import logging
import math
import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

import psutil

from panda_kit.errors import KitError
from panda_kit.execution import worker_server
from panda_kit.execution.subprocesses import wait_for_exit
from panda_kit.execution.worker_server import Reply, Request

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

POLL_INTERVAL_SECONDS = 0.1
KILL_TIMEOUT_SECONDS = 2.0  # a process that is blocked on a dead disk survives even SIGKILL
_START_CODE = f"from {worker_server.__name__} import serve_requests; serve_requests()"
_DEFAULT_ENVIRONMENT = {
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages save torch most of its page faults on a mosaic
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # else `torch.compile` keeps a process for each core
}


class WorkerError(KitError):
    """A call timed out, exceeded the memory limit or raised an unexpected exception."""


class WorkerCrashError(WorkerError):
    """The worker process died during a call, which need not have been the cause."""


class Worker:
    """A subprocess that runs importable functions.

    A crash, timeout or exceeded limit raises `WorkerError` for that call, and the next call
    restarts the subprocess. The subprocess's log records are emitted in this process.

    Args:
        name: What error messages call the worker, for example "reader".
        timeout_seconds: The longest time that a call may take without sending a heartbeat.
        max_memory_bytes: The limit on the subprocess's resident memory.
        thread_count: The number of calls that can run at once. Further callers wait.
    """

    def __init__(
        self,
        name: str,
        timeout_seconds: float,
        max_memory_bytes: float = math.inf,
        thread_count: int = 1,
    ) -> None:
        self.name = name
        self.timeout_seconds = timeout_seconds
        self.max_memory_bytes = max_memory_bytes
        self.thread_count = thread_count
        self._is_closed = False
        self._process_lock = threading.Lock()
        self._process = _WorkerProcess(thread_count, timeout_seconds)
        self._reservation_lock = threading.Lock()
        self._idle_threads: SimpleQueue[int] = SimpleQueue()
        for thread_index in range(thread_count):
            self._idle_threads.put(thread_index)

    def call(self, function: Callable[..., Result], *arguments: Any, alone: bool = False) -> Result:
        """Return `function(*arguments)`, computed in the subprocess.

        Args:
            function: A function that pickle can import.
            *arguments: Its picklable arguments.
            alone: Let no other call run meanwhile, so that a failure is this call's own.

        Raises:
            KitError: The function raised it.
            WorkerError: The call failed in any other way.
        """
        request = Request(function, arguments, worker_server.PACKAGE_LOGGER.getEffectiveLevel())
        with self._reserve_threads(self.thread_count if alone else 1) as thread_index:
            reply = self._send_request(request, thread_index)
        for record in reply.log_records:
            logging.getLogger(record.name).handle(record)
        if reply.kit_error:
            raise reply.kit_error
        if reply.failure:
            error = WorkerError(f"the {self.name} {reply.failure}")
            if reply.traceback:
                logger.debug("%s\n%s", error, reply.traceback)
                error.add_note(reply.traceback)
            raise error
        return reply.result

    def close(self) -> None:
        """Kill the subprocess. Calls in other threads then fail at once."""
        with self._process_lock:
            self._is_closed = True
            self._process.kill()

    @contextmanager
    def _reserve_threads(self, count: int) -> Iterator[int]:
        with self._reservation_lock:
            thread_indices = [self._idle_threads.get() for _ in range(count)]
        try:
            yield thread_indices[0]
        finally:
            for thread_index in thread_indices:
                self._idle_threads.put(thread_index)

    def _ensure_process(self) -> "_WorkerProcess":
        with self._process_lock:
            if self._is_closed:
                raise WorkerError(f"the {self.name} was stopped")
            if not self._process.is_running:
                self._process.kill()  # closes its descriptors
                self._process = _WorkerProcess(self.thread_count, self.timeout_seconds)
            return self._process

    def _send_request(self, request: Request, thread_index: int) -> Reply:
        process = self._ensure_process()
        connection = process.connections[thread_index]
        try:
            with connection.makefile("wb") as stream:
                pickle.dump(request, stream, protocol=worker_server.PICKLE_PROTOCOL)
            reply = self._wait_for_reply(process, connection)
        except TimeoutError:
            reply = Reply(failure=f"hung for {self.timeout_seconds:.0f} s")
        except (OSError, ValueError, EOFError, pickle.UnpicklingError, psutil.Error):
            exit_reason = _describe_exit_status(process.kill())
            raise WorkerCrashError(f"the {self.name} crashed ({exit_reason})") from None
        except BaseException:  # after a KeyboardInterrupt, the next call would get this reply
            process.kill()
            raise
        if reply.failure:
            process.kill()
        return reply

    def _wait_for_reply(self, process: "_WorkerProcess", connection: socket.socket) -> Reply:
        # Polls are counted instead of reading a clock, so a suspended parent does not time out.
        silent_seconds = 0.0
        with selectors.DefaultSelector() as selector:
            selector.register(connection, selectors.EVENT_READ)
            while silent_seconds < self.timeout_seconds:
                if not selector.select(POLL_INTERVAL_SECONDS):
                    silent_seconds += POLL_INTERVAL_SECONDS
                elif connection.recv(1) == worker_server.HEARTBEAT_MARKER:
                    silent_seconds = 0.0
                else:
                    with connection.makefile("rb") as stream:
                        return pickle.load(stream)
                if process.is_killed:
                    raise EOFError
                if process.get_memory_bytes() > self.max_memory_bytes:
                    limit_gb = self.max_memory_bytes / 1e9
                    return Reply(failure=f"needed more than {limit_gb:.1f} GB of memory")
        raise TimeoutError


class _WorkerProcess:
    """One run of the subprocess, with a socket for each of its threads."""

    def __init__(self, thread_count: int, timeout_seconds: float) -> None:
        self.is_killed = False
        self.connections: list[socket.socket] = []
        python_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with ExitStack() as child_ends:
            descriptors = []
            for _ in range(thread_count):
                parent_end, child_end = socket.socketpair()
                parent_end.settimeout(timeout_seconds)
                self.connections.append(parent_end)
                descriptors.append(child_ends.enter_context(child_end).fileno())
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-c", _START_CODE, *map(str, descriptors)],
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                env={**_DEFAULT_ENVIRONMENT, **os.environ, "PYTHONPATH": python_path},
                start_new_session=True,  # only the parent receives Ctrl-C
            )

    @property
    def is_running(self) -> bool:
        return not self.is_killed and self._popen.poll() is None

    def get_memory_bytes(self) -> int:
        return psutil.Process(self._popen.pid).memory_info().rss

    def kill(self) -> int:
        """Kill the process, close its descriptors, and return its exit status."""
        self.is_killed = True
        self._popen.kill()
        wait_for_exit(self._popen, KILL_TIMEOUT_SECONDS)
        for connection in self.connections:
            connection.close()
        if self._popen.stdin:
            self._popen.stdin.close()
        return self._popen.returncode or 0


def _describe_exit_status(status: int) -> str:
    return signal.Signals(-status).name if status < 0 else f"exit status {status}"
