"""The cached stages that train one member of the ensemble."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch

from panda_kit.models.network import Network
from panda_kit.slides.patches import Patch
from train.engine.backbones import create_network
from train.engine.batches import Dataset
from train.engine.fit_stage import fit_network
from train.engine.run_directory import Run, WeightsInfo
from train.patches.colour_transfer import compute_grouped_colour_statistics
from train.patches.dataset import PatchDataset
from train.patches.metrics import compute_validation_metrics
from train.patches.predictions import predict_patches
from train.patches.spec import FIRST_MEMBER_NAME, PatchRecipe, TileModelSpec


def get_network_name(member_name: str, role: str) -> str:
    """Return the name of a member's network, whose `role` is "foldN", "tiles" or "slide"."""
    return role if member_name == FIRST_MEMBER_NAME else f"{member_name}-{role}"


@dataclass(frozen=True)
class MemberTrainer:
    """Trains one member. A stage that has finished with the same inputs is skipped.

    Attributes:
        member_name: A key of `recipe.tile_models`.
        recipe: The recipe.
        run: The run directory.
        patches: All patches.
        folds: The fold of each patch.
    """

    member_name: str
    recipe: PatchRecipe
    run: Run
    patches: list[Patch]
    folds: np.ndarray

    @property
    def model(self) -> TileModelSpec:
        """The member's spec."""
        return self.recipe.tile_models[self.member_name]

    def cross_validate(self) -> tuple[np.ndarray, dict[str, WeightsInfo]]:
        """Train each fold's network, and predict its held-out patches.

        Returns:
            The logits (colourings, held-out patches, 4) in the order of the folds, and the weights
            of each fold's network by name.
        """
        logits = []
        fold_weights = {}
        for fold in range(self.recipe.data.folds):
            name = get_network_name(self.member_name, f"fold{fold}")
            training_patches = list(compress(self.patches, self.folds != fold))
            held_out_patches = list(compress(self.patches, self.folds == fold))
            fold_weights[name] = self._train_network(
                name, training_patches, held_out_patches, self.model.fit.epochs, initial_weights={}
            )
            logits.append(self._predict_fold(name, fold_weights[name], held_out_patches))
        return np.concatenate(logits, 1), fold_weights

    def train_final_network(self, fold_weights: Mapping[str, WeightsInfo]) -> WeightsInfo:
        """Train on all patches, starting from the mean of the fold networks' weights."""
        name = get_network_name(self.member_name, "tiles")
        return self._train_network(name, self.patches, [], self.model.final_epochs, fold_weights)

    def _train_network(
        self,
        name: str,
        training_patches: list[Patch],
        held_out_patches: list[Patch],
        epoch_count: int,
        initial_weights: Mapping[str, WeightsInfo],
    ) -> WeightsInfo:
        model = self.model
        tiling = self.recipe.tiling
        seed = self.recipe.seed

        def prepare_training() -> tuple[Network, Dataset, Dataset]:
            pretrained = False if initial_weights else model.pretrained
            network = create_network(model.network, pretrained, seed)
            if initial_weights:
                fold_networks = [
                    self.run.load_network(fold_name, model.network) for fold_name in initial_weights
                ]
                load_average_weights(network, fold_networks)
            training_set = PatchDataset(training_patches, model, tiling.tile_size)
            validation_set = PatchDataset(held_out_patches, model, tiling.tile_size)
            return network, training_set, validation_set

        # The views do not affect training, and `fit_network` adds `fit` to the inputs.
        stage_inputs = [
            model.model_copy(update={"views": None, "fit": None, "final_epochs": None}),
            tiling.tile_size,
            tiling.microns_per_pixel,
            [patch.identity for patch in training_patches],
            initial_weights,
        ]
        fit = model.fit.model_copy(update={"epochs": epoch_count})
        best_weights, *_ = fit_network(
            self.run, name, stage_inputs, seed, fit, prepare_training, compute_validation_metrics
        )
        return best_weights

    def _predict_fold(
        self, name: str, weights: WeightsInfo, held_out_patches: list[Patch]
    ) -> np.ndarray:
        def compute_logits() -> list[Any]:
            network = self.run.load_network(name, self.model.network)
            colours_by_source = compute_grouped_colour_statistics("source", self.patches)
            logits = predict_patches(
                network.to(self.run.process_group.device),
                held_out_patches,
                list(colours_by_source.values()),
                tile_size=self.recipe.tiling.tile_size,
                views=self.model.views,
                time_budget=self.run.time_budget,
            )
            return logits.tolist()

        stage_inputs = [weights, self.model.views, [patch.identity for patch in self.patches]]
        logits = self.run.run_cached_stage(
            f"predict-{name}", stage_inputs, compute_logits, main_process_only=True
        )
        return np.array(logits, np.float32)


def load_average_weights(network: Network, source_networks: Sequence[Network]) -> None:
    """Set the weights of `network` to the mean of those of `source_networks`.

    The mean is a usable network only if all of them were fine-tuned from the same initial weights.
    """
    states = [source_network.state_dict() for source_network in source_networks]
    network.load_state_dict(
        {key: torch.stack([state[key].float() for state in states]).mean(0) for key in states[0]}
    )
