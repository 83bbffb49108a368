from collections import Counter

import pytest

from panda_kit.errors import KitError
from panda_kit.models.spec import GeMSpec
from panda_kit.specs import Spec, parse_spec
from train.recipe import load_recipe


def find_subclasses(base):
    subclasses = set(base.__subclasses__())
    return subclasses.union(*map(find_subclasses, subclasses))


def test_digest_tags_are_unique():
    load_recipe("starter", download=False)  # imports the training specs
    tag_counts = Counter(spec.digest_tag for spec in find_subclasses(Spec))
    assert {tag for tag, count in tag_counts.items() if count > 1} == {"Step"}  # one stored type


@pytest.mark.parametrize(
    ("data", "expected"),
    [({"exponent": -1}, r"exponent: .*greater than 0, got -1"), ({"p": 3}, "p: unknown key")],
)
def test_parse_spec_names_file_key_and_value(data, expected):
    with pytest.raises(KitError, match=rf"recipe\.toml: {expected}"):
        parse_spec(GeMSpec, data, "recipe.toml")
