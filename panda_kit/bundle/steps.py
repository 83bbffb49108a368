"""The steps of a manifest. Each step is one network and the source of its input."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from panda_kit.models.spec import DetectorHeadSpec, NetworkSpec
from panda_kit.models.tta import View
from panda_kit.specs import Spec

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]
OutputName = Literal[
    "tile_scores", "tile_logits", "tile_features", "tile_map", "slide_features", "logits", "score"
]


class StepInput(Spec, digest_tag="Feed"):
    """An output of an earlier step, averaged over that step's views.

    Attributes:
        step: The earlier step's name.
        output: Which output to read. `tile_map` is `tile_features` followed by each tile's column
            and row.
    """

    step: Name
    output: OutputName

    @property
    def is_per_tile(self) -> bool:
        """Whether the output has one row for each tile instead of one for the slide."""
        return self.output.startswith("tile_")


class ZoomWindowSpec(Spec, digest_tag="Closer"):
    """Replace each selected tile with smaller windows on its regions of highest blue ratio.

    Attributes:
        count: The number of windows in each tile.
        size: A window's side length in pixels.
    """

    count: PositiveInt
    size: int = Field(ge=16)


class Step(Spec, digest_tag="Step"):
    """The keys of a step in `manifest.json`. Construct a `BackboneStep` or a `ReadoutStep`.

    Attributes:
        name: The step's name, and the stem of its safetensors file.
        network: The network's architecture.
        tiling: The name of the tiling whose tiles the backbone reads.
        inputs: The earlier steps' outputs that this step reads.
        keep: Read only this many tiles: those with the highest `tile_scores` in `inputs`.
        closer: Read windows within the kept tiles instead of the tiles.
        sample: Read only this many tiles, drawn at random with `sha256` as the seed.
        views: The test-time augmentation (TTA) views and their weights.
        weight: The step's weight in the ensemble; 0 if only later steps use its output.
        features: The width of the readout's input. `write_bundle` sets it.
        sha256: The SHA-256 of the safetensors file. `write_bundle` sets it.
    """

    name: Name
    network: NetworkSpec
    tiling: Name | None = None
    inputs: tuple[StepInput, ...] = ()
    keep: PositiveInt | None = None
    closer: ZoomWindowSpec | None = None
    sample: PositiveInt | None = None
    views: dict[View, PositiveFloat] = Field(default={"identity": 1.0}, min_length=1)
    weight: float = Field(default=1.0, ge=0)
    features: int = Field(default=0, ge=0)
    sha256: str = ""

    @property
    def file_name(self) -> str:
        """The name of the step's safetensors file."""
        return f"{self.name}.safetensors"

    @model_validator(mode="after")
    def _validate_network(self) -> Self:
        outputs = [step_input.output for step_input in self.inputs]
        if "tile_map" in outputs[:-1]:
            raise ValueError(f"only the last of inputs may be tile_map, got {outputs}")
        if self.network.map and "tile_map" not in outputs:
            raise ValueError(f"network.map needs tile_map as the last of inputs, got {outputs}")
        if "tile_map" in outputs and not self.network.map:
            raise ValueError("network.map is required when inputs has tile_map")
        if self.weight and isinstance(self.network.head, DetectorHeadSpec):
            raise ValueError(
                f'weight must be 0 when network.head.kind is "{self.network.head.kind}", which '
                f"cannot grade, got {self.weight}"
            )
        return self


class BackboneStep(Step, digest_tag="Step"):
    """A step whose network reads the pixels of a tiling's tiles."""

    tiling: Name

    @model_validator(mode="after")
    def _validate_tile_selection(self) -> Self:
        outputs = [step_input.output for step_input in self.inputs]
        if self.network.backbone is None:
            raise ValueError(f'network.backbone is required when tiling is set ("{self.tiling}")')
        if self.keep and outputs != ["tile_scores"]:
            raise ValueError(f"keep needs exactly one input, of tile_scores, got {outputs}")
        if outputs and not self.keep:
            raise ValueError(f"keep is required when a step with a tiling has inputs ({outputs})")
        if self.closer and not self.keep:
            raise ValueError("keep is required when closer is set")
        if "shuffled" in self.views and self.network.input.layout == "bag":
            raise ValueError(
                'the view "shuffled" needs network.input.layout "rows" or "columns", got "bag"'
            )
        return self


class ReadoutStep(Step, digest_tag="Step"):
    """A step whose network has no backbone and reads earlier steps' outputs."""

    tiling: None = None

    @model_validator(mode="after")
    def _validate_inputs(self) -> Self:
        outputs = [step_input.output for step_input in self.inputs]
        if self.network.backbone:
            raise ValueError(
                f'tiling is required when network.backbone is set ("{self.network.backbone.name}")'
            )
        if not outputs:
            raise ValueError("inputs must not be empty in a step without a tiling")
        if len({step_input.is_per_tile for step_input in self.inputs}) > 1:
            raise ValueError(f"inputs must be all per tile or all per slide, got {outputs}")
        for key in ("keep", "closer", "sample"):
            value = getattr(self, key)
            if value is not None:
                raise ValueError(f"{key} is not allowed in a step without a tiling, got {value}")
        if list(self.views) != ["identity"]:
            raise ValueError(
                f'views must be "identity" in a step without a tiling, got {list(self.views)}'
            )
        return self


def build_step(keys: Any) -> BackboneStep | ReadoutStep:
    """Validate a step's keys as a `BackboneStep` if they name a tiling, else as a `ReadoutStep`."""
    if isinstance(keys, BackboneStep | ReadoutStep):
        return keys
    has_tiling = isinstance(keys, dict) and keys.get("tiling") is not None
    return (BackboneStep if has_tiling else ReadoutStep).model_validate(keys)
