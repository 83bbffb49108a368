"""A slide that has been found and not yet opened, and the signatures of its files."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

from panda_kit.errors import FailureKind, SlideError
from panda_kit.slides.backends.sidecar_files import find_sidecar_files
from panda_kit.slides.pixel_size import MppPolicy
from panda_kit.slides.slide import Slide, open_slide

SAMPLE_BYTES = 8192
SAMPLE_COUNT = 12  # in each sampled file, from its first byte to its last
MAX_SAMPLED_FILE_COUNT = 16  # an OME-Zarr directory has a file for each chunk


@dataclass(frozen=True, slots=True)
class DiscoveryFailure:
    """Why a slide cannot be graded, known before it is opened."""

    kind: FailureKind
    reason: str


@dataclass(frozen=True, slots=True)
class SlideRef:
    """One slide of a cohort.

    Attributes:
        image_id: The slide's id in every table.
        path: Its file, or its directory for OME-Zarr.
        microns_per_pixel: The pixel size that the user gave, if any.
        failure: Set if the slide is missing or its id is ambiguous.
        series_paths: The other files of its DICOM series.
        mpp_policy: How `microns_per_pixel` and the file's own pixel size are reconciled.
        patient_id: Its patient in the ids table, if any.
    """

    image_id: str
    path: Path
    microns_per_pixel: float | None = None
    failure: DiscoveryFailure | None = None
    series_paths: tuple[Path, ...] = ()
    mpp_policy: MppPolicy = "check"
    patient_id: str | None = None

    def raise_for_failure(self) -> None:
        """Raise `failure` as a SlideError, if there is one."""
        if self.failure:
            raise SlideError(self.path, self.failure.reason, self.failure.kind)

    def open(self) -> Slide:
        """Open the slide with its pixel size and policy. Raises SlideError."""
        self.raise_for_failure()
        return open_slide(self.path, self.microns_per_pixel, self.mpp_policy)

    def make_absolute(self) -> "SlideRef":
        """Return a copy for a process that has another working directory."""
        series_paths = tuple(path.absolute() for path in self.series_paths)
        return replace(self, path=self.path.absolute(), series_paths=series_paths)

    def list_files(self) -> list[Path]:
        """Return every file of the slide. Some may not exist."""
        if self.path.is_dir():
            return sorted(
                Path(directory, name)
                for directory, _, names in os.walk(self.path)
                for name in names
                if name != ".DS_Store"
            )
        return [self.path, *self.series_paths, *find_sidecar_files(self.path)]

    def get_stat_signature(self) -> str:
        """Return the size and modification time of each file. Stored keys depend on its form."""
        if self.failure:
            return self.failure.reason
        return ",".join(map(_format_stat, self.list_files()))

    def compute_signature(self) -> str:
        """Return a hash of the slide's resolved path, file sizes, times and sampled content."""
        if self.failure:
            return self.failure.reason
        files = self.list_files()
        digest = hashlib.sha256(os.fsencode(os.path.realpath(self.path)))
        digest.update(",".join(map(_format_stat, files)).encode())
        for file in files[:: len(files) // MAX_SAMPLED_FILE_COUNT + 1]:
            digest.update(_sample_content(file))
        return digest.hexdigest()


def _format_stat(path: Path) -> str:
    try:
        stat = path.stat()
    except OSError:
        return "missing"
    return f"{stat.st_size}:{stat.st_mtime_ns}"


def _sample_content(path: Path) -> bytes:
    """Return evenly spaced samples of a file, or nothing if it cannot be read."""
    try:
        if not path.is_file():  # opening a named pipe would block
            return b""
        with path.open("rb", buffering=0) as file:
            last_offset = max(os.fstat(file.fileno()).st_size - SAMPLE_BYTES, 0)
            offsets = [last_offset * index // (SAMPLE_COUNT - 1) for index in range(SAMPLE_COUNT)]
            return b"".join(os.pread(file.fileno(), SAMPLE_BYTES, offset) for offset in offsets)
    except OSError:
        return b""
