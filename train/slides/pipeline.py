"""The stages from a directory of graded slides to a bundle."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial

from panda_kit.bundle import Manifest, Step
from panda_kit.bundle.steps import build_step
from panda_kit.errors import KitError
from train.engine.pipeline import PlannedStage, TrainingOptions
from train.engine.run_directory import Run
from train.slides.boosted_trees import import_booster_library
from train.slides.caches.masks import MaskCache, cache_masks
from train.slides.caches.tiles import TileCache, create_tile_cache, run_tiles_stage
from train.slides.check_stage import check_slides
from train.slides.cohort import Cohort
from train.slides.ensemble_trainer import EnsembleTrainer
from train.slides.feature_files import check_feature_files
from train.slides.members import collect_dependencies, plan_steps, select_used_tilings
from train.slides.model_card import compute_scores, describe_data, render_model_card
from train.slides.out_of_fold import TrainingResults, collect_results
from train.slides.quality_stage import check_quality
from train.slides.reader_pool import ReaderPool, get_default_reader_count
from train.slides.resource_estimate import estimate_resources
from train.slides.splits import split_cohort
from train.specs import CohortRecipe, ModelSpec, SlideRecipe, StackSpec
from train.specs.slides import BoostedTreesSpec

logger = logging.getLogger(__name__)


class SlidePipeline:
    """The `TrainingPipeline` of a `SlideRecipe`."""

    def __init__(self, recipe: SlideRecipe) -> None:
        self.recipe = recipe
        plan_steps(recipe)  # Rejects a recipe whose bundle would be invalid.

    def list_stages(self) -> Iterator[PlannedStage]:
        """Yield the stages in order."""
        recipe = self.recipe
        if recipe.data.features:
            yield PlannedStage("check-features", f"read the HDF5 files in {recipe.data.features}")
            yield PlannedStage("folds", f"{recipe.folds.count}, keeping patients together")
        else:
            yield from list_cohort_stages(recipe)
        if recipe.uses_masks:
            yield PlannedStage("masks", f"read the label masks in {recipe.data.masks.folder}")
        if not recipe.data.features:
            yield PlannedStage("trial", "try each network on a few slides; estimate disk and time")
            tiling_names = ", ".join(recipe.training_tilings)
            yield PlannedStage("tiles", f"extract {tiling_names} (cache: {recipe.data.cache})")
        for name, group in recipe.member_groups.items():
            yield from self._list_group_stages(name, group)
        yield from list_test_stages(recipe)
        if recipe.fit_thresholds:
            yield PlannedStage("thresholds", "fit the grade thresholds to the out-of-fold scores")
        yield PlannedStage("export", "write the bundle and its model card")

    def describe_network(self, name: str) -> Iterator[tuple[str, str]]:
        """Yield the `--plan` lines of a model."""
        model = self.recipe.models[name]
        network = model.network
        tiling = self.recipe.tilings[model.tiling]
        is_bag = network.input.layout == "bag"
        if model.frozen:
            yield "frozen", f"with the weights of {model.start_from}" if model.start_from else "yes"
        yield "input", f"a {'bag' if is_bag else 'mosaic'} of {tiling.summary}"
        readout_parts = [f"{network.pooling.kind} pooling"]
        if network.map:
            readout_parts.append(f"a map of {network.map.size} × {network.map.size} tiles")
        if is_bag:
            readout_parts.append(f"{network.bag_pooling.kind} over tiles")
        yield "readout", ", ".join([*readout_parts, f"{network.head.kind} head"])
        member_count = len(self.recipe.get_folds(model))
        if model.weight:
            pass_count = len(model.views) * tiling.grid_count
            yield "members", f"{member_count}, each with {pass_count} passes in the bundle"
        else:
            yield "members", f"{member_count}, with weight 0"

    def check_options(self, options: TrainingOptions) -> None:
        """Check that the data directory exists, and that the stacks' libraries are installed."""
        check_data_directory(options)
        for stack in self.recipe.stacks.values():
            if isinstance(stack.learner, BoostedTreesSpec):
                import_booster_library(stack.learner.kind)

    def train(self, options: TrainingOptions, run: Run) -> None:
        """Run all unfinished stages, and export the bundle."""
        recipe = self.recipe
        with open_reader_pool(options, run) as reader_pool:
            tilings = recipe.training_tilings
            tile_cache = create_tile_cache(run, reader_pool, tilings, recipe.data.cache)
            cohort, masks = self._prepare_data(options, tile_cache)
            trainer = EnsembleTrainer(recipe, cohort.cross_validation_slides, tile_cache, masks)
            for name in recipe.member_groups:
                trainer.train_group(name)
            results = collect_results(
                cohort,
                predictions=trainer.predictions,
                test_predictions=trainer.predict_test_slides(cohort.test_slides),
                extra_columns=self._collect_model_columns(trainer),
                rule=recipe.combine,
                should_fit_thresholds=recipe.fit_thresholds,
            )
        manifest = self._create_manifest(trainer.steps, results)
        export_results(run, manifest, render_model_card(recipe, cohort, results), results)

    def _prepare_data(
        self, options: TrainingOptions, tile_cache: TileCache
    ) -> tuple[Cohort, MaskCache]:
        """Run the stages that precede the training."""
        recipe = self.recipe
        run = tile_cache.run
        data_directory = options.data_directory
        if recipe.data.features:
            cohort = check_feature_files(recipe, data_directory, run)
            cohort = split_cohort(cohort, recipe, data_directory)
        else:
            cohort = prepare_cohort(recipe, options, tile_cache)
        masks = MaskCache()
        if recipe.uses_masks:
            masks = run.process_group.run_on_main_process(
                partial(cache_masks, recipe.data.masks, data_directory, cohort.slides, run)
            )
        if not recipe.data.features:
            estimate_resources(recipe, cohort.cross_validation_slides, tile_cache, masks)
            cohort = run_tiles_stage(cohort, tile_cache)
        return cohort, masks

    def _list_group_stages(self, name: str, group: ModelSpec | StackSpec) -> Iterator[PlannedStage]:
        folds = self.recipe.get_folds(group)
        has_held_out_folds = folds != (None,)
        split = "on all slides"
        if has_held_out_folds:
            split = f"holding out each of the folds {', '.join(map(str, folds))}"
        if isinstance(group, StackSpec):
            procedure = f"{group.learner.kind} on {', '.join(group.inputs)}"
        else:
            yield from _list_preparation_stages(name, group)
            procedure = f"{group.fit.epochs} epochs"
        yield PlannedStage(f"train-{name}", f"{procedure}, {split}")
        if has_held_out_folds and group.predicts_grade:
            yield PlannedStage(f"score-{name}", "grade each member's held-out slides")

    def _collect_model_columns(self, trainer: EnsembleTrainer) -> dict[str, Mapping[str, float]]:
        """Return each model's scores and, if it cleans its labels, the slides that it kept."""
        columns: dict[str, Mapping[str, float]] = {}
        for name, group in self.recipe.member_groups.items():
            columns[f"{name}_score"] = trainer.scores[name]
            if isinstance(group, ModelSpec) and group.clean:
                kept_ids = {slide.image_id for slide in trainer.kept_slides[name]}
                columns[f"{name}_kept"] = {
                    slide.image_id: int(slide.image_id in kept_ids) for slide in trainer.slides
                }
        return columns

    def _create_manifest(self, steps: Mapping[str, Step], results: TrainingResults) -> Manifest:
        member_names = [name for name, step in steps.items() if step.weight]
        exported_steps = collect_dependencies(member_names, steps)
        return Manifest(
            name=self.recipe.name,
            licence=self.recipe.licence,
            training_data=describe_data(results),
            scores=compute_scores(results),
            tilings=select_used_tilings(self.recipe.tilings, exported_steps),
            steps=tuple(map(build_step, exported_steps)),
            combine=results.rule,
        )


def check_data_directory(options: TrainingOptions) -> None:
    """Raise `KitError` unless `--data` is a directory."""
    if not options.data_directory.is_dir():
        raise KitError(f"--data must be a directory, got {options.data_directory}")


def open_reader_pool(options: TrainingOptions, run: Run) -> ReaderPool:
    """Return this process's readers. The main process fills the tile cache, so it has more."""
    process_group = run.process_group
    is_main_process = process_group.is_main_process
    worker_count = get_default_reader_count() if is_main_process else process_group.thread_count
    return ReaderPool(worker_count, options.scheduler_address)


def prepare_cohort(recipe: CohortRecipe, options: TrainingOptions, tile_cache: TileCache) -> Cohort:
    """Run the stages of `list_cohort_stages`, and return the usable slides with their folds."""
    finest_mpp = min(tiling.microns_per_pixel for tiling in tile_cache.tilings.values())
    cohort = check_slides(
        recipe.data, finest_mpp, options.data_directory, tile_cache.run, tile_cache.reader_pool
    )
    cohort = check_quality(cohort, recipe.data, tile_cache.run, tile_cache.reader_pool)
    return split_cohort(cohort, recipe, options.data_directory)


def export_results(run: Run, manifest: Manifest, model_card: str, results: TrainingResults) -> None:
    """Write the per-slide tables and the bundle, and log the manifest's scores."""
    run.process_group.run_on_main_process(lambda: results.write_tables(run))
    run.export_bundle(manifest, model_card)
    for score in manifest.scores:
        logger.info("  %s %.3f on %s", score.measure, score.value, score.data)


def list_cohort_stages(recipe: CohortRecipe) -> Iterator[PlannedStage]:
    """Yield the stages that `prepare_cohort` runs."""
    yield PlannedStage("check", f"read {recipe.data.labels}, and open and hash every slide")
    yield PlannedStage("quality", f"report low-quality slides, and {recipe.data.low_quality} them")
    groups = "patients" if recipe.folds.similarity is False else "patients and serial sections"
    yield PlannedStage(
        "folds", f"{recipe.folds.count}, stratified by centre and grade, keeping {groups} together"
    )


def list_test_stages(recipe: CohortRecipe) -> Iterator[PlannedStage]:
    """Yield the stage that grades the test set, if the recipe has one."""
    test = recipe.setting.test
    if isinstance(test, tuple):
        yield PlannedStage("score-the-test", f"grade the held-out slides of {', '.join(test)}")
    elif test:
        yield PlannedStage("score-the-test", f"grade the held-out {test:.1%} of the slides")


def _list_preparation_stages(name: str, model: ModelSpec) -> Iterator[PlannedStage]:
    for rule in model.clean:
        sources = " and ".join(getattr(rule, "by", ["the masks"]))
        yield PlannedStage(f"clean-{name}", f"exclude noisy labels: rule {rule.kind}, by {sources}")
    if model.relabel:
        sources = " and ".join(model.relabel.by)
        yield PlannedStage(f"relabel-{name}", f"average each label with the scores of {sources}")
    if model.select:
        yield PlannedStage(
            f"select-{name}", f"rank every tile by {model.select.by}, and keep {model.select.keep}"
        )
    if model.frozen:
        yield PlannedStage(f"features-{name}", "run the frozen backbone, and cache its features")
