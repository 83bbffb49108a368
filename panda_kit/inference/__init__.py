"""Evaluating a bundle's networks on one slide."""
