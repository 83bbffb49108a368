"""Specs of the training procedure: losses, optimiser and learning-rate schedule."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from panda_kit.isup import BIN_COUNT
from panda_kit.specs import Spec

UnitInterval = Annotated[float, Field(ge=0, le=1)]
ValuePerGrade = Annotated[tuple[PositiveFloat, ...], Field(min_length=6, max_length=6)]


class BinLossSpec(Spec, digest_tag="BinLoss"):
    """Binary cross-entropy on the ordinal bins, or on a detector's outputs."""

    head_kinds: ClassVar = ("ordinal", "coral", "reached", "any_cancer", "any_pattern")
    kind: Literal["bins"] = "bins"


class ClassLossSpec(Spec, digest_tag="ClassLoss"):
    """Cross-entropy, optionally with the mean-variance loss (Pan et al. 2018).

    Attributes:
        mean: Weight of half the squared error of the expected grade.
        variance: Weight of the variance of the predicted grade distribution.
        weights: Class weight of each ISUP grade.
    """

    head_kinds: ClassVar = ("classes",)
    kind: Literal["classes"] = "classes"
    mean: float = Field(default=0.0, ge=0)
    variance: float = Field(default=0.0, ge=0)
    weights: ValuePerGrade = (1.0,) * 6


class ScoreLossSpec(Spec, digest_tag="ScoreLoss"):
    """A regression loss. `kappa` is one minus the continuous QWK of the whole batch."""

    head_kinds: ClassVar = ("regression",)
    kind: Literal["squared", "huber", "log_cosh", "kappa"]


class PatternLossSpec(Spec, digest_tag="PatternLoss"):
    """Cross-entropy on the set of Gleason patterns that a label allows, with label smoothing."""

    head_kinds: ClassVar = ("patterns",)
    kind: Literal["patterns"] = "patterns"
    smoothing: UnitInterval = 0.0


LossSpec = Annotated[
    BinLossSpec | ClassLossSpec | ScoreLossSpec | PatternLossSpec, Field(discriminator="kind")
]


class AuxiliaryTaskSpec(Spec, digest_tag="Task"):
    """Additional head outputs that are used only in the training loss."""

    label: Literal["grade", "primary", "secondary", "gleason_sum"]
    form: Literal["bins", "classes"] = "bins"
    weight: PositiveFloat = 1.0

    @property
    def output_count(self) -> int:
        """The number of logits that the task adds to the head."""
        return BIN_COUNT + 1 if self.form == "classes" else BIN_COUNT


class CosineScheduleSpec(Spec, digest_tag="Cosine"):
    """Constant for the fraction `flat` of the epochs after warm-up, then cosine decay to zero."""

    kind: Literal["cosine"] = "cosine"
    flat: float = Field(default=0.0, ge=0, lt=1)


class StepScheduleSpec(Spec, digest_tag="Steps"):
    """Multiplies the learning rate by `factor` at each epoch count in `after`."""

    kind: Literal["steps"] = "steps"
    after: tuple[PositiveFloat, ...]
    factor: UnitInterval = 0.1


class ExponentialScheduleSpec(Spec, digest_tag="Exponential"):
    """Constant for `sustain` epochs, then decays by `factor` per epoch to the fraction `least`."""

    kind: Literal["exponential"] = "exponential"
    sustain: NonNegativeInt = 0
    factor: UnitInterval = 0.8
    least: UnitInterval = 0.0


class CyclicScheduleSpec(Spec, digest_tag="Cyclic"):
    """One triangular cycle per epoch, between the fraction `least` and the full learning rate."""

    kind: Literal["cyclic"] = "cyclic"
    least: UnitInterval = 0.05


class PlateauScheduleSpec(Spec, digest_tag="Plateau"):
    """Multiplies the learning rate by `factor` after every `patience` epochs with no new best."""

    kind: Literal["plateau"] = "plateau"
    patience: PositiveInt = 3
    factor: UnitInterval = 0.5


ScheduleSpec = Annotated[
    CosineScheduleSpec
    | StepScheduleSpec
    | ExponentialScheduleSpec
    | CyclicScheduleSpec
    | PlateauScheduleSpec,
    Field(discriminator="kind"),
]


class FitSpec(Spec, digest_tag="Fit"):
    """The hyperparameters of one network's training: a recipe's `fit` table.

    Attributes:
        batch_size: Examples per optimiser step, summed over all processes.
        micro_batch: Maximum examples per forward pass on one device.
        sync_norm: Synchronise batch-norm statistics across GPUs.
        frozen_norm: Keep the batch-norm running statistics fixed, and normalise with them.
        clip: Maximum gradient norm.
        frozen_epochs: Number of initial epochs in which the backbone's weights are frozen.
        half_size_epochs: Number of initial epochs on images of half the side length.
        centres: The loss of each named centre. Other centres use `loss`.
        drop_worst: Number of highest losses to ignore per batch (online uncertainty sample mining).
        consistency: Weight of the divergence between two augmentations of one slide.
        clustering: Weight of the tile-level loss on the `network.clustered` tiles. The slide-level
            loss has weight `1 - clustering`.
        average: Decay of an exponential moving average of the weights.
        watch: The validation metric that ranks epochs.
        keep_best: Number of best epochs to keep, each as an ensemble member. 0 keeps the last.
        patience: Stop early after this many epochs with no new best.
    """

    epochs: PositiveInt
    batch_size: PositiveInt
    micro_batch: PositiveInt | None = None
    precision: Literal["mixed", "fp32"] = "mixed"
    sync_norm: bool = False
    frozen_norm: bool = False

    optimiser: Literal["adam", "radam", "rmsprop", "over9000", "sgd"] = "adam"
    learning_rate: PositiveFloat
    warmup_epochs: float = Field(default=1.0, ge=0)
    schedule: ScheduleSpec = CosineScheduleSpec()
    weight_decay: float = Field(default=0.0, ge=0)
    clip: PositiveFloat | None = None
    frozen_epochs: NonNegativeInt = 0
    half_size_epochs: NonNegativeInt = 0

    loss: LossSpec = BinLossSpec()
    centres: dict[str, LossSpec] = Field(default_factory=dict)
    tasks: tuple[AuxiliaryTaskSpec, ...] = ()
    drop_worst: NonNegativeInt = 0
    consistency: float = Field(default=0.0, ge=0)
    clustering: UnitInterval = 0.0

    average: float | None = Field(default=None, gt=0, lt=1)
    watch: Literal["qwk", "pr_auc", "loss"] = "qwk"
    keep_best: NonNegativeInt = 0
    patience: PositiveInt | None = None

    @property
    def losses(self) -> list[LossSpec]:
        """The default loss, followed by the loss of each entry of `centres`."""
        return [self.loss, *self.centres.values()]

    @property
    def task_output_count(self) -> int:
        """The number of logits that the auxiliary tasks add to the head."""
        return sum(task.output_count for task in self.tasks)

    @property
    def has_kappa_loss(self) -> bool:
        """Whether any centre uses the kappa loss."""
        return any(loss.kind == "kappa" for loss in self.losses)

    @property
    def has_batch_dependent_loss(self) -> bool:
        """Whether an example's loss depends on the other examples of its batch."""
        return self.drop_worst > 0 or self.has_kappa_loss

    @model_validator(mode="after")
    def _validate_counts(self) -> Self:
        if self.drop_worst >= self.batch_size:
            raise ValueError(
                f"drop_worst ({self.drop_worst}) must be less than batch_size ({self.batch_size})"
            )
        if self.keep_best > self.epochs:
            raise ValueError(f"keep_best ({self.keep_best}) must not exceed epochs ({self.epochs})")
        if self.has_kappa_loss and self.batch_size == 1:
            raise ValueError('batch_size must be at least 2 for the loss "kappa", got 1')
        return self
