"""Trains weight bundles from recipes: `panda-train RECIPE --data DIR --output DIR`."""

import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise, importing it queries PyPI for updates.
