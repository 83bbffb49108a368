"""The JSON records that are stored on Kaggle.

Each alias is a stored key. It must not change, because kernels and datasets outlive a release.
"""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from panda_kit.errors import KitError, summarise_error

FORMAT_VERSION = 1
VERSION_FILE = "kit.json"
REPORT_FILE = "session.json"
SESSION_VARIABLE = "PANDA_KIT_SESSION"  # set by the first line of a training kernel's script
MAX_SESSION_SECONDS = 11.5 * 3600  # of Kaggle's 12 hours; the rest is for overruns and archiving


class StoredRecord(BaseModel):
    """A JSON object with a format number. Unknown keys are ignored."""

    model_config = ConfigDict(frozen=True, populate_by_name=True)

    format_version: int = Field(default=FORMAT_VERSION, alias="format")

    def to_json(self) -> str:
        """Serialise the record on one line, with its stored keys."""
        return self.model_dump_json(by_alias=True, exclude_none=True)

    @classmethod
    def parse_json(cls, text: str | bytes, source: object) -> Self:
        """Parse a record. `source` names its origin in error messages.

        Raises:
            KitError: The text is not such a record, or a newer panda-kit wrote it.
        """
        try:
            version = StoredRecord.model_validate_json(text).format_version
            if version > FORMAT_VERSION:
                raise KitError(
                    f"{source}: format {version} is newer than {FORMAT_VERSION}; upgrade panda-kit"
                )
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise KitError(f"{source}: corrupt: {summarise_error(error)}") from None

    @classmethod
    def read_file(cls, path: Path) -> Self | None:
        """Parse the record in a file, or return None if the file does not exist."""
        return cls.parse_json(path.read_bytes(), path) if path.is_file() else None


class DatasetVersion(StoredRecord):
    """`kit.json`: identifies a staged dataset. The visible run copies it to its output."""

    kit_version: str = Field(default="", alias="version")
    content_digest: str = Field(alias="content")


class TrainingSession(StoredRecord):
    """The parameters of one kernel run of a training, stored in its script's first line.

    Attributes:
        dataset_reference: `owner/slug` of the dataset that holds the kit and the recipe.
        number: The session's position in the training, from 1.
        content_digest: The digest that the mounted dataset must have.
        overrides: The recipe's `--set` values.
        budget_seconds: The time within which training must pause.
        use_gpu: Whether training runs on the kernel's GPUs.
    """

    dataset_reference: str = Field(alias="dataset")
    number: int = Field(default=1, alias="number")
    content_digest: str = Field(default="", alias="content")
    overrides: tuple[str, ...] = Field(default=(), alias="settings")
    budget_seconds: float = Field(default=MAX_SESSION_SECONDS, alias="seconds")
    use_gpu: bool = Field(default=True, alias="gpu")

    @property
    def kernel_reference(self) -> str:
        """`owner/slug` of its kernel. A kernel cannot mount its own output, so two alternate."""
        suffix = "a" if self.number % 2 else "b"
        return f"{self.dataset_reference}-{suffix}"

    @property
    def previous_session(self) -> Self | None:
        """The session whose output this one resumes, or None for the first."""
        return self.replace_number(self.number - 1) if self.number > 1 else None

    def replace_number(self, number: int) -> Self:
        """Return another session of the same training."""
        return self.model_copy(update={"number": number})


class TrainingState(StoredRecord):
    """The state file of a run directory.

    Attributes:
        state: How the run ended, or `running` if it was killed.
        stage: The stage in which it paused or failed.
        failure_reason: Why it failed.
    """

    state: Literal["running", "paused", "failed", "finished"] = Field(alias="state")
    stage: str | None = Field(default=None, alias="stage")
    failure_reason: str | None = Field(default=None, alias="cause")

    def mark_failed(self, failure_reason: str) -> Self:
        """Return this state as a failure with the given reason."""
        return self.model_copy(update={"state": "failed", "failure_reason": failure_reason})


class SessionReport(TrainingState):
    """`session.json`: the training's state at the end of a session, and which session it was."""

    dataset_reference: str = Field(alias="dataset")
    number: int = Field(alias="number")
