"""Importing a user's checkpoints as a bundle, with one ensemble member for each file."""

import logging
import math
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from panda_kit.bundle.export import check_bundle_output, export_bundle
from panda_kit.bundle.locations import FETCHABLE_NAMES, STARTER_NAME
from panda_kit.bundle.manifest import Manifest
from panda_kit.bundle.steps import BackboneStep
from panda_kit.bundle.storage import Bundle, write_bundle
from panda_kit.errors import KitError
from panda_kit.files import compute_sha256
from panda_kit.models.spec import InputSpec
from panda_kit.tiling.spec import (
    MAX_TILE_COUNT,
    MAX_TILE_SIZE_PX,
    MIN_TILE_SIZE_PX,
    DarkestSelectorSpec,
    TilingSpec,
)
from panda_kit.tiling.tiles import Layout

logger = logging.getLogger(__name__)

Normalisation = Literal["imagenet", "unit", "none"]
HeadKind = Literal["ordinal", "classes", "regression"]

# The mean and standard deviation that are applied to pixel values from 0 to 1.
NORMALISATIONS = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "unit": ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
    "none": ((0.0, 0.0, 0.0), (1 / 255, 1 / 255, 1 / 255)),
}
# Slide images average about 200, and ImageNet's, which a frozen batch norm reflects, about 115.
PLAUSIBLE_BRIGHTNESS_RANGE = (100, 255)
MAX_STEP_NAME_LENGTH = 100


@dataclass(frozen=True)
class ImportOptions:
    """How the checkpoints were trained. The names are those of the command's options.

    Attributes:
        backbone: The architecture's name in timm, torchvision or efficientnet-pytorch.
        tile_count: How many of a slide's darkest tiles the network reads.
        tile_size: A tile's side length in pixels.
        mpp: The pixel size in µm.
        layout: Whether tiles form one square mosaic, by `rows` or `columns`, or are a `bag`.
        normalise: How pixel values are scaled.
        invert: Whether pixel values become `255 - x` before scaling.
        channels: The channel order.
        head: What the outputs mean. None infers it from their number.
        name: The bundle's name. None is the output directory's name.
        licence: The weights' licence.
        training_data: A description of the training data.
    """

    backbone: str
    tile_count: int = 36
    tile_size: int = 256
    mpp: float = 1.94
    layout: Layout = "rows"
    normalise: Normalisation = "imagenet"
    invert: bool = False
    channels: Literal["rgb", "bgr"] = "rgb"
    head: HeadKind | None = None
    name: str | None = None
    licence: str = "unknown"
    training_data: str = "unknown data"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.-]+", self.backbone):
            raise KitError(
                f"--backbone must be an architecture's name, such as efficientnet_b0, "
                f"got {self.backbone!r}"
            )
        if not 1 <= self.tile_count <= MAX_TILE_COUNT:
            raise KitError(
                f"--tile-count must be from 1 to {MAX_TILE_COUNT}, got {self.tile_count}"
            )
        if not MIN_TILE_SIZE_PX <= self.tile_size <= MAX_TILE_SIZE_PX:
            raise KitError(
                f"--tile-size must be from {MIN_TILE_SIZE_PX} to {MAX_TILE_SIZE_PX}, "
                f"got {self.tile_size}"
            )
        if self.layout != "bag" and math.isqrt(self.tile_count) ** 2 != self.tile_count:
            raise KitError(
                f"--tile-count must be a square number when --layout is {self.layout}, "
                f"got {self.tile_count}"
            )

    @property
    def image_size(self) -> int:
        """The side length, in pixels, of the images that the backbone reads."""
        tiles_per_side = 1 if self.layout == "bag" else math.isqrt(self.tile_count)
        return self.tile_size * tiles_per_side

    @property
    def input_spec(self) -> InputSpec:
        """The preprocessing that these options describe."""
        mean, std = NORMALISATIONS[self.normalise]
        return InputSpec(
            layout=self.layout, channels=self.channels, invert=self.invert, mean=mean, std=std
        )


def import_checkpoints(
    paths: Sequence[Path], options: ImportOptions, output_directory: Path, overwrite: bool = False
) -> Bundle:
    """Convert checkpoints into a bundle whose score is the mean of theirs.

    Args:
        paths: The checkpoint files, all of the same architecture and preprocessing.
        options: How they were trained.
        output_directory: Where to write the bundle.
        overwrite: Whether files that the kit did not write, or that changed, may be replaced.
    """
    name = options.name or output_directory.resolve().name
    if name in (STARTER_NAME, *FETCHABLE_NAMES):
        raise KitError(f"the bundle name {name!r} is reserved; pass another as --name")
    check_bundle_output(output_directory, overwrite)
    checksums = _compute_checksums(paths)
    step_names = _choose_step_names(paths)
    _check_sources_preserved(paths, step_names, output_directory)
    from panda_kit.bundle.checkpoint_conversion import (
        convert_checkpoint,
        estimate_training_brightness,
    )

    tiling_name = f"{options.tile_count}x{options.tile_size}"
    tiling = TilingSpec(
        microns_per_pixel=options.mpp,
        tile_size=options.tile_size,
        select=DarkestSelectorSpec(count=options.tile_count),
    )
    networks = {}
    steps = []
    for path, step_name in zip(paths, step_names, strict=True):
        network = convert_checkpoint(
            path, options.backbone, options.input_spec, options.image_size, options.head
        )
        _warn_of_implausible_brightness(path, estimate_training_brightness(network))
        networks[step_name] = network
        steps.append(BackboneStep(name=step_name, network=network.readout.spec, tiling=tiling_name))
    manifest = Manifest(
        name=name,
        licence=options.licence,
        training_data=options.training_data,
        tilings={tiling_name: tiling},
        steps=tuple(steps),
    )
    model_card = _format_model_card(step_names, checksums)
    with tempfile.TemporaryDirectory() as temporary_directory:
        bundle = write_bundle(Path(temporary_directory, "bundle"), manifest, networks)
        return export_bundle(bundle, output_directory, model_card, overwrite)


def _compute_checksums(paths: Sequence[Path]) -> list[str]:
    """Return each file's SHA-256, rejecting missing and duplicate files."""
    paths_by_checksum: dict[str, Path] = {}
    for path in paths:
        if not path.is_file():
            raise KitError(f"{path}: no such checkpoint file")
        checksum = compute_sha256(path)
        if checksum in paths_by_checksum:
            raise KitError(
                f"{path}: is identical to {paths_by_checksum[checksum]}, and would count twice"
            )
        paths_by_checksum[checksum] = path
    return list(paths_by_checksum)


def _choose_step_names(paths: Sequence[Path]) -> list[str]:
    """Name each step after its file's stem, and number the steps if the stems are not unique."""
    names = []
    for path in paths:
        name = re.sub(r"[^A-Za-z0-9_.-]+", "-", path.stem)[:MAX_STEP_NAME_LENGTH]
        names.append(name.strip("_.-") or "member")
    if len({name.lower() for name in names}) == len(names):
        return names
    return [f"{name}-{number}" for number, name in enumerate(names, 1)]


def _check_sources_preserved(
    paths: Sequence[Path], step_names: Sequence[str], output_directory: Path
) -> None:
    output_paths = {(output_directory / f"{name}.safetensors").resolve() for name in step_names}
    for path in paths:
        if path.resolve() in output_paths:
            raise KitError(f"{path}: would be replaced by the bundle; name another --output")


def _warn_of_implausible_brightness(path: Path, brightness: float | None) -> None:
    min_brightness, max_brightness = PLAUSIBLE_BRIGHTNESS_RANGE
    if brightness is not None and not min_brightness <= brightness <= max_brightness:
        logger.warning(
            "%s: with these options, its batch norm statistics imply training images with a mean "
            "pixel value of %.0f, where slides have about 200. Check --normalise and --invert.",
            path,
            brightness,
        )


def _format_model_card(step_names: Sequence[str], checksums: Sequence[str]) -> str:
    lines = [
        "# Imported checkpoints",
        "",
        "This bundle's accuracy has not been measured.",
        "",
        "| member | SHA-256 of its checkpoint |",
        "| --- | --- |",
    ]
    for step_name, checksum in zip(step_names, checksums, strict=True):
        lines.append(f"| `{step_name}` | `{checksum}` |")
    return "\n".join(lines) + "\n"
