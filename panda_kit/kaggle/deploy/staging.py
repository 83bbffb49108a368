"""The two directories that the `kaggle` client uploads: a dataset and a kernel.

A dataset is flat, because the client skips subdirectories, and holds only the files named here.
"""

import hashlib
import json
import re
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from panda_kit import __version__
from panda_kit.bundle import MANIFEST_FILE, MODEL_CARD_FILE, Bundle
from panda_kit.errors import KitError
from panda_kit.execution.subprocesses import PACKAGE_ROOT
from panda_kit.files import compute_sha256
from panda_kit.kaggle.deploy.licences import convert_licence
from panda_kit.kaggle.deploy.notebook import build_notebook
from panda_kit.kaggle.kernel.competition import COMPETITION
from panda_kit.kaggle.kernel.records import VERSION_FILE, DatasetVersion

DATASET_SLUG = "panda-kit"
KERNEL_SLUG = "panda-kit-grade"
NOTEBOOK_SLUG = "panda-kit-notebook"  # its own, so that the script's history stays a script's
ARCHIVE_FILE = "panda_kit.pyz"  # a zip, under a name that Kaggle does not unpack
SCRIPT_FILE = "kernel.py"
NOTEBOOK_FILE = "kernel.ipynb"
SCRIPT_PATH = Path(__file__).parents[1] / "script.py"  # a link to kernel.py; a copy in a wheel
SOURCE_SUFFIXES = {".py", ".toml", ".csv", ".svg", ".html", ".css", ".js", ".jinja", ".j2"}
# The report's viewer needs these files of a dependency that Kaggle's image lacks.
LEAFLET_PACKAGE = "xstatic.pkg.leaflet"
LEAFLET_FILES = ("__init__.py", "data/leaflet.js", "data/leaflet.css")
DIGEST_LENGTH = 32
# A JSON string that is an absolute path, or timm's name for a local model.
LOCAL_PATH_PATTERN = re.compile(rb'(?<=: )"(?:local-dir:)?(?:/|~\w*/)(?:[^"\\\n]|\\.)*"')


@dataclass(frozen=True)
class StagedDataset:
    """A directory for `kaggle datasets create`.

    Attributes:
        directory: Holds the files and `dataset-metadata.json`.
        reference: `owner/slug`.
        licence: Kaggle's identifier for its licence.
        content_digest: A digest of the files, repeated in its description and in `kit.json`.
    """

    directory: Path
    reference: str
    licence: str
    content_digest: str


@dataclass(frozen=True)
class StagedKernel:
    """A directory for `kaggle kernels push`, and the kernel's `owner/slug`."""

    directory: Path
    reference: str


def stage_grading(
    directory: Path, owner: str, bundle: Bundle, *, use_gpu: bool = True, as_notebook: bool = False
) -> tuple[StagedDataset, StagedKernel]:
    """Write `dataset/`, with the kit and a bundle, and `kernel/`, which grades with them.

    Args:
        directory: A new or empty directory.
        owner: The Kaggle user name.
        bundle: The weights, as one bundle on disk.
        use_gpu: Whether the kernel gets two T4s.
        as_notebook: Whether the kernel is the notebook instead of the script.
    """
    if not re.fullmatch(r"[A-Za-z0-9][\w-]*", owner, re.ASCII):
        raise KitError(f"--user must be a Kaggle user name, as in kaggle.com/NAME, got {owner!r}")
    owner = owner.lower()
    licence = bundle.manifest.licence
    dataset = stage_dataset(
        directory / "dataset",
        f"{owner}/{DATASET_SLUG}",
        packages=["panda_kit"],
        files=_collect_bundle_files(bundle),
        licence=licence,
        summary=f"the weights {bundle.label} under {licence}",
    )
    kernel = stage_kernel(
        directory / "kernel",
        f"{owner}/{NOTEBOOK_SLUG if as_notebook else KERNEL_SLUG}",
        dataset.reference,
        use_gpu=use_gpu,
        as_notebook=as_notebook,
    )
    return dataset, kernel


def stage_dataset(
    directory: Path,
    reference: str,
    *,
    packages: Sequence[str],
    files: Mapping[str, Path | bytes],
    licence: str,
    summary: str,
) -> StagedDataset:
    """Write a private dataset.

    Args:
        directory: The directory to create.
        reference: The dataset's `owner/slug`.
        packages: The top-level packages whose sources it holds.
        files: Its other files by name, each a file to copy or the contents.
        licence: The SPDX identifier of those files' licence.
        summary: A phrase that describes those files.
    """
    directory.mkdir(parents=True)
    _write_archive(directory / ARCHIVE_FILE, packages)
    for name, source in files.items():
        if isinstance(source, bytes):
            (directory / name).write_bytes(source)
        else:
            shutil.copyfile(source, directory / name)
    checksums = {path.name: compute_sha256(path) for path in sorted(directory.iterdir())}
    digest = hashlib.sha256(json.dumps(checksums).encode()).hexdigest()[:DIGEST_LENGTH]
    version = DatasetVersion(version=__version__, content=digest)
    (directory / VERSION_FILE).write_text(version.to_json() + "\n", encoding="utf-8")
    dataset = StagedDataset(directory, reference, convert_licence(licence), digest)
    description = f"panda-kit {__version__} under Apache-2.0, and {summary}. Content: {digest}"
    metadata = {
        "id": reference,
        "title": reference.partition("/")[2],
        "licenses": [{"name": dataset.licence}],
        "isPrivate": True,
        "description": description,
    }
    _write_json(directory / "dataset-metadata.json", metadata)
    return dataset


def stage_kernel(
    directory: Path,
    reference: str,
    dataset_reference: str,
    *,
    use_gpu: bool = True,
    use_internet: bool = False,
    as_notebook: bool = False,
    first_line: str = "",
    kernel_sources: Sequence[str] = (),
) -> StagedKernel:
    """Write a private kernel that runs `kernel.py` with the competition and a dataset attached.

    Args:
        directory: The directory to write into.
        reference: The kernel's `owner/slug`.
        dataset_reference: The dataset's `owner/slug`.
        use_gpu: Whether the kernel gets two T4s.
        use_internet: Whether it has a network. Such a kernel cannot be submitted.
        as_notebook: Whether to write the notebook instead of the script.
        first_line: Code that goes before the script.
        kernel_sources: The kernels whose output it mounts.
    """
    directory.mkdir(parents=True, exist_ok=True)
    script = first_line + SCRIPT_PATH.read_text(encoding="utf-8")
    code_path = directory / (NOTEBOOK_FILE if as_notebook else SCRIPT_FILE)
    code_path.write_text(build_notebook(script) if as_notebook else script, encoding="utf-8")
    metadata = {
        "id": reference,
        "title": reference.partition("/")[2],
        "code_file": code_path.name,
        "language": "python",
        "kernel_type": "notebook" if as_notebook else "script",
        "is_private": True,
        "enable_internet": use_internet,
        "enable_gpu": use_gpu,
        "machine_shape": "NvidiaTeslaT4",
        "competition_sources": [COMPETITION],
        "dataset_sources": [dataset_reference],
        "kernel_sources": list(kernel_sources),
    }
    if not use_gpu:
        del metadata["machine_shape"]
    _write_json(directory / "kernel-metadata.json", metadata)
    return StagedKernel(directory, reference)


def _collect_bundle_files(bundle: Bundle) -> dict[str, Path | bytes]:
    """Return the manifest, the weights and the model card, without any local path in the card."""
    files: dict[str, Path | bytes] = {
        step.file_name: bundle.get_weights_path(step) for step in bundle.manifest.steps
    }
    files[MANIFEST_FILE] = bundle.directory / MANIFEST_FILE
    card_path = bundle.directory / MODEL_CARD_FILE
    if card_path.is_file():  # cards of release 0.1.0 quote the recipe's paths
        files[MODEL_CARD_FILE] = LOCAL_PATH_PATTERN.sub(b'"(local path)"', card_path.read_bytes())
    return files


def _write_archive(path: Path, packages: Sequence[str]) -> None:
    """Zip the packages' sources reproducibly, so that an unchanged kit is not uploaded again."""
    contents = {}
    for package in packages:
        for source in (PACKAGE_ROOT / package).rglob("*"):
            relative_path = source.relative_to(PACKAGE_ROOT)
            is_hidden = any(part.startswith(".") for part in relative_path.parts)
            if source.suffix in SOURCE_SUFFIXES and not is_hidden:
                contents[relative_path.as_posix()] = source.read_bytes()
    for name in LEAFLET_FILES:
        resource = resources.files(LEAFLET_PACKAGE).joinpath(name)
        contents[f"{LEAFLET_PACKAGE.replace('.', '/')}/{name}"] = resource.read_bytes()
    with zipfile.ZipFile(path, "w") as archive:
        for name in sorted(contents):
            archive.writestr(zipfile.ZipInfo(name), contents[name], zipfile.ZIP_DEFLATED)


def _write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
