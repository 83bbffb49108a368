"""Grading from Python."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from panda_kit.api.grade import Grade, GradeSource
from panda_kit.bundle import Bundle, BundleSelection, Manifest, open_bundles
from panda_kit.bundle.rules import CombineMethod
from panda_kit.errors import FailureKind, KitError, LowQualityError, SlideError, summarise_error
from panda_kit.execution.worker import WorkerError
from panda_kit.execution.worker_pool import WorkerPool, create_reader_pool
from panda_kit.files import expand_path
from panda_kit.grading.local_dispatcher import LocalDispatcher, get_default_reader_count
from panda_kit.grading.progress import RunProgress
from panda_kit.grading.result_tables import DETAILS_COLUMNS, build_details_row
from panda_kit.grading.scheduler import PassScheduler, SlideTask
from panda_kit.grading.slide_stages import (
    TilesWithSignature,
    extract_slide_tiles,
    grade_tiles,
    read_tiles,
)
from panda_kit.inference.member_predictions import compute_member_predictions
from panda_kit.inference.options import GradingOptions, Precision, RuntimeName
from panda_kit.inference.predictor import Predictor
from panda_kit.inference.tta_selection import TtaMode, select_tta
from panda_kit.slides import MPP_POLICIES, MppPolicy, SlideRef, find_slides, open_array
from panda_kit.tiling import TiledSlide

if TYPE_CHECKING:
    import pandas as pd

SlidePath = str | PathLike[str]
INTEGER_COLUMNS = ("isup_grade", "core_count", "highest_core_isup_grade")


class Grader(Predictor):
    """Loads a bundle once, and grades any number of slides.

    Files are read in worker processes, so one that crashes its decoder raises `SlideError`. A
    grader can be used from several threads, in a notebook, and in a script without a main guard.

    Args:
        weights: A bundle's name or directory, a list of them, or a dict from them to their ratios
            in a blend. The default is the starter.
        combine: How several bundles are combined: "mean" or "vote".
        device: "auto", "cpu", "cuda" for every GPU, or "cuda:N" for one.
        runtime: "auto", "torch" or "openvino".
        precision: "auto", "fp32" or "bf16". "auto" is fp16 on a GPU and fp32 on a CPU.
        fast: Skip a slide's remaining passes once they are unlikely to change its grade.
        tta: Test-time augmentation: "none", "flips" or "all". The default is the bundle's own.
        quality_control: Whether to withhold the grade of a slide with unusable tissue.
        per_core: Also grade each core separately. A bundle with a tile model always does.

    Raises:
        KitError: A bundle cannot be opened, or an option is invalid on this machine.

    Example:
        >>> Grader("starter").grade("slide.tiff").isup_grade
    """

    def __init__(
        self,
        weights: BundleSelection | Bundle | None = None,
        *,
        combine: CombineMethod = "mean",
        device: str = "auto",
        runtime: RuntimeName = "auto",
        precision: Precision = "auto",
        fast: bool = False,
        tta: TtaMode | None = None,
        quality_control: bool = True,
        per_core: bool = False,
    ) -> None:
        if quality_control not in (True, False):  # the command's "off" would be true here
            raise KitError(f"quality_control must be True or False, got {quality_control!r}")
        bundle = weights if isinstance(weights, Bundle) else open_bundles(weights, combine)
        options = GradingOptions(
            device=device,
            runtime=runtime,
            precision=precision,
            fast=fast,
            quality_control=quality_control,
            per_core=per_core,
        )
        _get_reader_pool(os.getpid())  # the processes start while the networks load
        super().__init__(select_tta(bundle, tta), options)

    def grade(
        self,
        slide: SlidePath | np.ndarray,
        mpp: float | None = None,
        mpp_policy: MppPolicy = "check",
    ) -> Grade:
        """Grade one slide.

        Args:
            slide: A file, or a (height, width, 3) uint8 RGB array.
            mpp: The pixel size in µm per pixel. An array needs it.
            mpp_policy: For a file that states another pixel size than `mpp`, "check" rejects the
                file, "fallback" uses the file's value, and "override" uses `mpp`.

        Raises:
            NoTissueError: The slide has no tissue.
            LowQualityError: Quality control withheld the grade.
            SlideError: The slide cannot be graded for another reason.
        """
        start_time = time.monotonic()
        mpp = _validate_pixel_size(mpp, mpp_policy)
        manifest = self.bundle.manifest
        if isinstance(slide, np.ndarray):
            if mpp is None:
                raise KitError("mpp is required for an array: give its pixel size in µm per pixel")
            reference = SlideRef("array", Path("array"), mpp)
            read_slide = partial(_tile_array, slide, mpp, manifest, self.options)
            tiles = TilesWithSignature(read_slide(with_thumbnail=False), slide_signature="")
        else:
            reference = _create_reference(slide, mpp, mpp_policy).make_absolute()
            tiles = self._read_in_worker(reference)
            read_slide = partial(
                _tile_file, reference, tiles.slide_signature, manifest, self.options
            )

        task = SlideTask(reference, None, len(self.plan.passes))
        result, logits, regions = grade_tiles(self, task, tiles, with_attribution=True)
        if not result.prediction:
            raise LowQualityError(reference.path, result.reason)
        members = compute_member_predictions(manifest, logits)
        return Grade(
            isup_grade=result.prediction.isup_grade,
            score=result.prediction.score,
            cancer_probability=result.prediction.cancer_probability,
            passes=result.pass_count,
            seconds=time.monotonic() - start_time,
            probabilities=result.grade_probabilities,
            member_scores={member.step: member.score for member in members},
            usable_tissue_fraction=result.usable_tissue_fraction,
            quality_flags=result.quality_flags,
            measurements=result.measurements,
            source=GradeSource(self.bundle, logits, regions, read_slide),
        )

    def grade_many(
        self,
        slides: SlidePath | Iterable[SlidePath],
        mpp: float | None = None,
        mpp_policy: MppPolicy = "check",
        *,
        ids: SlidePath | None = None,
        workers: int | None = None,
    ) -> "pd.DataFrame":
        """Grade a cohort with a progress bar. A slide that fails gets a row with the reason.

        Args:
            slides: A directory, as for `panda-kit grade --input`, or any number of files.
            mpp: The pixel size in µm per pixel, as for `grade`.
            mpp_policy: As for `grade`.
            ids: A table that selects and orders the slides of a directory.
            workers: The number of reader processes; by default 2 to 4.

        Returns:
            One row for each slide, in order, with the columns of `NAME.details.csv`.
        """
        import pandas as pd

        mpp = _validate_pixel_size(mpp, mpp_policy)
        if isinstance(slides, str | PathLike):
            ids_path = None if ids is None else expand_path(ids)
            references = find_slides(expand_path(slides), ids_path, mpp, mpp_policy)
        elif ids is not None:
            raise KitError("ids selects slides from a directory, but slides is a list of files")
        else:
            references = [_create_reference(path, mpp, mpp_policy) for path in slides]

        # Files from different directories may share an id, so tasks are told apart by position.
        tasks = [replace(slide, image_id=str(index)) for index, slide in enumerate(references)]
        results = {}
        with (
            LocalDispatcher(
                self.bundle, self.options, worker_count=workers, inference=_InProcessInference(self)
            ) as dispatcher,
            RunProgress(len(tasks)) as progress,
        ):
            for result in dispatcher.iter_results(PassScheduler(tasks, {}, self.plan)):
                progress.add_result(result)
                results[int(result.image_id)] = result
        name = self.bundle.manifest.name
        rows = [
            build_details_row(slide, replace(results[index], image_id=slide.image_id), name)
            for index, slide in enumerate(references)
        ]
        table = pd.DataFrame(rows, columns=list(DETAILS_COLUMNS))
        return table.astype(dict.fromkeys(INTEGER_COLUMNS, "Int64"))

    def _read_in_worker(self, slide: SlideRef) -> TilesWithSignature:
        try:
            pool = _get_reader_pool(os.getpid())
            tiles, _ = pool.call(read_tiles, slide, self.bundle.manifest, self.options)
        except WorkerError as error:
            raise SlideError(slide.path, str(error), FailureKind.READER_FAILED) from error
        return tiles


class _InProcessInference:
    """An `InferenceBackend` that uses networks which are already loaded in this process."""

    capacity = 1

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._lock = threading.Lock()

    def load(self) -> str:
        return self._predictor.runtime.description

    def call(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
        with self._lock:
            start_time = time.monotonic()
            try:
                return function(self._predictor, *arguments), time.monotonic() - start_time
            except (RuntimeError, MemoryError) as error:  # such as a GPU out of memory
                raise KitError(f"inference failed ({summarise_error(error)})") from error

    def close(self) -> None:
        pass


@cache
def _get_reader_pool(process_id: int) -> WorkerPool:
    """Return the readers that a process's graders share. A forked child needs its own."""
    pool = create_reader_pool(get_default_reader_count())
    for _ in pool.workers:  # unpickling the function imports the slide libraries
        threading.Thread(target=pool.call, args=(id, read_tiles), daemon=True).start()
    return pool


def _validate_pixel_size(mpp: float | None, mpp_policy: MppPolicy) -> float | None:
    if mpp_policy not in MPP_POLICIES:
        raise KitError(f"mpp_policy must be one of {', '.join(MPP_POLICIES)}, got {mpp_policy!r}")
    return None if mpp is None else float(mpp)


def _create_reference(path: SlidePath, mpp: float | None, mpp_policy: MppPolicy) -> SlideRef:
    path = expand_path(path)
    return SlideRef(path.stem, path, microns_per_pixel=mpp, mpp_policy=mpp_policy)


def _tile_array(
    pixels: np.ndarray,
    mpp: float,
    manifest: Manifest,
    options: GradingOptions,
    with_thumbnail: bool = True,
) -> TiledSlide:
    return extract_slide_tiles(open_array(pixels, mpp), manifest, options, with_thumbnail)


def _tile_file(
    slide: SlideRef, expected_signature: str, manifest: Manifest, options: GradingOptions
) -> TiledSlide:
    tiles = read_tiles(slide, manifest, options, with_thumbnail=True)
    if tiles.slide_signature != expected_signature:
        raise SlideError(slide.path, "the file has changed since it was graded")
    return tiles.tiled_slide
