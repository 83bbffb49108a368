import os

import pytest

from panda_kit.kaggle.deploy.credentials import find_credentials


@pytest.mark.parametrize(
    ("files", "variables", "expected"),
    [
        ([], {}, None),
        ([], {"KAGGLE_USERNAME": "bob"}, None),
        ([".kaggle/credentials.json"], {}, "HOME/.kaggle/credentials.json"),
        ([".config/kaggle/kaggle.json"], {}, "HOME/.config/kaggle/kaggle.json"),
        ([], {"KAGGLE_USERNAME": "bob", "KAGGLE_KEY": "secret"}, "KAGGLE_KEY"),
        (
            [".kaggle/access_token"],
            {"KAGGLE_API_TOKEN": "secret"},
            "KAGGLE_API_TOKEN and HOME/.kaggle/access_token",
        ),
    ],
)
def test_find_credentials_names_every_source(tmp_path, monkeypatch, files, variables, expected):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), **variables})
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("secret")
    assert find_credentials() == (expected and expected.replace("HOME", str(tmp_path)))
