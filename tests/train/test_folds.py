import numpy as np
import pandas as pd
import pytest

from panda_kit.errors import KitError
from train.engine.folds import (
    assign_folds,
    assign_groups,
    find_near_duplicates,
    link_by_value,
    read_group_links,
)


def test_assign_groups_is_transitive_through_absent_slides():
    groups = assign_groups(list("abcde"), [["a", "b"], ["b", "absent"], ["absent", "d"]])
    assert groups.tolist() == [0, 0, 1, 0, 2]


def test_link_by_value_ignores_unknown_patients():
    assert link_by_value(list("abcd"), ["p", None, "p", None]) == [["a", "c"]]


def test_find_near_duplicates_applies_similarity_threshold():
    # The second and third hash differ from the first in 25 and 26 of 256 bits.
    hashes = [f"{bits:064x}" for bits in (0, 2**25 - 1, (2**26 - 1) << 100)]
    links = find_near_duplicates(list("abc"), hashes, 0.9)
    assert assign_groups(list("abc"), links).tolist() == [0, 0, 1]


def test_assign_folds_keeps_pnd_groups_and_stratifies(shared):
    table = pd.read_csv(shared / "data/panda/train.csv")
    links = read_group_links(shared / "data/scores/pnd-duplicate-groups.csv", table.image_id)
    strata = list(zip(table.data_provider, table.isup_grade, strict=True))
    table["fold"] = assign_folds(strata, assign_groups(list(table.image_id), links), 5, seed=0)
    folds_by_id = dict(zip(table.image_id, table.fold, strict=True))
    assert len(links) == 631
    assert sum(map(len, links)) == 2121
    assert all(len({folds_by_id[image_id] for image_id in link}) == 1 for link in links)
    counts = pd.crosstab([table.data_provider, table.isup_grade], table.fold)
    assert (counts.max(axis=1) - counts.min(axis=1)).max() <= 2


@pytest.mark.parametrize("rows", ["a,\nb,", "x,1\ny,1"])
def test_read_group_links_rejects_table_without_matching_groups(tmp_path, rows):
    path = tmp_path / "groups.csv"
    path.write_text(f"image_id,group_id\n{rows}\n")
    with pytest.raises(KitError, match="assigns a group to no slide"):
        read_group_links(path, ["a", "b"])


def test_assign_folds_fills_every_fold_with_rare_strata():
    assert sorted(assign_folds(list("abcd"), np.arange(4), 4, seed=1)) == [0, 1, 2, 3]
