"""Run calls on a Dask cluster, against a state object that each Dask worker creates once."""

import logging
import math
import os
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from panda_kit.errors import KitError
from panda_kit.execution.resources import CPU_COUNT_VARIABLE
from panda_kit.execution.worker import WorkerError

try:
    import distributed
except ImportError:
    raise KitError("--scheduler needs: pip install distributed") from None

logger = logging.getLogger(__name__)

PLUGIN_NAME_PREFIX = "panda-kit:"  # followed by the id of the client that registered the plugin
CONNECT_TIMEOUT_SECONDS = 10.0
CAPACITY_REFRESH_SECONDS = 2.0
CALLS_PER_THREAD = 2  # one running and one queued


class DaskCluster:
    """A connection to a running Dask scheduler.

    Args:
        address: The scheduler's address, such as "tcp://host:8786".
        create_state: A picklable factory that each Dask worker calls before its first task. The
            object that it returns must have a `close` method.

    Raises:
        KitError: The scheduler does not answer, or cannot import the kit.
    """

    def __init__(self, address: str, create_state: Callable[[], Any]) -> None:
        self.address = address
        try:
            self._client = distributed.Client(
                address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise KitError(f"{address}: no Dask scheduler answers ({error})") from None
        self._plugin_name = PLUGIN_NAME_PREFIX + self._client.id
        self._submit_lock = threading.Lock()
        self._running_futures: set[Any] = set()
        self._thread_count = 0
        self._last_refresh_time = -math.inf
        self._register_plugin(create_state)
        if not self._client.nthreads():
            logger.warning("Waiting for a worker to join %s.", address)

    def get_capacity(self) -> int:
        """Return the number of concurrent calls that keeps the current workers busy."""
        if time.monotonic() > self._last_refresh_time + CAPACITY_REFRESH_SECONDS:
            self._check_connection()
            self._thread_count = sum(self._client.nthreads().values())
            self._last_refresh_time = time.monotonic()
        return CALLS_PER_THREAD * max(1, self._thread_count)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Return `method(state, *arguments)`, computed on any Dask worker. This is thread-safe.

        Raises:
            WorkerError: The call kills Dask workers even when it runs alone.
            ConnectionError: The connection to the scheduler was lost.
        """
        task = pickle.dumps((method, arguments))
        with self._submit_lock:
            future = self._submit_task(task)
            self._running_futures.add(future)
        try:
            with suppress(distributed.KilledWorker):
                return self._wait_for_result(future)
        finally:
            self._running_futures.discard(future)
        return self._retry_alone(task)

    def close(self) -> None:
        """Cancel the running calls, close the workers' state objects, and disconnect."""
        if self._client.status == "running":
            with suppress(OSError):
                self._client.cancel(list(self._running_futures))
                self._client.unregister_worker_plugin(self._plugin_name)
        self._client.close()

    def _register_plugin(self, create_state: Callable[[], Any]) -> None:
        try:
            for plugin_name in self._client.run_on_scheduler(_find_orphaned_plugins):
                self._client.unregister_worker_plugin(plugin_name)
            plugin = WorkerStatePlugin(pickle.dumps(create_state))
            self._client.register_plugin(plugin, name=self._plugin_name)
        except Exception as error:  # Dask raises whatever the remote import raised
            self._client.close()
            reason = f"the scheduler and its workers need this panda-kit installed ({error})"
            raise KitError(f"{self.address}: {reason}") from error

    def _retry_alone(self, task: bytes) -> Any:
        """Dask fails every task that a dead worker held, so only a solo run shows the cause."""
        with self._submit_lock:
            for future in list(self._running_futures):
                future.exception()  # blocks until it is done
            try:
                return self._wait_for_result(self._submit_task(task))
            except distributed.KilledWorker:
                raise WorkerError("it killed every worker that tried it") from None

    def _submit_task(self, task: bytes) -> Any:
        self._check_connection()
        return self._client.submit(_run_task, self._plugin_name, task, pure=False)

    def _wait_for_result(self, future: Any) -> Any:
        try:
            return future.result()
        except CancelledError:
            raise self._make_connection_error() from None

    def _check_connection(self) -> None:
        if self._client.status != "running":
            raise self._make_connection_error()

    def _make_connection_error(self) -> ConnectionError:
        return ConnectionError(f"the scheduler at {self.address} was lost")


class WorkerStatePlugin(distributed.WorkerPlugin):
    """Hold one run's state object on a Dask worker.

    Args:
        pickled_factory: The pickled `create_state`. It is unpickled on first use, so that the
            scheduler never imports what it refers to.
    """

    def __init__(self, pickled_factory: bytes) -> None:
        self.pickled_factory = pickled_factory
        self.state: Any = None

    def setup(self, worker: Any) -> None:
        """Initialise what cannot be pickled. Dask calls this on each worker."""
        self.lock = threading.Lock()
        self.thread_count = worker.state.nthreads
        self.is_closed = False

    def get_state(self) -> Any:
        """Return the state object, and create it on the first call."""
        with self.lock:
            if self.state is None:
                # Subprocesses of the state object may use as many cores as this worker has threads.
                for variable in CPU_COUNT_VARIABLE, "OMP_NUM_THREADS":
                    os.environ[variable] = str(self.thread_count)
                self.state = pickle.loads(self.pickled_factory)()
            if self.is_closed:  # `teardown` ran while the state was being created
                self.state.close()
            return self.state

    def teardown(self, worker: Any) -> None:
        """Close the state object. Dask calls this when the plugin is unregistered."""
        self.is_closed = True
        if self.state:
            self.state.close()


def _run_task(plugin_name: str, task: bytes) -> Any:
    method, arguments = pickle.loads(task)
    plugin: Any = distributed.get_worker().plugins[plugin_name]
    return method(plugin.get_state(), *arguments)


def _find_orphaned_plugins(dask_scheduler: Any) -> list[str]:
    """List the plugins of killed runs, which still hold their networks in memory."""
    return [
        name
        for name in dask_scheduler.worker_plugins
        if name.startswith(PLUGIN_NAME_PREFIX)
        and name.removeprefix(PLUGIN_NAME_PREFIX) not in dask_scheduler.clients
    ]
