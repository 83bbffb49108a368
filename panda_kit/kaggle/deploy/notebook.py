"""The notebook form of `kernel.py`."""

import json

INTRODUCTION = """\
# Grading prostate biopsies with panda-kit

Attach the PANDA competition and the dataset that `panda-kit kaggle push` or `stage` makes, and turn
on the GPU. The first cell finds the kit and its weights among the inputs, grades, and writes
`submission.csv`. Before a submission there are no test slides, so it tries a few training slides.

For research, not diagnosis."""
HEATMAP_INTRODUCTION = """\
## A slide's heatmap

This grades one training slide through the Python API. It is skipped in the hidden run."""
HEATMAP_CELL = """\
competition = find_competition()
if not (competition / "test_images").is_dir():
    from IPython.display import display

    from panda_kit import Grader
    from panda_kit.kaggle.kernel.competition import MICRONS_PER_PIXEL
    from panda_kit.kaggle.kernel.mounts import find_bundles

    grader = Grader(find_bundles(list_mounts()), quality_control=False)
    slide = min((competition / "train_images").glob("*.tiff"))
    display(grader.grade(slide, mpp=MICRONS_PER_PIXEL, mpp_policy="fallback"))"""


def build_notebook(script: str) -> str:
    """Return the JSON of a notebook that runs `script`, the text of `kernel.py`."""
    sources = [
        ("markdown", INTRODUCTION),
        ("code", script.rstrip()),
        ("markdown", HEATMAP_INTRODUCTION),
        ("code", HEATMAP_CELL),
    ]
    cells = []
    for index, (cell_type, source) in enumerate(sources):
        cell = {
            "id": f"cell-{index}",
            "cell_type": cell_type,
            "metadata": {},
            "source": source.splitlines(keepends=True),
        }
        outputs: dict[str, object] = {"execution_count": None, "outputs": []}
        cells.append(cell | outputs if cell_type == "code" else cell)
    kernel_spec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = {
        "nbformat": 4,
        "nbformat_minor": 5,
        "metadata": {"kernelspec": kernel_spec, "language_info": {"name": "python"}},
        "cells": cells,
    }
    return json.dumps(notebook, indent=1) + "\n"
