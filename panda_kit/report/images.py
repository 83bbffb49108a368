"""Overlays on the tissue mask's grid, and the encoding of images as data URLs."""

import base64
from collections.abc import Sequence

import cv2
import numpy as np

from panda_kit.measurements.heatmap import Heatmap

Colour = tuple[int, int, int]

# Blue to red through yellow, which H&E has little of, and which colour-blind readers can read.
COLOURMAP = (49, 84, 180), (116, 183, 220), (250, 240, 130), (245, 130, 50), (180, 0, 30)
COLOURMAP_LEVEL_COUNT = 256
UNEXAMINED_COLOUR = 40, 40, 40
UNUSABLE_COLOUR = 0, 130, 130
HATCH_PERIOD_PX = 6
OPAQUE = 255
# Tissue at 1 µm/px is most of a page. At this quality it has a PSNR of about 35 dB.
JPEG_QUALITY = 50


def encode_jpeg(pixels: np.ndarray, quality: int = JPEG_QUALITY) -> str:
    """Return a data URL for RGB pixels of shape (height, width, 3)."""
    options = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
    return _encode_data_url("jpeg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)


def encode_png(pixels: np.ndarray) -> str:
    """Return a data URL for RGBA pixels of shape (height, width, 4)."""
    options = [cv2.IMWRITE_PNG_COMPRESSION, 3]
    return _encode_data_url("png", cv2.cvtColor(pixels, cv2.COLOR_RGBA2BGRA), options)


def render_gradient_overlay(heatmap: Heatmap, fractions: np.ndarray) -> np.ndarray:
    """Return RGBA pixels that show `fractions`, from 0 to 1, in `COLOURMAP`."""
    levels = np.linspace(0, 1, COLOURMAP_LEVEL_COUNT)
    stops = np.linspace(0, 1, len(COLOURMAP))
    palette = np.column_stack(
        [np.interp(levels, stops, channel) for channel in np.transpose(COLOURMAP)]
    )
    indices = np.rint((COLOURMAP_LEVEL_COUNT - 1) * fractions.clip(0, 1)).astype(np.uint8)
    return _render_overlay(heatmap, palette, indices)


def render_class_overlay(heatmap: Heatmap) -> np.ndarray:
    """Return RGBA pixels that show the predicted class."""
    palette = np.array([tissue_class.colour for tissue_class in heatmap.classes])
    return _render_overlay(heatmap, palette, heatmap.predict_classes(heatmap.values))


def render_unusable_overlay(unusable_mask: np.ndarray) -> np.ndarray:
    """Return RGBA pixels that outline and hatch the mask, and leave the tissue visible."""
    rows, columns = np.nonzero(unusable_mask)
    is_interior = cv2.erode(unusable_mask.astype(np.uint8), np.ones((3, 3), np.uint8))
    is_drawn = ((rows + columns) % HATCH_PERIOD_PX == 0) | (is_interior[rows, columns] == 0)
    pixels = np.zeros((*unusable_mask.shape, 4), np.uint8)
    pixels[rows[is_drawn], columns[is_drawn]] = *UNUSABLE_COLOUR, OPAQUE
    return pixels


def _render_overlay(heatmap: Heatmap, palette: np.ndarray, indices: np.ndarray) -> np.ndarray:
    tissue_mask = heatmap.thumbnail.tissue_mask
    pixels = np.zeros((*tissue_mask.shape, 4), np.uint8)
    pixels[tissue_mask] = *UNEXAMINED_COLOUR, OPAQUE
    pixels[heatmap.examined_mask, :3] = palette[indices[heatmap.examined_mask]]
    return pixels


def _encode_data_url(image_format: str, pixels: np.ndarray, options: Sequence[int]) -> str:
    _, encoded = cv2.imencode(f".{image_format}", pixels, options)
    return f"data:image/{image_format};base64,{base64.b64encode(encoded.tobytes()).decode()}"
