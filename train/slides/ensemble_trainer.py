"""Trains and scores a recipe's models and stacks in order. Later ones use earlier results."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file

from panda_kit.bundle import Bundle, Manifest, Step
from panda_kit.errors import KitError
from panda_kit.inference.member_predictions import compute_weighted_mean
from panda_kit.models.network import Network
from train.engine.backbones import create_network
from train.engine.batches import Dataset
from train.engine.fit_stage import fit_network
from train.engine.run_directory import WeightsInfo
from train.slides.caches.features import FeatureCache, save_frozen_encoder
from train.slides.caches.masks import MaskCache
from train.slides.caches.step_outputs import StepOutputCache
from train.slides.caches.tiles import TileCache
from train.slides.cohort import LabelledSlide
from train.slides.datasets import TileSource, create_dataset
from train.slides.feature_files import FeatureFileSource, count_encoder_features
from train.slides.label_cleaning import compute_soft_grade, find_noisy_labels
from train.slides.members import (
    Member,
    collect_dependencies,
    create_partial_manifest,
    get_member_name,
    list_members,
    plan_encoder_step,
    plan_member_steps,
    plan_steps,
)
from train.slides.metrics import create_metric_function
from train.slides.scoring import (
    TEST_MANIFEST_NAME,
    LogitsFunction,
    Predictions,
    create_feature_grader,
    create_slide_grader,
    score_slides,
)
from train.slides.splits import check_slide_counts, select_training_ids
from train.slides.stacking import fit_blend, fit_tree_head
from train.specs import ModelSpec, SlideRecipe, StackSpec
from train.specs.slides import BlendSpec

logger = logging.getLogger(__name__)


class EnsembleTrainer:
    """Trains the members of a `SlideRecipe` on the cross-validation slides.

    Attributes:
        steps: Every step by name. Each gets its `features` and `sha256` once it is trained.
        kept_slides: The slides that remain after label cleaning, by model or stack.
        scores: The out-of-fold scores, by model or stack and then by image id.
        predictions: The out-of-fold predictions of the weighted members, by image id.
    """

    def __init__(
        self,
        recipe: SlideRecipe,
        slides: Sequence[LabelledSlide],
        tile_cache: TileCache,
        masks: MaskCache,
    ) -> None:
        self.recipe = recipe
        self.slides = slides
        self.tile_cache = tile_cache
        self.masks = masks
        self.run = tile_cache.run
        self.steps = plan_steps(recipe)
        self._groups_by_step = {
            step.name: group
            for name, group in recipe.member_groups.items()
            for member in list_members(recipe, name)
            for step in plan_member_steps(recipe, member)
        }
        self.kept_slides: dict[str, Sequence[LabelledSlide]] = {}
        self.scores: dict[str, dict[str, float]] = defaultdict(dict)
        self.predictions: Predictions = defaultdict(list)

    def train_group(self, name: str) -> None:
        """Train each member of a model or stack, and score its held-out fold."""
        group = self.recipe.member_groups[name]
        kept_slides = (
            self._clean_labels(name, group) if isinstance(group, ModelSpec) else self.slides
        )
        self.kept_slides[name] = kept_slides
        for member in list_members(self.recipe, name):
            training_ids = select_training_ids(self.slides, member.fold, self.recipe)
            training_slides = [slide for slide in kept_slides if slide.image_id in training_ids]
            held_out_slides = [slide for slide in self.slides if slide.fold == member.fold]
            check_slide_counts(
                member.name,
                member.fold,
                training_slides,
                held_out_slides,
                self.run.process_group.size,
            )
            if isinstance(group, StackSpec):
                self._fit_stack(group, member, training_slides)
            else:
                self._fit_model(group, member, training_slides, held_out_slides)
            if held_out_slides and group.predicts_grade:
                self._score_member(member, held_out_slides)

    def predict_test_slides(self, slides: Sequence[LabelledSlide]) -> Predictions:
        """Return the predictions of all weighted members."""
        if not slides:
            return {}
        names = [name for name, step in self.steps.items() if step.weight]
        return self._predict_slides(TEST_MANIFEST_NAME, names, slides)

    def _clean_labels(self, name: str, model: ModelSpec) -> Sequence[LabelledSlide]:
        labels = [slide.label for slide in self.slides]
        noisy_ids: set[str] = set()
        for rule in model.clean:
            noisy_ids |= find_noisy_labels(rule, labels, self.scores, self.masks.has_cancer)
        kept_slides = [slide for slide in self.slides if slide.image_id not in noisy_ids]
        if model.clean:
            logger.info("clean-%s: keeps %d of %d slides", name, len(kept_slides), len(labels))
        kept_grades = {slide.label.isup_grade for slide in kept_slides}
        missing_grades = {label.isup_grade for label in labels} - kept_grades
        if missing_grades:
            sources = " and ".join(dict.fromkeys(model.score_dependencies)) or "the masks"
            raise KitError(
                f"models.{name}.clean leaves no slide of grade {min(missing_grades)}, since each "
                f"disagrees with {sources}; train the scoring model longer, or raise clean.gap"
            )
        if model.trains_on_masks:
            return [slide for slide in kept_slides if slide.image_id in self.masks.paths]
        return kept_slides

    def _fit_model(
        self,
        model: ModelSpec,
        member: Member,
        training_slides: Sequence[LabelledSlide],
        held_out_slides: Sequence[LabelledSlide],
    ) -> None:
        if model.frozen and not model.start_from:
            encoder = plan_encoder_step(self.recipe, model)
            self.steps[encoder.name] = save_frozen_encoder(
                encoder, model, self.recipe.seed, self.run
            )
        step = self.steps[member.name]
        soft_grades = {
            slide.image_id: compute_soft_grade(slide.label, self.scores, model.relabel)
            for slide in training_slides
            if model.relabel
        }

        def prepare_training() -> tuple[Network, Dataset, Dataset]:
            source = self._create_source(model, step, [*training_slides, *held_out_slides])
            feature_count = 0 if isinstance(source, TileSource) else source.feature_count
            return (
                self._create_network(model, member, feature_count),
                create_dataset(training_slides, source, model, self.masks, soft_grades),
                create_dataset(held_out_slides, source, model, self.masks),
            )

        weights_infos = fit_network(
            self.run,
            name=member.name,
            inputs=self._list_training_inputs(model, member, training_slides, soft_grades),
            seed=member.seed,
            spec=model.fit,
            prepare_training=prepare_training,
            compute_metrics=create_metric_function(model, self.recipe.combine),
        )
        planned_steps = plan_member_steps(self.recipe, member)
        for planned_step, weights_info in zip(planned_steps, weights_infos, strict=True):
            self.steps[planned_step.name] = planned_step.model_copy(update=weights_info)

    def _list_training_inputs(
        self,
        model: ModelSpec,
        member: Member,
        slides: Sequence[LabelledSlide],
        soft_grades: Mapping[str, float],
    ) -> list[Any]:
        """Return what determines a member's weights. Its order is part of the stored stage keys.

        The member's ensemble weight and its cleaning rule are omitted: changing them retrains it
        only if its training slides change.
        """
        network_inputs = [
            model.network,
            model.pretrained,
            model.augment,
            model.most_tiles,
            model.select,
        ]
        tiling = self.recipe.tilings[model.training_tiling_name]
        tile_inputs = [tiling, self.recipe.data.cache, model.copies if model.frozen else 0]
        slide_inputs: list[Any] = [
            (
                slide.key,
                slide.label.isup_grade,
                slide.label.gleason,
                slide.label.centre if model.fit.centres else {},
            )
            for slide in slides
        ]
        mask_names = [
            self.masks.paths[slide.image_id].name for slide in slides if model.trains_on_masks
        ]
        initial_step = self._get_initial_step(model, member)
        return [
            network_inputs,
            tile_inputs,
            slide_inputs,
            soft_grades,
            mask_names,
            self._list_dependencies(self.steps[member.name]),
            initial_step.sha256 if initial_step else None,
        ]

    def _get_initial_step(self, model: ModelSpec, member: Member) -> Step | None:
        if not model.start_from:
            return None
        return self.steps[get_member_name(model.start_from, member.fold)]

    def _create_network(self, model: ModelSpec, member: Member, feature_count: int) -> Network:
        initial_step = self._get_initial_step(model, member)
        pretrained = False if initial_step else model.pretrained
        spec = self.steps[member.name].network
        network = create_network(spec, pretrained, member.seed, feature_count)
        if initial_step and not model.frozen:
            _load_matching_tensors(network, load_file(self.run.get_weights_path(initial_step.name)))
        return network

    def _create_source(
        self, model: ModelSpec, step: Step, slides: Sequence[LabelledSlide]
    ) -> TileSource | FeatureCache | FeatureFileSource:
        if model.frozen:
            return self._create_feature_source(model, step, slides)
        self.tile_cache.restore_slides(slides)
        if not model.select:
            return TileSource(self.tile_cache, model)
        tile_scores = self._cache_step_inputs(step, slides)
        return TileSource(
            self.tile_cache,
            model,
            score_tiles=lambda slide, grid_index: tile_scores.read_outputs(slide, grid_index)[:, 0],
        )

    def _create_feature_source(
        self, model: ModelSpec, step: Step, slides: Sequence[LabelledSlide]
    ) -> FeatureCache | FeatureFileSource:
        if self.recipe.data.features:
            return FeatureFileSource(model, count_encoder_features(model))
        encoder = self.steps[step.inputs[0].step]
        feature_cache = FeatureCache(self.tile_cache, model, encoder, self.recipe.seed)
        feature_cache.fill_missing(slides)
        return feature_cache

    def _fit_stack(self, stack: StackSpec, member: Member, slides: Sequence[LabelledSlide]) -> None:
        step = self.steps[member.name]
        learner = stack.learner

        def fit_and_save() -> WeightsInfo:
            if isinstance(learner, BlendSpec):
                fit_head = partial(fit_blend, step, stack.inputs, slides, self.scores)
            else:
                output_cache = self._cache_step_inputs(step, slides)
                fit_head = partial(fit_tree_head, step, learner, slides, output_cache, member.seed)
            return self.run.process_group.run_on_main_process(
                lambda: self.run.save_network(step.name, fit_head())
            )

        slide_inputs = [(slide.key, slide.label.isup_grade) for slide in slides]
        score_inputs = [self.scores[name] for name in stack.score_dependencies]
        inputs = [learner, slide_inputs, score_inputs, self._list_dependencies(step)]
        paths = [self.run.get_weights_path(step.name)]
        weights_info = self.run.run_cached_stage(f"train-{step.name}", inputs, fit_and_save, paths)
        self.steps[step.name] = step.model_copy(update=weights_info)

    def _list_dependencies(self, step: Step) -> list[Step]:
        """Return the steps that `step` reads from, without their ensemble weights."""
        input_names = [step_input.step for step_input in step.inputs]
        return [
            dependency.model_copy(update={"weight": 0.0})
            for dependency in collect_dependencies(input_names, self.steps)
        ]

    def _cache_step_inputs(self, step: Step, slides: Sequence[LabelledSlide]) -> StepOutputCache:
        input_names = [step_input.step for step_input in step.inputs]
        manifest = create_partial_manifest(self.recipe.tilings, input_names, self.steps)
        output_cache = StepOutputCache(manifest, step.inputs, self.run)
        output_cache.fill_missing(slides, self.tile_cache.reader_pool)
        return output_cache

    def _score_member(self, member: Member, slides: Sequence[LabelledSlide]) -> None:
        names = [step.name for step in plan_member_steps(self.recipe, member)]
        for image_id, predictions in self._predict_slides(member.name, names, slides).items():
            # The kept epochs of a member count equally, even if its ensemble weight is 0.
            unweighted = [replace(prediction, weight=1.0) for prediction in predictions]
            self.scores[member.group_name][image_id] = compute_weighted_mean(unweighted, "score")
            if member.weight:
                self.predictions[image_id] += predictions

    def _predict_slides(
        self, manifest_name: str, step_names: Sequence[str], slides: Sequence[LabelledSlide]
    ) -> Predictions:
        """Return the predictions of the named steps, with their ensemble weights.

        The stage stores them unweighted, so that changing a weight scores nothing again.
        """
        manifest = create_partial_manifest(self.recipe.tilings, step_names, self.steps)
        manifest = manifest.model_copy(update={"name": manifest_name})
        create_grader = partial(self._create_grader, manifest, slides)
        unweighted_predictions = score_slides(manifest, slides, self.run, create_grader)
        return {
            image_id: [
                replace(prediction, weight=self.steps[prediction.step].weight)
                for prediction in predictions
            ]
            for image_id, predictions in unweighted_predictions.items()
        }

    def _create_grader(self, manifest: Manifest, slides: Sequence[LabelledSlide]) -> LogitsFunction:
        """Use the training features if possible, so that no tile is encoded twice."""
        bundle = Bundle(self.run.weights_directory, manifest)
        feature_readers = {}
        for step in manifest.members:
            group = self._groups_by_step[step.name]
            if not (isinstance(group, ModelSpec) and self.recipe.can_score_from_features(group)):
                return create_slide_grader(bundle, self.run, self.tile_cache.reader_pool)
            source = self._create_feature_source(group, step, slides)
            feature_readers[step.name] = source.read_plain_features
        return create_feature_grader(bundle, feature_readers, self.run)


def _load_matching_tensors(network: Network, tensors: Mapping[str, torch.Tensor]) -> None:
    """Load each tensor whose name and shape exist in `network`."""
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    matching = {
        name: tensor for name, tensor in tensors.items() if shapes.get(name) == tensor.shape
    }
    network.load_state_dict(matching, strict=False)
