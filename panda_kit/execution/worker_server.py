"""The child's side of a `Worker`: receive calls, run them and send the replies.

The parent sends a pickled `Request`. The child sends any number of `HEARTBEAT_MARKER` bytes, then
`REPLY_MARKER` and a pickled `Reply`. Each thread of the child has a socket of its own.
"""

import logging
import os
import pickle
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import QueueHandler
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from panda_kit.errors import KitError

HEARTBEAT_MARKER = b"."
REPLY_MARKER = b"R"
HEARTBEAT_INTERVAL_SECONDS = 0.1
PICKLE_PROTOCOL = 5  # streams an array's buffer without copying it
PACKAGE_LOGGER = logging.getLogger("panda_kit")


class Request(NamedTuple):
    """A call to run. `log_level` is the lowest level of the records that the parent wants."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    log_level: int


class Reply(NamedTuple):
    """The outcome of a call.

    Attributes:
        result: The function's return value.
        kit_error: A `KitError` that it raised, which the parent raises again.
        failure: What happened instead, as a predicate such as "ran out of memory".
        traceback: The formatted traceback of `failure`.
        log_records: What the kit's loggers emitted since the last reply.
    """

    result: Any = None
    kit_error: KitError | None = None
    failure: str = ""
    traceback: str = ""
    log_records: tuple[logging.LogRecord, ...] = ()


_is_worker = False
_log_records: SimpleQueue[logging.LogRecord] = SimpleQueue()
_busy_connections: set[socket.socket] = set()
_busy_connections_lock = threading.Lock()
_last_heartbeat_time = 0.0


def is_worker_process() -> bool:
    """Return whether this process was started by a `Worker`."""
    return _is_worker


def send_heartbeat() -> None:
    """Restart the timeout of this worker's running calls. Outside a worker, do nothing."""
    global _last_heartbeat_time
    with _busy_connections_lock:
        now = time.monotonic()
        if now > _last_heartbeat_time + HEARTBEAT_INTERVAL_SECONDS:
            _last_heartbeat_time = now
            for connection in _busy_connections:
                connection.send(HEARTBEAT_MARKER)


def serve_requests() -> None:
    """Serve the sockets whose descriptors are the command-line arguments, until one closes."""
    global _is_worker
    _is_worker = True
    PACKAGE_LOGGER.addHandler(QueueHandler(_log_records))
    PACKAGE_LOGGER.propagate = False
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    first_descriptor, *other_descriptors = map(int, sys.argv[1:])
    for descriptor in other_descriptors:
        threading.Thread(target=_serve_connection, args=[descriptor], daemon=True).start()
    _serve_connection(first_descriptor)


def _serve_connection(descriptor: int) -> None:
    connection = socket.socket(fileno=descriptor)
    connection.setblocking(True)
    try:
        with connection.makefile("rwb") as stream:
            while True:
                # No variable refers to the request or the reply, so an idle worker holds neither.
                _send_reply(stream, _handle_request(connection, pickle.load(stream)))
    except (EOFError, OSError, pickle.UnpicklingError):  # the parent closed the connection
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _handle_request(connection: socket.socket, request: Request) -> Reply:
    PACKAGE_LOGGER.setLevel(request.log_level)
    with _busy_connections_lock:
        _busy_connections.add(connection)
    reply = _run_request(request)
    with _busy_connections_lock:  # a heartbeat must not be written into the reply
        _busy_connections.remove(connection)
    return reply._replace(log_records=_drain_log_records())


def _run_request(request: Request) -> Reply:
    try:
        return Reply(result=request.function(*request.arguments))
    except KitError as error:
        PACKAGE_LOGGER.debug("A call in worker %d was rejected", os.getpid(), exc_info=True)
        return Reply(kit_error=error.with_traceback(None))
    except MemoryError:
        return Reply(failure="ran out of memory", traceback=traceback.format_exc())
    except Exception as error:
        failure = f"failed ({type(error).__name__}: {error})"
        return Reply(failure=failure, traceback=traceback.format_exc())


def _drain_log_records() -> tuple[logging.LogRecord, ...]:
    records = []
    with suppress(Empty):
        while True:
            records.append(_log_records.get_nowait())
    return tuple(records)


def _send_reply(stream: Any, reply: Reply) -> None:
    stream.write(REPLY_MARKER)
    pickle.dump(reply, stream, protocol=PICKLE_PROTOCOL)
    stream.flush()


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes, however the parent ended
    os._exit(1)
