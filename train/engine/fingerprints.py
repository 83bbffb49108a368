"""Content digests, which identify finished stages and cache entries."""

import hashlib
import json
from pathlib import Path
from typing import Any

from panda_kit.specs import Spec

DIGEST_LENGTH = 24  # hexadecimal digits
SAMPLE_COUNT = 8
SAMPLE_BYTES = 16 * 1024


def compute_digest(*values: Any) -> str:
    """Return the digest of JSON values and specs.

    Run directories store these digests, so the order and nesting of a caller's `values` must not
    change. A spec contributes its `digest_tag` and its non-default fields, so adding an optional
    field invalidates no stage.
    """
    text = json.dumps(values, sort_keys=True, default=_serialise_spec)
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


def fingerprint_file(path: Path) -> str:
    """Return the digest of a file's size and of evenly spaced samples of its content."""
    size = path.stat().st_size
    hasher = hashlib.sha256(str(size).encode())
    last_offset = max(0, size - SAMPLE_BYTES)
    with path.open("rb") as file:
        for index in range(SAMPLE_COUNT):
            file.seek(last_offset * index // (SAMPLE_COUNT - 1))
            hasher.update(file.read(SAMPLE_BYTES))
    return hasher.hexdigest()[:DIGEST_LENGTH]


def _serialise_spec(spec: Spec) -> list[Any]:
    fields = type(spec).model_fields
    non_default_values = {
        name: value
        for name, value in spec
        if value != fields[name].get_default(call_default_factory=True)
    }
    return [spec.digest_tag, non_default_values]
