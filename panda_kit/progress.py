"""The progress bar that every command uses."""

import sys
from typing import Any

from tqdm import tqdm

TERMINAL_INTERVAL_SECONDS = 0.2
LOG_INTERVAL_SECONDS = 60.0
LOG_FORMAT = "{desc}: {n_fmt} of {total_fmt} {unit}s, {remaining} left{postfix}\n"


def create_progress_bar(
    description: str, total: int | None, is_visible: bool = True, **options: Any
) -> tqdm:
    """Create a progress bar on stderr. If stderr is not a terminal, it writes one line a minute.

    Args:
        description: The label in front of the bar.
        total: The number of units of work, or None if it is unknown.
        is_visible: False disables the bar, as in a secondary training process.
        **options: Passed to `tqdm`, for example `unit` and `initial`.
    """
    is_terminal = sys.stderr.isatty()
    interval_seconds = TERMINAL_INTERVAL_SECONDS if is_terminal else LOG_INTERVAL_SECONDS
    defaults: dict[str, Any] = {
        "delay": interval_seconds,
        "mininterval": interval_seconds,
        "miniters": 1,
        "smoothing": 0.05,
        "leave": not is_terminal,
        "bar_format": None if is_terminal else LOG_FORMAT,
    }
    return tqdm(desc=description, total=total, disable=not is_visible, **(defaults | options))
