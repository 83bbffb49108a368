"""The stages from a directory of labelled patches to a bundle."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from panda_kit.bundle import BackboneStep, Manifest, ReadoutStep, StepInput
from panda_kit.errors import KitError
from panda_kit.models.network import Network
from panda_kit.models.spec import PATTERNS, NetworkSpec
from panda_kit.slides.patches import Patch, read_patches
from train.engine.layout import OUT_OF_FOLD_FILE
from train.engine.pipeline import PlannedStage, TrainingOptions
from train.engine.run_directory import Run, WeightsInfo
from train.patches import metrics
from train.patches.download import ensure_patches
from train.patches.isup_calibration import fit_rule
from train.patches.member_trainer import MemberTrainer, get_network_name
from train.patches.model_card import build_manifest_scores, describe_data, render_model_card
from train.patches.predictions import TABLE_HEADER, OutOfFoldPredictions
from train.patches.regions import read_region_patches
from train.patches.spec import PatchRecipe
from train.patches.splits import NO_FOLD, assign_patch_folds
from train.patches.synthetic_biopsies import assemble_biopsies

logger = logging.getLogger(__name__)

SYNTHETIC_BIOPSY_COUNT = 2000  # to fit the rule, and as many others to evaluate it
TILING_NAME = "tissue"


class PatchPipeline:
    """The `TrainingPipeline` of a `PatchRecipe`."""

    def __init__(self, recipe: PatchRecipe) -> None:
        self.recipe = recipe

    def list_stages(self) -> Iterator[PlannedStage]:
        """Yield the stages in order."""
        data = self.recipe.data
        yield PlannedStage("check", "download the patches if they are missing, and read them")
        for member_name, model in self.recipe.tile_models.items():
            for fold in range(data.folds):
                name = get_network_name(member_name, f"fold{fold}")
                held_out = [f"1/{data.folds} of the slides"]
                held_out += [f"all of {source}" for source in data.left_out[fold :: data.folds]]
                description = f"{model.fit.epochs} epochs without {' and '.join(held_out)}"
                yield PlannedStage(f"train-{name}", description)
                yield PlannedStage(
                    f"predict-{name}", "classify the held-out patches in each source's colours"
                )
        yield PlannedStage("fit-rule", "fit the ISUP rule to the out-of-fold predictions")
        for member_name, model in self.recipe.tile_models.items():
            yield PlannedStage(
                f"train-{get_network_name(member_name, 'tiles')}",
                f"{model.final_epochs} epochs on all patches, from the folds' mean weights",
            )
        yield PlannedStage("export", "write the bundle and its model card")

    def describe_network(self, name: str) -> Iterator[tuple[str, str]]:
        """Yield the `--plan` lines of a member."""
        model = self.recipe.tile_models[name]
        tiling = self.recipe.tiling
        yield "input", f"a bag of {tiling.summary}"
        yield "readout", f"{model.network.pooling.kind} pooling, patterns head, the ISUP rule"
        yield "members", f"1, with {len(model.views) * tiling.grid_count} passes in the bundle"

    def check_options(self, options: TrainingOptions) -> None:
        """Reject `--scheduler`, since the training process reads the patches."""
        if options.scheduler_address:
            raise KitError(f"--scheduler reads slides, but {self.recipe.name} trains on patches")

    def train(self, options: TrainingOptions, run: Run) -> None:
        """Run all unfinished stages, and export the bundle."""
        recipe = self.recipe
        patches = self._load_patches(options.data_directory, run)
        run.check_labels({patch.file: patch.label for patch in patches})
        folds = assign_patch_folds(patches, recipe.data, recipe.seed)
        logger.info("check: %s", describe_data(patches))

        trainers = [MemberTrainer(name, recipe, run, patches, folds) for name in recipe.tile_models]
        member_logits, member_fold_weights = zip(
            *(trainer.cross_validate() for trainer in trainers), strict=True
        )
        predictions = collect_predictions(patches, folds, np.stack(member_logits))
        run.process_group.run_on_main_process(
            partial(run.write_table, OUT_OF_FOLD_FILE, TABLE_HEADER, predictions.iter_table_rows())
        )
        rule = self._fit_rule(predictions, run)

        steps: list[BackboneStep | ReadoutStep] = []
        for trainer, fold_weights in zip(trainers, member_fold_weights, strict=True):
            weights = trainer.train_final_network(fold_weights)
            steps += self._create_member_steps(trainer.member_name, weights, rule, run)
        scores = self._compute_selection_scores(patches, predictions, rule)
        manifest = Manifest(
            name=recipe.name,
            licence=recipe.licence,
            training_data=describe_data(patches),
            scores=build_manifest_scores(scores),
            tilings={TILING_NAME: recipe.tiling},
            steps=tuple(steps),
        )
        model_card = render_model_card(recipe, patches, scores)
        run.export_bundle(manifest, model_card, getattr(torch, recipe.weights_dtype))

    def _load_patches(self, directory: Path, run: Run) -> list[Patch]:
        data = self.recipe.data
        run.process_group.run_on_main_process(
            partial(ensure_patches, directory, data, run.time_budget)
        )
        patches = read_patches(directory / data.labels, self.recipe.tiling.microns_per_pixel)
        if data.regions:
            patches += read_region_patches(directory / data.regions, self.recipe.tiling)
        return patches

    def _fit_rule(self, predictions: OutOfFoldPredictions, run: Run) -> NetworkSpec:
        recipe = self.recipe

        def compute_rule() -> dict[str, Any]:
            biopsies = assemble_biopsies(predictions, SYNTHETIC_BIOPSY_COUNT, recipe.seed)
            return fit_rule(recipe.rule, biopsies).model_dump(mode="json")

        identities = [patch.identity for patch in predictions.patches]
        stage_inputs = [recipe.rule, recipe.seed, identities, *predictions.logits.tolist()]
        rule = run.run_cached_stage("fit-rule", stage_inputs, compute_rule, main_process_only=True)
        return NetworkSpec.model_validate(rule)

    def _create_member_steps(
        self, member_name: str, weights: WeightsInfo, rule: NetworkSpec, run: Run
    ) -> tuple[BackboneStep, ReadoutStep]:
        """Return a member's tile classifier, and the step that grades a slide from its logits."""
        model = self.recipe.tile_models[member_name]
        tile_step = BackboneStep(
            name=get_network_name(member_name, "tiles"),
            network=model.network,
            tiling=TILING_NAME,
            views=model.views,
            weight=0,
            **weights,
        )
        slide_step_name = get_network_name(member_name, "slide")
        rule_network = Network(rule, feature_count=len(PATTERNS))
        rule_weights = run.process_group.run_on_main_process(
            partial(run.save_network, slide_step_name, rule_network)
        )
        slide_step = ReadoutStep(
            name=slide_step_name,
            network=rule,
            inputs=(StepInput(step=tile_step.name, output="tile_logits"),),
            **rule_weights,
        )
        return tile_step, slide_step

    def _compute_selection_scores(
        self, patches: list[Patch], predictions: OutOfFoldPredictions, rule: NetworkSpec
    ) -> metrics.SelectionScores:
        recipe = self.recipe
        sources = sorted({patch.source for patch in patches})
        biopsies = assemble_biopsies(predictions, SYNTHETIC_BIOPSY_COUNT, recipe.seed + 1)
        return metrics.SelectionScores(
            patches=metrics.compute_patch_metrics(predictions, recipe.data.left_out),
            members=metrics.compute_member_metrics(predictions, list(recipe.tile_models)),
            colourings=metrics.compute_colour_metrics(predictions, sources),
            slides=metrics.compute_slide_metrics(predictions, rule),
            biopsies=metrics.compute_biopsy_metrics(biopsies, rule),
        )


def collect_predictions(
    patches: list[Patch], folds: np.ndarray, logits: np.ndarray
) -> OutOfFoldPredictions:
    """Pair logits, which are in the order of the folds, with the held-out patches."""
    order = np.argsort(folds, kind="stable")
    order = order[folds[order] != NO_FOLD]
    return OutOfFoldPredictions([patches[index] for index in order], folds[order], logits)
