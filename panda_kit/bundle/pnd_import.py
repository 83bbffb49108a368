"""Converting the checkpoints of team PND, the challenge's winner, into a bundle."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from panda_kit.bundle.export import check_bundle_output, export_bundle
from panda_kit.bundle.locations import MANIFEST_FILE, MODEL_CARD_FILE, get_install_directory
from panda_kit.bundle.manifest import Manifest, ReportedScore
from panda_kit.bundle.serialisation import serialise_manifest
from panda_kit.bundle.steps import BackboneStep
from panda_kit.bundle.storage import Bundle, read_manifest, write_bundle
from panda_kit.bundle.tensor_names import to_efficientnet_pytorch
from panda_kit.downloads import compute_git_blob_id, download_file
from panda_kit.errors import KitError
from panda_kit.files import compute_sha256, get_cache_directory
from panda_kit.models.spec import BackboneSpec, GeMSpec, InputSpec, NetworkSpec, OrdinalSpec
from panda_kit.models.tta import VIEWS
from panda_kit.tiling.spec import DarkestSelectorSpec, TilingSpec

if TYPE_CHECKING:
    from panda_kit.models.network import Network

PUBLISHED_NAME = "pnd"
UNVERIFIED_NAME = "pnd-unverified"
REPOSITORY = "kentaroy47/Kaggle-PANDA-1st-place-solution"
COMMIT = "216cb3ae6d1d723194a37a1c6970f70e01237e83"
DOWNLOAD_URL = f"https://raw.githubusercontent.com/{REPOSITORY}/{COMMIT}/final_models"
LICENCE = "CC-BY-NC-4.0"
TRAINING_DATA = "PANDA's training slides, by team PND"
CREDIT = (
    f"These weights are team PND's (Yusuke Fujimoto and Kentaro Yoshioka), from "
    f"https://github.com/{REPOSITORY}, under CC BY-NC 4.0: credit them, and make no commercial use."
)
PUBLISHED_SCORE = ReportedScore(
    measure="QWK", value=0.939, data="PANDA's private test set", published_by="team PND"
)

TILINGS = {
    f"{tile_count}x{tile_size}": TilingSpec(
        microns_per_pixel=1.94,
        tile_size=tile_size,
        select=DarkestSelectorSpec(count=tile_count),
        shifts=(0, 0.5),
    )
    for tile_count, tile_size in [(36, 256), (64, 192)]
}
# Of the team's 12 TTA views, the four that keep the axes occur twice, and the other four once.
VIEW_WEIGHTS = dict(zip(VIEWS, [2.0] * 4 + [1.0] * 4, strict=True))


@dataclass(frozen=True)
class Architecture:
    """One of the team's two networks.

    Attributes:
        network: The equivalent network of this kit.
        tiling: The key of its tiling in `TILINGS`.
        backbone_prefix: The prefix of the efficientnet-pytorch tensors in a checkpoint.
        readout_keys: Maps the prefix of each readout tensor's name to that in a checkpoint.
    """

    network: NetworkSpec
    tiling: str
    backbone_prefix: str
    readout_keys: dict[str, str]


B0 = Architecture(
    network=NetworkSpec(
        input=InputSpec(layout="rows", channels="bgr", invert=True),
        backbone=BackboneSpec(name="tf_efficientnet_b0"),
    ),
    tiling="36x256",
    backbone_prefix="basemodel.",
    readout_keys={"head.linear": "myfc"},
)
B1 = Architecture(
    network=NetworkSpec(
        input=InputSpec(layout="columns", invert=True),
        backbone=BackboneSpec(name="tf_efficientnet_b1"),
        pooling=GeMSpec(),
        head=OrdinalSpec(gate=160, auxiliary=5),
    ),
    tiling="64x192",
    backbone_prefix="net.net.",
    readout_keys={
        "pooling.exponent": "net.net._avg_pooling.p",
        "head.gate.squeeze": "net.net._fc.1.linear_1",
        "head.gate.excite": "net.net._fc.1.linear_2",
        "head.linear": "net.net._fc.3",
    },
)


@dataclass(frozen=True)
class PublishedCheckpoint:
    """One of the eight published files.

    Attributes:
        name: Its step's name in the bundle.
        architecture: Its network.
        weight: Its weight in the ensemble.
        file_name: Its name in the team's repository.
        blob_id: Its git blob id at `COMMIT`.
    """

    name: str
    architecture: Architecture
    weight: float
    file_name: str
    blob_id: str


def _describe_b0(fold: int, weight: float, blob_id: str) -> PublishedCheckpoint:
    stem = "efficientnet-b0famlabelsmodelsub_avgpool_tile36_imsize256_mixup_final_epoch20"
    return PublishedCheckpoint(f"b0-fold{fold}", B0, weight, f"{stem}_fold{fold}.pth", blob_id)


def _describe_b1(fold: int, blob_id: str) -> PublishedCheckpoint:
    file_name = f"final_2_efficientnet-b1_kfold_{fold}_latest.pt"
    return PublishedCheckpoint(f"b1-fold{fold}", B1, 1 / 6, file_name, blob_id)


CHECKPOINTS = [
    _describe_b0(0, 0.30, "879844c698566d09a7147eee1c30db696f3e6a1c"),
    _describe_b0(1, 0.05, "bc23a2b56ad02b9261de423ca204db4028179134"),
    _describe_b0(2, 0.05, "ea5f52d36d7731b187a1dbef737fc270a3041528"),
    _describe_b0(3, 0.05, "961fbdc4933f19e2911f47ce43224fc779152fee"),
    _describe_b0(4, 0.05, "b26fc21f1d5cd11773d134f1e6fc04b0c7a6183d"),
    _describe_b1(1, "23ba88ed252b4986fb16a65846cf7cd24307b4e3"),
    _describe_b1(4, "29392a5d43429ea6a70759f939e343e73545b54d"),
    _describe_b1(5, "6f30914a88a6a03a7c25bfab5007b16e5b85725d"),
]


def fetch_pnd_bundle(
    output_directory: Path | None = None, base_url: str = DOWNLOAD_URL, overwrite: bool = False
) -> Bundle:
    """Download the eight checkpoints to the cache, verify them and convert them into a bundle.

    Args:
        output_directory: Where to write the bundle. None installs it under the name `pnd`.
        base_url: The URL of the directory that holds the files.
        overwrite: Whether files that the kit did not write, or that changed, may be replaced.
    """
    output_directory = output_directory or get_install_directory() / PUBLISHED_NAME
    check_bundle_output(output_directory, overwrite, is_legacy_output=_is_legacy_output)
    download_directory = get_cache_directory() / "pnd"
    for checkpoint in CHECKPOINTS:
        download_file(
            f"{base_url.rstrip('/')}/{checkpoint.file_name}",
            download_directory / checkpoint.file_name,
            checkpoint.blob_id,
            compute_checksum=compute_git_blob_id,
        )
    return import_pnd_checkpoints(download_directory, output_directory, overwrite)


def import_pnd_checkpoints(
    source_directory: Path, output_directory: Path | None = None, overwrite: bool = False
) -> Bundle:
    """Convert the eight checkpoints into a bundle.

    The bundle is named `pnd`, and carries the published score, only if every file is the published
    one. Otherwise it is named `pnd-unverified`.

    Args:
        source_directory: The directory that holds the files, or the parent of `final_models`.
        output_directory: Where to write the bundle. None installs it under its name.
        overwrite: Whether files that the kit did not write, or that changed, may be replaced.
    """
    if (source_directory / "final_models").is_dir():
        source_directory /= "final_models"
    paths = [source_directory / checkpoint.file_name for checkpoint in CHECKPOINTS]
    missing_names = [path.name for path in paths if not path.is_file()]
    if missing_names:
        raise KitError(
            f"{source_directory}: these checkpoints are missing: {', '.join(missing_names)}"
        )
    unverified_names = [
        path.name
        for path, checkpoint in zip(paths, CHECKPOINTS, strict=True)
        if compute_git_blob_id(path) != checkpoint.blob_id
    ]
    manifest = _build_manifest(is_verified=not unverified_names)
    output_directory = output_directory or get_install_directory() / manifest.name
    check_bundle_output(output_directory, overwrite, is_legacy_output=_is_legacy_output)
    networks = {
        checkpoint.name: _convert_checkpoint(path, checkpoint.architecture)
        for path, checkpoint in zip(paths, CHECKPOINTS, strict=True)
    }
    model_card = _format_model_card(unverified_names)
    with tempfile.TemporaryDirectory() as temporary_directory:
        bundle = write_bundle(Path(temporary_directory, "bundle"), manifest, networks)
        return export_bundle(bundle, output_directory, model_card, overwrite, _is_legacy_output)


def _build_manifest(is_verified: bool) -> Manifest:
    steps = tuple(
        BackboneStep(
            name=checkpoint.name,
            network=checkpoint.architecture.network,
            tiling=checkpoint.architecture.tiling,
            views=VIEW_WEIGHTS,
            weight=checkpoint.weight,
        )
        for checkpoint in CHECKPOINTS
    )
    manifest = Manifest(
        name=PUBLISHED_NAME,
        licence=LICENCE,
        training_data=TRAINING_DATA,
        scores=(PUBLISHED_SCORE,),
        tilings=TILINGS,
        steps=steps,
    )
    if is_verified:
        return manifest
    training_data = "unknown data: not team PND's published files"
    return manifest.model_copy(
        update={"name": UNVERIFIED_NAME, "training_data": training_data, "scores": ()}
    )


def _format_model_card(unverified_names: Sequence[str]) -> str:
    if not unverified_names:
        return f"# {PUBLISHED_NAME}\n\n{CREDIT}\n"
    names = ", ".join(unverified_names)
    return f"# {UNVERIFIED_NAME}\n\nThese differ from the published files: {names}.\n"


def _is_legacy_output(path: Path) -> bool:
    """Recognise an unchanged file of a bundle that release 0.1.0 imported."""
    if path.name == MODEL_CARD_FILE:
        content = path.read_bytes()
        listed_names = [
            checkpoint.file_name
            for checkpoint in CHECKPOINTS
            if checkpoint.file_name.encode() in content
        ]
        return content == _format_model_card(listed_names).encode()
    try:
        manifest = read_manifest(path.with_name(MANIFEST_FILE))
    except (KitError, FileNotFoundError):
        return False
    if path.name != MANIFEST_FILE:
        checksums = {step.file_name: step.sha256 for step in manifest.steps}
        return checksums.get(path.name) == compute_sha256(path)
    unwritten_steps = tuple(
        step.model_copy(update={"features": 0, "sha256": ""}) for step in manifest.steps
    )
    expected_manifest = _build_manifest(is_verified=manifest.name == PUBLISHED_NAME)
    return manifest.model_copy(
        update={"steps": unwritten_steps}
    ) == expected_manifest and path.read_bytes() == serialise_manifest(manifest)


def _convert_checkpoint(path: Path, architecture: Architecture) -> "Network":
    from panda_kit.bundle.checkpoint_reader import read_tensors
    from panda_kit.models.network import Network

    source_tensors = read_tensors(path)
    network = Network(architecture.network)
    tensors = network.state_dict()
    for name, source_name in _map_tensor_names(list(tensors), architecture).items():
        tensor = tensors[name]
        source = source_tensors.get(source_name)
        if source is None or source.numel() != tensor.numel():
            raise KitError(f"{path}: has no tensor {source_name} of shape {tuple(tensor.shape)}")
        tensor.copy_(source.reshape(tensor.shape))
    return network


def _map_tensor_names(names: Sequence[str], architecture: Architecture) -> dict[str, str]:
    """Map the names of a network's tensors to those in the team's checkpoint."""
    timm_names = [
        name.removeprefix("encoder.backbone.")
        for name in names
        if name.startswith("encoder.backbone.") and not name.endswith("num_batches_tracked")
    ]
    source_names = {
        f"encoder.backbone.{timm_name}": architecture.backbone_prefix + source_name
        for timm_name, source_name in to_efficientnet_pytorch(timm_names).items()
    }
    for name in names:
        for prefix, source_prefix in architecture.readout_keys.items():
            if name.startswith(f"readout.{prefix}"):
                source_names[name] = name.replace(f"readout.{prefix}", source_prefix)
    return source_names
