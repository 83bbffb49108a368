"""Describing a slide without running a model."""
