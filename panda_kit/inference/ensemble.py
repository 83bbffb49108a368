"""A bundle's networks, connected to a slide's tiles and to each other."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from operator import attrgetter

import numpy as np
import torch

from panda_kit.bundle import Bundle, Step, StepInput
from panda_kit.inference.attribution import (
    RegionLogits,
    compute_quadrant_indices,
    find_attribution_steps,
)
from panda_kit.inference.pass_plan import Pass
from panda_kit.inference.runtimes import Runtime
from panda_kit.models.readout import Readout
from panda_kit.models.tta import resize_tiles
from panda_kit.tiling import TiledSlide, Tiles, arrange_tiles
from panda_kit.tiling.tiles import append_grid_coordinates


class Ensemble:
    """A bundle's loaded networks.

    Attributes:
        manifest: The bundle's manifest.
        readouts: Each step's pooling and head, which run in torch and fp32, by step name.
        encoders: The function that runs each step's backbone in the runtime, by step name.
    """

    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        self.manifest = bundle.manifest
        self.readouts = {}
        self.encoders = {}
        for step in self.manifest.steps:
            readout = Readout(step.network, step.features)
            bundle.load_weights(step, "readout", readout)
            self.readouts[step.name] = readout
            if step.tiling:
                self.encoders[step.name] = runtime.load_backbone(bundle, step, readout.pooling)


class SlideInference:
    """Runs an ensemble on one slide, and caches each pass's features so that none runs twice.

    Args:
        ensemble: The networks.
        slide: The slide's tiles.
        with_attribution: Also pool each mosaic by tile quadrant, for `iter_region_logits`.

    Attributes:
        features: For each pass that has run, the (image_count, feature_count) input of its readout.
    """

    def __init__(
        self, ensemble: Ensemble, slide: TiledSlide, with_attribution: bool = False
    ) -> None:
        self.ensemble = ensemble
        self.manifest = ensemble.manifest
        self.slide = slide
        self.with_attribution = with_attribution
        self.features: dict[Pass, torch.Tensor] = {}
        self._quadrant_logits: dict[Pass, torch.Tensor] = {}

    @torch.inference_mode()
    def compute_logits(self, passes: Sequence[Pass]) -> dict[Pass, list[float]]:
        """Return each pass's logits, followed by those of its step's detector if it has one."""
        self._compute_features(passes)
        return {pass_key: self._compute_pass_logits(pass_key) for pass_key in passes}

    @torch.inference_mode()
    def compute_output(self, step_input: StepInput, grid: int) -> torch.Tensor:
        """Return a step's output averaged over its views: one row a tile, or one for the slide."""
        step = self.manifest.get_step(step_input.step)
        weights = {Pass(step.name, grid, view): weight for view, weight in step.views.items()}
        self._compute_features(weights)
        weighted_outputs = [
            weight * self._compute_pass_output(step_input, pass_key)
            for pass_key, weight in weights.items()
        ]
        return torch.stack(weighted_outputs).sum(0) / sum(weights.values())

    @torch.inference_mode()
    def iter_region_logits(self, passes: Iterable[Pass]) -> Iterator[RegionLogits]:
        """Yield the attribution of `passes`. A grid whose features are not cached runs once."""
        last_passes = {(pass_key.step, pass_key.grid): pass_key for pass_key in passes}
        self._compute_features(last_passes.values())
        grid_counts = Counter(name for name, _ in last_passes)
        for name, grid in sorted(last_passes):
            member = self.manifest.get_step(name)
            steps = find_attribution_steps(self.manifest, member)
            weight = member.weight / grid_counts[name] / len(steps)
            for step in steps:
                yield self._compute_region_logits(step, grid, weight)

    def select_tiles(self, step: Step, grid: int) -> Tiles:
        """Return the tiles that `step` reads, directly or through its inputs."""
        if not step.tiling:
            return self.select_tiles(self.manifest.get_step(step.inputs[0].step), grid)
        tiles = self.slide.tiles[step.tiling][grid]
        if step.keep:
            tile_scores = self.compute_output(step.inputs[0], grid)[:, 0].numpy()
            tiles = tiles.select_top_k(tile_scores, step.keep)
        if step.closer:
            tiles = tiles.extract_zoom_windows(step.closer.count, step.closer.size)
        if step.sample and step.sample < len(tiles):
            tiles = tiles.select_top_k(_create_rng(step, grid).random(len(tiles)), step.sample)
        return tiles

    def _compute_pass_logits(self, pass_key: Pass) -> list[float]:
        logits = self.ensemble.readouts[pass_key.step](self.features[pass_key]).tolist()
        if detector := self.manifest.find_detector(self.manifest.get_step(pass_key.step)):
            detector_input = StepInput(step=detector.name, output="logits")
            logits += self.compute_output(detector_input, pass_key.grid)[0].tolist()
        return logits

    def _compute_pass_output(self, step_input: StepInput, pass_key: Pass) -> torch.Tensor:
        readout = self.ensemble.readouts[pass_key.step]
        features = self.features[pass_key]
        match step_input.output:
            case "tile_features":
                return features
            case "tile_map":
                tiles = self.select_tiles(self.manifest.get_step(pass_key.step), pass_key.grid)
                return torch.from_numpy(append_grid_coordinates(features.numpy(), tiles.boxes))
            case "tile_logits":
                return readout(features[:, None])
            case "tile_scores":
                return readout.compute_tile_scores(features)
            case "slide_features":
                return readout.compute_slide_features(features[None])
            case "logits":
                return readout(features[None])
            case "score":
                return readout.compute_scores(features[None])

    def _compute_region_logits(self, step: Step, grid: int, weight: float) -> RegionLogits:
        planned_passes = [Pass(step.name, grid, view) for view in step.views]
        passes = [pass_key for pass_key in planned_passes if pass_key in self.features]
        tiles = self.select_tiles(step, grid)
        if passes[0] in self._quadrant_logits:
            boxes = tiles.compute_quadrant_boxes()
            logits = [self._quadrant_logits[pass_key] for pass_key in passes]
        else:
            boxes = tiles.boxes
            readout = self.ensemble.readouts[step.name]
            logits = [readout(self.features[pass_key][:, None]) for pass_key in passes]
        view_weights = [step.views[pass_key.view] for pass_key in passes]
        mean_logits = np.average(torch.stack(logits).numpy(), axis=0, weights=view_weights)
        is_not_padding = boxes[:, 2] > 0  # a padding tile has an empty box
        return RegionLogits(
            step.name, boxes[is_not_padding], mean_logits[is_not_padding], weight, grid
        )

    def _compute_features(self, passes: Iterable[Pass]) -> None:
        missing_passes = sorted(set(passes) - self.features.keys())
        for name, step_passes in groupby(missing_passes, key=attrgetter("step")):
            step = self.manifest.get_step(name)
            if step.tiling:
                self._run_backbone(step, list(step_passes))
                continue
            for pass_key in step_passes:
                inputs = [self.compute_output(source, pass_key.grid) for source in step.inputs]
                self.features[pass_key] = torch.cat(inputs, dim=-1)

    def _run_backbone(self, step: Step, passes: list[Pass]) -> None:
        """Send all of a step's passes to the runtime in one call, so that it can batch them."""
        input_spec = step.network.input

        @cache
        def arrange_images(grid: int, is_shuffled: bool) -> tuple[np.ndarray, np.ndarray]:
            pixels = resize_tiles(self.select_tiles(step, grid).pixels, input_spec.tile_size)
            tile_order = np.arange(len(pixels))
            if is_shuffled:
                tile_order = _create_rng(step, grid).permutation(len(pixels))
                pixels = pixels[tile_order]
            return tile_order, arrange_tiles(pixels, input_spec.layout)

        image_views = []
        image_counts = []
        tile_orders = []
        for pass_key in passes:
            tile_order, images = arrange_images(pass_key.grid, pass_key.view == "shuffled")
            image_views += [(image, pass_key.view) for image in images]
            image_counts.append(len(images))
            tile_orders.append(tile_order)

        regions_per_side = 0
        if self.with_attribution and input_spec.layout != "bag":
            regions_per_side = 2 * math.isqrt(len(tile_orders[0]))
        # (image_count, 1 + region_count, feature_count): the whole image first, then its regions.
        pooled = self.ensemble.encoders[step.name](image_views, regions_per_side)

        readout = self.ensemble.readouts[step.name]
        pass_features = pooled.split(image_counts)
        for pass_key, tile_order, features in zip(passes, tile_orders, pass_features, strict=True):
            self.features[pass_key] = features[:, 0].clone()
            if regions_per_side:
                indices = compute_quadrant_indices(tile_order, input_spec.layout, pass_key.view)
                self._quadrant_logits[pass_key] = readout(features[0, 1:, None])[indices]


def _create_rng(step: Step, grid: int) -> np.random.Generator:
    """Seed with the step's checksum, which is the same on every machine and in any blend."""
    return np.random.default_rng([int(step.sha256[:16] or "0", 16), grid])
