"""Which Kaggle credentials exist, for messages and for `panda-kit doctor`.

The `kaggle` client alone decides which of them it uses. It is not imported here, because
importing it contacts Kaggle.
"""

import os
from pathlib import Path

SIGN_IN_INSTRUCTIONS = (
    "run `kaggle auth login`, or make a token at https://www.kaggle.com/settings/api and put it in "
    "KAGGLE_API_TOKEN or ~/.kaggle/access_token"
)
CREDENTIAL_VARIABLES = ("KAGGLE_API_TOKEN", "KAGGLE_API_V1_TOKEN", "KAGGLE_KEY")
CREDENTIAL_FILES = ("access_token", "access_token.txt", "kaggle.json", "credentials.json")


def find_credentials() -> str | None:
    """Return the names of the variables and files that hold credentials, or None.

    No value is read, so they may be invalid.
    """
    config_home = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    config_directory = os.environ.get("KAGGLE_CONFIG_DIR") or Path(config_home, "kaggle")
    paths = [Path.home() / ".kaggle" / name for name in CREDENTIAL_FILES]
    paths.append(Path(config_directory, "kaggle.json"))
    sources = [name for name in CREDENTIAL_VARIABLES if os.environ.get(name)]
    sources += [str(path) for path in dict.fromkeys(paths) if path.is_file()]
    return " and ".join(sources) or None
