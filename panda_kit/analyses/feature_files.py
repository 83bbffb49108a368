"""One slide's tile features in HDF5, in the layout that TRIDENT and CLAM use."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from panda_kit.errors import KitError, summarise_error

FEATURES_DATASET = "features"
COORDINATES_DATASET = "coords"


@dataclass(frozen=True)
class SlideFeatures:
    """The contents of a feature file.

    Attributes:
        features: Shape (tile_count, feature_count), float32.
        coordinates: Shape (tile_count, 2), int64: x and y of each tile's top-left corner, in
            level-0 pixels.
        attributes: The attributes of the `coords` dataset, which describe the tiling.
        feature_attributes: The attributes of the `features` dataset, which describe the encoder.
    """

    features: np.ndarray
    coordinates: np.ndarray
    attributes: Mapping[str, Any] = field(default_factory=dict)
    feature_attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def tile_size_level0(self) -> int | None:
        """A tile's side in level-0 pixels, or None if the file does not state it, as CLAM's."""
        size = self.attributes.get("patch_size_level0")
        return None if size is None else round(float(size))


def import_h5py() -> ModuleType:
    """Import h5py, which is an optional dependency."""
    if not find_spec("h5py"):
        raise KitError("HDF5 feature files need h5py: pip install 'panda-kit[features]'")
    return import_module("h5py")


def read_feature_file(path: Path) -> SlideFeatures:
    """Read a feature file that panda-kit, TRIDENT or CLAM wrote.

    Raises:
        KitError: The file is missing or corrupt, or its datasets have other shapes.
    """
    try:
        with import_h5py().File(path, "r") as file:
            for name in FEATURES_DATASET, COORDINATES_DATASET:
                if name not in file:
                    raise KitError(f"{path}: not a feature file: it has no dataset {name!r}")
            features = np.asarray(file[FEATURES_DATASET][()], np.float32)
            coordinates = np.asarray(file[COORDINATES_DATASET][()], np.int64)
            attributes = dict(file[COORDINATES_DATASET].attrs)
            feature_attributes = dict(file[FEATURES_DATASET].attrs)
    except (OSError, TypeError, ValueError) as error:
        raise KitError(f"{path}: cannot be read as HDF5: {summarise_error(error)}") from error
    if features.ndim != 2:
        raise KitError(
            f"{path}: features must have the shape (tile_count, feature_count), "
            f"got {features.shape}"
        )
    if coordinates.shape != (len(features), 2):
        raise KitError(
            f"{path}: coords must have the shape {(len(features), 2)}, got {coordinates.shape}"
        )
    if not np.isfinite(features).all():
        raise KitError(f"{path}: features must be finite, got NaN or infinity")
    return SlideFeatures(features, coordinates, attributes, feature_attributes)


def write_feature_file(path: Path, slide_features: SlideFeatures) -> None:
    """Write a feature file, replacing any file at `path`."""
    with import_h5py().File(path, "w") as file:
        features = file.create_dataset(FEATURES_DATASET, data=slide_features.features)
        features.attrs.update(slide_features.feature_attributes)
        coordinates = file.create_dataset(COORDINATES_DATASET, data=slide_features.coordinates)
        coordinates.attrs.update(slide_features.attributes)
