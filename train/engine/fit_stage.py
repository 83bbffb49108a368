"""The cached stage that trains one network and saves its weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

from panda_kit.errors import KitError
from panda_kit.models.network import Network
from train.engine.batches import Dataset
from train.engine.fingerprints import compute_digest
from train.engine.metrics import MetricFunction
from train.engine.metrics_log import plot_curves, report_epoch, write_metrics
from train.engine.run_directory import Run, WeightsInfo
from train.engine.trainer import Trainer, TrainingJob
from train.specs import FitSpec


def fit_network(
    run: Run,
    name: str,
    inputs: Any,
    seed: int,
    spec: FitSpec,
    prepare_training: Callable[[], tuple[Network, Dataset, Dataset]],
    compute_metrics: MetricFunction,
) -> list[WeightsInfo]:
    """Run the stage `train-NAME`, unless it has finished with the same inputs.

    Args:
        run: The run directory.
        name: The network's name.
        inputs: Everything else that determines the weights, as JSON values and specs.
        seed: Seeds the example order, the augmentation and dropout.
        spec: The hyperparameters.
        prepare_training: Returns the initial network, the training set and the validation set.
        compute_metrics: Evaluates the logits of the validation set.

    Returns:
        The description of the weights file of each of `get_kept_epoch_names(name, spec)`.
    """
    if spec.keep_best > spec.epochs:
        raise KitError(
            f"{name}: fit.keep_best ({spec.keep_best}) must not exceed the epoch count "
            f"({spec.epochs})"
        )
    # Omitting the micro-batch lets a user lower it for a smaller GPU without losing work.
    stage_inputs = [inputs, seed, spec.model_copy(update={"micro_batch": None})]
    stage_name = f"train-{name}"
    checkpoint_path = run.weights_directory / f"{name}.checkpoint.pt"
    kept_names = get_kept_epoch_names(name, spec)

    def train_network() -> list[WeightsInfo]:
        network, training_set, validation_set = prepare_training()
        run.stage = stage_name  # The preparation may have run other stages.
        job = TrainingJob(
            name=name,
            key=compute_digest(stage_inputs),
            seed=seed,
            checkpoint_path=checkpoint_path,
            training_set=training_set,
            validation_set=validation_set,
            compute_metrics=compute_metrics,
            report_epoch=partial(report_epoch, run, name),
        )
        trainer = Trainer(network, spec, run.process_group, run.time_budget)
        trainer.fit(job)
        return run.process_group.run_on_main_process(lambda: save_results(trainer))

    def save_results(trainer: Trainer) -> list[WeightsInfo]:
        write_metrics(run, name, trainer.history)
        plot_curves(run)
        states = list(trainer.best_states.values()) or [trainer.network.state_dict()]
        weights_infos = []
        for kept_name, state in zip(kept_names, states, strict=True):
            trainer.network.load_state_dict(state)
            weights_infos.append(run.save_network(kept_name, trainer.network))
        return weights_infos

    weights_paths = [run.get_weights_path(kept_name) for kept_name in kept_names]
    weights_infos = run.run_cached_stage(stage_name, stage_inputs, train_network, weights_paths)
    run.process_group.run_on_main_process(lambda: checkpoint_path.unlink(missing_ok=True))
    return weights_infos


def get_kept_epoch_names(name: str, spec: FitSpec) -> list[str]:
    """Return the name of each kept epoch's weights: `NAME`, `NAME-best2`, and so on."""
    return [name, *(f"{name}-best{rank}" for rank in range(2, spec.keep_best + 1))]
