"""A run's results as offline pages, and as GeoJSON for QuPath. Nothing here imports torch."""

from panda_kit.report.figure import render_heatmap_png
from panda_kit.report.tissue_images import ReportDetail
from panda_kit.report.writer import Report

__all__ = ["Report", "ReportDetail", "render_heatmap_png"]
