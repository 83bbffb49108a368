"""Specs of a recipe that trains an ensemble on slides and their grades."""

import math
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from panda_kit.bundle.rules import MeanRule, Rule
from panda_kit.bundle.steps import Name, ZoomWindowSpec
from panda_kit.models.spec import AttentionSpec, DetectorHeadSpec, NetVLADSpec, NetworkSpec
from panda_kit.models.tta import View
from panda_kit.specs import Spec
from panda_kit.tiling import TilingSpec
from train.specs.data import CohortRecipe
from train.specs.labels import CleaningRules, MaskAgreementSpec, ModelNames, RelabelSpec
from train.specs.learner import LearnerSpec, reject_options

Fold = int | None  # A member's held-out fold; None if it trains on every slide.


class EncoderSignature(NamedTuple):
    """Everything that determines a tile's features, except the backbone's weights."""

    network: NetworkSpec
    tiling: str
    views: dict[View, float]


class MemberGroupSpec(Spec, digest_tag="Voter"):
    """A model or stack, which yields one ensemble member for each held-out fold.

    Attributes:
        folds: The held-out folds. None means all; an empty list trains one member on all slides.
        weight: Each member's weight in the ensemble, or a list with one weight per fold.
    """

    folds: tuple[int, ...] | None = None
    weight: Annotated[float, Field(ge=0)] | tuple[PositiveFloat, ...] = 1.0

    @property
    def predicts_grade(self) -> bool:
        """Whether the members output a slide's grade, and not only tile scores."""
        return True


class TileSelectionSpec(Spec, digest_tag="Select"):
    """Restricts a model to the `keep` tiles that the earlier model `by` ranks highest."""

    by: Name
    keep: PositiveInt
    closer: ZoomWindowSpec | None = None


class ModelSpec(LearnerSpec, MemberGroupSpec, digest_tag="Model"):
    """One entry of a recipe's `models` table.

    Attributes:
        tiling: The name of the tiling that grading uses.
        training_tiling: The name of the tiling to train on, if it differs.
        most_tiles: Larger bags are randomly subsampled to this size in training.
        sample: Larger bags are randomly subsampled to this size in grading.
        start_from: An earlier model with the same backbone, which supplies the initial weights
            or, if `frozen` is set, the features.
        frozen: Train only the layers after the backbone, on cached features.
        copies: Number of cached feature sets per slide. The first is not augmented.
    """

    tiling: Name
    training_tiling: Name | None = None
    select: TileSelectionSpec | None = None
    most_tiles: PositiveInt | None = None
    sample: PositiveInt | None = None
    start_from: Name | None = None
    frozen: bool = False
    copies: PositiveInt = 3
    clean: CleaningRules = ()
    relabel: RelabelSpec | None = None

    @property
    def training_tiling_name(self) -> str:
        """The name of the tiling that the model trains on."""
        return self.training_tiling or self.tiling

    @property
    def trains_on_masks(self) -> bool:
        """Whether the targets are per tile, from label masks. Such a model only selects tiles."""
        return self.fit.loss.kind == "patterns"

    @property
    def is_detector(self) -> bool:
        """Whether the model trains on each slide's top-ranked tiles only."""
        return isinstance(self.network.head, DetectorHeadSpec)

    @property
    def predicts_grade(self) -> bool:
        """Whether the members output a slide's grade, and not only tile scores."""
        return not (self.trains_on_masks or self.is_detector)

    @property
    def encoder_signature(self) -> EncoderSignature:
        """The part of the model that produces tile features."""
        network = NetworkSpec(
            input=self.network.input, backbone=self.network.backbone, pooling=self.network.pooling
        )
        return EncoderSignature(network, self.tiling, self.views)

    @property
    def score_dependencies(self) -> list[str]:
        """The models whose out-of-fold scores clean or replace this model's labels."""
        rules = [*self.clean, self.relabel]
        return [name for rule in rules for name in getattr(rule, "by", ())]

    @property
    def weight_dependencies(self) -> list[str]:
        """The models whose trained networks this model uses."""
        names = [self.start_from] if self.start_from else []
        if self.select:
            names.append(self.select.by)
        return names

    def shares_encoder_with(self, other: "ModelSpec") -> bool:
        """Return whether two frozen models compute the same features from pretrained weights."""
        has_same_weights = self.pretrained == other.pretrained
        return has_same_weights and self.encoder_signature == other.encoder_signature

    @model_validator(mode="after")
    def _validate_tile_classifier(self) -> Self:
        if self.predicts_grade:
            return self
        condition = f'network.head.kind is "{self.network.head.kind}"'
        layout = self.network.input.layout
        if layout != "bag":
            raise ValueError(f'network.input.layout must be "bag" when {condition}, got "{layout}"')
        if self.weight:
            raise ValueError(f"weight must be 0 when {condition}, got {self.weight}")
        unsupported: dict[str, object] = {
            "frozen": self.frozen,
            "augment.mixup": self.augment.mixup,
            "fit.drop_worst": self.fit.drop_worst,
            "fit.clustering": self.fit.clustering,
        }
        if self.is_detector:
            unsupported |= {"fit.consistency": self.fit.consistency, "relabel": self.relabel}
        reject_options(unsupported, condition)
        return self

    @model_validator(mode="after")
    def _validate_frozen_backbone(self) -> Self:
        if self.network.map:
            if not self.frozen:
                raise ValueError("frozen must be true when network.map is set")
            reject_options({"augment.mixup": self.augment.mixup}, "network.map is set")
        if not self.frozen:
            return self
        if isinstance(self.network.pooling, AttentionSpec | NetVLADSpec):
            raise ValueError(
                f'network.pooling.kind "{self.network.pooling.kind}" has weights, which are not '
                "trained when frozen is true; use it as network.bag_pooling"
            )
        unsupported = {
            "select": self.select,
            "sample": self.sample,
            "fit.half_size_epochs": self.fit.half_size_epochs,
        }
        reject_options(unsupported, "frozen is true")
        return self

    @model_validator(mode="after")
    def _validate_tile_options(self) -> Self:
        if self.select:
            reject_options({"training_tiling": self.training_tiling}, "select is set")
        layout = self.network.input.layout
        if layout != "bag":
            reject_options({"most_tiles": self.most_tiles}, f'network.input.layout is "{layout}"')
        return self


class BoostedTreesSpec(Spec, digest_tag="Boosted"):
    """`count` gradient-boosted trees on the slide features of a stack's inputs."""

    kind: Literal["lightgbm", "xgboost"]
    count: int = Field(default=300, gt=0, le=10_000)
    depth: int = Field(default=4, gt=0, le=10)
    learning_rate: PositiveFloat = 0.03


class BlendSpec(Spec, digest_tag="Blend"):
    """Linear least squares on the out-of-fold scores of a stack's inputs."""

    kind: Literal["blend"] = "blend"


class StackSpec(MemberGroupSpec, digest_tag="Stack"):
    """A second-level learner on the outputs of models and of earlier stacks."""

    inputs: ModelNames
    learner: Annotated[BoostedTreesSpec | BlendSpec, Field(discriminator="kind")]

    @property
    def score_dependencies(self) -> list[str]:
        """The inputs whose out-of-fold scores the stack is fitted on."""
        return list(self.inputs) if isinstance(self.learner, BlendSpec) else []

    @property
    def weight_dependencies(self) -> list[str]:
        """The inputs, whose trained networks the stack uses."""
        return list(self.inputs)


class SlideRecipe(CohortRecipe, digest_tag="SlideRecipe"):
    """A recipe of the kind `slides`.

    Attributes:
        models: The networks, in training order.
        stacks: The second-level learners, fitted in this order after the models.
        combine: The rule that turns the members' predictions into a grade.
        fit_thresholds: Fit the five grade thresholds to the out-of-fold scores.
    """

    kind: Literal["slides"] = "slides"
    tilings: dict[Name, TilingSpec]
    models: dict[Name, ModelSpec]
    stacks: dict[Name, StackSpec] = Field(default_factory=dict)
    combine: Rule = MeanRule()
    fit_thresholds: bool = False

    @property
    def learners(self) -> dict[str, LearnerSpec]:
        """The networks that the recipe defines, by name."""
        return dict(self.models)

    @property
    def member_groups(self) -> dict[str, ModelSpec | StackSpec]:
        """The models and then the stacks, by name."""
        return {**self.models, **self.stacks}

    @property
    def training_tilings(self) -> dict[str, TilingSpec]:
        """The tilings that at least one model trains on."""
        names = {model.training_tiling_name for model in self.models.values()}
        return {name: tiling for name, tiling in self.tilings.items() if name in names}

    @property
    def uses_masks(self) -> bool:
        """Whether any model trains on label masks or cleans its labels with them."""
        models = self.models.values()
        rules = [rule for model in models for rule in model.clean]
        cleans_with_masks = any(isinstance(rule, MaskAgreementSpec) for rule in rules)
        return cleans_with_masks or any(model.trains_on_masks for model in models)

    def get_folds(self, group: MemberGroupSpec) -> tuple[Fold, ...]:
        """Return the held-out fold of each member of a model or stack."""
        if group.folds is None:
            return tuple(range(self.folds.count))
        return group.folds or (None,)

    def can_score_from_features(self, group: MemberGroupSpec) -> bool:
        """Return whether a model's training features are the ones that grading would compute."""
        if not (isinstance(group, ModelSpec) and group.frozen) or group.start_from:
            return False
        if self.data.features:
            return True
        is_single_grid = self.tilings[group.tiling].grid_count == 1
        has_grading_tiles = not group.training_tiling and "shuffled" not in group.views
        return self.data.cache == "none" and is_single_grid and has_grading_tiles

    @model_validator(mode="after")
    def _validate_feature_files(self) -> Self:
        if not self.data.features:
            return self
        condition = "data.features is set"
        reject_options({"stacks": self.stacks}, condition)
        for name, model in self.models.items():
            first_name, first_model = next(iter(self.models.items()))
            if not model.frozen:
                raise ValueError(f"models.{name}.frozen must be true when {condition}")
            if not model.shares_encoder_with(first_model):
                raise ValueError(
                    f"models.{name} must have the encoder and tiling of {first_name} "
                    f"when {condition}"
                )
            unsupported = {
                f"models.{name}.training_tiling": model.training_tiling,
                f"models.{name}.network.map": model.network.map,
                f"models.{name}.augment.stain": model.augment.stain,
                f"models.{name}.augment.tile": model.augment.tile,
                f"models.{name}.augment.mosaic": model.augment.mosaic,
            }
            reject_options(unsupported, condition)
        return self

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        # Member names become file names, and some file systems ignore letter case.
        names = [name.lower() for name in (*self.models, *self.stacks)]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two models or stacks are named {name}, ignoring letter case")
        return self

    @model_validator(mode="after")
    def _validate_ensemble(self) -> Self:
        weighted_groups = [group for group in self.member_groups.values() if group.weight]
        if not weighted_groups:
            raise ValueError("at least one model or stack must have a weight above 0")
        if self.fit_thresholds and not isinstance(self.combine, MeanRule):
            raise ValueError(
                f'combine.kind must be "mean" with fit_thresholds, got "{self.combine.kind}"'
            )
        if self.fit_thresholds and all(group.folds == () for group in weighted_groups):
            raise ValueError(
                "fit_thresholds needs out-of-fold scores, but every weighted model has folds = []"
            )
        return self

    @model_validator(mode="after")
    def _validate_member_groups(self) -> Self:
        earlier_names: list[str] = []
        for name, group in self.member_groups.items():
            key = f"models.{name}" if isinstance(group, ModelSpec) else f"stacks.{name}"
            self._validate_folds(key, group)
            self._validate_dependencies(key, group, earlier_names)
            if isinstance(group, ModelSpec):
                self._validate_tilings(key, group)
                self._validate_start_from(key, group)
            earlier_names.append(name)
        return self

    def _validate_folds(self, key: str, group: MemberGroupSpec) -> None:
        folds = self.get_folds(group)
        if not set(folds) <= {*range(self.folds.count), None}:
            raise ValueError(
                f"{key}.folds must be from 0 to {self.folds.count - 1}, got {list(folds)}"
            )
        if len(set(folds)) < len(folds):
            raise ValueError(f"{key}.folds must be distinct, got {list(folds)}")
        if isinstance(group.weight, tuple) and len(group.weight) != len(folds):
            raise ValueError(
                f"{key}.weight must be one number or a list of {len(folds)}, one per fold, "
                f"got {list(group.weight)}"
            )

    def _validate_dependencies(
        self, key: str, group: ModelSpec | StackSpec, earlier_names: list[str]
    ) -> None:
        for name in group.score_dependencies + group.weight_dependencies:
            if name not in earlier_names:
                raise ValueError(f"{key} refers to {name}, which is not an earlier model")
        for name in group.score_dependencies:
            dependency = self.member_groups[name]
            if not dependency.predicts_grade:
                raise ValueError(f"{key} uses the scores of {name}, which predicts no grade")
            if set(self.get_folds(dependency)) != set(range(self.folds.count)):
                raise ValueError(
                    f"{key} needs {name} to be trained on every fold, "
                    f"got folds = {list(dependency.folds or ())}"
                )
        for name in group.weight_dependencies:
            dependency = self.member_groups[name]
            if not set(self.get_folds(group)) <= set(self.get_folds(dependency)):
                raise ValueError(
                    f"{key}.folds must be a subset of the folds of {name}; "
                    f"otherwise {name} has been trained on the held-out slides"
                )

    def _validate_tilings(self, key: str, model: ModelSpec) -> None:
        for name in (model.tiling, model.training_tiling_name):
            if name not in self.tilings:
                raise ValueError(
                    f"{key}: there is no tiling named {name}; "
                    f"the tilings are: {', '.join(self.tilings)}"
                )
            tile_count = model.select.keep if model.select else self.tilings[name].tile_count
            is_square = tile_count > 0 and math.isqrt(tile_count) ** 2 == tile_count
            if model.network.input.layout != "bag" and not is_square:
                raise ValueError(
                    f"{key}: a mosaic needs a fixed, square number of tiles, "
                    f"got {tile_count or 'a variable number'} from the tiling {name}"
                )

    def _validate_start_from(self, key: str, model: ModelSpec) -> None:
        if not model.start_from:
            return
        source = self.models[model.start_from]
        prefix = f"{key}.start_from: {model.start_from}"
        if source.frozen:
            raise ValueError(f"{prefix} must not be frozen")
        if source.network.backbone != model.network.backbone:
            raise ValueError(f"{prefix} must have the same network.backbone")
        if model.frozen and source.encoder_signature != model.encoder_signature:
            raise ValueError(
                f"{prefix} must have the same tiling, views, network.input and network.pooling, "
                "since it supplies the features"
            )
        if model.frozen and (source.select or source.sample):
            raise ValueError(
                f"{prefix} must not set select or sample, since it supplies every tile's features"
            )
