"""The tables of `--save-predictions`: the logits of each member, pass and tile.

Readers write each slide's rows to fragment files, which are concatenated into the tables. So a
resumed run keeps the rows of earlier slides, and memory does not grow with the cohort.
"""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from panda_kit.bundle import Bundle, Step
from panda_kit.errors import KitError
from panda_kit.grading.result_tables import DECIMAL_DIGITS
from panda_kit.grading.results import SlideResult, get_sidecar_path
from panda_kit.inference.attribution import RegionLogits, SlideAttribution
from panda_kit.inference.member_predictions import PassLogits, compute_member_predictions
from panda_kit.isup import BIN_COUNT
from panda_kit.models.spec import (
    BinnedHeadSpec,
    DetectorHeadSpec,
    LinearHeadSpec,
    PatternHeadSpec,
)
from panda_kit.outputs import RECORD_DIRECTORY, check_output, remove_output, write_output
from panda_kit.slides import SlideRef
from panda_kit.tables import write_table

SCORE_COLUMNS = ("score", "cancer_probability")
# Each table's first columns. The logits follow them.
TABLE_COLUMNS = {
    "members": ("image_id", "member", "weight", "passes", *SCORE_COLUMNS),
    "passes": ("image_id", "member", "grid", "view", *SCORE_COLUMNS),
    "tiles": ("image_id", "member", "grid", "x", "y", "width", "height", *SCORE_COLUMNS),
}

Row = list[object]


@dataclass(frozen=True)
class PredictionTables:
    """A `SlideWriter` for `NAME.members.csv`, `NAME.passes.csv` and `NAME.tiles.csv`."""

    submission_path: Path
    bundle: Bundle
    overwrite: bool = False

    def check_writable(self, slides: Sequence[SlideRef]) -> None:
        """Raise `KitError` if a table would replace a file that it must not."""
        for table in TABLE_COLUMNS:
            check_output(self._get_table_path(table), self.overwrite)

    def has_slide(self, slide: SlideRef, result: SlideResult) -> bool:
        """Return whether the rows of `result` are stored. A slide without a grade has none."""
        paths = [self._get_fragment_path(result, table) for table in TABLE_COLUMNS]
        return not result.prediction or all(path.is_file() for path in paths)

    def write_slide(
        self, slide: SlideRef, result: SlideResult, attribution: SlideAttribution
    ) -> None:
        """Store the rows of a graded slide."""
        if not result.prediction:
            return
        rows_by_table = build_prediction_rows(self.bundle, attribution.logits, attribution.regions)
        try:
            self._fragment_directory.mkdir(parents=True, exist_ok=True)
            for table, rows in rows_by_table.items():
                columns = self._columns[table]
                cells = [[result.image_id, *row] for row in rows]
                cells = [row + [None] * (len(columns) - len(row)) for row in cells]
                write_table(self._get_fragment_path(result, table), columns, cells)
        except OSError as error:
            reason = f"cannot be written ({error.strerror})"
            raise KitError(f"{self._fragment_directory}: {reason}") from error

    def write_cohort(self, slides: Sequence[SlideRef], results: Sequence[SlideResult]) -> None:
        """Concatenate the rows of `results` into the tables."""
        for table, columns in self._columns.items():
            with write_output(self._get_table_path(table), self.overwrite) as temporary_path:
                write_table(temporary_path, columns, [])
                with temporary_path.open("ab") as file:
                    for result in results:
                        fragment_path = self._get_fragment_path(result, table)
                        if result.prediction and fragment_path.is_file():
                            file.write(fragment_path.read_bytes().partition(b"\n")[2])

    def remove_tables(self) -> None:
        """Delete an earlier run's fragments, and its tables unless someone has changed them."""
        for table in TABLE_COLUMNS:
            remove_output(self._get_table_path(table))
        shutil.rmtree(self._fragment_directory, ignore_errors=True)

    @cached_property
    def _columns(self) -> dict[str, tuple[str, ...]]:
        return {table: list_prediction_columns(self.bundle, table) for table in TABLE_COLUMNS}

    @property
    def _fragment_directory(self) -> Path:
        name = get_sidecar_path(self.submission_path, "predictions").name
        return self.submission_path.parent / RECORD_DIRECTORY / name

    def _get_table_path(self, table: str) -> Path:
        return get_sidecar_path(self.submission_path, f"{table}.csv")

    def _get_fragment_path(self, result: SlideResult, table: str) -> Path:
        identity = (self.bundle.digest, result.image_id, result.slide_signature, result.prediction)
        digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]
        return self._fragment_directory / f"{digest}.{table}.csv"


def list_prediction_columns(bundle: Bundle, table: str) -> tuple[str, ...]:
    """Return a table's header, with a logit column for each output of the widest head."""
    logit_count = max(_count_logits(step) for step in bundle.manifest.steps)
    return (*TABLE_COLUMNS[table], *(f"logit{index}" for index in range(logit_count)))


def build_prediction_rows(
    bundle: Bundle, logits: PassLogits, regions: Sequence[RegionLogits]
) -> dict[str, list[Row]]:
    """Return one slide's rows of each table, without the `image_id` cell."""
    return {
        "members": list(_iter_member_rows(bundle, logits)),
        "passes": list(_iter_pass_rows(bundle, logits)),
        "tiles": list(_iter_tile_rows(bundle, regions)),
    }


def _iter_member_rows(bundle: Bundle, logits: PassLogits) -> Iterator[Row]:
    """A member's logits are the mean over its passes, weighted by view."""
    for member in compute_member_predictions(bundle.manifest, logits):
        step = bundle.manifest.get_step(member.step)
        passes = [pass_key for pass_key in sorted(logits) if pass_key.step == step.name]
        view_weights = [step.views[pass_key.view] for pass_key in passes]
        mean_logits = np.average([logits[pass_key] for pass_key in passes], 0, view_weights)
        values = [member.score, member.cancer_probability, *mean_logits[: _count_logits(step)]]
        yield [step.name, step.weight, len(passes), *map(_round_value, values)]


def _iter_pass_rows(bundle: Bundle, logits: PassLogits) -> Iterator[Row]:
    for pass_key, pass_logits in sorted(logits.items()):
        [member] = compute_member_predictions(bundle.manifest, {pass_key: pass_logits})
        logit_count = _count_logits(bundle.manifest.get_step(pass_key.step))
        values = [member.score, member.cancer_probability, *pass_logits[:logit_count]]
        yield [*pass_key, *map(_round_value, values)]


def _iter_tile_rows(bundle: Bundle, all_regions: Sequence[RegionLogits]) -> Iterator[Row]:
    # Members that share a tile model repeat its regions.
    layers = {(regions.step, regions.grid): regions for regions in all_regions}
    for regions in layers.values():
        step = bundle.manifest.get_step(regions.step)
        head = step.network.head
        scores = head.compute_score(regions.logits)
        probabilities = head.compute_cancer_probability(regions.logits)
        values = np.column_stack([scores, probabilities, regions.logits[:, : _count_logits(step)]])
        for box, row in zip(np.rint(regions.boxes).astype(int).tolist(), values, strict=True):
            yield [step.name, regions.grid, *box, *map(_round_value, row)]


def _count_logits(step: Step) -> int:
    """Return how many of a head's outputs matter; auxiliary training outputs follow them."""
    head = step.network.head
    if isinstance(head, LinearHeadSpec | PatternHeadSpec | DetectorHeadSpec):
        return head.output_count
    return BIN_COUNT if isinstance(head, BinnedHeadSpec) else 1


def _round_value(value: float | None) -> float | None:
    return None if value is None or np.isnan(value) else round(float(value), DECIMAL_DIGITS)
