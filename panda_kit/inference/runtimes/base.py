"""The interface between an ensemble and the library that runs its backbones."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
from torch import Tensor, nn

from panda_kit.bundle import Bundle, Step
from panda_kit.models.tta import View

if TYPE_CHECKING:
    from panda_kit.models.encoder import Encoder

# Each (height, width, 3) uint8 RGB image, with the view in which the backbone is to see it.
ImageViews = Sequence[tuple[np.ndarray, View]]
# (images, regions_per_side) -> `pool_feature_maps` of each image, in fp32 on the CPU. Thread-safe.
EmbedFunction = Callable[[ImageViews, int], Tensor]
# Called after each batch and each loaded backbone, so that a watchdog can tell work from a hang.
ProgressCallback = Callable[[], None]


class Runtime(Protocol):
    """Loads backbones for one library, precision and set of devices."""

    @property
    def description(self) -> str:
        """For example "torch fp16 on Tesla T4". It is part of each journal key."""

    @property
    def notes(self) -> list[str]:
        """Sentences on the choices made while loading: fallbacks and start-up timings."""

    def load_backbone(self, bundle: Bundle, step: Step, pooling: nn.Module) -> EmbedFunction:
        """Load a step's backbone, and return the function that runs it and then `pooling`."""

    def finish_loading(self) -> None:
        """Release the resources that only `load_backbone` needs."""


def ignore_progress() -> None:
    """Do nothing; this is the default `ProgressCallback`."""


def load_encoder(bundle: Bundle, step: Step) -> "Encoder":
    """Build a step's encoder on the CPU, with the bundle's weights."""
    from panda_kit.models.encoder import build_encoder  # timm takes seconds to import

    encoder = build_encoder(step.network)
    bundle.load_weights(step, "encoder", encoder)
    return encoder
