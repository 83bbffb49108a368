"""Running a bundle's pass plan on a tiled slide."""

from pathlib import Path

import numpy as np

from panda_kit.bundle import Bundle
from panda_kit.errors import FailureKind, SlideError
from panda_kit.inference.aggregation import SlidePrediction, aggregate_logits
from panda_kit.inference.attribution import SlideAttribution, is_tile_model
from panda_kit.inference.core_inference import predict_cores
from panda_kit.inference.ensemble import Ensemble, SlideInference
from panda_kit.inference.member_predictions import PassLogits
from panda_kit.inference.options import GradingOptions
from panda_kit.inference.pass_plan import build_pass_plan
from panda_kit.inference.runtimes import create_runtime
from panda_kit.inference.runtimes.base import ProgressCallback, ignore_progress
from panda_kit.tiling import TiledSlide


class Predictor:
    """Loads a bundle's networks once, and computes the logits of any number of slides.

    Its methods are thread-safe. `on_progress` is called after each batch, for a watchdog.

    Attributes:
        bundle: The weights.
        options: The device, runtime and precision, and whether to stop early.
        plan: The order of the passes.
        runtime: The torch or OpenVINO runtime.
        ensemble: The loaded networks.
    """

    def __init__(
        self,
        bundle: Bundle,
        options: GradingOptions | None = None,
        on_progress: ProgressCallback = ignore_progress,
    ) -> None:
        self.bundle = bundle
        self.options = options or GradingOptions()
        self.plan = build_pass_plan(bundle.manifest)
        self.runtime = create_runtime(self.options, on_progress)
        try:
            self.ensemble = Ensemble(bundle, self.runtime)
        finally:
            self.runtime.finish_loading()

    def predict(
        self,
        path: Path,
        slide: TiledSlide,
        previous_logits: PassLogits | None = None,
        pass_count: int | None = None,
        with_attribution: bool = False,
    ) -> SlideAttribution:
        """Run the first `pass_count` passes of the plan, or fewer if `options.fast` allows.

        Each core is graded too if the bundle is a tile model, or if `slide` has its cores' tiles.

        Args:
            path: The slide's file, for error messages.
            slide: Its tiles.
            previous_logits: Passes that have already run, which are not repeated.
            pass_count: How many of the plan's passes to run; by default, all.
            with_attribution: Also compute the logits of each region.

        Raises:
            SlideError: A network's output is not finite.
        """
        logits = dict(previous_logits or {})
        inference = SlideInference(self.ensemble, slide, with_attribution)
        pass_count = pass_count or len(self.plan.passes)
        early_stops = self.plan.stages if self.options.fast else ()
        stops = [stage for stage in early_stops if len(logits) < stage < pass_count]
        for stop in [*stops, pass_count]:
            passes = [pass_key for pass_key in self.plan.passes[:stop] if pass_key not in logits]
            new_logits = inference.compute_logits(passes)
            if not all(np.isfinite(values).all() for values in new_logits.values()):
                reason = "the network's output is not a finite number"
                raise SlideError(path, reason, FailureKind.INFERENCE_FAILED)
            logits |= new_logits
            if self.is_final(logits):
                break
        regions = list(inference.iter_region_logits(logits)) if with_attribution else []
        core_predictions = self._predict_cores(path, inference, logits)
        return SlideAttribution(slide, logits, regions, core_predictions)

    def is_final(self, logits: PassLogits) -> bool:
        """Return whether a slide with these passes needs no more."""
        if len(logits) == len(self.plan.passes):
            return True
        return self.options.fast and aggregate_logits(self.bundle.manifest, logits).is_converged

    def _predict_cores(
        self, path: Path, inference: SlideInference, logits: PassLogits
    ) -> list[SlidePrediction | None]:
        slide = inference.slide
        if len(slide.cores.cores) < 2:  # a lone core has the slide's grade
            return []
        if is_tile_model(self.bundle.manifest):
            return predict_cores(inference, list(logits))
        if not self.is_final(logits):  # under a budget, slides' grades come first
            return []
        core_slides = map(slide.get_core_slide, range(len(slide.core_tiles)))
        return [self._predict_core(path, core) if core else None for core in core_slides]

    def _predict_core(self, path: Path, core_slide: TiledSlide) -> SlidePrediction:
        return aggregate_logits(self.bundle.manifest, self.predict(path, core_slide).logits)
