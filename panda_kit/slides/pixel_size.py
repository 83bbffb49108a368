"""The pixel size that a file states, whether it is credible, and how the user overrides it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from panda_kit.errors import KitError
from panda_kit.slides.errors import PixelSizeError

MppPolicy = Literal["check", "fallback", "override"]
MPP_POLICIES: tuple[MppPolicy, ...] = get_args(MppPolicy)

MPP_TOLERANCE = 0.12  # relative; pixel sizes this close count as the same
SQUARE_PIXEL_TOLERANCE = 0.02  # relative; scanners' two axes differ by about 0.001
MAX_ASPECT_RATIO = 4
MIN_MPP = 0.05  # light cannot resolve more
MAX_MPP = 50.0
MAX_RESOLUTION_TAG_MPP = 20.0  # 1,270 dpi: a lower resolution is a screen's or a printer's
MICRONS_PER_UNIT = {
    "m": 1e6,
    "dm": 1e5,
    "cm": 1e4,
    "mm": 1e3,
    "µm": 1.0,
    "nm": 1e-3,
    "pm": 1e-6,
    "Å": 1e-4,
    "in": 25_400.0,
    "thou": 25.4,
    "li": 25_400 / 12,
    "pt": 25_400 / 72,
    "ft": 304_800.0,
}
UNIT_ALIASES = {
    "µm": r"[uμ]m|\\u00B5m|microns?|micromet(er|re)s?",
    "m": r"met(er|re)s?",
    "cm": r"centimet(er|re)s?",
    "mm": r"millimet(er|re)s?",
    "nm": r"nanomet(er|re)s?",
    "Å": r"angstroms?",
    "in": r"inch(es)?",
}
APERIO_MPP = re.compile(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+(?:[eE][+-]?\d+)?)")


@dataclass(frozen=True)
class PixelSize:
    """The physical size of a level-0 pixel.

    Attributes:
        microns_per_pixel: The pixel's longer side in µm, or None if it is unknown.
        origin: Where the value came from, or why there is none.
        aspect_ratio: The pixel's width divided by its height.
    """

    microns_per_pixel: float | None
    origin: str
    aspect_ratio: float = 1.0

    def require_value(self) -> float:
        """Return `microns_per_pixel`, or raise PixelSizeError if it is unknown."""
        if self.microns_per_pixel is None:
            raise PixelSizeError(
                f"unknown pixel size, as {self.origin}: "
                "give it with --mpp, or in an mpp column of the ids table"
            )
        return self.microns_per_pixel


UNSTATED = PixelSize(None, "the file states no pixel size")


def is_within_mpp_tolerance(microns_per_pixel: float, target: float) -> bool:
    """Return whether a pixel size is within MPP_TOLERANCE of `target`."""
    return abs(microns_per_pixel / target - 1) <= MPP_TOLERANCE


def validate_mpp_policy(mpp_policy: str) -> None:
    """Raise KitError unless `mpp_policy` is one of MPP_POLICIES."""
    if mpp_policy not in MPP_POLICIES:
        raise KitError(f"mpp_policy must be one of {', '.join(MPP_POLICIES)}, got {mpp_policy!r}")


def resolve_pixel_size(
    stated: PixelSize, requested_mpp: float | None, mpp_policy: MppPolicy
) -> PixelSize:
    """Choose between the pixel size in a file and the one that the user gave.

    Args:
        stated: The pixel size in the file.
        requested_mpp: The user's value in µm/px, or None.
        mpp_policy: What to do if there are both. "check" uses the file's value and rejects a
            contradiction, "fallback" uses the file's value, and "override" uses the user's.
    """
    if requested_mpp is None:
        return stated
    if not MIN_MPP <= requested_mpp < math.inf:
        raise PixelSizeError(
            f"--mpp must be finite and at least {MIN_MPP} µm/px, got {requested_mpp:g}"
        )
    if stated.microns_per_pixel is None or mpp_policy == "override":
        return PixelSize(requested_mpp, "the given value")
    longer_side = stated.microns_per_pixel
    shorter_side = longer_side * min(stated.aspect_ratio, 1 / stated.aspect_ratio)
    sides = longer_side, shorter_side
    if mpp_policy == "check" and not any(is_within_mpp_tolerance(s, requested_mpp) for s in sides):
        raise PixelSizeError(
            f"--mpp {requested_mpp:g} contradicts the {longer_side:.4g} µm/px in {stated.origin}: "
            "add --mpp-policy fallback to use the file's value, "
            "or --mpp-policy override to use --mpp"
        )
    return stated


def make_pixel_size(
    width_microns: float, height_microns: float, origin: str, max_mpp: float = MAX_MPP
) -> PixelSize:
    """Return a stated pixel size, with no value unless it is credible. 0 means unstated."""
    if width_microns == 0:
        return UNSTATED
    if not MIN_MPP <= width_microns <= max_mpp:
        return PixelSize(
            None, f"{origin} gives {width_microns:.4g} µm/px, which is a default or implausible"
        )
    aspect_ratio = width_microns / (height_microns or width_microns)
    if abs(aspect_ratio - 1) <= SQUARE_PIXEL_TOLERANCE:
        return PixelSize(width_microns, origin)
    if not 1 / MAX_ASPECT_RATIO <= aspect_ratio <= MAX_ASPECT_RATIO:
        sides = f"{width_microns:.4g} × {height_microns:.4g} µm"
        return PixelSize(None, f"{origin} gives pixels of {sides}, which is implausible")
    return PixelSize(max(width_microns, height_microns), origin, aspect_ratio)


def parse_resolution(x_resolution: float, y_resolution: float, unit: str) -> PixelSize:
    """Return the pixel size for resolutions in pixels per `unit`."""
    unit_microns = get_microns_per_unit(unit)
    if not (unit_microns and x_resolution > 0 and y_resolution > 0):
        return UNSTATED
    return make_pixel_size(
        unit_microns / x_resolution,
        unit_microns / y_resolution,
        f"the resolution tag ({x_resolution:.6g} px/{unit})",
        MAX_RESOLUTION_TAG_MPP,
    )


def parse_ome_pixel_size(attributes: Mapping[str, str]) -> PixelSize:
    """Return the pixel size in the attributes of an OME `Pixels` element."""

    def get_microns(name: str) -> float:
        unit = attributes.get(f"{name}Unit", "µm")
        return float(attributes.get(name, 0)) * get_microns_per_unit(unit)

    width_microns = get_microns("PhysicalSizeX")
    height_microns = get_microns("PhysicalSizeY")
    return make_pixel_size(width_microns, height_microns, "the OME XML")


def parse_aperio_pixel_size(description: str) -> PixelSize:
    """Return the pixel size in the `MPP` field of an Aperio image description."""
    match = APERIO_MPP.search(description)
    if not match:
        return UNSTATED
    microns = float(match[1].replace(",", "."))
    return make_pixel_size(microns, microns, "the Aperio description")


def select_credible(*pixel_sizes: PixelSize) -> PixelSize:
    """Return the first that has a value, or else the first that says why it has none."""
    return min(pixel_sizes, key=lambda size: (size.microns_per_pixel is None, size == UNSTATED))


def get_microns_per_unit(unit: str) -> float:
    """Return a unit's length in µm, or 0 for a unit without one, such as `pixel`."""
    for symbol, pattern in UNIT_ALIASES.items():
        if re.fullmatch(pattern, unit):
            return MICRONS_PER_UNIT[symbol]
    return MICRONS_PER_UNIT.get(unit, 0.0)
