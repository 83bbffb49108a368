"""Decide at start-up whether each backbone runs eagerly or fused."""

import copy
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from panda_kit.bundle import Manifest, Step
from panda_kit.errors import summarise_error
from panda_kit.inference.devices import get_device_name
from panda_kit.inference.runtimes.fused.folding import fold_encoder
from panda_kit.inference.runtimes.probe_images import PROBE_SIDE_PX, render_probe_images
from panda_kit.inference.runtimes.torch_runtime import BackboneReplica

logger = logging.getLogger(__name__)

EncodeFunction = Callable[[Tensor], Tensor]

# An architecture is fused if its eager passes would take this long, which repays the Triton
# kernels, and also compiled if they would take long enough to repay `torch.compile`.
MIN_SECONDS_TO_FUSE = 60.0
MIN_SECONDS_TO_COMPILE = 600.0
ASSUMED_BAG_SIZE = 100  # tiles, for a tiling that keeps all of a slide's tissue
# The fused features' relative error against fp32 may be the larger of these two.
MAX_RELATIVE_ERROR = 0.005
MAX_ERROR_OVER_EAGER = 2.0
TIMED_RUN_COUNT = 2


class FusionSelector:
    """Builds fused encoders, and accepts those that agree with the eager path and are faster.

    Args:
        slide_count: How many slides' worth of passes each device is expected to run.

    Attributes:
        notes: For each backbone that was tried, the choice, its reason and both timings.
    """

    def __init__(self, slide_count: float) -> None:
        self.slide_count = slide_count
        self.notes: list[str] = []
        self._compiled_functions: dict[tuple[str, torch.device], Callable[..., Tensor]] = {}

    @torch.inference_mode()
    def select_encoder(
        self, replica: BackboneReplica, manifest: Manifest, step: Step
    ) -> EncodeFunction | None:
        """Return the fused encoder of a replica of `step`, or None if it is to run eagerly."""
        label = f"Step {step.name} on {get_device_name(replica.device)}"
        try:
            fused_encoder, outcome = self._compare_paths(replica, manifest, step)
        except Exception as error:  # tracing and compiling raise many types for unknown layers
            logger.debug("%s could not be fused", label, exc_info=True)
            fused_encoder = None
            outcome = f"using eager, since the fused path failed ({summarise_error(error)})"
        self.notes.append(f"{label}: {outcome}.")
        logger.info("%s", self.notes[-1])
        return fused_encoder

    def _compare_paths(
        self, replica: BackboneReplica, manifest: Manifest, step: Step
    ) -> tuple[EncodeFunction | None, str]:
        image_size = manifest.get_image_size(step)
        pixels = build_probe_batch(image_size, replica.batch_size, replica.device)
        eager_encoder = partial(replica.encode_batch, use_fp16=True)
        eager_seconds = time_image(eager_encoder, pixels)
        timings = f"eager {eager_seconds * 1e3:.3g} ms an image"
        run_seconds = eager_seconds * self.slide_count * _count_shared_images(manifest, step)
        if run_seconds < MIN_SECONDS_TO_FUSE:
            return None, f"{timings}; using eager, since the run is too short to repay fusing"

        fused_encoder: EncodeFunction
        fused_encoder = folded = fold_encoder(replica.encoder, image_size)
        path_name = "fused"
        if run_seconds >= MIN_SECONDS_TO_COMPILE:
            key = _get_architecture(manifest, step), replica.device
            if key not in self._compiled_functions:
                self._compiled_functions[key] = compile_architecture(folded)
            fused_encoder = CompiledEncoder(folded, self._compiled_functions[key], len(pixels))
            path_name = "fused and compiled"
        fused_seconds = time_image(fused_encoder, pixels)
        timings += f", {path_name} {fused_seconds * 1e3:.3g} ms"

        # The first and last images stand for the batch, which in fp32 needs twice the memory.
        expected = replica.encode_batch(pixels[[0, -1]], use_fp16=False)
        eager_error = _compute_relative_error(eager_encoder(pixels)[[0, -1]], expected)
        fused_error = _compute_relative_error(fused_encoder(pixels)[[0, -1]], expected)
        max_error = max(MAX_RELATIVE_ERROR, MAX_ERROR_OVER_EAGER * eager_error)
        if not fused_error <= max_error:  # true for NaN too
            reason = f"the fused error of {fused_error:.2g} exceeds {max_error:.2g}"
            return None, f"{timings}; using eager, since {reason}"
        if fused_seconds >= eager_seconds:
            return None, f"{timings}; using eager, since it is faster"
        return fused_encoder, f"{timings}; using {path_name}"


class CompiledEncoder:
    """One member's weights, for a compiled function that all members of an architecture share.

    Args:
        folded: The member's folded encoder. It runs the batches of other sizes, each of which
            would need a compilation of its own.
        compiled_function: The result of `compile_architecture`.
        batch_size: The number of images that the compiled function takes.
    """

    def __init__(
        self, folded: nn.Module, compiled_function: Callable[..., Tensor], batch_size: int
    ) -> None:
        self.folded = folded
        self.compiled_function = compiled_function
        self.batch_size = batch_size
        self.weights = dict(folded.named_parameters()) | dict(folded.named_buffers())

    def __call__(self, pixels: Tensor) -> Tensor:
        """Encode (images, height, width, 3) pixels."""
        if len(pixels) == self.batch_size:
            return self.compiled_function(self.weights, pixels)
        return self.folded(pixels)


def compile_architecture(folded: nn.Module, **options: Any) -> Callable[..., Tensor]:
    """Return a function of (weights, pixels) that `torch.compile` compiles on its first call."""
    # Passing the template's own tensors would specialise the compilation to that member.
    template = copy.deepcopy(folded)

    def encode_with_weights(weights: dict[str, Tensor], pixels: Tensor) -> Tensor:
        return functional_call(template, weights, (pixels,))

    return torch.compile(encode_with_weights, fullgraph=True, dynamic=False, **options)


def build_probe_batch(image_size: int, batch_size: int, device: torch.device) -> Tensor:
    """Return (batch_size, image_size, image_size, 3) synthetic tissue, with no two images alike."""
    probe = render_probe_images(PROBE_SIDE_PX)[0].to(device)
    repeat_count = math.ceil(image_size / PROBE_SIDE_PX)
    canvas = probe.repeat(repeat_count, repeat_count, 1)
    # Small images start at the probe's centre, which is tissue.
    shifts = [index - PROBE_SIDE_PX // 2 + image_size // 2 for index in range(batch_size)]
    return torch.stack(
        [canvas.roll((shift, shift), (0, 1))[:image_size, :image_size] for shift in shifts]
    )


def time_image(encode: EncodeFunction, pixels: Tensor) -> float:
    """Return the seconds for each image of a batch, in the best run after one to warm up."""
    durations = []
    for _ in range(1 + TIMED_RUN_COUNT):
        start_time = time.perf_counter()
        encode(pixels)[0, 0, 0].item()  # waits for the device
        durations.append(time.perf_counter() - start_time)
    return min(durations[1:]) / len(pixels)


def _compute_relative_error(feature_maps: Tensor, expected_maps: Tensor) -> float:
    """Compare the features after average pooling, since errors that it removes reach no score."""
    expected = expected_maps.mean(1)
    return float((feature_maps.float().mean(1) - expected).norm() / expected.norm())


def _get_architecture(manifest: Manifest, step: Step) -> str:
    """Return a key that is equal for steps whose encoders differ only in their weights."""
    network = step.network
    return repr((network.input, network.backbone, network.pooling, manifest.get_image_size(step)))


def _count_shared_images(manifest: Manifest, step: Step) -> int:
    """Count the images of one slide that pass through any backbone of this step's architecture."""
    architecture = _get_architecture(manifest, step)
    image_count = 0
    for other_step in manifest.steps:
        if not other_step.tiling or _get_architecture(manifest, other_step) != architecture:
            continue
        images_per_pass = 1
        if other_step.network.input.layout == "bag":
            images_per_pass = manifest.get_tile_count(other_step) or ASSUMED_BAG_SIZE
        pass_count = manifest.get_grid_count(other_step) * len(other_step.views)
        image_count += pass_count * images_per_pass
    return image_count
