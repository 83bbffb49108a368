"""The canonical JSON form of a manifest, which is hashed and written to `manifest.json`.

Journals and reports are keyed by a bundle's digest, so adding an optional key to a spec must not
change it. The keys in `INITIAL_KEYS` are always serialised, in that order. Any other key is
serialised only if its value differs from the default, so a new key needs no entry here.
"""

import hashlib
from collections.abc import Collection
from typing import Any

from pydantic_core import to_json

from panda_kit.bundle.manifest import Manifest
from panda_kit.specs import Spec

# The keys of format 1 as it was first released, by digest tag. Never edit this table.
INITIAL_KEYS = {
    "Manifest": "format name licence training_data scores tilings steps combine",
    "Score": "measure value data published_by",
    "TilingSpec": "microns_per_pixel tile_size select shifts angles zooms finish",
    "Darkest": "kind count",
    "WithTissue": "kind share",
    "Placed": "kind count",
    "Skeleton": "kind count overlap",
    "Midline": "kind count overlap",
    "Fitted": "kind count factor",
    "Tiers": "kind tiers",
    "DropPen": "kind least_ratio",
    "CropForeground": "kind",
    "Contrast": "kind",
    "Step": "name network tiling inputs keep closer sample views weight features sha256",
    "NetworkSpec": "input backbone pooling map tile_layers bag_pooling slide_layers head clustered",
    "InputSpec": "layout tile_size channels invert mean std standardise",
    "BackboneSpec": "name options standard_weights",
    "Average": "kind",
    "Maximum": "kind",
    "GeM": "kind exponent",
    "Attention": "kind hidden",
    "AverageAndMaximum": "kind",
    "ConcatTiles": "kind",
    "NetVLAD": "kind clusters",
    "Last": "kind",
    "PatternCounts": "kind confidence sharpness offsets",
    "Map": "size pointwise stages shift",
    "Dense": "kind width activation norm dropout",
    "SelfAttention": "kind heads hidden dropout",
    "Excite": "kind reduction",
    "Recurrent": "kind width",
    "Ordinal": "gate dropout auxiliary kind",
    "Coral": "gate dropout auxiliary kind",
    "Reached": "gate dropout auxiliary kind",
    "Classes": "gate dropout auxiliary kind",
    "Regression": "gate dropout auxiliary kind between",
    "Trees": "kind count depth",
    "IsupRule": "kind false_tiles false_share fragment_share minor_share steepness",
    "Patterns": "kind dropout",
    "AnyCancer": "kind",
    "AnyPattern": "kind",
    "Feed": "step output",
    "Closer": "count size",
    "Mean": "thresholds kind",
    "Vote": "thresholds kind among split",
    "HighestBin": "kind",
    "Likeliest": "kind",
    "Panel": "kind by seats",
    "Seat": "steps rule",
}
# Keys of a blend's bundles that only label them. The manifest's own `name` and `training_data`
# already contribute the same text to the digest.
UNHASHED_KEYS = {("Seat", "name"), ("Seat", "training_data")}


def compute_manifest_digest(manifest: Manifest) -> str:
    """Return the SHA-256 of the manifest's canonical JSON, in hexadecimal."""
    canonical = _to_canonical_json(manifest, keep_nulls=True, excluded_keys=UNHASHED_KEYS)
    return hashlib.sha256(to_json(canonical)).hexdigest()


def serialise_manifest(manifest: Manifest) -> bytes:
    """Return the contents of `manifest.json`."""
    canonical = _to_canonical_json(manifest, keep_nulls=False, excluded_keys=())
    return to_json(canonical, indent=2) + b"\n"


def _to_canonical_json(
    value: Any, keep_nulls: bool, excluded_keys: Collection[tuple[str, str]]
) -> Any:
    if isinstance(value, Spec):
        keys = _select_keys(value, keep_nulls)
        tag = value.digest_tag
        value = {key: getattr(value, key) for key in keys if (tag, key) not in excluded_keys}
    if isinstance(value, dict):
        return {
            key: _to_canonical_json(item, keep_nulls, excluded_keys) for key, item in value.items()
        }
    if isinstance(value, tuple | list):
        return [_to_canonical_json(item, keep_nulls, excluded_keys) for item in value]
    return value


def _select_keys(spec: Spec, keep_nulls: bool) -> list[str]:
    keys = INITIAL_KEYS.get(spec.digest_tag, "").split()
    if not keep_nulls:
        keys = [key for key in keys if getattr(spec, key) is not None]
    for key, field in type(spec).model_fields.items():
        is_default = getattr(spec, key) == field.get_default(call_default_factory=True)
        if key not in keys and (key == "kind" or not is_default):
            keys.append(key)
    return keys
