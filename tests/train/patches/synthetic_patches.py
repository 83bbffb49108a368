"""Synthetic patches, whose class is encoded in the radius of their nuclei."""

import cv2
import numpy as np

from panda_kit.slides.patches import ALLOWED_CLASSES_BY_LABEL, Patch
from panda_kit.tables import write_table

TABLE_HEADER = ("file", "label", "microns_per_pixel", "source", "slide")
STROMA_COLOUR = (225, 150, 200)
NUCLEUS_COLOUR = (90, 40, 130)


def draw_tissue(label, rng, side_length=40):
    image = rng.normal(STROMA_COLOUR, 4, (side_length, side_length, 3))
    image = image.clip(0, 255).astype(np.uint8)
    radius = list(ALLOWED_CLASSES_BY_LABEL).index(label)
    if radius:
        for centre in rng.integers(side_length, size=(side_length**2 // 100, 2)).tolist():
            cv2.circle(image, centre, radius, NUCLEUS_COLOUR, -1)
    return image


def make_patch(label, source="a", slide=None, name="0"):
    pixels = draw_tissue(label, np.random.default_rng(0))
    return Patch(f"{name}.png", label, source, slide, name, 2.0, pixels)


def write_patches(directory):
    """Write eight slides of the source "a", and eight patches without a slide from "b"."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    rows = []
    for slide_index, label in enumerate(["benign"] * 4 + ["pattern3"] * 2 + ["pattern4"] * 2):
        for patch_index in range(8):
            file = f"{slide_index}-{patch_index}.png"
            source, slide = ("a", f"s{slide_index}") if patch_index else ("b", None)
            cv2.imwrite(str(directory / file), draw_tissue(label, rng)[..., ::-1])
            rows.append([file, label, 1.94, source, slide])
    write_table(directory / "labels.csv", TABLE_HEADER, rows)
    return directory


def write_region(path, label, side_length):
    """Write a square of tissue with a background margin of 40 px."""
    tissue = draw_tissue(label, np.random.default_rng(9), side_length)
    image = np.pad(tissue, [(40, 40), (40, 40), (0, 0)], constant_values=255)
    cv2.imwrite(str(path), image[..., ::-1])
    return path
