"""Adapts an existing bundle to a cohort, and cross-validates the adaptation.

Each member is fine-tuned once per fold, for the out-of-fold scores, and then on all slides. Only
the latter is exported, so the new bundle has the size and speed of the initial one.
"""

import logging
import shutil
from collections.abc import Iterator, Sequence
from functools import partial

from panda_kit.bundle import Bundle, Manifest, Step, open_bundle
from panda_kit.bundle.rules import MeanRule, MultiBundleRule, Rule, ThresholdRule
from panda_kit.errors import KitError, OutputExistsError
from panda_kit.isup import ROUNDING_THRESHOLDS
from panda_kit.models.network import Network
from train.engine.augmentation import validate_augmentation
from train.engine.batches import Dataset
from train.engine.fit_stage import fit_network
from train.engine.model_card import render_card
from train.engine.pipeline import PlannedStage, TrainingOptions
from train.engine.run_directory import Run, WeightsInfo
from train.slides.caches.tiles import TileCache, create_tile_cache, run_tiles_stage
from train.slides.cohort import Cohort, LabelledSlide
from train.slides.datasets import SlideDataset, TileSource
from train.slides.members import derive_member_seed, get_member_name, select_used_tilings
from train.slides.metrics import create_metric_function
from train.slides.model_card import compute_scores, describe_data, format_qwk, get_card_context
from train.slides.out_of_fold import TrainingResults, collect_results
from train.slides.pipeline import (
    check_data_directory,
    export_results,
    list_cohort_stages,
    list_test_stages,
    open_reader_pool,
    prepare_cohort,
)
from train.slides.scoring import TEST_MANIFEST_NAME, Predictions, create_slide_grader, score_slides
from train.slides.splits import check_slide_counts, select_training_ids
from train.slides.tunable_members import TunableMember, TunableNetwork, list_tunable_members
from train.specs.finetune import FinetuneRecipe
from train.specs.slides import Fold

logger = logging.getLogger(__name__)


class FinetunePipeline:
    """The `TrainingPipeline` of a `FinetuneRecipe`."""

    def __init__(self, recipe: FinetuneRecipe) -> None:
        if recipe.init_from is None:
            raise KitError(f"{recipe.name}: name the bundle to fine-tune with --init-from BUNDLE")
        validate_augmentation(recipe.augment, f"{recipe.name}: augment")
        self.initial_bundle = open_bundle(recipe.init_from)
        manifest = self.initial_bundle.manifest
        if isinstance(manifest.combine, MultiBundleRule):
            raise KitError(
                f"{recipe.init_from}: is a blend; fine-tune its bundles separately, and blend those"
            )
        self.initial_rule: Rule = manifest.combine
        if recipe.fit_thresholds and not isinstance(self.initial_rule, MeanRule):
            raise KitError(
                f"{recipe.name}: fit_thresholds needs a bundle with the rule mean, "
                f"got {self.initial_rule.kind}"
            )
        self.recipe = recipe.model_copy(update={"licence": recipe.licence or manifest.licence})
        self.members = list_tunable_members(self.initial_bundle, recipe)

    def list_stages(self) -> Iterator[PlannedStage]:
        """Yield the stages in order."""
        recipe = self.recipe
        names = ", ".join(member.backbone_step.name for member in self.members)
        procedure = f"{recipe.fit.epochs} epochs for each of {names}"
        yield from list_cohort_stages(recipe)
        yield PlannedStage("tiles", f"extract the bundle's tiles (cache: {recipe.data.cache})")
        yield PlannedStage("score-initial", f"grade every slide with {self.initial_bundle.label}")
        for fold in range(recipe.folds.count):
            yield PlannedStage(f"train-*-fold{fold}", f"{procedure}, holding out fold {fold}")
            yield PlannedStage(f"score-fold{fold}", "grade the held-out slides")
        yield PlannedStage("train-*", f"{procedure}, on all slides")
        yield from list_test_stages(recipe)
        yield PlannedStage("export", "write the bundle and its model card")

    def describe_network(self, name: str) -> Iterator[tuple[str, str]]:
        """Yield nothing, since the recipe defines no network."""
        yield from ()

    def check_options(self, options: TrainingOptions) -> None:
        """Check that the data directory exists."""
        check_data_directory(options)

    def train(self, options: TrainingOptions, run: Run) -> None:
        """Run all unfinished stages, and export the bundle."""
        recipe = self.recipe
        initial_manifest = self.initial_bundle.manifest
        if self.initial_bundle.directory.resolve() == run.bundle_directory.resolve():
            raise OutputExistsError(
                f"{run.bundle_directory}: is the initial bundle; choose another --output"
            )
        tilings = select_used_tilings(initial_manifest.tilings, initial_manifest.steps)
        with open_reader_pool(options, run) as reader_pool:
            tile_cache = create_tile_cache(run, reader_pool, tilings, recipe.data.cache)
            cohort = run_tiles_stage(prepare_cohort(recipe, options, tile_cache), tile_cache)
            slides = cohort.cross_validation_slides
            initial_predictions = _score_bundle(
                self.initial_bundle, "initial", cohort.slides, tile_cache
            )
            predictions: Predictions = {}
            for fold in range(recipe.folds.count):
                fold_bundle = self._tune_bundle(fold, slides, tile_cache)
                held_out_slides = [slide for slide in slides if slide.fold == fold]
                predictions |= _score_bundle(
                    fold_bundle, f"fold{fold}", held_out_slides, tile_cache
                )
            final_bundle = self._tune_bundle(None, slides, tile_cache)
            test_predictions = _score_bundle(
                final_bundle, TEST_MANIFEST_NAME, cohort.test_slides, tile_cache
            )
        initial_results = collect_results(
            cohort, initial_predictions, initial_predictions, {}, self.initial_rule
        )
        initial_table = initial_results.out_of_fold.set_index("image_id")
        results = collect_results(
            cohort,
            predictions=predictions,
            test_predictions=test_predictions,
            extra_columns={
                "initial_score": initial_table.score.to_dict(),
                "initial_isup_grade": initial_table.isup_grade.to_dict(),
            },
            rule=_reset_thresholds(self.initial_rule),
            should_fit_thresholds=recipe.fit_thresholds,
        )
        self._export_bundle(run, final_bundle.manifest, cohort, initial_results, results)

    def _tune_bundle(
        self, fold: Fold, slides: Sequence[LabelledSlide], tile_cache: TileCache
    ) -> Bundle:
        """Fine-tune every member without `fold`, and return the bundle of the new weights."""
        run = tile_cache.run
        training_ids = select_training_ids(slides, fold, self.recipe)
        training_slides = [slide for slide in slides if slide.image_id in training_ids]
        held_out_slides = [slide for slide in slides if slide.fold == fold]
        initial_manifest = self.initial_bundle.manifest
        steps: dict[str, Step] = {step.name: step for step in initial_manifest.steps}
        paths = {name: self.initial_bundle.get_weights_path(step) for name, step in steps.items()}
        for member in self.members:
            step = member.backbone_step
            name = get_member_name(step.name, fold)
            check_slide_counts(name, fold, training_slides, held_out_slides, run.process_group.size)
            weights_info = self._tune_member(
                member, fold, training_slides, held_out_slides, tile_cache
            )
            steps[step.name] = step.model_copy(update=weights_info)
            paths[step.name] = run.get_weights_path(name)
        manifest = initial_manifest.model_copy(update={"steps": tuple(steps.values())})
        return Bundle(run.weights_directory, manifest, paths)

    def _tune_member(
        self,
        member: TunableMember,
        fold: Fold,
        training_slides: Sequence[LabelledSlide],
        held_out_slides: Sequence[LabelledSlide],
        tile_cache: TileCache,
    ) -> WeightsInfo:
        model = member.model
        step = member.backbone_step

        def prepare_training() -> tuple[Network, Dataset, Dataset]:
            tile_cache.restore_slides([*training_slides, *held_out_slides])
            source = TileSource(tile_cache, model)
            return (
                TunableNetwork(member, self.initial_bundle),
                SlideDataset(training_slides, source, model),
                SlideDataset(held_out_slides, source, model),
            )

        network_inputs = [step, member.rule_step, model.augment, model.most_tiles]
        tile_inputs = [tile_cache.tilings[model.tiling], self.recipe.data.cache]
        slide_inputs = [
            (slide.key, slide.label.isup_grade, slide.label.centre) for slide in training_slides
        ]
        [weights_info] = fit_network(
            tile_cache.run,
            name=get_member_name(step.name, fold),
            inputs=[network_inputs, tile_inputs, slide_inputs],
            seed=derive_member_seed(self.recipe.seed, step.name, fold),
            spec=model.fit,
            prepare_training=prepare_training,
            compute_metrics=create_metric_function(model, self.initial_rule),
        )
        return weights_info

    def _export_bundle(
        self,
        run: Run,
        tuned_manifest: Manifest,
        cohort: Cohort,
        initial_results: TrainingResults,
        results: TrainingResults,
    ) -> None:
        initial_manifest = self.initial_bundle.manifest
        run.process_group.run_on_main_process(lambda: self._copy_untuned_weights(run))
        training_data = f"{initial_manifest.training_data}, and then {describe_data(results)}"
        manifest = tuned_manifest.model_copy(
            update={
                "name": f"{initial_manifest.name}-{self.recipe.name}",
                "licence": self.recipe.licence,
                "training_data": training_data,
                "scores": compute_scores(results),
                "combine": results.rule,
            }
        )
        comparison = _compare_results(initial_results, results)
        model_card = render_card(
            "train.slides",
            "finetune_card",
            **get_card_context(self.recipe, cohort, results) | {"title": manifest.name},
            initial_manifest=initial_manifest,
            comparison=comparison,
        )
        export_results(run, manifest, model_card, results)
        for split_name, qwk_before, qwk_after in comparison:
            logger.info(
                "  %s QWK: %s before fine-tuning, %s after", split_name, qwk_before, qwk_after
            )

    def _copy_untuned_weights(self, run: Run) -> None:
        tuned_names = {member.backbone_step.name for member in self.members}
        for step in self.initial_bundle.manifest.steps:
            if step.name not in tuned_names:
                source_path = self.initial_bundle.get_weights_path(step)
                shutil.copyfile(source_path, run.get_weights_path(step.name))


def _score_bundle(
    bundle: Bundle, name: str, slides: Sequence[LabelledSlide], tile_cache: TileCache
) -> Predictions:
    if not slides:
        return {}
    manifest = bundle.manifest.model_copy(update={"name": name})
    create_grader = partial(create_slide_grader, bundle, tile_cache.run, tile_cache.reader_pool)
    return score_slides(manifest, slides, tile_cache.run, create_grader)


def _reset_thresholds(rule: Rule) -> Rule:
    """Thresholds that were calibrated for the initial weights do not apply to the new ones."""
    if isinstance(rule, ThresholdRule):
        return rule.model_copy(update={"thresholds": ROUNDING_THRESHOLDS})
    return rule


def _compare_results(before: TrainingResults, after: TrainingResults) -> list[tuple[str, str, str]]:
    """Return the name, the initial QWK and the new QWK of each split that has slides."""
    splits = {
        "out-of-fold": (before.out_of_fold, after.out_of_fold),
        "test": (before.test, after.test),
    }
    return [
        (name, format_qwk(old.label, old.isup_grade), format_qwk(new.label, new.isup_grade))
        for name, (old, new) in splits.items()
        if not new.empty
    ]
