"""Opening a bundle's directory, and writing a new one."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from panda_kit.bundle.locations import (
    MANIFEST_FILE,
    MODEL_CARD_FILE,
    BundleReference,
    find_installed_bundles,
    get_starter_directory,
    resolve_bundle_directory,
)
from panda_kit.bundle.manifest import FORMAT_VERSION, Manifest
from panda_kit.bundle.serialisation import compute_manifest_digest, serialise_manifest
from panda_kit.bundle.steps import Step
from panda_kit.errors import KitError, summarise_error
from panda_kit.files import compute_sha256
from panda_kit.specs import parse_spec

if TYPE_CHECKING:
    from torch import nn

    from panda_kit.models.network import Network


@dataclass(frozen=True, eq=False)
class Bundle:
    """A manifest and the location of its weights. Bundles with equal digests are equal.

    Attributes:
        directory: The directory that holds the files.
        manifest: The validated manifest.
        external_files: The weights of a blend that has not been written, by step name.
    """

    directory: Path
    manifest: Manifest
    external_files: Mapping[str, Path] = field(default_factory=dict)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bundle) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @cached_property
    def digest(self) -> str:
        """A SHA-256 that changes whenever the weights or the manifest do."""
        return compute_manifest_digest(self.manifest)

    @property
    def label(self) -> str:
        """The bundle's name and training data, for messages."""
        return f"{self.manifest.name} (trained on {self.manifest.training_data})"

    def get_weights_path(self, step: Step) -> Path:
        """Return the path of a step's safetensors file."""
        return self.external_files.get(step.name, self.directory / step.file_name)

    def read_model_card(self) -> str:
        """Return the model card's Markdown, or an empty string if the bundle has none."""
        path = self.directory / MODEL_CARD_FILE
        return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""

    def check_files(self) -> None:
        """Raise `KitError` if a step's file is missing or does not have the manifest's SHA-256."""
        for step in self.manifest.steps:
            path = self.get_weights_path(step)
            if not path.is_file():
                raise KitError(f"{path.parent}: incomplete: {path.name} is missing")
            if compute_sha256(path) != step.sha256:
                raise KitError(f"{path}: corrupt: its SHA-256 is not the one in the manifest")

    def check_tensors(self) -> None:
        """Raise `KitError` if a step's tensors do not fit its network. This imports torch."""
        from panda_kit.models.network import Network

        for step in self.manifest.steps:
            network = Network(step.network, feature_count=step.features)
            if network.encoder:
                self.load_weights(step, "encoder", network.encoder)
            self.load_weights(step, "readout", network.readout)

    def load_weights(
        self, step: Step, part: Literal["encoder", "readout"], module: "nn.Module"
    ) -> None:
        """Load one part of a step's weights into `module`, and put it in evaluation mode.

        Raises:
            KitError: If the tensors' names or shapes do not match the module's.
        """
        from safetensors import SafetensorError, safe_open

        path = self.get_weights_path(step)
        prefix = f"{part}."
        try:
            with safe_open(path, "pt") as file:
                keys = [key for key in file.keys() if key.startswith(prefix)]  # noqa: SIM118
                tensors = {key.removeprefix(prefix): file.get_tensor(key) for key in keys}
                module.load_state_dict(tensors)
        except (RuntimeError, SafetensorError) as error:
            raise KitError(
                f"{path}: does not fit the network in the manifest: {summarise_error(error)}"
            ) from error
        module.eval().requires_grad_(False)


def read_manifest(path: Path) -> Manifest:
    """Read and validate a `manifest.json`, without checking the files that it names."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise KitError(f"{path}: corrupt: not JSON ({error})") from None
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise KitError(f"{path}: not a panda-kit manifest: it has no format number")
    if version > FORMAT_VERSION:
        raise KitError(
            f"{path}: format {version} is newer than {FORMAT_VERSION}; upgrade panda-kit"
        )
    return parse_spec(Manifest, content, path)


def open_bundle(reference: BundleReference | None = None) -> Bundle:
    """Open a bundle, validating its manifest and the SHA-256 of every file.

    Args:
        reference: A bundle's directory or an installed bundle's name. None is the starter.

    Raises:
        KitError: If the bundle is missing, incomplete, corrupt or of a newer format.
    """
    directory = resolve_bundle_directory(reference or get_starter_directory())
    bundle = Bundle(directory, read_manifest(directory / MANIFEST_FILE))
    bundle.check_files()
    return bundle


def get_starter_hint(bundle: Bundle) -> str | None:
    """Return one line on how to get more accurate weights if `bundle` is the starter, else None."""
    path = get_starter_directory() / MANIFEST_FILE
    if not path.is_file() or bundle.manifest != read_manifest(path):
        return None
    if "pnd" in find_installed_bundles():
        return "For the challenge winner's more accurate weights, add: --weights pnd"
    return (
        "For the challenge winner's more accurate weights, run `panda-kit weights fetch pnd` "
        "and add: --weights pnd"
    )


def check_directory_empty(directory: Path) -> None:
    """Raise `KitError` unless `directory` is absent or empty."""
    if not directory.exists():
        return
    if not directory.is_dir() or any(directory.iterdir()):
        raise KitError(f"{directory}: already exists; name a new or empty directory for the bundle")


def write_bundle(
    directory: Path, manifest: Manifest, networks: Mapping[str, "Network"], model_card: str = ""
) -> Bundle:
    """Write a new bundle atomically.

    Args:
        directory: A new or empty directory.
        manifest: The manifest. Each step's `features` and `sha256` are filled in here.
        networks: The network of each step, by step name.
        model_card: The Markdown of `README.md`, which is omitted if this is empty.
    """
    check_directory_empty(directory)
    directory = directory.resolve()
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory.parent) as parent:
        staging_directory = Path(parent, "bundle")
        staging_directory.mkdir()
        steps = tuple(
            _write_step(staging_directory, step, networks[step.name]) for step in manifest.steps
        )
        manifest = manifest.model_copy(update={"steps": steps})
        (staging_directory / MANIFEST_FILE).write_bytes(serialise_manifest(manifest))
        if model_card:
            (staging_directory / MODEL_CARD_FILE).write_text(model_card, encoding="utf-8")
        _move_bundle(staging_directory, directory)
    return Bundle(directory, manifest)


def _write_step(directory: Path, step: Step, network: "Network") -> Step:
    from safetensors.torch import save

    # safetensors rejects tensors that share memory, so each is cloned.
    tensors = {key: value.cpu().contiguous().clone() for key, value in network.state_dict().items()}
    path = directory / step.file_name
    path.write_bytes(save(tensors))
    return step.model_copy(
        update={"features": network.readout.feature_count, "sha256": compute_sha256(path)}
    )


def _move_bundle(source: Path, destination: Path) -> None:
    if not destination.exists():
        source.rename(destination)
        return
    # An existing directory may be a mount point or a working directory, so it is filled in place.
    # The manifest moves last, so that an interrupted move leaves no bundle.
    for path in sorted(source.iterdir(), key=lambda path: path.name == MANIFEST_FILE):
        shutil.move(path, destination)
