"""The `panda-kit inspect` command."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from panda_kit.bundle import open_bundle
from panda_kit.cli.arguments import add_mpp_policy_argument, add_overwrite_argument
from panda_kit.errors import KitError
from panda_kit.execution.prefetch import map_in_threads
from panda_kit.execution.resources import get_cpu_count
from panda_kit.execution.worker import WorkerError
from panda_kit.execution.worker_pool import create_reader_pool
from panda_kit.files import expand_path
from panda_kit.inspection.inspector import Inspection, inspect_slide
from panda_kit.inspection.preview import is_legacy_preview
from panda_kit.outputs import check_output
from panda_kit.quality.result import MIN_USABLE_FRACTION_FOR_BENIGN, format_fraction
from panda_kit.slides import SlideRef, find_slides
from panda_kit.tiling import TilingSpec

MAX_READER_COUNT = 8


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument(
        "input",
        type=expand_path,
        metavar="SLIDE",
        help="a slide, a directory of slides, or the competition's directory",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print JSON: an object for one slide, and a list for a directory",
    )
    parser.add_argument(
        "--mpp", type=float, help="pixel size of level 0 in µm, for files that do not state it"
    )
    add_mpp_policy_argument(parser)
    parser.add_argument(
        "--ids",
        type=expand_path,
        metavar="TABLE",
        help="inspect only the slides listed in this table, in its order",
    )
    parser.add_argument(
        "--weights",
        type=expand_path,
        metavar="BUNDLE",
        help="bundle whose tiling the slides are checked against (default: the starter)",
    )
    parser.add_argument(
        "--picture",
        type=expand_path,
        metavar="PATH",
        help="draw tissue, unusable regions and tiles into this .png file or directory",
    )
    add_overwrite_argument(parser)


def run(arguments: Namespace) -> int:
    """Print each slide's description. Return 1 if any slide would be rejected, and otherwise 0."""
    spec = _load_finest_tiling(arguments.weights)
    slides = find_slides(arguments.input, arguments.ids, arguments.mpp, arguments.mpp_policy)
    preview_paths = _plan_previews(arguments.picture, slides, arguments.overwrite)
    is_single_slide = len(slides) == 1 and not arguments.input.is_dir()
    format_text = _format_details if is_single_slide else _format_line

    inspections = []
    for inspection in _inspect_slides(slides, spec, preview_paths, arguments.overwrite):
        inspections.append(inspection)
        if not arguments.json:
            print(format_text(inspection), flush=True)

    gradable_count = sum(inspection.status == "ok" for inspection in inspections)
    if arguments.json:
        records = [asdict(inspection) for inspection in inspections]
        print(json.dumps(records[0] if is_single_slide else records, indent=2))
    elif not is_single_slide:
        print(f"{gradable_count} of {len(inspections)} can be graded.")
    return 0 if gradable_count == len(inspections) else 1


def _inspect_slides(
    slides: list[SlideRef], spec: TilingSpec, preview_paths: dict[str, Path], overwrite: bool
) -> Iterator[Inspection]:
    """Inspect in order, in reader processes, so that a crash rejects only the slide being read."""
    readers = create_reader_pool(min(get_cpu_count(), len(slides), MAX_READER_COUNT))

    def call_reader(slide: SlideRef) -> Inspection:
        preview_path = preview_paths.get(slide.image_id)
        try:
            inspection, _ = readers.call(inspect_slide, slide, spec, preview_path, overwrite)
        except WorkerError as error:
            return Inspection(slide.image_id, str(slide.path), status="failed", reason=str(error))
        return inspection

    with closing(readers):
        yield from map_in_threads(call_reader, slides, len(readers.workers), len(slides))


def _load_finest_tiling(weights: Path | None) -> TilingSpec:
    tilings = open_bundle(weights).manifest.tilings.values()
    return min(tilings, key=lambda spec: spec.microns_per_pixel)


def _plan_previews(target: Path | None, slides: list[SlideRef], overwrite: bool) -> dict[str, Path]:
    """Return each preview's path by image id, having checked that all of them may be written."""
    if target is None:
        return {}
    if target.suffix.lower() != ".png":
        if target.exists() and not target.is_dir():
            raise KitError(f"{target}: --picture must be a directory or end in .png")
        paths = {slide.image_id: target / f"{slide.image_id}.preview.png" for slide in slides}
    elif len(slides) > 1:
        raise KitError(f"{target}: --picture must be a directory for {len(slides)} slides")
    else:
        paths = {slides[0].image_id: target}

    slide_paths = {slide.path.resolve() for slide in slides}
    for path in paths.values():
        if path.resolve() in slide_paths:
            raise KitError(f"{path}: is the slide itself; choose another --picture")
        check_output(path, overwrite, is_legacy_preview)
    return paths


def _format_fields(inspection: Inspection) -> dict[str, str]:
    """Return a line of text for each property that is known."""
    fields = {}
    if inspection.format:
        downsamples = ", ".join(f"{downsample:.4g}×" for downsample in inspection.downsamples)
        fields["format"] = inspection.format
        fields["size"] = f"{inspection.width} × {inspection.height} px"
        fields["levels"] = f"{inspection.levels} ({downsamples})"
    if inspection.microns_per_pixel:
        fields["scale"] = f"{inspection.microns_per_pixel:.4g} µm/px from {inspection.scale_origin}"
    if inspection.tissue_mm2 is not None:
        fields["tissue"] = f"{inspection.tissue_mm2:.2f} mm²"
    if inspection.removed_mm2:
        fields["removed"] = f"{inspection.removed_mm2:.2f} mm² of pen, padding or edges"
    if inspection.usable_tissue_fraction is not None:
        fields["quality"] = f"{format_fraction(inspection.usable_tissue_fraction)} usable"
        if inspection.quality_flags:
            fields["quality"] += f" ({', '.join(inspection.quality_flags)})"
        is_limited = inspection.usable_tissue_fraction < MIN_USABLE_FRACTION_FOR_BENIGN
        if is_limited and inspection.status == "ok":
            fields["quality"] += ", so a benign result would be withheld"
    if inspection.core_lengths_mm:
        lengths = ", ".join(f"{length:.1f}" for length in inspection.core_lengths_mm)
        fields["cores"] = f"{len(inspection.core_lengths_mm)} ({lengths} mm)"
    if inspection.tiles:
        fields["tiles"] = str(inspection.tiles)
    if inspection.reason:
        fields["rejected"] = inspection.reason
    return fields


def _format_details(inspection: Inspection) -> str:
    lines = [f"  {name:8} {text}" for name, text in _format_fields(inspection).items()]
    return "\n".join([inspection.path, *lines])


def _format_line(inspection: Inspection) -> str:
    fields = _format_fields(inspection)
    names = ["rejected"] if inspection.reason else ["format", "size", "scale", "tissue", "quality"]
    summary = ", ".join(fields[name] for name in names)
    return f"{inspection.status:9} {inspection.image_id}: {summary}"
