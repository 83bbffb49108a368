"""The journal: every result is appended as a line of JSON, so that a rerun resumes."""

import fcntl
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from panda_kit import __version__
from panda_kit.bundle import Bundle
from panda_kit.errors import KitError, OutputExistsError
from panda_kit.grading.journal_format import LINE_PREFIX, JournalEntry, ResultRecord, iter_entries
from panda_kit.grading.results import SlideResult
from panda_kit.inference.options import GradingOptions
from panda_kit.slides import SlideRef

FORMAT_1_VERSION = "0.1.0"


@dataclass(frozen=True)
class RunSettings:
    """Everything but the slide on which a result depends. `runtime` is a runtime's description."""

    bundle: Bundle
    options: GradingOptions
    runtime: str

    def compute_key(self, slide: SlideRef, slide_signature: str) -> str:
        """Return the journal key of a slide whose files have `slide_signature`."""
        options = (self.options.fast, self.options.quality_control, self.options.per_core)
        settings = (__version__, self.bundle.digest, options, self.runtime)
        return _hash_values(settings, slide_signature, slide.microns_per_pixel, slide.mpp_policy)

    def compute_format_1_key(self, slide: SlideRef) -> str:
        """Return the key of release 0.1.0, which covered only the files' sizes and times."""
        settings = (FORMAT_1_VERSION, self.bundle.digest, self.options.fast, self.runtime)
        return _hash_values(settings, slide.get_stat_signature(), slide.microns_per_pixel)


class JournalledResults(NamedTuple):
    """The last reusable result of each slide, by image id.

    Attributes:
        verified: Results whose slide and settings are unchanged.
        unverified: Grades from release 0.1.0, which stand only if reading the slide confirms them.
    """

    verified: dict[str, SlideResult]
    unverified: dict[str, SlideResult]


class Journal:
    """A journal file, locked against other runs while it is open.

    Args:
        path: `NAME.journal.jsonl`, which is created if it is absent.
        overwrite: Empty the file if it is not a journal.

    Raises:
        KitError: Another run holds the file, or it is not a journal.
    """

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path = path
        self._file = path.open("a+b", buffering=0)
        self._has_truncated_line = False
        try:
            self._lock_file()
            self._check_content(overwrite)
        except KitError:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.path.exists() and not self.path.stat().st_size:
            self.path.unlink()
        self._file.close()

    def load_results(self, slides: Sequence[SlideRef], settings: RunSettings) -> JournalledResults:
        """Return the results that can be reused. Slides that failed are left out, to be retried."""
        slides_by_id = {slide.image_id: slide for slide in slides if not slide.failure}

        @cache
        def compute_key(image_id: str, journal_format: int) -> str:
            slide = slides_by_id[image_id]
            if journal_format == 1:
                return settings.compute_format_1_key(slide)
            return settings.compute_key(slide, slide.compute_signature())

        results = JournalledResults(verified={}, unverified={})
        for entry in iter_entries(self.path):
            record = entry.result
            if record.status == "failed" or record.image_id not in slides_by_id:
                continue
            if entry.key == compute_key(record.image_id, entry.format):
                group = results.unverified if entry.format == 1 else results.verified
                group[record.image_id] = record.to_result(settings.bundle.manifest)
        return results

    def append_result(self, slide: SlideRef, result: SlideResult, settings: RunSettings) -> None:
        """Store `result` under the signature that its slide had when it was read."""
        key = settings.compute_key(slide, result.slide_signature)
        data = JournalEntry(key=key, result=ResultRecord.from_result(result)).encode_line()
        if self._has_truncated_line:
            data = b"\n" + data
            self._has_truncated_line = False
        while data:  # after a short write, the next one raises the error that caused it
            data = data[self._file.write(data) :]

    def _lock_file(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            reason = "another run is writing this output; wait for it, or choose another --output"
            raise KitError(f"{self.path}: {reason}") from None

    def _check_content(self, overwrite: bool) -> None:
        self._file.seek(0)
        first_line = self._file.read(len(LINE_PREFIX)).partition(b"\n")[0]
        if not LINE_PREFIX.startswith(first_line):
            if not overwrite:
                reason = "exists and is not a journal; choose another --output, or pass --overwrite"
                raise OutputExistsError(f"{self.path}: {reason}")
            self._file.truncate(0)
        self._file.seek(max(0, self.path.stat().st_size - 1))
        self._has_truncated_line = self._file.read(1) not in (b"", b"\n")


def _hash_values(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
