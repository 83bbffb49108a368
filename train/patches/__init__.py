"""Trains tile classifiers on labelled patches, and fits the rule that grades slides with them."""
