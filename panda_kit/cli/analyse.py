"""`panda-kit analyse`: the t-SNE and splice analyses."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from panda_kit.analyses.single_pattern import SinglePatternSlides
from panda_kit.bundle import Bundle, open_bundle
from panda_kit.cli.arguments import (
    add_mpp_policy_argument,
    add_overwrite_argument,
    make_positive_parser,
    parse_file_path,
)
from panda_kit.errors import KitError
from panda_kit.files import expand_path
from panda_kit.inference.options import GradingOptions
from panda_kit.isup import GRADES

SEED = 0


def add_arguments(parser: ArgumentParser) -> None:
    """Add the actions `tsne` and `splice`."""
    actions = parser.add_subparsers(dest="action", required=True)
    tsne = actions.add_parser("tsne", help="plot a t-SNE of tile features by Gleason pattern")
    _add_common_arguments(tsne, "tsne.png", accepts_patches=True)
    tsne.add_argument(
        "--step",
        metavar="NAME",
        help="the bundle step whose backbone is used (default: the first with a backbone)",
    )
    tsne.add_argument(
        "--tiles",
        type=make_positive_parser(int),
        default=600,
        metavar="N",
        help="the maximum number of tiles of each pattern (default: %(default)s)",
    )
    splice = actions.add_parser("splice", help="grade slides spliced from a 3+3 and a 4+4 slide")
    _add_common_arguments(splice, "splice.png", accepts_patches=False)
    splice.add_argument(
        "--pairs",
        type=make_positive_parser(int),
        default=5,
        metavar="N",
        help="the number of slide pairs (default: %(default)s)",
    )


def run(arguments: Namespace) -> int:
    """Run an analysis. The exit status is 1 if a slide was excluded."""
    from panda_kit.plots import check_plot_path

    check_plot_path(arguments.plot, overwrite=arguments.overwrite)
    bundle = open_bundle(arguments.weights)
    slides = None
    if arguments.truth:
        slides = SinglePatternSlides(
            arguments.input, arguments.truth, arguments.mpp, SEED, arguments.mpp_policy
        )
    if slides and arguments.action == "splice":
        _run_splice(arguments, bundle, slides)
    else:
        _run_tsne(arguments, bundle, slides)
    print(f"Wrote {arguments.plot}, with the bundle {bundle.label}.")
    failures = slides.failures if slides else []
    for failure in failures:
        print(f"excluded: {failure}", file=sys.stderr)
    return 1 if failures else 0


def _add_common_arguments(parser: ArgumentParser, plot_name: str, accepts_patches: bool) -> None:
    input_help = "the directory of slides"
    if accepts_patches:
        input_help += " or, without --truth, a directory of patches with labels.csv"
    parser.add_argument("--input", type=expand_path, required=True, metavar="DIR", help=input_help)
    parser.add_argument(
        "--truth",
        type=expand_path,
        required=not accepts_patches,
        metavar="TABLE",
        help="the table of the slides' true grades",
    )
    parser.add_argument(
        "--weights",
        metavar="BUNDLE",
        help="a bundle's directory or installed name (default: the starter)",
    )
    parser.add_argument(
        "--mpp", type=make_positive_parser(float), help="the slides' pixel size in µm"
    )
    add_mpp_policy_argument(parser)
    parser.add_argument(
        "--plot",
        type=parse_file_path,
        default=Path(plot_name),
        metavar="FILE",
        help="the PNG, SVG or PDF file to write (default: %(default)s)",
    )
    add_overwrite_argument(parser)


def _run_tsne(arguments: Namespace, bundle: Bundle, slides: SinglePatternSlides | None) -> None:
    from panda_kit.analyses import pattern_features, tsne
    from panda_kit.analyses.tile_encoder import (
        build_encoder_bundle,
        encode_tiles,
        select_backbone_step,
    )
    from panda_kit.inference.predictor import Predictor

    step = select_backbone_step(bundle, arguments.step)
    patch_table = arguments.input / "labels.csv"
    if slides:
        predictor = Predictor(bundle)
        tiles = pattern_features.sample_slide_tiles(slides, predictor, step, arguments.tiles, SEED)
    elif patch_table.is_file():
        tiles = pattern_features.sample_patch_tiles(
            patch_table, bundle, step, arguments.tiles, SEED
        )
    else:
        raise KitError(f"{arguments.input}: has no labels.csv of patches; for slides, give --truth")
    tile_count = sum(map(len, tiles.values()))
    if tile_count < tsne.MIN_TILE_COUNT:
        raise KitError(
            f"{arguments.input}: has {tile_count} tiles of a known pattern, "
            f"and at least {tsne.MIN_TILE_COUNT} are required"
        )
    options = GradingOptions(runtime="torch", precision="fp32")
    encoder = Predictor(build_encoder_bundle(bundle, step), options)
    features = {
        pattern: encode_tiles(encoder, pixels) for pattern, pixels in tiles.items() if pixels
    }
    embeddings = tsne.compute_embedding(features, SEED)
    title = f"t-SNE of the features of {bundle.manifest.name}: {step.name}"
    tsne.plot_embedding(arguments.plot, embeddings, title, arguments.overwrite)
    print(f"{'pattern':<11}{'tiles':>6}  nearest to their own mean")
    for embedding in embeddings:
        recall = embedding.nearest_mean_recall
        print(f"{embedding.name:<11}{len(embedding.points):>6}  {recall:.0%}")


def _run_splice(arguments: Namespace, bundle: Bundle, slides: SinglePatternSlides) -> None:
    from panda_kit.analyses import splice
    from panda_kit.inference.predictor import Predictor

    predictor = Predictor(bundle)
    probabilities = splice.grade_spliced_slides(slides, predictor, arguments.pairs)
    title = f"{bundle.manifest.name}: {len(probabilities)} pairs of a 3+3 and a 4+4 slide"
    splice.plot_probabilities(arguments.plot, probabilities, title, arguments.overwrite)
    rows = {f"ISUP {grade}": probabilities[..., grade] for grade in GRADES}
    rows["expected"] = probabilities @ GRADES
    ratios = [f"{100 - percentage}:{percentage}" for percentage in splice.PATTERN_4_PERCENTAGES]
    print(title)
    print("3+3 : 4+4", *(f"{ratio:>12}" for ratio in ratios))
    for name, values in rows.items():
        statistics = zip(values.mean(0), values.std(0), strict=True)
        print(f"{name:<9}", *(f"{mean:5.2f} ± {deviation:.2f}" for mean, deviation in statistics))
