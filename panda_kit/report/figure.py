"""A slide's heatmap as one static image, for display in a notebook."""

import io
from typing import TYPE_CHECKING

import numpy as np

from panda_kit.bundle import Manifest
from panda_kit.files import SOFTWARE_TAG
from panda_kit.inference.attribution import SlideAttribution
from panda_kit.report.images import COLOURMAP, UNUSABLE_COLOUR, Colour, render_unusable_overlay
from panda_kit.report.layers import Layer, build_layers, compute_heatmap_sources

if TYPE_CHECKING:
    from matplotlib.axes import Axes

HEATMAP_OPACITY = 0.6
MAX_PANEL_INCHES = 7.0
LEGEND_MARGIN_INCHES = 1.2
MIN_FIGURE_WIDTH_INCHES = 6.0


def render_heatmap_png(manifest: Manifest, attribution: SlideAttribution) -> bytes:
    """Return a PNG of the tissue beside its first heatmap, with axes in millimetres.

    Args:
        manifest: The bundle that graded the slide.
        attribution: Its slide must have a report thumbnail, and it must have regions.
    """
    from matplotlib.figure import Figure  # slow to import, and pages do not need it
    from matplotlib.patches import Patch

    thumbnail = attribution.tiled_slide.report_thumbnail
    assert thumbnail
    sources = compute_heatmap_sources(manifest, attribution.regions, attribution.tiled_slide)
    layer = build_layers(sources[:1])[0]
    pixel_size_mm = thumbnail.mask_pixel_size * thumbnail.microns_per_pixel / 1000
    height_mm, width_mm = pixel_size_mm * np.array(thumbnail.tissue_mask.shape)
    extent = (0, width_mm, height_mm, 0)

    column_count, row_count = (1, 2) if width_mm > height_mm else (2, 1)
    size_mm = np.array([column_count * width_mm, row_count * height_mm])
    width, height = MAX_PANEL_INCHES * size_mm / size_mm.max() + LEGEND_MARGIN_INCHES
    figure = Figure(figsize=(max(width, MIN_FIGURE_WIDTH_INCHES), height), layout="compressed")
    tissue_axes, heatmap_axes = figure.subplots(row_count, column_count, sharex=True, sharey=True)
    for axes in tissue_axes, heatmap_axes:
        axes.imshow(thumbnail.pixels, extent=extent)
        axes.set(xlabel="mm", ylabel="mm")
        axes.label_outer()
    heatmap_axes.imshow(layer.overlay, extent=extent, alpha=HEATMAP_OPACITY)
    _add_colour_bar(heatmap_axes, layer)

    legend = [
        Patch(label=label, color=_format_colour(colour), alpha=HEATMAP_OPACITY)
        for label, colour in layer.swatches
    ]
    if thumbnail.unusable_mask.any():
        heatmap_axes.imshow(render_unusable_overlay(thumbnail.unusable_mask), extent=extent)
        colour = _format_colour(UNUSABLE_COLOUR)
        legend.append(Patch(label="Unusable", edgecolor=colour, hatch="///", fill=False))
    if legend:
        figure.legend(handles=legend, loc="outside lower center", ncols=2, frameon=False)
    stream = io.BytesIO()
    figure.savefig(stream, format="png", bbox_inches="tight", metadata={"Software": SOFTWARE_TAG})
    return stream.getvalue()


def _format_colour(colour: Colour) -> str:
    return f"#{bytes(colour).hex()}"


def _add_colour_bar(axes: "Axes", layer: Layer) -> None:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import LinearSegmentedColormap, Normalize

    colourmap = LinearSegmentedColormap.from_list("heatmap", np.divide(COLOURMAP, 255))
    mappable = ScalarMappable(Normalize(0, layer.gradient_max), colourmap)
    colour_bar = axes.figure.colorbar(mappable, ax=axes, alpha=HEATMAP_OPACITY)
    colour_bar.set_label(layer.title, parse_math=False)
