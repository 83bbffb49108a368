"""The report's directory: index.html, shared assets, and a page and a GeoJSON file a slide."""

import hashlib
import json
import logging
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from panda_kit import __version__
from panda_kit.bundle import Bundle
from panda_kit.errors import KitError
from panda_kit.grading.results import SlideResult
from panda_kit.inference.attribution import SlideAttribution
from panda_kit.outputs import LegacyCheck, check_output, is_replaceable, remove_output, write_output
from panda_kit.report.cohort_data import PENDING_STATUS, CohortEntry, create_entry, read_entries
from panda_kit.report.cohort_page import build_cohort_data, render_cohort_page
from panda_kit.report.geojson import build_geojson
from panda_kit.report.layers import compute_heatmap_sources
from panda_kit.report.legacy import is_legacy_geojson, is_legacy_page, read_legacy_entries
from panda_kit.report.rendering import read_assets
from panda_kit.report.slide_page import render_slide_page
from panda_kit.report.tissue_images import ReportDetail
from panda_kit.slides import SlideRef

logger = logging.getLogger(__name__)

MAX_PAGE_STEM_LENGTH = 80
PAGE_DIGEST_LENGTH = 10
MAX_FIRST_LINE_LENGTH = 200


@dataclass(frozen=True)
class Report:
    """Writes a report by the output rule, and keeps the pages of slides from earlier runs.

    Attributes:
        directory: The report's directory, which is created when needed.
        bundle: The bundle that grades the slides.
        overwrite: Whether to replace files that the kit did not write, or that have changed.
        detail: "full" for the tissue at 1 µm/px, or "light" for an overview only.
    """

    directory: Path
    bundle: Bundle
    overwrite: bool = False
    detail: ReportDetail = "full"

    @property
    def index_path(self) -> Path:
        """The cohort page."""
        return self.directory / "index.html"

    @property
    def _data_path(self) -> Path:
        return self.directory / "assets" / "cohort-data.js"

    def check_writable(self, slides: Sequence[SlideRef] = ()) -> None:
        """Check before a run that the shared files and the pages of `slides` can be written.

        An edited GeoJSON file is no error: it is kept, and a warning is logged.

        Raises:
            KitError: The directory is not writable, or the output rule protects a file.
        """
        check_output(self.index_path, self.overwrite, is_legacy_page)
        for path in self._data_path, *self._get_assets():
            check_output(path, self.overwrite)
        for slide in slides:
            page_path = self._get_page_path(slide)
            check_output(page_path, self.overwrite, is_legacy_page)
            geojson_path = page_path.with_suffix(".geojson")
            if not self._can_replace_geojson(geojson_path):
                logger.warning(
                    "%s: has changed since panda-kit wrote it, so it is kept. Download the new "
                    "version from the slide's page, or pass --overwrite.",
                    geojson_path,
                )
        for name in "pages", "assets":
            self._check_directory(self.directory / name)

    def has_slide(self, slide: SlideRef, result: SlideResult) -> bool:
        """Return whether the slide's page and GeoJSON exist, and the page shows `result`."""
        page_path = self._get_page_path(slide)
        if not (page_path.is_file() and page_path.with_suffix(".geojson").is_file()):
            return False
        with page_path.open(encoding="latin-1") as file:
            return file.readline(MAX_FIRST_LINE_LENGTH) == self._build_first_line(result)

    def write_slide(
        self, slide: SlideRef, result: SlideResult, attribution: SlideAttribution
    ) -> None:
        """Write the page and the GeoJSON of a graded or low-quality slide.

        Raises:
            KitError: A file cannot be written.
        """
        page_path = self._get_page_path(slide)
        geojson_path = page_path.with_suffix(".geojson")
        regions = attribution.regions if result.prediction else []
        sources = compute_heatmap_sources(self.bundle.manifest, regions, attribution.tiled_slide)
        geojson = build_geojson(result, attribution.tiled_slide, sources[0] if sources else None)
        page = render_slide_page(
            self.bundle,
            slide,
            result,
            attribution,
            sources=sources,
            geojson=geojson,
            page_name=page_path.name,
            detail=self.detail,
        )
        # The GeoJSON comes first, because is_legacy_geojson reads the page that it belongs to.
        if self._can_replace_geojson(geojson_path):
            text = json.dumps(geojson, separators=(",", ":"))
            self._write_text(geojson_path, text, is_legacy_geojson)
        self._write_text(page_path, self._build_first_line(result) + page, is_legacy_page)

    def write_cohort(self, slides: Sequence[SlideRef], results: Sequence[SlideResult]) -> None:
        """Write the cohort page: these slides, and the other slides of earlier runs.

        A run calls this whenever it saves its tables, so a row links only to a page that shows
        the row's result.

        Raises:
            KitError: A file cannot be written.
        """
        entries = [
            self._create_row(slide, result) for slide, result in zip(slides, results, strict=True)
        ]
        for slide, entry in zip(slides, entries, strict=True):
            if entry.isup_grade is None and entry.status != PENDING_STATUS and not entry.page:
                self._remove_page(slide)
        current_ids = {entry.image_id for entry in entries}
        entries += [
            entry.model_copy(update={"is_from_earlier_run": True})
            for entry in self.read_entries()
            if entry.image_id not in current_ids
        ]
        for path, text in self._get_assets().items():
            if not path.is_file() or path.read_bytes() != text.encode():
                self._write_text(path, text)
        self._write_text(self._data_path, build_cohort_data(entries).to_script())
        page = "<!doctype html>\n" + render_cohort_page(self.bundle, entries)
        self._write_text(self.index_path, page, is_legacy_page)

    def read_entries(self) -> list[CohortEntry]:
        """Return the slides that the report lists, except those whose page has been deleted."""
        if is_legacy_page(self.index_path):
            entries = read_legacy_entries(self.index_path)
        else:
            entries = read_entries(self._data_path) if self._data_path.is_file() else []
        pages_directory = self.directory / "pages"
        return [
            entry for entry in entries if not entry.page or (pages_directory / entry.page).is_file()
        ]

    def _create_row(self, slide: SlideRef, result: SlideResult) -> CohortEntry:
        fields = dict(create_entry(result, self.bundle.label))
        fields["patient_id"] = slide.patient_id
        fields["note"] = result.reason or None
        if self.has_slide(slide, result):
            fields["page"] = self._get_page_path(slide).name
        return CohortEntry(**fields)

    def _remove_page(self, slide: SlideRef) -> None:
        """Delete the unchanged files that show a grade which the slide no longer has."""
        page_path = self._get_page_path(slide)
        if page_path.is_file():
            remove_output(page_path.with_suffix(".geojson"), is_legacy_geojson)
            remove_output(page_path, is_legacy_page)

    def _can_replace_geojson(self, path: Path) -> bool:
        return self.overwrite or is_replaceable(path, is_legacy_geojson)

    def _get_assets(self) -> dict[Path, str]:
        return {self.directory / "assets" / name: text for name, text in read_assets().items()}

    def _get_page_path(self, slide: SlideRef) -> Path:
        """Return a path that is valid and unique on any file system, case-insensitive or not."""
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", slide.image_id)[:MAX_PAGE_STEM_LENGTH]
        digest = _compute_digest(slide.image_id)[:PAGE_DIGEST_LENGTH]
        return self.directory / "pages" / f"{stem}.{digest}.html"

    def _build_first_line(self, result: SlideResult) -> str:
        """Return the doctype, and a comment with a digest of everything that the page shows."""
        inputs = (
            __version__,
            self.bundle.digest,
            self.detail,
            result.slide_signature,
            create_entry(result, self.bundle.label).model_dump_json(),
        )
        return f"<!doctype html><!-- panda-kit slide {_compute_digest(inputs)} -->\n"

    def _check_directory(self, directory: Path) -> None:
        directory = directory.absolute()
        nearest_existing = next(path for path in (directory, *directory.parents) if path.exists())
        try:
            tempfile.TemporaryFile(dir=nearest_existing).close()
        except OSError as error:
            raise KitError(f"{self.directory}: cannot be written ({error.strerror})") from error

    def _write_text(
        self, path: Path, text: str, is_legacy_output: LegacyCheck | None = None
    ) -> None:
        try:
            with write_output(path, self.overwrite, is_legacy_output) as temporary_path:
                temporary_path.write_bytes(text.encode("utf-8", "backslashreplace"))
        except OSError as error:
            raise KitError(f"{path}: cannot be written ({error.strerror})") from error


def _compute_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
