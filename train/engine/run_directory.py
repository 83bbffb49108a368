"""A run's output directory: its state, cached stages, weights, result tables and bundle.

No stored key depends on a path or a modification time, so the run and its data can be moved.
"""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import torch
from filelock import FileLock, Timeout
from safetensors.torch import load_file, save

from panda_kit.bundle import MANIFEST_FILE, MODEL_CARD_FILE, Manifest, open_bundle, write_bundle
from panda_kit.errors import KitError, OutputExistsError
from panda_kit.execution.prefetch import map_in_threads
from panda_kit.execution.time_budget import TimeBudgetExpiredError
from panda_kit.files import SOFTWARE_TAG, compute_sha256, write_atomically
from panda_kit.models.network import Network
from panda_kit.models.spec import NetworkSpec
from panda_kit.outputs import check_output, is_replaceable, remove_output, write_output
from panda_kit.progress import create_progress_bar
from panda_kit.tables import write_table
from train.engine import layout
from train.engine.distributed import ProcessGroup
from train.engine.fingerprints import compute_digest
from train.engine.interruptible_budget import InterruptibleBudget
from train.engine.records import (
    LabelsRecord,
    Record,
    RecordType,
    RunState,
    StageRecord,
    read_record,
    write_record,
)

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")
WeightsInfo = dict[str, Any]  # The keys `features` and `sha256` of a manifest's step.

EXPORT_STAGE = "export"
LABELS_RECORD = "labels"
# Release 0.1.0 recorded no checksums. Its result files have one of these near their start.
LEGACY_MARKERS = (
    b"finding,image_id,cause",
    b"network,epoch,loss,",
    b"image_id,isup_grade,score,cancer_probability,label,centre,",
    b"file,label,source,slide,fold,",
    b"Software\0" + SOFTWARE_TAG.encode(),
)
LEGACY_MARKER_SEARCH_BYTES = 256


@dataclass
class Run:
    """An open run directory. `open_run` creates it.

    Attributes:
        output_directory: The run directory.
        cache_directory: Holds tiles and features, which can be computed again.
        overwrite: Whether files and bundles that are otherwise protected may be replaced.
        stage: The name of the current stage, for `state.json`.
        labels_digest: Set by `check_labels`, and stored with the exported bundle.
    """

    output_directory: Path
    cache_directory: Path
    process_group: ProcessGroup
    time_budget: InterruptibleBudget
    overwrite: bool = False
    stage: str = "check"
    labels_digest: str | None = None

    @property
    def weights_directory(self) -> Path:
        """The directory of trained weights and checkpoints."""
        return self.output_directory / layout.WEIGHTS_DIRECTORY

    @property
    def bundle_directory(self) -> Path:
        """The directory of the exported bundle."""
        return self.output_directory / layout.BUNDLE_DIRECTORY

    def run_cached_stage(
        self,
        name: str,
        inputs: Any,
        function: Callable[[], Result],
        files: Sequence[Path] = (),
        main_process_only: bool = False,
    ) -> Result:
        """Return a stage's stored result, or else compute and store it.

        Args:
            name: The stage's name, which is also the name of its record.
            inputs: Everything that determines the result, as JSON values and specs.
            function: Computes the result, which must be a JSON value.
            files: The files that `function` writes. The stage runs again if one has changed.
            main_process_only: Call `function` in the main process only.
        """
        self.stage = name
        key = compute_digest(inputs)

        def hash_files() -> list[str | None]:
            return [compute_sha256(path) if path.is_file() else None for path in files]

        def find_valid_record() -> StageRecord | None:
            record = self.read_stage_record(name, StageRecord)
            if record and record.key == key and record.files == hash_files():
                logger.info("%s: already done", name)
                return record
            self.time_budget.reset_interval()
            self.time_budget.raise_if_expired()
            if record and record.key:
                logger.info("%s: running again, since its inputs or files have changed", name)
            else:
                logger.info("%s ...", name)
            return None

        def store_result() -> None:
            self.write_stage_record(name, StageRecord(key=key, files=hash_files(), result=result))

        valid_record = self.process_group.run_on_main_process(find_valid_record)
        if valid_record:
            return valid_record.result
        if main_process_only:
            result = self.process_group.run_on_main_process(function)
        else:
            result = function()
        self.process_group.run_on_main_process(store_result)
        return result

    @contextmanager
    def discard_stage_on_error(self, name: str) -> Iterator[None]:
        """Delete a stage's record if the block raises `KitError`, so that a rerun checks again."""
        try:
            yield
        except KitError:
            self._get_record_path(name).unlink(missing_ok=True)
            raise

    def map_slides(
        self,
        title: str,
        function: Callable[[Item], Result],
        slides: Sequence[Item],
        thread_count: int,
    ) -> Iterator[tuple[Item, Result]]:
        """Yield each slide with `function(slide)`, computed in threads, under a progress bar.

        Raises:
            TimeBudgetExpiredError: The time budget has expired or a signal arrived.
        """
        self.time_budget.reset_interval()
        is_visible = self.process_group.is_main_process
        results = map_in_threads(function, slides, thread_count)
        with create_progress_bar(title, len(slides), unit="slide", is_visible=is_visible) as bar:
            for slide, result in zip(slides, results, strict=True):
                # A signal to the process group may have killed the reader: the slide is not bad.
                if self.time_budget.is_interrupted:
                    raise TimeBudgetExpiredError
                yield slide, result
                bar.update()
                self.time_budget.raise_if_expired()

    def read_stage_record(self, name: str, record_type: type[RecordType]) -> RecordType | None:
        """Return `stages/NAME.json`, or None if it is missing or corrupt."""
        return read_record(self._get_record_path(name), record_type)

    def write_stage_record(self, name: str, record: Record) -> None:
        """Write `stages/NAME.json`."""
        write_record(self._get_record_path(name), record)

    def get_weights_path(self, name: str) -> Path:
        """Return the path of a network's safetensors file."""
        return self.weights_directory / f"{name}.safetensors"

    def save_network(self, name: str, network: Network) -> WeightsInfo:
        """Write a network's weights, and return the fields that describe them in a manifest."""
        path = self.get_weights_path(name)
        state = network.state_dict()
        tensors = {key: tensor.cpu().contiguous().clone() for key, tensor in state.items()}
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(save(tensors))
        return {"features": network.readout.feature_count, "sha256": compute_sha256(path)}

    def load_network(self, name: str, spec: NetworkSpec, feature_count: int = 0) -> Network:
        """Load a saved network in evaluation mode. `feature_count` is as for `Network`."""
        network = Network(spec, feature_count=feature_count)
        network.load_state_dict(load_file(self.get_weights_path(name)))
        return network.eval()

    @contextmanager
    def write_result(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which then replaces the result file `name`.

        `open_run` has checked the file. If it was edited since, or has no recorded checksum, its
        content is kept under another name: stopping a long run instead would help nobody.
        """
        path = self.output_directory / name
        with write_output(path, overwrite=True) as temporary_path:
            yield temporary_path
            is_protected = not (self.overwrite or is_replaceable(path))
            if is_protected and not temporary_path.read_bytes().startswith(path.read_bytes()):
                _preserve_file(path)

    def write_table(self, name: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Write the result file `name` as a CSV table."""
        with self.write_result(name) as temporary_path:
            write_table(temporary_path, header, rows)

    def remove_result(self, name: str) -> None:
        """Remove a result file that no longer applies. An edited one is renamed instead."""
        path = self.output_directory / name
        if not remove_output(path):
            _preserve_file(path)

    def check_labels(self, labels: Mapping[str, object]) -> None:
        """Protect a finished bundle from being replaced by one trained on other labels.

        Args:
            labels: The label of each slide or patch, by id, as `out-of-fold.csv` shows it.

        Raises:
            OutputExistsError: The run has a bundle from other labels, and `overwrite` is false.
        """
        label_texts = {item_id: str(label) for item_id, label in labels.items()}
        self.labels_digest = compute_digest(label_texts)
        if self.overwrite or not (self.bundle_directory / MANIFEST_FILE).exists():
            return
        record = self.read_stage_record(LABELS_RECORD, LabelsRecord)
        if record:
            is_unchanged = record.digest == self.labels_digest
        else:
            is_unchanged = self._matches_out_of_fold_labels(label_texts)
        if not is_unchanged:
            raise OutputExistsError(
                f"{self.bundle_directory}: was trained on other labels, and this run would "
                "replace it; choose another --output, or pass --overwrite"
            )

    def export_bundle(
        self, manifest: Manifest, model_card: str, dtype: torch.dtype = torch.float32
    ) -> None:
        """Run the stage `export`, which writes the bundle from the saved weights, as `dtype`."""
        file_names = [MANIFEST_FILE, MODEL_CARD_FILE, *(step.file_name for step in manifest.steps)]
        paths = [self.bundle_directory / file_name for file_name in file_names]

        def write_files() -> dict[str, str]:
            networks = {
                step.name: self.load_network(step.name, step.network, step.features).to(dtype)
                for step in manifest.steps
            }
            staging_directory = self.output_directory / ".next-bundle"
            shutil.rmtree(staging_directory, ignore_errors=True)
            write_bundle(staging_directory, manifest, networks, model_card)
            open_bundle(staging_directory)
            self._remove_previous_export(file_names)
            for path in paths:
                shutil.move(staging_directory / path.name, path)
            shutil.rmtree(staging_directory)
            return {path.name: compute_sha256(path) for path in paths}

        inputs = [manifest, model_card]
        if dtype != torch.float32:
            inputs.append(str(dtype))
        self.run_cached_stage(EXPORT_STAGE, inputs, write_files, paths, main_process_only=True)
        if self.labels_digest and self.process_group.is_main_process:
            self.write_stage_record(LABELS_RECORD, LabelsRecord(digest=self.labels_digest))

    def _remove_previous_export(self, new_file_names: Sequence[str]) -> None:
        """Delete the last export's files. Edited ones, and others in the way, are renamed."""
        record = self.read_stage_record(EXPORT_STAGE, StageRecord)
        exported_checksums = (record and record.result) or {}
        self.bundle_directory.mkdir(exist_ok=True)
        for path in sorted(self.bundle_directory.iterdir()):
            if path.name in exported_checksums or path.name in new_file_names:
                if compute_sha256(path) == exported_checksums.get(path.name):
                    path.unlink()
                else:
                    _preserve_file(path)

    def _matches_out_of_fold_labels(self, label_texts: Mapping[str, str]) -> bool:
        """Compare with the labels of a run of release 0.1.0, which stored no digest of them."""
        path = self.output_directory / layout.OUT_OF_FOLD_FILE
        if not _is_legacy_result(path):
            return False
        table = pd.read_csv(path, dtype=str, keep_default_na=False, index_col=0)
        # The table escapes an id that looks like a formula with a leading apostrophe.
        return all(
            label in (label_texts.get(item_id), label_texts.get(item_id.removeprefix("'")))
            for item_id, label in table.label.items()
        )

    def _get_record_path(self, name: str) -> Path:
        return self.output_directory / layout.STAGES_DIRECTORY / f"{name}.json"


@contextmanager
def open_run(run: Run, recipe_name: str) -> Iterator[Run]:
    """Lock a run directory, and record in `state.json` how the block ends.

    `TimeBudgetExpiredError` ends the block normally.

    Raises:
        OutputExistsError: The directory has files that the run must not replace.
        KitError: Another run holds the lock.
    """
    lock = FileLock(run.output_directory / layout.LOCK_FILE, timeout=0)
    state_path = run.output_directory / layout.STATE_FILE

    def write_state(state: Any, **details: Any) -> None:
        if run.process_group.is_main_process:
            write_record(state_path, RunState(state=state, recipe=recipe_name, **details))

    def lock_directory() -> RunState | None:
        previous_state = read_record(state_path, RunState)
        if not run.overwrite:
            _check_existing_files(run, previous_state, recipe_name)
        run.output_directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise KitError(f"{run.output_directory}: another run is using this directory") from None
        write_state("running")
        for directory in (run.output_directory / layout.STAGES_DIRECTORY, run.weights_directory):
            directory.mkdir(exist_ok=True)
            for temporary_path in directory.glob(".*.partial*"):  # left by a killed run
                temporary_path.unlink()
        return previous_state

    previous_state = run.process_group.run_on_main_process(lock_directory)
    try:
        yield run
    except TimeBudgetExpiredError:
        if run.time_budget.is_interrupted:
            reason = "interrupted by a signal"
            write_state("paused", stage=run.stage, cause=reason)
        else:
            reason = "the time budget is nearly used up"
            write_state("paused", stage=run.stage)
        logger.info("paused in %s: %s. Run the same command to resume.", run.stage, reason)
    except BaseException as error:
        if not (isinstance(error, OutputExistsError) and previous_state):
            write_state("failed", stage=run.stage, cause=str(error) or type(error).__name__)
        elif run.process_group.is_main_process:  # The rejected run has changed nothing.
            write_record(state_path, previous_state)
        raise
    else:
        write_state("finished", bundle=layout.BUNDLE_DIRECTORY)
        logger.info("finished: the bundle and its model card are in %s", run.bundle_directory)
    finally:
        lock.release()


def _check_existing_files(run: Run, previous_state: RunState | None, recipe_name: str) -> None:
    if previous_state is None:
        reserved_names = (
            layout.BUNDLE_DIRECTORY,
            layout.STAGES_DIRECTORY,
            layout.WEIGHTS_DIRECTORY,
            layout.STATE_FILE,
            *layout.RESULT_FILES,
        )
        for path in (run.output_directory / name for name in reserved_names):
            if path.exists():
                raise OutputExistsError(
                    f"{path}: was not written by a training run; choose another --output, or "
                    "pass --overwrite"
                )
    elif previous_state.recipe != recipe_name and run.bundle_directory.exists():
        raise OutputExistsError(
            f"{run.output_directory}: has the bundle of the recipe {previous_state.recipe}, which "
            f"{recipe_name} would replace; choose another --output, or pass --overwrite"
        )
    for name in layout.RESULT_FILES:
        check_output(run.output_directory / name, is_legacy_output=_is_legacy_result)


def _is_legacy_result(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(LEGACY_MARKER_SEARCH_BYTES)
    return any(marker in start for marker in LEGACY_MARKERS)


def _preserve_file(path: Path) -> None:
    """Rename a file to `STEM.edited-HASH.SUFFIX`, out of the way of the run's own."""
    new_path = path.rename(path.with_stem(f"{path.stem}.edited-{compute_sha256(path)[:8]}"))
    logger.warning("%s may have been edited, so it is kept as %s", path, new_path.name)
