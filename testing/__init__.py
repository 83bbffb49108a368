"""Data generators and reference implementations for tests and benchmarks."""
