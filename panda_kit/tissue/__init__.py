"""Tissue detection: where a slide has H&E tissue, and which cores that tissue forms."""
