"""Writing a feature file for each slide of a cohort, on this machine or on a Dask cluster."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from panda_kit.analyses.feature_extractor import (
    SOURCE_KEY_ATTRIBUTE,
    FeatureExtractor,
    compute_source_key,
)
from panda_kit.analyses.feature_files import (
    SlideFeatures,
    import_h5py,
    read_feature_file,
    write_feature_file,
)
from panda_kit.bundle import Bundle
from panda_kit.errors import FailureKind, SlideError
from panda_kit.execution.prefetch import map_in_threads
from panda_kit.execution.worker import WorkerError
from panda_kit.inference.options import GradingOptions
from panda_kit.outputs import check_output, is_replaceable, write_output
from panda_kit.progress import create_progress_bar
from panda_kit.slides import SlideRef
from panda_kit.tables import write_table

SUMMARY_FILE = "features.csv"
SUMMARY_COLUMNS = ("image_id", "status", "tile_count", "failure_kind", "reason")


class ExportResult(NamedTuple):
    """What became of one slide. `failure_kind` is None if it has a current feature file."""

    image_id: str
    tile_count: int = 0
    is_resumed: bool = False
    failure_kind: FailureKind | None = None
    reason: str = ""


class Extractor(Protocol):
    """Where features are computed. `FeatureExtractor` documents the methods."""

    def get_capacity(self) -> int:
        """Return the number of concurrent slides."""

    def extract_slide(self, slide: SlideRef) -> SlideFeatures:
        """Return a slide's features, or raise SlideError."""

    def close(self) -> None:
        """Release the workers."""


class ClusterExtractor:
    """Runs a `FeatureExtractor` on each worker of a Dask cluster."""

    def __init__(
        self, address: str, bundle: Bundle, options: GradingOptions, worker_count: int | None
    ) -> None:
        from panda_kit.execution.cluster import DaskCluster
        from panda_kit.grading.dask_dispatcher import make_paths_absolute

        create_extractor = partial(
            _create_remote_extractor, make_paths_absolute(bundle), options, worker_count
        )
        self._cluster = DaskCluster(address, create_extractor)

    def get_capacity(self) -> int:
        """Return the number of concurrent slides that keeps the current workers busy."""
        return self._cluster.get_capacity()

    def extract_slide(self, slide: SlideRef) -> SlideFeatures:
        """Return a slide's features, or raise SlideError."""
        try:
            return self._cluster.call(FeatureExtractor.extract_slide, slide.make_absolute())
        except WorkerError as error:
            raise SlideError(slide.path, str(error), FailureKind.READER_FAILED) from error

    def close(self) -> None:
        """Disconnect from the cluster."""
        self._cluster.close()


def export_features(
    slides: Sequence[SlideRef],
    bundle: Bundle,
    output_directory: Path,
    options: GradingOptions,
    *,
    worker_count: int | None = None,
    scheduler_address: str | None = None,
    overwrite: bool = False,
) -> list[ExportResult]:
    """Write `ID.h5` for each slide that has no current one, and a table with a row for each slide.

    Args:
        slides: The slides to encode.
        bundle: A bundle from `build_encoder_bundle`.
        output_directory: Receives the files.
        options: The device, runtime and precision, and whether unusable tissue is left out.
        worker_count: The number of reader processes on each machine, or None for the default.
        scheduler_address: The Dask scheduler to use, or None for this machine.
        overwrite: Whether to replace files that the kit did not write, or that have changed.

    Returns:
        A result for each slide, in order.
    """
    import_h5py()
    check_output(output_directory / SUMMARY_FILE, overwrite)
    results = {}
    for slide in slides:
        try:
            slide.raise_for_failure()
        except SlideError as error:
            results[slide.image_id] = _build_failure(slide, error)
            continue
        path = _get_feature_path(output_directory, slide)
        tile_count = _count_current_tiles(path, slide, bundle, options)
        if tile_count:
            results[slide.image_id] = ExportResult(slide.image_id, tile_count, is_resumed=True)
        else:
            check_output(path, overwrite)
    pending_slides = [slide for slide in slides if slide.image_id not in results]
    if pending_slides:
        output_directory.mkdir(parents=True, exist_ok=True)
        extractor: Extractor
        if scheduler_address is None:
            extractor = FeatureExtractor(bundle, options, worker_count)
        else:
            extractor = ClusterExtractor(scheduler_address, bundle, options, worker_count)
        with closing(extractor):
            for result in _export_slides(extractor, pending_slides, output_directory, overwrite):
                results[result.image_id] = result
    ordered_results = [results[slide.image_id] for slide in slides]
    with write_output(output_directory / SUMMARY_FILE, overwrite) as temporary_path:
        write_table(temporary_path, SUMMARY_COLUMNS, map(_format_row, ordered_results))
    return ordered_results


def _export_slides(
    extractor: Extractor, slides: Sequence[SlideRef], output_directory: Path, overwrite: bool
) -> Iterator[ExportResult]:
    def export_slide(slide: SlideRef) -> ExportResult:
        try:
            slide_features = extractor.extract_slide(slide)
        except SlideError as error:
            return _build_failure(slide, error)
        with write_output(_get_feature_path(output_directory, slide), overwrite) as temporary_path:
            write_feature_file(temporary_path, slide_features)
        return ExportResult(slide.image_id, len(slide_features.features))

    # A result is one small tuple, so a long queue costs nothing and a slow slide blocks no other.
    results = map_in_threads(export_slide, slides, extractor.get_capacity(), len(slides))
    with closing(results), create_progress_bar("features", len(slides), unit="slide") as progress:
        for result in results:
            progress.update()
            yield result


def _create_remote_extractor(
    bundle: Bundle, options: GradingOptions, worker_count: int | None
) -> FeatureExtractor:
    bundle.check_files()  # as this machine sees them
    return FeatureExtractor(bundle, options, worker_count)


def _get_feature_path(output_directory: Path, slide: SlideRef) -> Path:
    return output_directory / f"{slide.image_id}.h5"


def _count_current_tiles(
    path: Path, slide: SlideRef, bundle: Bundle, options: GradingOptions
) -> int:
    """Return the number of tiles in an unchanged file made from the same inputs, or else 0."""
    if not (path.exists() and is_replaceable(path)):
        return 0
    slide_features = read_feature_file(path)
    source_key = slide_features.feature_attributes.get(SOURCE_KEY_ATTRIBUTE)
    is_current = source_key == compute_source_key(slide, bundle, options)
    return len(slide_features.features) if is_current else 0


def _build_failure(slide: SlideRef, error: SlideError) -> ExportResult:
    return ExportResult(slide.image_id, failure_kind=error.kind, reason=error.reason)


def _format_row(result: ExportResult) -> tuple[object, ...]:
    status = "failed" if result.failure_kind else "ok"
    if result.failure_kind == FailureKind.NO_TISSUE:
        status = "no_tissue"
    return result.image_id, status, result.tile_count, result.failure_kind, result.reason
