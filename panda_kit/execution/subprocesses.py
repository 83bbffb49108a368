"""Run a module of this copy of the kit in a subprocess that never outlives its context."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

PACKAGE_ROOT = Path(__file__).parents[2]  # contains `panda_kit`, and `train` if it is installed
KILL_TIMEOUT_SECONDS = 1.0


@contextmanager
def run_module(
    module: str, arguments: Sequence[object], grace_seconds: float
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `python -m MODULE ARGUMENTS`, and stop it when the context exits.

    Args:
        module: The dotted name of the module.
        arguments: Command-line arguments, each converted with `str`.
        grace_seconds: The time between SIGTERM and SIGKILL. Descendants are killed too.
    """
    command = [sys.executable, "-u", "-P", "-m", module, *map(str, arguments)]
    sys.stdout.flush()
    process = subprocess.Popen(command, env=build_environment(PACKAGE_ROOT))
    try:
        yield process
    finally:
        if process.poll() is None:
            _stop_process_tree(process, grace_seconds)


def build_environment(import_directory: Path) -> dict[str, str]:
    """Return this process's environment with `import_directory` first in `PYTHONPATH`."""
    entries = filter(None, [str(import_directory), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(entries)}


def wait_for_exit(process: subprocess.Popen[bytes], timeout_seconds: float) -> bool:
    """Wait at most `timeout_seconds`, and return whether the process has exited."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(max(0, timeout_seconds))
    return process.returncode is not None


def _stop_process_tree(process: subprocess.Popen[bytes], grace_seconds: float) -> None:
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    if not wait_for_exit(process, grace_seconds):
        process.kill()
        wait_for_exit(process, KILL_TIMEOUT_SECONDS)
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
