"""The outputs of trained steps that later models train on, computed by the grading code."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from panda_kit.bundle import Bundle, Manifest, StepInput
from panda_kit.inference.ensemble import SlideInference
from train.engine.fingerprints import compute_digest
from train.engine.run_directory import Run
from train.slides.caches.base import SlideArrayCache, SlideArrays
from train.slides.cohort import LabelledSlide
from train.slides.reader_pool import ReaderPool
from train.slides.scoring import iter_inferences, load_ensemble


class StepOutputCache:
    """The outputs `step_inputs` of the steps of `manifest`, for each slide and grid."""

    def __init__(self, manifest: Manifest, step_inputs: Sequence[StepInput], run: Run) -> None:
        self.manifest = manifest
        self.step_inputs = step_inputs
        self.run = run
        self.grid_count = manifest.get_grid_count(manifest.get_step(step_inputs[0].step))
        digest = compute_digest(manifest, step_inputs)
        self._arrays = SlideArrayCache(run.cache_directory / f"outputs-{digest}")

    def read_outputs(self, slide: LabelledSlide, grid_index: int) -> np.ndarray:
        """Return the concatenated outputs, with one row per tile or one row for the slide."""
        return self._arrays.read_array(slide, grid_index)

    def fill_missing(self, slides: Sequence[LabelledSlide], reader_pool: ReaderPool) -> None:
        """Compute the outputs of the slides that have none yet."""

        def compute_arrays(shard: Sequence[LabelledSlide]) -> Iterator[SlideArrays]:
            ensemble = load_ensemble(Bundle(self.run.weights_directory, self.manifest), self.run)
            for slide, inference in iter_inferences(ensemble, shard, self.run, reader_pool):
                grid_indices = range(self.grid_count)
                yield slide, [self._compute_outputs(inference, index) for index in grid_indices]

        self._arrays.fill_missing(slides, self.run.process_group, compute_arrays)

    def _compute_outputs(self, inference: SlideInference, grid_index: int) -> np.ndarray:
        outputs = [inference.compute_output(source, grid_index) for source in self.step_inputs]
        return torch.cat(outputs, -1).numpy()
