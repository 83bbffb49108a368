"""Kaggle's names for licences."""

import re

OTHER_LICENCE = "other"
# The SPDX identifiers that Kaggle accepts, as it spells them.
KAGGLE_LICENCES = (
    *("CC0-1.0", "CC-BY-3.0", "CC-BY-4.0", "CC-BY-SA-3.0", "CC-BY-SA-4.0", "CC-BY-ND-4.0"),
    *("CC-BY-NC-4.0", "CC-BY-NC-SA-4.0", "CC-BY-NC-ND-4.0", "apache-2.0", "GPL-2.0", "GPL-3.0"),
    *("LGPL-3.0", "AGPL-3.0", "ODbL-1.0", "CDLA-Permissive-1.0", "CDLA-Sharing-1.0"),
)


def convert_licence(spdx_identifier: str) -> str:
    """Return Kaggle's identifier for a licence, or `other` if it has none."""
    matches = (name for name in KAGGLE_LICENCES if name.lower() == spdx_identifier.lower())
    return next(matches, OTHER_LICENCE)


def identify_licence(display_name: str) -> str | None:
    """Return the identifier behind a licence name that Kaggle reports, or None if it is unknown.

    Kaggle accepts identifiers but may report display names, such as `CC0: Public Domain` or
    `Attribution-NonCommercial 4.0 International (CC BY-NC 4.0)`.
    """
    identifiers = {_normalise_name(name): name for name in (*KAGGLE_LICENCES, OTHER_LICENCE)}
    identifiers["cc0"] = "CC0-1.0"
    for part in re.split(r"[():]", display_name):
        if _normalise_name(part) in identifiers:
            return identifiers[_normalise_name(part)]
    return None


def _normalise_name(name: str) -> str:
    """Drop case, separators and a version's trailing `.0`, so that `GPL 2` equals `GPL-2.0`."""
    return re.sub(r"\.0\b|[\W_]", "", name.lower())
