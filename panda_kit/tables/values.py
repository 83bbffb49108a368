"""Parsing cells. Each parser raises `ValueError` with a predicate such as "is not a number"."""

import re

from panda_kit.isup import GRADES, convert_gleason_to_grade

GleasonPatterns = tuple[int, int]  # primary and secondary; (0, 0) is benign

BENIGN_VALUES = {"negative", "neg", "benign"}
GRADES_BY_GLEASON_SUM = {0: {0}, 6: {1}, 7: {2, 3}, 8: {4}, 9: {5}, 10: {5}}
GLEASON_ALIASES = {"7a": "3+4", "7b": "4+3"}
MAX_MICRONS_PER_PIXEL = 1e4
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,3})?", re.IGNORECASE)
_GLEASON_SCORE = re.compile(
    r"""
    (?: (?P<leading_sum>\d+) [ab]? [=(] )?
    \(? (?P<primary>[0345]) \+ (?P<secondary>[0345]) \)?
    (?: [=(] (?P<trailing_sum>\d+) [ab]? \)? )?
    """,
    re.VERBOSE,
)


def parse_number(text: str) -> float:
    """Parse a number with a decimal point or a decimal comma."""
    if not _NUMBER.fullmatch(text):
        raise ValueError("is not a number")
    return float(text.replace(",", "."))


def parse_grade(text: str) -> int:
    """Parse an ISUP grade such as `3`, `3.0`, `GG3`, `ISUP 3`, `4+3=7` or `negative`."""
    if "+" in text[1:]:
        patterns = parse_gleason_score(text)
        if isinstance(patterns, tuple):
            return convert_gleason_to_grade(*patterns)
    grade = _parse_integer(re.sub(r"^(isup|gg|grade|group|\s)+", "", text, flags=re.IGNORECASE))
    if grade is None or grade not in GRADES:
        raise ValueError("is not an ISUP grade (0 to 5)")
    return grade


def parse_gleason_score(text: str) -> GleasonPatterns | int:
    """Parse the patterns of `3+4`, `3+4=7`, `7 (3+4)`, `7a` or `negative`, or the sum `8`."""
    text = re.sub(r"gleason|score|gs|\s", "", text.casefold())
    text = GLEASON_ALIASES.get(text, text)
    gleason_sum = _parse_integer(text)
    if gleason_sum in GRADES_BY_GLEASON_SUM:
        return gleason_sum or (0, 0)
    match = _GLEASON_SCORE.fullmatch(text)
    if not match or (match["primary"] == "0") != (match["secondary"] == "0"):
        raise ValueError("is not a Gleason score such as 3+4, 3+4=7 or negative")
    patterns = (int(match["primary"]), int(match["secondary"]))
    for stated_sum in (match["leading_sum"], match["trailing_sum"]):
        if stated_sum and int(stated_sum) != sum(patterns):
            raise ValueError("does not add up")
    return patterns


def parse_gleason_pattern(text: str) -> int:
    """Parse one Gleason pattern: 3, 4 or 5, or 0 for benign."""
    pattern = _parse_integer(text)
    if pattern is None or pattern not in (0, 3, 4, 5):
        raise ValueError("is not a Gleason pattern (3, 4 or 5; 0 for benign)")
    return pattern


def parse_microns_per_pixel(text: str) -> float:
    """Parse a pixel size such as `0.25`, `0,25` or `0.25 µm`."""
    microns_per_pixel = parse_number(re.sub(r"\s*[uµμ]m(/px)?$", "", text))
    if not 0 < microns_per_pixel < MAX_MICRONS_PER_PIXEL:
        raise ValueError(f"is not a size in µm (above 0 and below {MAX_MICRONS_PER_PIXEL:,.0f})")
    return microns_per_pixel


def _parse_integer(text: str) -> int | None:
    """Return 3 for `3` or `3.0`, 0 for a word that means benign, and otherwise None."""
    if text.casefold() in BENIGN_VALUES:
        return 0
    match = re.fullmatch(r"(\d{1,2})([.,]0{1,2})?", text)
    return int(match[1]) if match else None
