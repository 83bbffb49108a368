"""Reports of release 0.1.0, which recorded no checksums and had no data file."""

import html
import json
import re
from pathlib import Path

from panda_kit.measurements.heatmap import BENIGN_CLASS, CANCER_CLASS, GLEASON_CLASSES
from panda_kit.report.cohort_data import CohortEntry
from panda_kit.report.geojson import TISSUE_CLASS

LEGACY_PAGE = re.compile(
    r"<!doctype html><!-- panda-kit report (?:[0-9a-f]{64} )?-->\n<html.*</html>\n?", re.DOTALL
)
LEGACY_CLASSIFICATIONS = [
    {"name": name, "color": list(colour)}
    for name, colour in (TISSUE_CLASS, BENIGN_CLASS, CANCER_CLASS, *GLEASON_CLASSES)
]
# Copying a directory gives its files slightly different modification times.
MTIME_TOLERANCE_SECONDS = 2


def is_legacy_page(path: Path) -> bool:
    """Return whether `path` is a cohort or slide page of release 0.1.0."""
    return path.is_file() and bool(LEGACY_PAGE.fullmatch(path.read_text("utf-8", "replace")))


def is_legacy_geojson(path: Path) -> bool:
    """Return whether `path` is a GeoJSON file of release 0.1.0 that shows no sign of an edit.

    That release wrote the file just before its page, as compact JSON with a fixed set of keys.
    """
    page_path = path.with_suffix(".html")
    if not is_legacy_page(page_path):
        return False
    if path.stat().st_mtime > page_path.stat().st_mtime + MTIME_TOLERANCE_SECONDS:
        return False
    try:
        text = path.read_text("ascii")
        collection = json.loads(text)
        return text == json.dumps(collection, separators=(",", ":")) and all(
            list(feature) == ["type", "geometry", "properties"]
            and list(feature["properties"]) == ["objectType", "classification", "measurements"]
            and feature["properties"]["classification"] in LEGACY_CLASSIFICATIONS
            for feature in collection["features"]
        )
    except (ValueError, KeyError, TypeError):
        return False


def read_legacy_entries(index_path: Path) -> list[CohortEntry]:
    """Return the rows of a cohort page for which `is_legacy_page` holds."""
    text = index_path.read_text("utf-8", "replace")
    bundle_label = "".join(re.findall(r"with the bundle (.*)\.\n</footer>", text))
    entries = []
    for row in re.findall(r'<tr>\s*<td class="name">.*?</tr>', text, re.DOTALL):
        cells = [
            html.unescape(re.sub(r"<[^>]*>", "", cell)) or None
            for cell in re.findall(r"<td[^>]*>(.*?)</td>", row, re.DOTALL)
        ]
        if 'class="number"' in row:
            keys = ["image_id", "isup_grade", "score", "margin", "cancer_probability"]
            keys += ["tissue_mm2", "pass_count", "note"]
        else:
            keys = ["image_id", "status", "note"]
        link = re.search(r'href="pages/([^"]+)"', row)
        fields = {"status": "ok", "bundle": html.unescape(bundle_label), "page": link and link[1]}
        entries.append(CohortEntry.model_validate(fields | dict(zip(keys, cells, strict=False))))
    return entries
