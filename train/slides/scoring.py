"""Scores held-out slides with the grading code.

The tiles come from the slides, not from the lossy tile cache, so the scores equal the bundle's.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from panda_kit.bundle import Bundle, Manifest
from panda_kit.errors import KitError
from panda_kit.execution.time_budget import TimeBudgetExpiredError
from panda_kit.inference.ensemble import Ensemble, SlideInference
from panda_kit.inference.member_predictions import MemberPrediction, compute_member_predictions
from panda_kit.inference.pass_plan import Pass, build_pass_plan
from panda_kit.inference.runtimes.torch_runtime import TorchRuntime
from panda_kit.models.readout import Readout
from panda_kit.tiling import TiledSlide
from train.engine.fingerprints import compute_digest
from train.engine.records import StageRecord
from train.engine.run_directory import Run
from train.engine.trainer import CHECKPOINT_INTERVAL_SECONDS
from train.slides.cohort import LabelledSlide
from train.slides.reader_pool import ReaderPool, ReadFailure
from train.slides.reader_tasks import extract_tiles

TEST_MANIFEST_NAME = "the-test"  # The test set's stage is `score-the-test`.

Predictions = dict[str, list[MemberPrediction]]  # by image id
SlideLogits = tuple[LabelledSlide, Mapping[Pass, Sequence[float]]]
LogitsFunction = Callable[[Sequence[LabelledSlide]], Iterator[SlideLogits]]
_StoredPredictions = dict[str, list[dict[str, Any]]]


class PredictionRecord(BaseModel):
    """A `MemberPrediction` in `stages/score-NAME.json`. The field names are the stored keys."""

    step: str
    weight: float
    score: float
    cancer_probability: float | None
    bins: list[float] | None
    passes: list[float]

    @classmethod
    def from_prediction(cls, prediction: MemberPrediction) -> "PredictionRecord":
        """Convert a prediction to its stored form."""
        return cls(
            step=prediction.step,
            weight=prediction.weight,
            score=prediction.score,
            cancer_probability=prediction.cancer_probability,
            bins=prediction.bins,
            passes=prediction.pass_scores,
        )

    def to_prediction(self) -> MemberPrediction:
        """Convert the stored form to a prediction."""
        return MemberPrediction(
            step=self.step,
            weight=self.weight,
            score=self.score,
            cancer_probability=self.cancer_probability,
            bins=self.bins,
            pass_scores=self.passes,
        )


def score_slides(
    manifest: Manifest,
    slides: Sequence[LabelledSlide],
    run: Run,
    create_logits_function: Callable[[], LogitsFunction],
) -> Predictions:
    """Run the stage `score-NAME`, where NAME is the manifest's. It saves its progress regularly.

    Args:
        manifest: The members that predict.
        slides: The slides to score.
        run: The run directory.
        create_logits_function: Loads the networks. It is called only if the stage has to run.
    """
    stage_name = f"score-{manifest.name}"
    inputs = [manifest, [slide.key for slide in slides]]
    process_group = run.process_group

    def score_pending_slides() -> _StoredPredictions:
        key = compute_digest(inputs)
        record = process_group.run_on_main_process(
            lambda: run.read_stage_record(stage_name, StageRecord)
        )
        stored = record.partial_result if record and record.partial_key == key else {}
        compute_logits = create_logits_function()

        def score_shard() -> _StoredPredictions:
            pending_slides = [slide for slide in slides if slide.image_id not in stored]
            shard_logits = compute_logits(process_group.get_shard(pending_slides))
            return _collect_until_checkpoint(manifest, shard_logits)

        while len(stored) < len(slides):
            process_group.gather_results(run.time_budget.raise_if_expired)
            for shard_predictions in process_group.gather_results(score_shard):
                stored.update(shard_predictions)
            if process_group.is_main_process:
                run.write_stage_record(stage_name, StageRecord(begun=key, so_far=stored))
        return stored

    result = run.run_cached_stage(stage_name, inputs, score_pending_slides)
    return {
        image_id: [PredictionRecord.model_validate(entry).to_prediction() for entry in entries]
        for image_id, entries in result.items()
    }


def create_slide_grader(bundle: Bundle, run: Run, reader_pool: ReaderPool) -> LogitsFunction:
    """Return a function that reads slides and runs every pass of `bundle` on them."""
    ensemble = load_ensemble(bundle, run)
    passes = build_pass_plan(bundle.manifest).passes

    def compute_logits(slides: Sequence[LabelledSlide]) -> Iterator[SlideLogits]:
        for slide, inference in iter_inferences(ensemble, slides, run, reader_pool):
            yield slide, inference.compute_logits(passes)

    return compute_logits


def create_feature_grader(
    bundle: Bundle, feature_readers: Mapping[str, Callable[[LabelledSlide], np.ndarray]], run: Run
) -> LogitsFunction:
    """Return a function that runs a bundle's members on stored features, and on no backbone.

    Args:
        bundle: Its members are the heads of frozen models.
        feature_readers: For each member's name, returns a slide's (tiles, features).
        run: The run directory.
    """
    readouts = {}
    for step in bundle.manifest.members:
        readouts[step.name] = Readout(step.network, step.features)
        bundle.load_weights(step, "readout", readouts[step.name])

    @torch.inference_mode()
    def compute_slide_logits(slide: LabelledSlide) -> dict[Pass, list[float]]:
        logits = {}
        for step_pass in build_pass_plan(bundle.manifest).passes:
            features = torch.from_numpy(feature_readers[step_pass.step](slide))
            logits[step_pass] = readouts[step_pass.step](features).tolist()
        return logits

    return lambda slides: run.map_slides(run.stage, compute_slide_logits, slides, thread_count=1)


def iter_inferences(
    ensemble: Ensemble, slides: Sequence[LabelledSlide], run: Run, reader_pool: ReaderPool
) -> Iterator[tuple[LabelledSlide, SlideInference]]:
    """Read and tile slides in the background, and yield each with its lazy inference."""

    def read_slide(slide: LabelledSlide) -> TiledSlide | ReadFailure:
        return reader_pool.try_read(extract_tiles, slide.reference, ensemble.manifest.tilings)

    thread_count = run.process_group.thread_count
    for slide, outcome in run.map_slides(run.stage, read_slide, slides, thread_count):
        if isinstance(outcome, ReadFailure):
            raise slide.create_unreadable_error(outcome.reason)
        yield slide, SlideInference(ensemble, outcome)


def load_ensemble(bundle: Bundle, run: Run) -> Ensemble:
    """Load a bundle's networks onto this process's device."""
    device = run.process_group.device
    return Ensemble(bundle, TorchRuntime([device], use_fp16=device.type == "cuda"))


def _collect_until_checkpoint(
    manifest: Manifest, slide_logits: Iterator[SlideLogits]
) -> _StoredPredictions:
    """Consume `slide_logits` until it ends, the run pauses or progress should be saved."""
    stored = {}
    deadline = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
    with suppress(TimeBudgetExpiredError):
        for slide, logits in slide_logits:
            if not all(np.isfinite(values).all() for values in logits.values()):
                raise KitError(f"{manifest.name}: its score for {slide.image_id} is not finite")
            stored[slide.image_id] = [
                PredictionRecord.from_prediction(prediction).model_dump()
                for prediction in compute_member_predictions(manifest, logits)
            ]
            if time.monotonic() > deadline:
                break
    return stored
