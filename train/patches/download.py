"""Downloads the training data from tables of URLs and checksums."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from panda_kit.downloads import download_file
from panda_kit.errors import KitError
from panda_kit.execution.time_budget import TimeBudget
from panda_kit.files import expand_path
from panda_kit.progress import create_progress_bar
from panda_kit.slides.patches import (
    FILE_COLUMN,
    LABEL_COLUMN,
    MPP_COLUMN,
    SLIDE_COLUMN,
    SOURCE_COLUMN,
)
from panda_kit.tables import Row, read_rows, write_table
from train.patches.spec import PatchDataSpec
from train.recipe import RECIPE_DIRECTORY

URL_COLUMN = ("address",)
CHECKSUM_COLUMN = ("sha256",)
COPIED_COLUMNS = (LABEL_COLUMN, MPP_COLUMN, SOURCE_COLUMN, SLIDE_COLUMN)
DOWNLOAD_DIRECTORY = "fetched"
CONNECTION_COUNT = 8


class RemoteFile(NamedTuple):
    """One row of a table of URLs."""

    url: str
    sha256: str

    @property
    def relative_path(self) -> str:
        """The destination. It is named by the checksum, so a table cannot choose a path."""
        return f"{DOWNLOAD_DIRECTORY}/{self.sha256}"


def ensure_patches(directory: Path, data: PatchDataSpec, time_budget: TimeBudget) -> None:
    """Download the files of each table of `data` that `directory` does not have.

    Each table is written after its files, so an interrupted download resumes.

    Raises:
        KitError: A table is missing and cannot be downloaded, or a download fails.
    """
    if not (directory / data.labels).is_file():
        if directory.is_file() or not data.addresses:
            raise KitError(f"{directory}: not a directory of patches: it has no {data.labels}")
        if _has_unrelated_files(directory):
            raise KitError(
                f"{directory}: has other files but no {data.labels}; to download the patches, "
                "pass a new directory as --data"
            )
        _download_table(data.addresses, directory / data.labels, time_budget)
    if data.regions and not (directory / data.regions).is_file():
        if not data.region_addresses:
            raise KitError(f"{directory}: has no {data.regions}, which data.regions names")
        _download_table(data.region_addresses, directory / data.regions, time_budget)


def _has_unrelated_files(directory: Path) -> bool:
    names = (path.name for path in directory.glob("*"))
    return any(name != DOWNLOAD_DIRECTORY and not name.startswith(".") for name in names)


def _download_table(url_table_name: str, table_path: Path, time_budget: TimeBudget) -> None:
    """Download the listed files next to `table_path`, and write their labels to it."""
    url_table_path = RECIPE_DIRECTORY / url_table_name
    if not url_table_path.is_file():
        url_table_path = expand_path(url_table_name)
    required_columns = (URL_COLUMN, CHECKSUM_COLUMN, LABEL_COLUMN, MPP_COLUMN, SOURCE_COLUMN)
    rows = read_rows(url_table_path, [[column] for column in required_columns], [SLIDE_COLUMN])
    remote_files = [_parse_remote_file(row) for row in rows]
    with (
        ThreadPoolExecutor(CONNECTION_COUNT) as executor,
        create_progress_bar("download", len(rows), unit="file") as progress_bar,
    ):
        try:
            for _ in executor.map(partial(_download_remote_file, table_path.parent), remote_files):
                progress_bar.update()
                time_budget.raise_if_expired()
        finally:
            executor.shutdown(cancel_futures=True)
    header = [column[0] for column in (FILE_COLUMN, *COPIED_COLUMNS)]
    table_rows = (
        [remote_file.relative_path, *(row.parse_cell(column, str) for column in COPIED_COLUMNS)]
        for remote_file, row in zip(remote_files, rows, strict=True)
    )
    write_table(table_path, header, table_rows)


def _parse_remote_file(row: Row) -> RemoteFile:
    url = row.parse_cell(URL_COLUMN, str) or ""
    checksum = row.parse_cell(CHECKSUM_COLUMN, str.lower) or ""
    if not url.startswith(("http://", "https://")):
        raise row.make_error(f"address must be an http or https URL, got {url!r}")
    if not re.fullmatch("[0-9a-f]{64}", checksum):
        raise row.make_error(f"sha256 must be 64 hexadecimal digits, got {checksum!r}")
    return RemoteFile(url, checksum)


def _download_remote_file(directory: Path, remote_file: RemoteFile) -> None:
    path = directory / remote_file.relative_path
    download_file(remote_file.url, path, remote_file.sha256, show_progress=False)
