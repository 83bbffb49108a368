import json
from pathlib import Path

import pytest

from panda_kit.cli import main


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Write each keyword as `NAME.csv`, run the command, and return its JSON or its text."""
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments, expected_status=0, **tables):
        for name, text in tables.items():
            Path(f"{name}.csv").write_text(text, encoding="utf-8")
        status = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert status == expected_status, output.err
        return json.loads(output.out) if "--json" in arguments else output.out + output.err

    return run_cli
