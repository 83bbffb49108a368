"""Run backbones on the CPU with OpenVINO, and cache them once compiled."""

import gc
import hashlib
import io
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from itertools import pairwise
from queue import SimpleQueue
from typing import Any
from zipfile import ZipFile

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from panda_kit import __version__
from panda_kit.bundle import Bundle, Step
from panda_kit.errors import KitError, summarise_error
from panda_kit.execution.resources import get_cpu_count
from panda_kit.execution.worker import Worker
from panda_kit.execution.worker_pool import DEFAULT_TIMEOUT_SECONDS
from panda_kit.execution.worker_server import is_worker_process
from panda_kit.files import get_cache_directory, write_atomically
from panda_kit.inference.runtimes.base import (
    EmbedFunction,
    ImageViews,
    ProgressCallback,
    ignore_progress,
)
from panda_kit.inference.runtimes.openvino_export import (
    EXPORT_VERSION,
    build_compile_config,
    export_compiled_backbone,
    ov,
)
from panda_kit.inference.runtimes.region_pooling import pool_feature_maps
from panda_kit.inference.runtimes.torch_runtime import TorchRuntime
from panda_kit.models.tta import View, apply_view

logger = logging.getLogger(__name__)

# The pixels processed at once: one mosaic occupies every core, while small tiles take one each.
MAX_CONCURRENT_PIXELS = 1536**2
# Backbones beyond this total release their working memory after each use.
MAX_RESIDENT_PIXELS = {"bf16": 6 * 1536**2, "f32": 1536**2}
MAX_CACHE_BYTES = 2e9


class OpenVinoRuntime:
    """A `Runtime` that compiles each backbone for this CPU.

    Args:
        use_bf16: Compute in bf16 instead of fp32. It is a `KitError` if the CPU has no bf16.
        allow_fallback: Run a backbone that OpenVINO cannot compile in torch, instead of raising.
        on_progress: Called after each image and each loaded backbone.

    Attributes:
        fallback_reasons: For each step that runs in torch, why it could not be compiled.
    """

    def __init__(
        self,
        use_bf16: bool = False,
        allow_fallback: bool = False,
        on_progress: ProgressCallback = ignore_progress,
    ) -> None:
        self.precision = "bf16" if use_bf16 else "f32"
        self.allow_fallback = allow_fallback
        self.on_progress = on_progress
        self.fallback_reasons: dict[str, str] = {}
        self._core = ov.Core()
        self._cpu_name = self._core.get_property("CPU", "FULL_DEVICE_NAME")
        self._cpu_capabilities = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if use_bf16 and "BF16" not in self._cpu_capabilities:
            raise KitError(f"precision bf16: this CPU ({self._cpu_name}) has no bf16; choose auto")
        self._compiler: Worker | None = None
        self._loaded_pixels = 0
        self._inference_lock = threading.Lock()  # `release_memory` must not overlap a request

    @property
    def description(self) -> str:
        """See `Runtime`."""
        precision = "bf16" if self.precision == "bf16" else "fp32"
        if self.fallback_reasons:
            return f"OpenVINO {precision} on CPU, and torch where that cannot compile"
        return f"OpenVINO {precision} on CPU"

    @property
    def notes(self) -> list[str]:
        """See `Runtime`."""
        return [
            f"Step {name} runs in torch, because OpenVINO cannot compile it ({reason})."
            for name, reason in self.fallback_reasons.items()
        ]

    def load_backbone(self, bundle: Bundle, step: Step, pooling: nn.Module) -> EmbedFunction:
        """See `Runtime`."""
        image_size = bundle.manifest.get_image_size(step)
        stream_count = max(1, min(get_cpu_count(), MAX_CONCURRENT_PIXELS // image_size**2))
        try:
            models = self._load_compiled_models(bundle, step, image_size, stream_count)
        except Exception as error:  # torch.export and OpenVINO raise many types for unknown layers
            return self._load_torch_fallback(bundle, step, pooling, error)
        self.on_progress()
        self._loaded_pixels += stream_count * image_size**2
        is_resident = self._loaded_pixels <= MAX_RESIDENT_PIXELS[self.precision]
        released_models = models[:-1] if is_resident else models
        is_bgr = step.network.input.channels == "bgr"

        def embed_images(images: ImageViews, regions_per_side: int) -> Tensor:
            with self._inference_lock:
                # One more chain than streams, so that the next image is ready when a stream is.
                chain_count = min(stream_count + 1, len(images))
                chains = [RequestChain(models, is_bgr) for _ in range(chain_count)]
                features = self._run_chains(chains, images, pooling, regions_per_side)
                for model in released_models:
                    model.release_memory()
            return features

        return embed_images

    def finish_loading(self) -> None:
        """See `Runtime`."""
        if self._compiler:
            self._compiler.close()
            self._compiler = None

    def _run_chains(
        self,
        chains: list["RequestChain"],
        images: ImageViews,
        pooling: nn.Module,
        regions_per_side: int,
    ) -> Tensor:
        """Run each image by itself, so that no result depends on a batch."""
        idle_chains: SimpleQueue[RequestChain] = SimpleQueue()
        for chain in chains:
            idle_chains.put(chain)

        @torch.inference_mode()
        def embed_image(image_view: tuple[np.ndarray, View]) -> Tensor:
            chain = idle_chains.get()
            try:
                return pool_feature_maps(pooling, chain.infer_image(*image_view), regions_per_side)
            finally:
                idle_chains.put(chain)

        features = []
        with ThreadPoolExecutor(len(chains)) as executor:
            for image_features in executor.map(embed_image, images):
                features.append(image_features)
                self.on_progress()
        return torch.cat(features)

    def _load_torch_fallback(
        self, bundle: Bundle, step: Step, pooling: nn.Module, error: Exception
    ) -> EmbedFunction:
        # Load in torch first, so that weights that do not fit the network are reported as that.
        runtime = TorchRuntime([torch.device("cpu")], use_fp16=False, on_progress=self.on_progress)
        embed_images = runtime.load_backbone(bundle, step, pooling)
        reason = summarise_error(error)
        if not self.allow_fallback:
            message = f"OpenVINO cannot compile it ({reason}); use --runtime torch"
            raise KitError(f"{bundle.get_weights_path(step)}: {message}") from error
        self.fallback_reasons[step.name] = reason
        logger.warning("%s", self.notes[-1])
        logger.debug("The compilation of step %s failed", step.name, exc_info=error)
        return embed_images

    def _load_compiled_models(
        self, bundle: Bundle, step: Step, image_size: int, stream_count: int
    ) -> list[Any]:
        cache_key = self._compute_cache_key(step, image_size, stream_count)
        try:
            archive = _read_cache(cache_key)
            if archive:
                return self._import_models(archive, stream_count)
        except (OSError, RuntimeError) as error:
            logger.debug("The cached compilation of step %s is unusable: %s", step.name, error)
        logger.debug("Compiling step %s with OpenVINO", step.name)
        arguments = bundle, step, image_size, self.precision, stream_count
        if is_worker_process():
            archive = export_compiled_backbone(*arguments)
        else:  # torch.export patches torch in every thread, and the caller may have other threads
            self._compiler = self._compiler or Worker("compiler", DEFAULT_TIMEOUT_SECONDS)
            archive = self._compiler.call(export_compiled_backbone, *arguments)
        try:
            _write_cache(cache_key, archive)
        except OSError as error:  # the next run only has to compile again
            logger.debug("The compilation of step %s was not cached: %s", step.name, error)
        gc.collect()  # the exported network is large, and has reference cycles
        return self._import_models(archive, stream_count)

    def _compute_cache_key(self, step: Step, image_size: int, stream_count: int) -> str:
        network = step.sha256, step.network, image_size, self.precision, stream_count
        processor = self._cpu_name, self._cpu_capabilities, get_cpu_count()
        versions = __version__, EXPORT_VERSION, ov.__version__, version("timm")
        return _compute_short_hash(repr((network, processor, versions)).encode())

    def _import_models(self, archive: bytes, stream_count: int) -> list[Any]:
        models = []
        with ZipFile(io.BytesIO(archive)) as entries:
            for precision in entries.namelist():
                config = build_compile_config(precision, stream_count)
                model_stream = io.BytesIO(entries.read(precision))
                models.append(self._core.import_model(model_stream, "CPU", config))
        return models


class RequestChain:
    """An inference request for each of a backbone's graphs, each reading the previous output.

    Args:
        models: The compiled graphs, in order.
        is_bgr: The backbone expects BGR.
    """

    def __init__(self, models: list[Any], is_bgr: bool = False) -> None:
        self.is_bgr = is_bgr
        self.requests = [model.create_infer_request() for model in models]
        for request, next_request in pairwise(self.requests):
            next_request.set_input_tensor(request.get_output_tensor())

    def infer_image(self, image: np.ndarray, view: View) -> Tensor:
        """Return an RGB image's (1, positions, features) map, which the next call overwrites."""
        pixels = self.requests[0].get_input_tensor().data[0]
        pixels[:] = apply_view(image, view)
        if self.is_bgr:
            cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR, pixels)
        for request in self.requests:
            request.start_async()
            request.wait()
        return torch.from_numpy(self.requests[-1].get_output_tensor().data)


def _compute_short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _format_cache_name(cache_key: str, archive: bytes) -> str:
    """Include the content's hash, so that a corrupt file is compiled again and never run."""
    return f"{cache_key}-{_compute_short_hash(archive)}"


def _read_cache(cache_key: str) -> bytes | None:
    for path in (get_cache_directory() / "compiled").glob(f"{cache_key}-*"):
        archive = path.read_bytes()
        if path.name == _format_cache_name(cache_key, archive):
            return archive
    return None


def _write_cache(cache_key: str, archive: bytes) -> None:
    """Add an entry, and delete the oldest entries beyond `MAX_CACHE_BYTES`."""
    directory = get_cache_directory() / "compiled"
    directory.mkdir(parents=True, exist_ok=True)
    with write_atomically(directory / _format_cache_name(cache_key, archive)) as temporary_path:
        temporary_path.write_bytes(archive)
    total_bytes = 0
    for path in sorted(directory.iterdir(), key=lambda path: path.stat().st_mtime, reverse=True):
        total_bytes += path.stat().st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink()
