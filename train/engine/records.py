"""The schema of every file that a run stores in order to resume.

The field names and aliases in this module are the stored keys. Do not rename them.
"""

import json
import logging
import pickle
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from panda_kit.errors import KitError
from panda_kit.files import write_atomically

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
History = list[dict[str, Any]]  # One row of `metrics.csv` per finished epoch.


class Record(BaseModel):
    """The base of all stored records."""

    model_config = ConfigDict(populate_by_name=True)

    format: int = FORMAT_VERSION


class RunState(Record):
    """`state.json`.

    Attributes:
        recipe: The recipe's name.
        stage: The stage in which the run paused or failed.
        cause: The error message, or the reason for a pause other than the time budget.
        bundle: The name of the bundle directory, once the run has finished.
    """

    state: Literal["running", "paused", "failed", "finished"]
    recipe: str
    stage: str | None = None
    cause: str | None = None
    bundle: str | None = None


class StageRecord(Record):
    """`stages/NAME.json`.

    Attributes:
        key: The digest of the finished stage's inputs.
        files: The SHA-256 of each file that the stage wrote.
        result: The stage's JSON result.
        partial_key: The digest of an unfinished stage's inputs.
        partial_result: The part of the result that the unfinished stage has computed.
    """

    key: str | None = None
    files: list[str | None] = []
    result: Any = None
    partial_key: str | None = Field(default=None, alias="begun")
    partial_result: dict[str, Any] = Field(default={}, alias="so_far")


class MetricsRecord(Record):
    """`stages/metrics.json`: the history of each network, by name."""

    histories: dict[str, History] = {}


class LabelsRecord(Record):
    """`stages/labels.json`: the digest of the labels that the exported bundle was trained on."""

    digest: str


class Checkpoint(Record):
    """`weights/NAME.checkpoint.pt`.

    Attributes:
        key: The digest of the training inputs.
        network: The state dict of the network; likewise `optimiser`, `scaler` and `average`.
        step: The number of optimiser steps taken.
        epoch_loss: The sum of the step losses of the current epoch.
        epoch_seconds: The duration of the current epoch so far.
        best: The state dicts of the best epochs, by epoch index, best first.
    """

    key: str
    name: str
    network: Any
    optimiser: Any
    scaler: Any
    average: Any = None
    step: int
    history: History
    epoch_loss: float
    epoch_seconds: float
    best: dict[int, Any]


RecordType = TypeVar("RecordType", bound=Record)


def read_record(path: Path, record_type: type[RecordType]) -> RecordType | None:
    """Return the JSON record at `path`, or None if the file is missing or corrupt.

    Raises:
        KitError: A newer format version wrote the file.
    """
    try:
        content = json.loads(path.read_bytes())
        _check_format_version(path, content)
        return record_type.model_validate(content)
    except FileNotFoundError:
        return None
    except ValueError:
        logger.warning("%s: not a valid record, so it is ignored", path)
        return None


def write_record(path: Path, record: Record) -> None:
    """Write a record atomically as JSON, with only the fields that were set."""
    content = {"format": record.format, **record.model_dump(by_alias=True, exclude_unset=True)}
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content) + "\n", encoding="utf-8")


def read_checkpoint(path: Path) -> Checkpoint:
    """Load a checkpoint onto the CPU.

    Raises:
        KitError: The file is corrupt, or a newer format version wrote it.
    """
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        _check_format_version(path, content)
        return Checkpoint.model_validate(content)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError, ValidationError) as error:
        raise KitError(f"{path}: corrupt checkpoint; delete it to restart this network") from error


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write a checkpoint atomically."""
    with write_atomically(path) as temporary_path:
        torch.save(dict(checkpoint), temporary_path)


def _check_format_version(path: Path, content: Any) -> None:
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise KitError(
            f"{path}: format {version} is newer than {FORMAT_VERSION}; upgrade panda-kit"
        )
