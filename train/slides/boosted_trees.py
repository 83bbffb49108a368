"""Fits LightGBM or XGBoost trees, and converts them to tensors so that grading needs neither."""

import json
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from panda_kit.errors import KitError
from panda_kit.models.heads import TreesHead
from train.specs.slides import BoostedTreesSpec

MIN_LEAF_SIZE = 3
FEATURE_FRACTION = 0.5  # that each tree may use

Node = dict[str, Any]  # as the library dumps it


class Split(NamedTuple):
    """An inner node. A sample goes left if its feature is at most `threshold`."""

    feature_index: int
    threshold: float
    left: Node
    right: Node


def import_booster_library(name: str) -> Any:
    """Return the module `lightgbm` or `xgboost`, or raise `KitError` with the install command."""
    try:
        return import_module(name)
    except ImportError:
        raise KitError(f"this recipe needs {name}: pip install {name}") from None


def fit_booster(spec: BoostedTreesSpec, features: np.ndarray, grades: np.ndarray, seed: int) -> Any:
    """Return the library's model of the mean-centred grades. `features` is (samples, features)."""
    library = import_booster_library(spec.kind)
    centred_grades = grades - grades.mean()
    options: dict[str, Any] = {
        "max_depth": spec.depth,
        "learning_rate": spec.learning_rate,
        "seed": seed % 2**31,
        "colsample_bytree": FEATURE_FRACTION,
    }
    if spec.kind == "xgboost":
        options |= {"base_score": 0, "min_child_weight": MIN_LEAF_SIZE}
        return library.train(options, library.DMatrix(features, centred_grades), spec.count)
    options |= {
        "num_leaves": 2**spec.depth,
        "min_data_in_leaf": MIN_LEAF_SIZE,
        "verbose": -1,
        "deterministic": True,
        "force_col_wise": True,
    }
    return library.train(options, library.Dataset(features, centred_grades), spec.count)


def load_booster_weights(
    head: TreesHead, spec: BoostedTreesSpec, booster: Any, mean_grade: float
) -> None:
    """Copy the trees of `fit_booster` into `head`, and add the mean grade back."""
    if spec.kind == "xgboost":
        roots = [json.loads(tree) for tree in booster.get_dump(dump_format="json")]
        parse_node = _parse_xgboost_node
    else:
        roots = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
        parse_node = _parse_lightgbm_node
    for tree_index, root in enumerate(roots):
        _copy_subtree(head, tree_index, 0, root, parse_node)
    head.leaf[0] += mean_grade


def _copy_subtree(
    head: TreesHead,
    tree_index: int,
    node_index: int,
    node: Node,
    parse_node: Callable[[Node], Split | float],
) -> None:
    """Copy a subtree into a full binary tree, repeating any leaf that is above the last level."""
    content = parse_node(node)
    inner_node_count = head.feature.shape[1]
    if node_index >= inner_node_count:
        assert not isinstance(content, Split)  # The booster has the head's depth.
        head.leaf[tree_index, node_index - inner_node_count] = content
        return
    split = content if isinstance(content, Split) else Split(0, 0, node, node)
    head.feature[tree_index, node_index] = split.feature_index
    head.threshold[tree_index, node_index] = split.threshold
    _copy_subtree(head, tree_index, 2 * node_index + 1, split.left, parse_node)
    _copy_subtree(head, tree_index, 2 * node_index + 2, split.right, parse_node)


def _parse_lightgbm_node(node: Node) -> Split | float:
    """LightGBM's thresholds are float64, and a value equal to one goes left."""
    if "leaf_value" in node:
        return node["leaf_value"]
    threshold = float(np.float32(node["threshold"]))
    if threshold > node["threshold"]:
        threshold = _get_previous_float32(threshold)
    return Split(node["split_feature"], threshold, node["left_child"], node["right_child"])


def _parse_xgboost_node(node: Node) -> Split | float:
    """In XGBoost, a value equal to the threshold goes right."""
    if "leaf" in node:
        return node["leaf"]
    children = {child["nodeid"]: child for child in node["children"]}
    feature_index = int(node["split"].removeprefix("f"))
    threshold = _get_previous_float32(node["split_condition"])
    return Split(feature_index, threshold, children[node["yes"]], children[node["no"]])


def _get_previous_float32(value: float) -> float:
    return float(np.nextafter(np.float32(value), np.float32(-np.inf)))
