"""Specs of a slide cohort: its files, folds and test set."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from panda_kit.slides import MppPolicy
from panda_kit.specs import Spec
from train.specs.fit import UnitInterval
from train.specs.labels import CentreNames
from train.specs.learner import BaseRecipe


class MasksSpec(Spec, digest_tag="Masks"):
    """Label masks, named `ID_mask.tiff`, with each pixel's label in the red channel.

    Attributes:
        folder: The directory of the masks.
        cancer: The label values that mean cancer.
        centres: The `cancer` values of each named centre.
    """

    folder: str = "train_label_masks"
    cancer: tuple[int, ...] = (3, 4, 5)
    centres: dict[str, tuple[int, ...]] = Field(default={"karolinska": (2,)})


class DataSpec(Spec, digest_tag="Data"):
    """A recipe's `data` table. Paths are relative to the data directory.

    Attributes:
        slides: The slide directory. The default is `train_images`, or else the data directory.
        features: A directory of HDF5 feature files, which then replace the slides.
        microns_per_pixel: The pixel size, applied according to `mpp_policy`.
        tolerance: Maximum fraction of the slides that may be excluded.
        low_quality: Whether slides that fail quality control are kept or excluded.
        cache: The codec of the tile cache. With "none", tiles are read from the slides each time.
    """

    labels: str = "train.csv"
    slides: str | None = None
    features: str | None = None
    masks: MasksSpec = MasksSpec()
    microns_per_pixel: PositiveFloat | None = None
    mpp_policy: MppPolicy = "check"
    tolerance: UnitInterval = 0.05
    low_quality: Literal["keep", "exclude"] = "keep"
    cache: Literal["jpeg", "png", "none"] = "jpeg"


class FoldsSpec(Spec, digest_tag="Folds"):
    """A recipe's `folds` table.

    Attributes:
        similarity: Slides whose image hashes agree in a larger fraction of their bits are serial
            sections. False disables the detection.
        groups: A table of `image_id` and `group_id`, in the data directory.
    """

    count: int = Field(default=5, ge=2)
    similarity: UnitInterval | Literal[False] = 0.9
    groups: str | None = None


class SettingSpec(Spec, digest_tag="Setting"):
    """A recipe's `setting` table.

    Attributes:
        test: The test set: a fraction of the slides, or the names of centres.
        training_slides: Maximum size of each member's training set.
    """

    test: Annotated[float, Field(ge=0, le=0.5)] | CentreNames = 0.0
    training_slides: PositiveInt | None = None


class CohortRecipe(BaseRecipe, digest_tag="CohortRecipe"):
    """The keys of every recipe that trains on graded slides."""

    data: DataSpec = DataSpec()
    folds: FoldsSpec = FoldsSpec()
    setting: SettingSpec = SettingSpec()
