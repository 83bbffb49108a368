"""The `panda-kit weights` command."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from typing import Any, get_args

from panda_kit.bundle import open_bundle, pnd_import, write_blend
from panda_kit.bundle.checkpoint_import import (
    HeadKind,
    ImportOptions,
    Normalisation,
    import_checkpoints,
)
from panda_kit.bundle.description import describe_bundle, describe_named_bundles
from panda_kit.bundle.locations import FETCHABLE_NAMES
from panda_kit.bundle.rules import CombineMethod
from panda_kit.cli import verify
from panda_kit.cli.arguments import add_overwrite_argument, make_positive_parser
from panda_kit.evaluation.calibration import calibrate_bundle
from panda_kit.files import expand_path
from panda_kit.tiling.tiles import Layout

BUNDLE_HELP = "a bundle's directory or installed name"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the subcommands. Each but `verify` sets a `handler`, which returns the text to print."""
    actions = parser.add_subparsers(dest="action", required=True)

    action = _add_action(actions, "list", "list the installed and the available bundles")
    action.set_defaults(handler=_list_bundles)

    action = _add_action(actions, "show", "check a bundle's files and describe it")
    action.add_argument(
        "bundle", nargs="?", metavar="BUNDLE", help=f"{BUNDLE_HELP} (default: the starter)"
    )
    action.set_defaults(handler=_show_bundle)

    action = _add_action(actions, "fetch", "download the challenge winner's weights as a bundle")
    action.add_argument("name", choices=FETCHABLE_NAMES, help="pnd: team PND's eight networks")
    action.add_argument(
        "--mirror",
        default=pnd_import.DOWNLOAD_URL,
        metavar="URL",
        help="download the checkpoints from this URL instead of team PND's repository",
    )
    _add_output_arguments(action, is_required=False)
    action.set_defaults(handler=_fetch_pnd)

    action = _add_action(actions, "import", "convert checkpoint files into a bundle")
    sources = action.add_subparsers(dest="source", required=True)
    action = _add_action(sources, "pnd", "convert the challenge winner's eight checkpoints")
    action.add_argument(
        "directory", type=expand_path, metavar="DIR", help="the directory of the eight checkpoints"
    )
    _add_output_arguments(action, is_required=False)
    action.set_defaults(handler=_import_pnd)

    action = _add_action(
        sources, "checkpoint", "convert timm, torchvision or efficientnet-pytorch checkpoints"
    )
    _add_checkpoint_arguments(action)
    _add_output_arguments(action)
    action.set_defaults(handler=_import_checkpoints)

    action = _add_action(actions, "blend", "write one self-contained bundle from several")
    _add_blend_arguments(action)
    _add_output_arguments(action)
    action.set_defaults(handler=_blend_bundles)

    action = _add_action(actions, "calibrate", "fit a bundle's thresholds to labelled predictions")
    _add_calibration_arguments(action)
    _add_output_arguments(action)
    action.set_defaults(handler=_calibrate_bundle)

    action = _add_action(actions, "verify", "compare pnd with the scores that team PND published")
    verify.add_arguments(action)


def run(arguments: Namespace) -> int:
    """Run the selected subcommand and print its result."""
    if arguments.action == "verify":  # its result is also an exit status
        return verify.run(arguments)
    print(arguments.handler(arguments))
    return 0


def _add_action(subparsers: Any, name: str, summary: str) -> ArgumentParser:
    return subparsers.add_parser(name, help=summary, description=summary)


def _add_output_arguments(parser: ArgumentParser, is_required: bool = True) -> None:
    summary = "write the bundle to this directory"
    if not is_required:
        summary += " (default: install it, so that --weights finds it by name)"
    parser.add_argument(
        "--output", type=expand_path, required=is_required, metavar="DIR", help=summary
    )
    add_overwrite_argument(parser)


def _add_checkpoint_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files",
        type=expand_path,
        nargs="+",
        metavar="FILE",
        help="checkpoint files; each becomes one ensemble member",
    )
    parser.add_argument(
        "--backbone",
        required=True,
        metavar="NAME",
        help="the architecture, such as efficientnet_b0 or resnext50_32x4d",
    )
    parser.add_argument(
        "--tile-count",
        type=make_positive_parser(int),
        default=ImportOptions.tile_count,
        metavar="N",
        help="how many of a slide's darkest tiles the network reads (default: %(default)s)",
    )
    parser.add_argument(
        "--tile-size",
        type=make_positive_parser(int),
        default=ImportOptions.tile_size,
        metavar="PX",
        help="a tile's side length in pixels (default: %(default)s)",
    )
    parser.add_argument(
        "--mpp",
        type=make_positive_parser(float),
        default=ImportOptions.mpp,
        help="the tiles' pixel size in µm (default: %(default)s, PANDA's level 1)",
    )
    parser.add_argument(
        "--layout",
        choices=get_args(Layout),
        default=ImportOptions.layout,
        help="tiles form one mosaic by rows or columns, or a bag whose features are averaged "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--normalise",
        choices=get_args(Normalisation),
        default=ImportOptions.normalise,
        help="scale pixels by ImageNet's mean and standard deviation, to the unit range 0 to 1, "
        "or not at all (default: %(default)s)",
    )
    parser.add_argument(
        "--invert", action="store_true", help="replace each pixel value x with 255 - x first"
    )
    parser.add_argument(
        "--channels",
        choices=["rgb", "bgr"],
        default=ImportOptions.channels,
        help="the channel order that the network expects (default: %(default)s)",
    )
    parser.add_argument(
        "--head",
        choices=get_args(HeadKind),
        help="the outputs are 5 ordinal logits, 6 class logits or 1 score "
        "(default: inferred from their number)",
    )
    parser.add_argument("--name", help="the bundle's name (default: the output directory's name)")
    parser.add_argument(
        "--licence",
        default=ImportOptions.licence,
        help="the weights' licence, such as CC-BY-NC-SA-4.0 (default: %(default)s)",
    )
    parser.add_argument(
        "--training-data",
        default=ImportOptions.training_data,
        metavar="TEXT",
        help="a description of the training data, which each run prints",
    )


def _add_blend_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "bundles", nargs="+", metavar="BUNDLE", help="two or more bundles, by directory or name"
    )
    parser.add_argument(
        "--ratios",
        type=make_positive_parser(float),
        nargs="+",
        metavar="RATIO",
        help="each bundle's relative weight, such as 0.7 0.3 (default: equal)",
    )
    parser.add_argument(
        "--combine",
        choices=get_args(CombineMethod),
        default="mean",
        help="average the bundles' scores, or take their most frequent grade (default: mean)",
    )


def _add_calibration_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help=BUNDLE_HELP)
    parser.add_argument(
        "--predictions",
        type=expand_path,
        required=True,
        metavar="DETAILS",
        help="the bundle's scores, such as submission.details.csv",
    )
    parser.add_argument(
        "--truth",
        type=expand_path,
        required=True,
        metavar="TABLE",
        help="the true grades of those slides",
    )


def _list_bundles(arguments: Namespace) -> str:
    return describe_named_bundles()


def _show_bundle(arguments: Namespace) -> str:
    bundle = open_bundle(arguments.bundle)
    bundle.check_tensors()
    return describe_bundle(bundle)


def _fetch_pnd(arguments: Namespace) -> str:
    print(pnd_import.CREDIT, flush=True)
    bundle = pnd_import.fetch_pnd_bundle(arguments.output, arguments.mirror, arguments.overwrite)
    reference = arguments.output or bundle.manifest.name
    return f"{describe_bundle(bundle)}\nTo grade with it, add: --weights {reference}"


def _import_pnd(arguments: Namespace) -> str:
    print(pnd_import.CREDIT, flush=True)
    bundle = pnd_import.import_pnd_checkpoints(
        arguments.directory, arguments.output, arguments.overwrite
    )
    reference = arguments.output or bundle.manifest.name
    return f"{describe_bundle(bundle)}\nTo grade with it, add: --weights {reference}"


def _import_checkpoints(arguments: Namespace) -> str:
    values = {field.name: getattr(arguments, field.name) for field in fields(ImportOptions)}
    options = ImportOptions(**values)
    bundle = import_checkpoints(arguments.files, options, arguments.output, arguments.overwrite)
    return describe_bundle(bundle)


def _blend_bundles(arguments: Namespace) -> str:
    blend = write_blend(
        [open_bundle(reference) for reference in arguments.bundles],
        arguments.output,
        by=arguments.combine,
        ratios=arguments.ratios,
        overwrite=arguments.overwrite,
    )
    return describe_bundle(blend)


def _calibrate_bundle(arguments: Namespace) -> str:
    calibration = calibrate_bundle(
        open_bundle(arguments.bundle),
        arguments.predictions,
        arguments.truth,
        arguments.output,
        arguments.overwrite,
    )
    return f"{calibration.summary}\nThe calibrated bundle is in {arguments.output}."
