"""Processes, threads, signals and time budgets. Nothing in this package imports torch."""
