"""Trains on precomputed HDF5 features (`data.features`) instead of on slides."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from panda_kit.analyses.feature_files import SlideFeatures, import_h5py, read_feature_file
from panda_kit.errors import KitError
from panda_kit.slides import SlideRef
from panda_kit.slides.discovery import normalise_image_id
from panda_kit.tables import Label
from panda_kit.tiling import TilingSpec
from train.engine.backbones import create_network
from train.engine.fingerprints import compute_digest, fingerprint_file
from train.engine.run_directory import Run
from train.slides.check_stage import read_training_labels
from train.slides.cohort import Cohort, LabelledSlide, log_findings
from train.slides.datasets import OptionalRng, sample_tile_indices
from train.specs import ModelSpec, SlideRecipe

FEATURE_CHECK_STAGE = "check-features"
MPP_AT_1X_MAGNIFICATION = 10.0  # 20× is 0.5 µm/px
FIELD_OF_VIEW_TOLERANCE = 0.1  # relative
# The preset for each value of the attribute `encoder` that TRIDENT writes.
TRIDENT_ENCODER_PRESETS = {
    "uni_v1": "uni",
    "uni_v2": "uni2-h",
    "virchow2": "virchow2",
    "hoptimus0": "h-optimus-0",
    "gigapath": "prov-gigapath",
}


@dataclass(frozen=True)
class FeatureFileSource:
    """Reads each slide's features from its HDF5 file, whenever they are needed."""

    model: ModelSpec
    feature_count: int

    def load_items(self, slide: LabelledSlide, rng: OptionalRng) -> np.ndarray:
        """Return (tiles, features), subsampled to `model.most_tiles`."""
        features = self.read_plain_features(slide)
        return features[sample_tile_indices(len(features), self.model.most_tiles, rng)]

    def read_plain_features(self, slide: LabelledSlide) -> np.ndarray:
        """Return the features of all tiles."""
        return read_feature_file(slide.reference.path).features


def check_feature_files(recipe: SlideRecipe, data_directory: Path, run: Run) -> Cohort:
    """Check the files `data.features/ID.h5`, and return the usable ones.

    Raises:
        KitError: A file's features are not those of the recipe's encoder and tiling.
    """
    import_h5py()
    spec = recipe.data
    directory = data_directory / (spec.features or "")
    if not directory.is_dir():
        raise KitError(f"{directory}: no such directory, which data.features names")
    labels_path = data_directory / spec.labels
    table = read_training_labels(labels_path, run)
    log_findings(run, table.contradictions)
    model = next(iter(recipe.models.values()))  # All models share one encoder.
    tiling = recipe.tilings[model.tiling]
    feature_count = count_encoder_features(model)

    def check_file(slide: LabelledSlide) -> str | None:
        path = slide.reference.path
        if not path.is_file():
            return f"no feature file {path.name}"
        try:
            slide_features = read_feature_file(path)
        except KitError as error:
            return str(error)
        if len(slide_features.features) == 0:
            return "the feature file has no tiles"
        _check_encoder(path, slide_features, model, feature_count)
        _check_field_of_view(path, slide_features, model.tiling, tiling)
        return None

    def check_files() -> dict[str, str]:
        pairs = run.map_slides(
            FEATURE_CHECK_STAGE, check_file, slides, run.process_group.thread_count
        )
        return {slide.image_id: reason for slide, reason in pairs if reason}

    slides = [
        _create_slide(label, directory)
        for label in sorted(table.labels, key=lambda label: label.image_id)
    ]
    inputs = [[slide.key for slide in slides], model.encoder, feature_count, tiling]
    with run.discard_stage_on_error(FEATURE_CHECK_STAGE):
        reasons = run.run_cached_stage(
            FEATURE_CHECK_STAGE, inputs, check_files, main_process_only=True
        )
        cohort = Cohort(labels_path, slides, spec.tolerance, table.contradictions)
        return cohort.exclude_slides(reasons, run)


def count_encoder_features(model: ModelSpec) -> int:
    """Return the width of a model's tile features, without allocating its weights."""
    with torch.device("meta"):
        network = create_network(model.encoder_signature.network, pretrained=False, seed=0)
    return model.network.pooling.get_output_width(network.readout.feature_count)


def _create_slide(label: Label, directory: Path) -> LabelledSlide:
    path = directory / f"{label.image_id}.h5"
    if not path.exists():  # The table's id may include the slide's extension.
        path = directory / f"{normalise_image_id(label.image_id)}.h5"
    fingerprint = fingerprint_file(path) if path.is_file() else None
    key = compute_digest(label.image_id, fingerprint)
    return LabelledSlide(label, SlideRef(label.image_id, path), key)


def _check_encoder(
    path: Path, slide_features: SlideFeatures, model: ModelSpec, feature_count: int
) -> None:
    """The bundle computes features with the recipe's encoder, so the files must have the same."""
    file_feature_count = slide_features.features.shape[1]
    if file_feature_count != feature_count:
        raise KitError(
            f"{path}: has {file_feature_count} features per tile, but the recipe's encoder gives "
            f"{feature_count}; name the file's encoder with --set 'models.*.encoder=NAME'"
        )
    file_encoder = str(slide_features.feature_attributes.get("encoder"))
    preset_name = TRIDENT_ENCODER_PRESETS.get(file_encoder)
    if preset_name and model.encoder and preset_name != model.encoder:
        raise KitError(
            f"{path}: has features of {file_encoder}, but the recipe's encoder is "
            f"{model.encoder}; pass --set 'models.*.encoder={preset_name}'"
        )


def _check_field_of_view(
    path: Path, slide_features: SlideFeatures, tiling_name: str, tiling: TilingSpec
) -> None:
    """The bundle extracts tiles with the recipe's tiling, so they must cover the same width."""
    attributes = slide_features.attributes
    tile_size = attributes.get("patch_size")
    mpp = attributes.get("microns_per_pixel")
    if not mpp and attributes.get("target_magnification"):
        mpp = MPP_AT_1X_MAGNIFICATION / float(attributes["target_magnification"])
    if not (tile_size and mpp):  # CLAM's files do not state their tiling.
        return
    expected_microns = tiling.tile_size * tiling.microns_per_pixel
    if not math.isclose(tile_size * mpp, expected_microns, rel_tol=FIELD_OF_VIEW_TOLERANCE):
        key = f"tilings.{tiling_name}"
        raise KitError(
            f"{path}: has tiles of {tile_size} px at {mpp:g} µm/px, but {key} has "
            f"{tiling.tile_size} px at {tiling.microns_per_pixel:g} µm/px; pass --set "
            f"{key}.tile_size={tile_size} --set {key}.microns_per_pixel={mpp:g}"
        )
