"""Reading a table of labelled patches and their image files."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike

from panda_kit.errors import KitError
from panda_kit.files import compute_sha256
from panda_kit.tables import Row, normalise_spellings, parse_number, read_rows

# For each label, whether it allows benign tissue and Gleason patterns 3, 4 and 5.
ALLOWED_CLASSES_BY_LABEL = {
    "benign": (1, 0, 0, 0),
    "pattern3": (0, 1, 0, 0),
    "pattern4": (0, 0, 1, 0),
    "pattern5": (0, 0, 0, 1),
    "cancer": (0, 1, 1, 1),
}
FILE_COLUMN = ("file",)
LABEL_COLUMN = ("label",)
SOURCE_COLUMN = ("source",)
SLIDE_COLUMN = ("slide",)
MPP_COLUMN = ("microns_per_pixel", "mpp")
MIN_PATCH_MPP = 0.05
MAX_PATCH_MPP = 20
MAX_REPORTED_ERRORS = 20  # in one message


@dataclass(frozen=True)
class Patch:
    """One labelled image of tissue.

    Attributes:
        file: Its path relative to the table.
        label: A key of ALLOWED_CLASSES_BY_LABEL.
        source: The laboratory or data set that it comes from.
        slide: The id of the slide that it was extracted from, if known.
        sha256: The hash of its file.
        microns_per_pixel: The pixel size of its file.
        pixels: uint8 RGB of shape (height, width, 3), at the network's pixel size.
    """

    file: str
    label: str
    source: str
    slide: str | None
    sha256: str
    microns_per_pixel: float
    pixels: np.ndarray

    @property
    def group_key(self) -> str:
        """What the patches that must stay in one fold share: the slide, or else the file hash."""
        return self.slide or self.sha256

    @property
    def identity(self) -> tuple[str, float, str, str, str]:
        """Everything that affects training, which excludes the file name."""
        return self.sha256, self.microns_per_pixel, self.label, self.source, self.group_key


def read_patches(table: Path, microns_per_pixel: float) -> list[Patch]:
    """Read every distinct patch of a table, in an order that depends only on content.

    Args:
        table: A table with the columns file, label, source and mpp, and optionally slide.
        microns_per_pixel: The pixel size to which the patches are resampled.

    Raises:
        KitError: If a row is invalid. The message lists the invalid rows.
    """
    patches = []
    errors = []
    rows = read_rows(
        table, [[FILE_COLUMN], [LABEL_COLUMN], [MPP_COLUMN], [SOURCE_COLUMN]], [SLIDE_COLUMN]
    )
    for row in normalise_spellings(rows, SOURCE_COLUMN, SLIDE_COLUMN):
        try:
            patches.append(_read_patch(table.parent, row, microns_per_pixel))
        except KitError as error:
            errors.append(str(error))
    if len(errors) > MAX_REPORTED_ERRORS:
        errors[MAX_REPORTED_ERRORS:] = [f"and {len(errors) - MAX_REPORTED_ERRORS:,} more rows"]
    if errors:
        raise KitError("\n".join(errors))
    if not patches:
        raise KitError(f"{table}: the table has no rows")
    patches_by_identity = {patch.identity: patch for patch in patches}
    return [patches_by_identity[identity] for identity in sorted(patches_by_identity)]


def extract_tile(
    pixels: np.ndarray, size: int, crop_size: int | None = None, position: ArrayLike = 0.5
) -> np.ndarray:
    """Crop a square from a patch and resize it. A patch that is too small is mirror-padded.

    Args:
        pixels: The patch, of shape (height, width, 3).
        size: The side length of the result in pixels.
        crop_size: The side length of the crop in pixels; `size` by default.
        position: Where the crop lies, from 0 (top or left) to 1, for both axes or as (y, x).
    """
    crop_size = crop_size or size
    spare_pixels = np.array(pixels.shape[:2]) - crop_size
    top, left = np.rint(spare_pixels * np.asarray(position)).astype(int)
    margin = max(0, -spare_pixels.min())
    if margin:
        pixels = np.pad(pixels, [(margin, margin), (margin, margin), (0, 0)], "symmetric")
    crop = pixels[top + margin :, left + margin :][:crop_size, :crop_size]
    return cv2.resize(crop, (size, size), interpolation=cv2.INTER_CUBIC)


def _read_patch(directory: Path, row: Row, microns_per_pixel: float) -> Patch:
    file = row.parse_cell(FILE_COLUMN, str)
    label = row.parse_cell(LABEL_COLUMN, str.casefold)
    source = row.parse_cell(SOURCE_COLUMN, str)
    file_mpp = row.parse_cell(MPP_COLUMN, parse_number)
    if not file:
        raise row.make_error("file must not be empty")
    if not source:
        raise row.make_error("source must not be empty")
    if file_mpp is None or not MIN_PATCH_MPP <= file_mpp <= MAX_PATCH_MPP:
        raise row.make_error(
            f"microns_per_pixel must be from {MIN_PATCH_MPP} to {MAX_PATCH_MPP}, "
            f"got {'nothing' if file_mpp is None else file_mpp}"
        )
    if label not in ALLOWED_CLASSES_BY_LABEL:
        allowed_labels = ", ".join(ALLOWED_CLASSES_BY_LABEL)
        raise row.make_error(f"label must be one of {allowed_labels}, got {label or ''!r}")
    path = directory / file
    if not path.is_file():
        raise row.make_error(f"{file} is missing")
    stored = cv2.imread(str(path), cv2.IMREAD_COLOR)
    if stored is None:
        raise row.make_error(f"{file} is not a readable image")
    size = [max(1, round(side * file_mpp / microns_per_pixel)) for side in stored.shape[1::-1]]
    resampled = cv2.resize(stored, size, interpolation=cv2.INTER_AREA)
    return Patch(
        file=file,
        label=label,
        source=source.casefold(),
        slide=row.parse_cell(SLIDE_COLUMN, str),
        sha256=compute_sha256(path),
        microns_per_pixel=file_mpp,
        pixels=cv2.cvtColor(resampled, cv2.COLOR_BGR2RGB),
    )
