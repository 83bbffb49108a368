"""Weight bundles: a manifest and safetensors files, with no pickle and no code."""

from panda_kit.bundle.locations import (
    MANIFEST_FILE,
    MODEL_CARD_FILE,
    BundleReference,
    find_installed_bundles,
    get_starter_directory,
)
from panda_kit.bundle.manifest import Manifest, ReportedScore
from panda_kit.bundle.merging import BundleSelection, open_bundles, write_blend
from panda_kit.bundle.steps import BackboneStep, ReadoutStep, Step, StepInput
from panda_kit.bundle.storage import Bundle, get_starter_hint, open_bundle, write_bundle

__all__ = [
    "MANIFEST_FILE",
    "MODEL_CARD_FILE",
    "BackboneStep",
    "Bundle",
    "BundleReference",
    "BundleSelection",
    "Manifest",
    "ReadoutStep",
    "ReportedScore",
    "Step",
    "StepInput",
    "find_installed_bundles",
    "get_starter_directory",
    "get_starter_hint",
    "open_bundle",
    "open_bundles",
    "write_blend",
    "write_bundle",
]
