"""Grading a cohort. Only the inference worker imports torch."""
