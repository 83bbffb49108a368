"""Finding slide files, and reading their pixels at a given µm/px."""

from panda_kit.slides.discovery import Discovery, discover_slides, find_slides, find_slides_by_id
from panda_kit.slides.formats import FormatSupport, list_formats
from panda_kit.slides.pixel_size import MPP_POLICIES, MppPolicy, is_within_mpp_tolerance
from panda_kit.slides.reference import DiscoveryFailure, SlideRef
from panda_kit.slides.slide import Slide, open_array, open_slide
from panda_kit.slides.sparse_image import SparseImage

__all__ = [
    "MPP_POLICIES",
    "Discovery",
    "DiscoveryFailure",
    "FormatSupport",
    "MppPolicy",
    "Slide",
    "SlideRef",
    "SparseImage",
    "discover_slides",
    "find_slides",
    "find_slides_by_id",
    "is_within_mpp_tolerance",
    "list_formats",
    "open_array",
    "open_slide",
]
