"""A time budget that a signal can end early, so that the run pauses at a checkpoint."""

from panda_kit.execution.time_budget import TimeBudget


class InterruptibleBudget(TimeBudget):
    """A `TimeBudget` that also expires when `interrupt` is called."""

    is_interrupted = False

    def interrupt(self) -> None:
        """Handle SIGINT or SIGTERM. A second signal raises `KeyboardInterrupt` at once."""
        if self.is_interrupted:
            raise KeyboardInterrupt
        self.is_interrupted = True

    def is_expired(self) -> bool:
        """Return whether the run should pause."""
        return self.is_interrupted or super().is_expired()
