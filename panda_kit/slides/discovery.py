"""Finding the slides of a cohort, and giving each one id."""

import functools
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from panda_kit.errors import FailureKind, KitError
from panda_kit.slides.backends.dicom_series import is_dicom_file
from panda_kit.slides.formats import SLIDE_SUFFIXES
from panda_kit.slides.listing import (
    ASSOCIATED_IMAGE_STEM,
    Listing,
    get_stem,
    is_slide_directory,
    list_directory,
)
from panda_kit.slides.pixel_size import MppPolicy, validate_mpp_policy
from panda_kit.slides.reference import DiscoveryFailure, SlideRef
from panda_kit.tables import IdEntry, read_id_table

COMPETITION_IMAGE_DIRECTORIES = ("test_images", "train_images")  # the first that exists is used
NOT_FOUND = DiscoveryFailure(FailureKind.NOT_FOUND, "no such slide")


@dataclass(frozen=True)
class Discovery:
    """The result of searching an input for slides.

    Attributes:
        slides: One reference for each slide.
        skipped_paths: The files that are neither a slide nor part of one, without hidden and
            system files. It is empty if an ids table chose the slides.
    """

    slides: list[SlideRef]
    skipped_paths: tuple[Path, ...] = ()


def discover_slides(
    source: Path,
    ids: Path | None = None,
    microns_per_pixel: float | None = None,
    mpp_policy: MppPolicy = "check",
) -> Discovery:
    """Find the slides of an input.

    Args:
        source: One slide, a directory that is searched recursively, or a competition directory.
        ids: A table that lists the slides to use, in order, and may give pixel sizes and patients.
        microns_per_pixel: The pixel size for the slides to which `ids` gives none.
        mpp_policy: How a given pixel size and a file's own are reconciled; see `open_slide`.

    Raises:
        KitError: If `source` does not exist or holds no slide.
    """
    validate_mpp_policy(mpp_policy)
    if not source.exists():
        raise KitError(f"{source}: no such file or directory")
    if source.name.upper() == "DICOMDIR" and source.is_file():
        source = source.parent
    image_directory = _find_image_directory(source)
    entries: dict[str, IdEntry] = {}
    if ids is not None:
        entries = read_id_table(ids)
        discovery = Discovery(_find_listed_slides(source, image_directory, list(entries)))
    elif _is_single_slide(source):
        discovery = Discovery([_make_single_ref(source)])
    elif image_directory is None:
        discovery = _search_tree(source)
    else:
        if image_directory.name == "test_images" and (source / "test.csv").is_file():
            entries = read_id_table(source / "test.csv")
        discovery = _search_competition_directory(source, image_directory, list(entries))
    if not discovery.slides and ids is None:
        raise KitError(
            f"{source}: no slides found ({len(discovery.skipped_paths):,} other files were skipped)"
        )
    slides = []
    for slide in discovery.slides:
        entry = entries.get(slide.image_id, IdEntry(None, None))
        slides.append(
            replace(
                slide,
                microns_per_pixel=entry.microns_per_pixel or microns_per_pixel,
                mpp_policy=mpp_policy,
                patient_id=entry.patient_id,
            )
        )
    if mpp_policy == "override" and all(slide.microns_per_pixel is None for slide in slides):
        raise KitError("--mpp-policy override needs --mpp, or an mpp column in the ids table")
    return Discovery(slides, discovery.skipped_paths)


def find_slides(
    source: Path,
    ids: Path | None = None,
    microns_per_pixel: float | None = None,
    mpp_policy: MppPolicy = "check",
) -> list[SlideRef]:
    """Return the slides that `discover_slides` finds with the same arguments."""
    return discover_slides(source, ids, microns_per_pixel, mpp_policy).slides


def find_slides_by_id(source: Path, ids: list[str]) -> list[SlideRef]:
    """Return a reference for each id, listing only the directories that the ids name.

    Args:
        source: A directory, or one slide.
        ids: Paths relative to `source`, with or without their suffix.
    """
    is_single_slide = _is_single_slide(source)
    root = source.parent if is_single_slide else source

    @functools.cache
    def get_listing(relative_path: PurePosixPath) -> Listing:
        if is_single_slide:
            return Listing([] if relative_path.parts else [_make_single_ref(source)])
        is_inside = not relative_path.is_absolute() and ".." not in relative_path.parts
        directory = root / relative_path
        return list_directory(directory) if is_inside and directory.is_dir() else Listing()

    @functools.cache
    def get_index(relative_path: PurePosixPath) -> dict[str, list[SlideRef]]:
        return _index_by_name(get_listing(relative_path).slides)

    def find_slide(image_id: str) -> SlideRef:
        relative_path = PurePosixPath(image_id.replace("\\", "/"))
        matches = get_index(relative_path.parent).get(_normalise_name(relative_path.name))
        if matches:
            return _make_ref(image_id, matches)
        if _is_dicom_directory(get_listing(relative_path)):
            return _make_ref(image_id, get_listing(relative_path).slides)
        return SlideRef(image_id, root / image_id, failure=NOT_FOUND)

    return [find_slide(image_id) for image_id in ids]


def normalise_image_id(image_id: str) -> str:
    """Return the form that all spellings of one slide's id share."""
    name = _normalise_name(image_id).replace("\\", "/")
    stem, dot, extension = name.rpartition(".")
    if stem and dot + extension.lower() in SLIDE_SUFFIXES:
        name = stem
    return name.removesuffix(".ome")


def _find_image_directory(source: Path) -> Path | None:
    directories = (source / name for name in COMPETITION_IMAGE_DIRECTORIES)
    return next((directory for directory in directories if directory.is_dir()), None)


def _find_listed_slides(
    source: Path, image_directory: Path | None, ids: list[str]
) -> list[SlideRef]:
    """Look for each id in the competition's image directory, and then beside it."""
    slides = find_slides_by_id(image_directory or source, ids)
    missing_ids = [slide.image_id for slide in slides if slide.failure == NOT_FOUND]
    if image_directory is None or not missing_ids:
        return slides
    found_beside = {
        slide.image_id: slide
        for slide in find_slides_by_id(source, missing_ids)
        if slide.failure != NOT_FOUND
    }
    return [found_beside.get(slide.image_id, slide) for slide in slides]


def _search_competition_directory(
    source: Path, image_directory: Path, test_ids: list[str]
) -> Discovery:
    """Return the competition's images under their usual ids, and any slides beside them."""
    if test_ids:
        images = Discovery(find_slides_by_id(image_directory, test_ids))
    else:
        images = _search_tree(image_directory)
    others = _search_tree(source, excluded_names=COMPETITION_IMAGE_DIRECTORIES)
    other_ids = {slide.image_id for slide in others.slides}
    image_slides = [
        replace(slide, image_id=f"{image_directory.name}/{slide.image_id}")
        if slide.image_id in other_ids
        else slide
        for slide in images.slides
    ]
    return Discovery(image_slides + others.slides, images.skipped_paths + others.skipped_paths)


def _search_tree(root: Path, excluded_names: tuple[str, ...] = ()) -> Discovery:
    """Return the slides under a directory, without its subdirectories in `excluded_names`."""
    slides: list[SlideRef] = []
    skipped_paths: list[Path] = []

    def search_directory(directory: Path, prefix: str, ancestors: set[Path]) -> None:
        if directory.resolve() in ancestors:  # a symbolic link to a parent
            return
        try:
            listing = list_directory(directory)
        except OSError as error:
            if not prefix:
                raise KitError(f"{directory}: {error.strerror}") from None
            reason = f"the directory cannot be listed: {error.strerror}"
            failure = DiscoveryFailure(FailureKind.UNREADABLE, reason)
            slides.append(SlideRef(prefix, directory, failure=failure))
            return
        skipped_paths.extend(listing.skipped_paths)
        if prefix and _is_dicom_directory(listing):
            slides.append(_make_ref(prefix.rstrip("/"), listing.slides))
            return
        slides.extend(replace(slide, image_id=prefix + slide.image_id) for slide in listing.slides)
        for child in listing.subdirectories:
            if prefix or child.name not in excluded_names:
                search_directory(child, f"{prefix}{child.name}/", ancestors | {directory.resolve()})

    search_directory(root, "", set())
    # Label and macro images may be kept in another directory than their slides.
    slide_names = {normalise_image_id(slide.path.name) for slide in slides}
    slides_by_id: dict[str, list[SlideRef]] = {}
    for slide in slides:
        match = ASSOCIATED_IMAGE_STEM.fullmatch(get_stem(slide.path))
        if match and normalise_image_id(match["slide"] or "") in slide_names:
            skipped_paths.append(slide.path)
        else:
            slides_by_id.setdefault(slide.image_id, []).append(slide)
    unique_slides = [_make_ref(image_id, matches) for image_id, matches in slides_by_id.items()]
    return Discovery(unique_slides, tuple(skipped_paths))


def _is_single_slide(source: Path) -> bool:
    return not source.is_dir() or is_slide_directory(source)


def _is_dicom_directory(listing: Listing) -> bool:
    """Return whether a directory holds only one DICOM slide, which then takes its name."""
    return (
        len(listing.slides) == 1
        and not listing.subdirectories
        and listing.dicom_file_count > 1
        and is_dicom_file(listing.slides[0].path)
    )


def _make_single_ref(path: Path) -> SlideRef:
    if path.is_file() and is_dicom_file(path):
        for slide in list_directory(path.parent).slides:
            if path in (slide.path, *slide.series_paths):
                return _select_series_file(slide, path)
    return SlideRef(path.stem or path.resolve().stem, path)


def _select_series_file(slide: SlideRef, path: Path) -> SlideRef:
    """Return the same slide under the name of one of its files."""
    series_paths = tuple(other for other in (slide.path, *slide.series_paths) if other != path)
    return replace(slide, image_id=get_stem(path), path=path, series_paths=series_paths)


def _index_by_name(slides: list[SlideRef]) -> dict[str, list[SlideRef]]:
    """Return the slides by each name that an ids table may use: `a.ome.tif`, `a.ome` and `a`."""
    named_slides = [
        _select_series_file(slide, path) if slide.series_paths else slide
        for slide in slides
        for path in (slide.path, *slide.series_paths)
    ]
    index: dict[str, list[SlideRef]] = {}
    for slide in named_slides:
        index.setdefault(_normalise_name(slide.image_id), []).append(slide)
    for slide in named_slides:
        stem = _normalise_name(slide.image_id)
        index.setdefault(_normalise_name(slide.path.name), [slide])
        index.setdefault(stem.removesuffix(".ome"), index[stem])
    return index


def _make_ref(image_id: str, matches: list[SlideRef]) -> SlideRef:
    """Return the one slide that has an id, or a failure if several have it."""
    if len(matches) == 1:
        return replace(matches[0], image_id=image_id)
    names = " and ".join(slide.path.name for slide in matches)
    failure = DiscoveryFailure(FailureKind.AMBIGUOUS_ID, f"ambiguous: {names} have the same id")
    return replace(matches[0], image_id=image_id, failure=failure)


def _normalise_name(name: str) -> str:
    """Compose accents: macOS stores é as two code points, and tables hold it as one."""
    return unicodedata.normalize("NFC", name).strip()
