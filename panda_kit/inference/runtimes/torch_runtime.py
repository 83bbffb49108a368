"""Run backbones in torch, on the CPU or on one or more GPUs."""

import copy
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import groupby, repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import cudnn
from torch.nn.utils import convert_conv2d_weight_memory_format

from panda_kit.bundle import Bundle, Step
from panda_kit.inference.devices import get_device_name
from panda_kit.inference.runtimes.base import (
    EmbedFunction,
    ImageViews,
    ProgressCallback,
    ignore_progress,
    load_encoder,
)
from panda_kit.inference.runtimes.region_pooling import pool_feature_maps
from panda_kit.models.tta import get_view_transform

if TYPE_CHECKING:
    from panda_kit.inference.runtimes.fused.selection import FusionSelector

CPU_BATCH_PIXELS = 4 * 256**2  # the activations stay in the CPU's caches
GPU_BATCH_PIXELS = 8 * 1536**2
GPU_WORKING_MEMORY_BYTES = 12e9  # with the weights and CUDA's context, the total is under 15 GB


class TorchRuntime:
    """A `Runtime` that splits each call's images evenly between its devices.

    Args:
        devices: The CPU, or one or more GPUs.
        use_fp16: Compute in fp16, and repeat in fp32 whatever overflows.
        on_progress: Called after each batch and each loaded backbone.
        fusion: Chooses between the eager and the fused path for each backbone on each device.
            Without it, all run eagerly.
    """

    def __init__(
        self,
        devices: list[torch.device],
        use_fp16: bool,
        on_progress: ProgressCallback = ignore_progress,
        fusion: "FusionSelector | None" = None,
    ) -> None:
        self.devices = devices
        self.fusion = fusion
        self.use_fp16 = use_fp16
        self.on_progress = on_progress
        device_names = " + ".join(map(get_device_name, devices))
        self.description = f"torch {'fp16' if use_fp16 else 'fp32'} on {device_names}"
        self._gpu_limits = GpuLimits([device for device in devices if device.type == "cuda"])

    @property
    def notes(self) -> list[str]:
        """See `Runtime`."""
        return self.fusion.notes if self.fusion else []

    def load_backbone(self, bundle: Bundle, step: Step, pooling: nn.Module) -> EmbedFunction:
        """See `Runtime`."""
        encoder = load_encoder(bundle, step)
        image_size = bundle.manifest.get_image_size(step)
        replicas = [
            BackboneReplica(
                encoder, pooling, device, self.use_fp16, image_size**2, self.on_progress
            )
            for device in self.devices
        ]
        for replica in replicas:
            if self.fusion:
                with self._gpu_limits:
                    replica.fused_encoder = self.fusion.select_encoder(
                        replica, bundle.manifest, step
                    )
        self.on_progress()

        def embed_images(images: ImageViews, regions_per_side: int) -> Tensor:
            with self._gpu_limits:
                return _embed_in_shards(replicas, images, regions_per_side)

        return embed_images

    def finish_loading(self) -> None:
        """See `Runtime`."""


class BackboneReplica:
    """A copy of one backbone and its pooling on one device.

    Args:
        encoder: Maps (images, height, width, 3) RGB to (images, positions, features).
        pooling: Maps (..., positions, features) to (..., pooled features).
        device: Where the copies run.
        use_fp16: Run the encoder under fp16 autocast.
        pixels_per_image: Determines the batch size, which is halved whenever memory runs out.
        on_progress: Called after each batch.

    Attributes:
        fused_encoder: If it is set, it runs in place of `encoder` in fp16.
    """

    def __init__(
        self,
        encoder: nn.Module,
        pooling: nn.Module,
        device: torch.device,
        use_fp16: bool,
        pixels_per_image: int,
        on_progress: ProgressCallback = ignore_progress,
    ) -> None:
        self.device = device
        self.use_fp16 = use_fp16
        self.on_progress = on_progress
        self.encoder: Any = copy.deepcopy(encoder).to(device)
        convert_conv2d_weight_memory_format(self.encoder, torch.channels_last)
        self.pooling = copy.deepcopy(pooling).to(device)
        self.fused_encoder: Callable[[Tensor], Tensor] | None = None
        batch_pixels = GPU_BATCH_PIXELS if device.type == "cuda" else CPU_BATCH_PIXELS
        self.batch_size = max(1, batch_pixels // pixels_per_image)

    @torch.inference_mode()
    def embed_images(self, images: ImageViews, regions_per_side: int = 0) -> Tensor:
        """Return `pool_feature_maps` of each image, in fp32 on the CPU. This is thread-safe."""
        features = self._embed_batches(images, regions_per_side, self.use_fp16)
        if self.use_fp16 and not features.isfinite().all():  # an activation exceeded fp16's range
            features = self._embed_batches(images, regions_per_side, use_fp16=False)
        return features

    def encode_batch(self, pixels: Tensor, use_fp16: bool) -> Tensor:
        """Run the encoder on (images, height, width, 3) pixels that are on the device."""
        if use_fp16 and self.fused_encoder:
            return self.fused_encoder(pixels)
        with torch.autocast(self.device.type, torch.float16, enabled=use_fp16):
            return self.encoder(pixels)

    def _embed_batches(self, images: ImageViews, regions_per_side: int, use_fp16: bool) -> Tensor:
        """Queue every batch before waiting for any, so that the GPU never waits for the CPU."""
        results = []
        done_count = 0
        done_event = torch.cuda.Event(blocking=True) if self.device.type == "cuda" else None
        while done_count < len(images):
            batch = images[done_count : done_count + self.batch_size]
            try:
                pixels = upload_views(batch, self.device)
                # One batch at a time is queued on a device, so that threads share its memory.
                with _get_device_lock(self.device):
                    feature_maps = self.encode_batch(pixels, use_fp16).float()
                    features = pool_feature_maps(self.pooling, feature_maps, regions_per_side)
                    results.append(features.to("cpu", non_blocking=True))
                    if done_event:
                        done_event.record(torch.cuda.current_stream(self.device))
                done_count += len(batch)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self.batch_size = len(batch) // 2
            self.on_progress()
        if done_event:  # waiting for the stream would also wait for other threads' batches
            done_event.synchronize()
        return torch.cat(results)


class GpuLimits:
    """A context that caps GPU memory and disables TF32, so that fp32 is exact.

    The settings belong to the whole process, so they are restored when the last thread exits.
    """

    def __init__(self, gpus: list[torch.device]) -> None:
        self._gpus = gpus
        self._lock = threading.Lock()
        self._user_count = 0
        self._restore_stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._user_count:
                for gpu in self._gpus:
                    self._apply_limits(gpu)
            self._user_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._restore_stack.close()

    def _apply_limits(self, gpu: torch.device) -> None:
        fraction = torch.cuda.get_per_process_memory_fraction(gpu)
        self._restore_stack.callback(torch.cuda.set_per_process_memory_fraction, fraction, gpu)
        max_bytes = torch.cuda.memory_allocated(gpu) + GPU_WORKING_MEMORY_BYTES
        total_bytes = torch.cuda.get_device_properties(gpu).total_memory
        torch.cuda.set_per_process_memory_fraction(min(fraction, max_bytes / total_bytes), gpu)
        self._restore_stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        cudnn.allow_tf32 = False


def upload_views(batch: ImageViews, device: torch.device) -> Tensor:
    """Upload each distinct image once, and return the (images, height, width, 3) views of them."""
    images_by_address = {image.ctypes.data: image for image, _ in batch}
    uploaded = _upload_images(list(images_by_address.values()), device)
    uploaded_by_address = dict(zip(images_by_address, uploaded, strict=True))
    views = []
    for view, group in groupby(batch, key=lambda image_view: image_view[1]):
        is_transposed, flipped_axes = get_view_transform(view)
        images = torch.stack([uploaded_by_address[image.ctypes.data] for image, _ in group])
        if is_transposed:
            images = images.transpose(1, 2)
        views.append(images.flip(flipped_axes))
    return torch.cat(views).contiguous()


def _upload_images(images: list[np.ndarray], device: torch.device) -> Tensor:
    """Copy on a stream of its own, which overlaps with the batches that are already queued."""
    shape = len(images), *images[0].shape
    pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.stack(images, out=pixels.numpy())
    if device.type != "cuda":
        return pixels
    compute_stream = torch.cuda.current_stream(device)
    upload_stream = _get_upload_stream(device)
    with torch.cuda.stream(upload_stream):
        uploaded = pixels.to(device, non_blocking=True)
    compute_stream.wait_stream(upload_stream)
    uploaded.record_stream(compute_stream)
    return uploaded


def _embed_in_shards(
    replicas: list[BackboneReplica], images: ImageViews, regions_per_side: int
) -> Tensor:
    if len(replicas) == 1:
        return replicas[0].embed_images(images, regions_per_side)
    shard_size = math.ceil(len(images) / len(replicas))
    shards = [images[start : start + shard_size] for start in range(0, len(images), shard_size)]
    with ThreadPoolExecutor(len(replicas)) as executor:
        features = executor.map(
            BackboneReplica.embed_images, replicas, shards, repeat(regions_per_side)
        )
        return torch.cat(list(features))


@cache
def _get_upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


_device_locks: dict[torch.device, threading.Lock] = {}


def _get_device_lock(device: torch.device) -> threading.Lock:
    return _device_locks.setdefault(device, threading.Lock())
