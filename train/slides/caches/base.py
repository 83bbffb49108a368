"""A directory with one `.npz` file of arrays per slide."""

import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from panda_kit.errors import KitError
from panda_kit.files import write_atomically
from train.engine.distributed import ProcessGroup
from train.slides.cohort import LabelledSlide

SlideArrays = tuple[LabelledSlide, Iterable[np.ndarray]]


@dataclass(frozen=True)
class SlideArrayCache:
    """Arrays by slide. The directory's name must be a digest of how they were computed."""

    directory: Path

    def get_path(self, slide: LabelledSlide) -> Path:
        """Return the path of a slide's file, which may not exist yet."""
        return self.directory / f"{slide.key}.npz"

    def __contains__(self, slide: LabelledSlide) -> bool:
        return self.get_path(slide).exists()

    def read_array(self, slide: LabelledSlide, index: int) -> np.ndarray:
        """Return one of the arrays that `fill_missing` stored for a slide."""
        return read_arrays(self.get_path(slide), f"arr_{index}")[0]

    def write_file(self, slide: LabelledSlide, content: bytes) -> None:
        """Store a slide's `.npz` file, serialised elsewhere."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with write_atomically(self.get_path(slide)) as temporary_path:
            temporary_path.write_bytes(content)

    def find_missing(
        self, slides: Sequence[LabelledSlide], process_group: ProcessGroup
    ) -> list[LabelledSlide]:
        """Return the slides that have no file. All processes get the same list."""
        return process_group.run_on_main_process(
            lambda: [slide for slide in slides if slide not in self]
        )

    def fill_missing(
        self,
        slides: Sequence[LabelledSlide],
        process_group: ProcessGroup,
        compute_arrays: Callable[[Sequence[LabelledSlide]], Iterable[SlideArrays]],
    ) -> None:
        """Store what `compute_arrays` yields for the missing slides, one shard per process."""

        def fill_shard() -> None:
            self.directory.mkdir(parents=True, exist_ok=True)
            for slide, arrays in compute_arrays(process_group.get_shard(missing_slides)):
                with write_atomically(self.get_path(slide)) as temporary_path:
                    np.savez(temporary_path, *arrays)

        missing_slides = self.find_missing(slides, process_group)
        if missing_slides:
            process_group.gather_results(fill_shard)


def read_arrays(path: Path, *names: str) -> list[np.ndarray]:
    """Return the named arrays of a cache file.

    Raises:
        KitError: The file is corrupt. It is deleted, so that the next run computes it again.
    """
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return [arrays[name] for name in names]
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
        path.unlink(missing_ok=True)
        raise KitError(f"{path}: corrupt cache file, now deleted; run again to resume") from None
